"""`hpdaemon doctor`: prove the product on this machine, with small real jobs.

Read `suite` first. `plan` chooses the jobs, `jobs` runs them, and `checks` turns their events into rows.
`probe` and `train` run in the job's interpreter.
"""
