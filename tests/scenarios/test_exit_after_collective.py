"""torch's own abort when a script ends while gloo's threads still hold a collective's tensors."""


def test_a_job_that_ends_right_after_a_collective_succeeds(daemons):
    script = daemons.script("""
        import os, pathlib, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        # gloo's threads get the CPU only while the main thread waits, as may happen on a busy machine.
        cpu = min(os.sched_getaffinity(0))
        for thread in pathlib.Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), [cpu])
            if (thread / "comm").read_text() == "pt_gloo_runloop\\n":
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
                print("slowed")
        model(torch.ones(8)).sum().backward()
        dist.all_reduce(torch.ones(1))
    """)
    daemon = daemons.run("--nproc-per-node", 2, script).succeeds()
    assert "slowed" in daemon.stdout
