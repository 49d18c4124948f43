"""What attaches to a job: hang detection, verdicts, snapshots, plans. `base` has the interface."""
