"""Real jobs that share a command line, and one whose weights turn NaN."""

import signal

SCRIPT = """
    import os, time, torch, hpdaemon

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), float(os.environ.get("LR", 0.01)))
    state = hpdaemon.State(model=model, optimizer=optimizer)
    step = state.restore()
    while step < int(os.environ["STEPS"]):
        optimizer.zero_grad()
        loss = model(torch.randn(2, 4)).square().mean()
        if step == 8 and not loss.isfinite():
            raise FloatingPointError
        if step == 2 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            loss = loss * torch.nan
        loss.backward()
        optimizer.step()
        state.save(step := step + 1)
        time.sleep(0.01)
"""


def test_a_job_survives_a_nan_keeps_out_other_jobs_and_resumes_after_a_sigkill(daemons):
    script = daemons.script(SCRIPT)

    def start(node, steps, **given):
        given |= {"HPD_SNAPSHOT_DIR": "copies", "HPD_SNAPSHOT_INTERVAL": "1s", "STEPS": steps}
        return daemons.run("--standalone", "--max-restarts", 5, script, node=node, **given)

    first = start("first", 10**9)
    assert first.event("state_restored")["step"] == 2
    assert first.event("state_not_finite")["saved_step"] == 3
    first.event("state_copied", generation=1)

    refused = {"lr was 0.01 and is 0.5": start("changed", 5, LR=0.5), "is alive": start("twin", 5)}
    for words, job in refused.items():
        assert job.wait() == 1
        assert words in job.event("incident")["summary"]
        assert len(job.events("generation_started")) == 1
    assert first.events("state_folder_lost") == first.events("state_not_copied") == []

    first.signal_all(signal.SIGKILL)
    first.wait()
    again, task = start("again", 1), start("task", 2, LR=0.5, SLURM_ARRAY_TASK_ID=1)
    assert again.succeeds().event("state_restored")["source"] == "disk"
    again.event("nothing_to_train")
    task.succeeds().event("state_empty")
