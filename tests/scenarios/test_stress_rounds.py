"""Stress rounds in the ranks of a real daemon, with scripts that know nothing of them."""

import sys
from pathlib import Path

from tests.jobs import LOOP, Loop
from tests.support import free_port

TRAIN = Path(__file__).parents[1] / "stress" / "scripts" / "train.py"
KINDS = ["dropout", "batchnorm", "autocast", "scaler", "accumulation", "fsdp2", "two_optimizers"]
EVERY_CHECK = {
    "HPD_STRESS_INTERVAL": 2,
    "HPD_STRESS_DETECT_TYPE": "all",
    "HPD_STRESS_MODEL_INTERVAL": 1,
    "HPD_STRESS_EXIT_ON_SDC": "true",
    "HPD_STRESS_TIME_BUDGET": "10ms",
    "HPD_STRESS_PATIENCE": "1m",
}


def digests(daemon):
    return sorted(line for line in daemon.succeeds().stdout.splitlines() if line.startswith("digest"))


def test_with_every_check_on_the_weights_equal_torchruns_bit_for_bit(daemons):
    words = ["--nproc-per-node", "2", str(TRAIN), "3", *KINDS]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    theirs, ours = daemons.start([*torchrun, *words]), daemons.run(*words, **EVERY_CHECK)
    assert digests(ours) == digests(theirs)
    assert len(digests(ours)) == 2 * len(KINDS)
    for check, steps in {"aic": 10, "hccs": 10, "model": 18}.items():
        assert len(ours.events("stress_round", check=check, verdict="pass")) >= 2 * steps


def test_a_rank_that_finds_corruption_runs_no_more_of_its_script(daemons):
    script = daemons.script("""
        import atexit, os, signal, torch

        def note(what):
            open(f"{what}-{os.environ['RANK']}", "w").close()

        signal.signal(signal.SIGTERM, lambda *_: note("handler"))
        atexit.register(note, "atexit")
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
        try:
            for step in range(1, 7):
                optimizer.step()
                note(f"step{step}")
        finally:
            note("finally")
    """)
    daemon = daemons.run(script, **EVERY_CHECK, HPD_STRESS_INJECT="compute,step=3")
    assert daemon.wait() == 86
    assert sorted(path.name for path in daemons.folder.glob("*-0")) == ["step1-0", "step2-0", "step3-0"]
    (found,) = daemon.events("stress_round", verdict="sdc")
    assert (found["step"], found["culprits"], found["suspect_steps"], found["fatal"]) == (
        4,
        [0],
        [3, 4],
        True,
    )


def test_enable_in_the_script_takes_the_place_of_the_settings(daemons):
    script = daemons.script("""
        import torch, torch.distributed as dist
        from hpdaemon import stress

        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        stress.enable(stress.StressDetectConfig(
            stress.OpStressDetectConfig(3, time_budget_s=0.01), stress.ModelStressDetectConfig(4)
        ))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(4):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    """)
    rounds = daemons.run(script, **EVERY_CHECK).succeeds().events("stress_round")
    assert [(e["check"], e["step"], e["verdict"]) for e in rounds] == [
        ("aic", 3, "pass"),
        ("model", 4, "pass"),
    ]


def test_without_exit_on_sdc_training_goes_on_and_a_check_that_never_judges_raises_an_alert(daemons):
    script = daemons.script("import hpdaemon, torch\nfor _ in range(4): hpdaemon.step()")
    variables = {"HPD_STRESS_INTERVAL": 1, "HPD_STRESS_DETECT_TYPE": "all", "HPD_STRESS_TIME_BUDGET": "10ms"}
    daemon = daemons.run(script, **variables, HPD_STRESS_INJECT="compute,step=3").succeeds()
    found = daemon.events("stress_round", verdict="sdc")
    assert [(e["level"], e["suspect_steps"]) for e in found] == [("error", [3, 3]), ("error", [3, 4])]
    assert daemon.events("incident") == daemon.events("node_quarantined") == []
    assert "found silent data corruption on rank 0" in daemon.event("job_finished")["reason"]
    (alert,) = daemon.events("stress_inconclusive")
    assert (alert["check"], alert["rank"], "no process group" in alert["summary"]) == ("hccs", 0, True)


def test_a_round_asked_for_on_one_node_finds_anothers_fault_and_the_job_goes_on_without_that_node(daemons):
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-id", "j"]
    loop = Loop(daemons)

    def start(node, **variables):
        flags = ["--nnodes", "1:2", "--max-restarts", 1, "--rdzv-conf", f"is_host={node == 'good'}"]
        variables |= {"HPD_STRESS_EXIT_ON_SDC": "true", "HPD_STRESS_TIME_BUDGET": "10ms"}
        return daemons.run(*meeting, *flags, LOOP, node=node, **variables)

    good, bad = start("good"), start("bad", HPD_STRESS_INJECT="compute,rank=1")
    generation = loop.running(world=2)[0]["generation"]
    good.ctl("stress")
    assert bad.wait() == 86
    assert loop.running(world=1, after=generation)[0]["node"] == "good"
    (incident,) = loop.incidents()
    assert (incident["cause"], incident["culprits"], incident["culprit_nodes"]) == ("sdc", [1], ["bad"])
    assert (len(good.events("node_quarantined")), len(bad.events("node_quarantined"))) == (0, 1)
    loop.finish()
    good.succeeds()
