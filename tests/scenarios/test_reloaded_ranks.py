"""The rank's side of a reload, in ranks that a real daemon has started."""

import json
import os
from pathlib import Path

from hpdaemon import settings
from hpdaemon.protocol import rank as shared
from tests.support import wait_for


def hand_over(folder, rank, **variables):
    """As the daemon does."""
    page_path = (folder / f"page-{rank}").read_text()
    given = settings.load(variables)
    setup = {"metrics_interval": given.metrics_interval, "stress": given.stress_options()}
    Path(page_path + ".new").write_text(json.dumps(setup))
    os.replace(page_path + ".new", page_path + shared.SETUP_SUFFIX)
    shared.open_page(page_path)[shared.SETUP_SERIAL] += 1


def test_running_ranks_take_up_rounds_and_a_metrics_interval(daemons):
    script = daemons.script("""
        import os, pathlib, torch, torch.distributed as dist

        dist.init_process_group("gloo")
        pathlib.Path(f"page-{dist.get_rank()}").write_text(os.environ["HPDAEMON_PAGE"])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    """)
    daemon = daemons.run("--nproc-per-node", 2, script, HPD_METRICS_INTERVAL="1s")
    wait_for(lambda: len(daemon.events("first_step")) == 2)
    new = {"HPD_STRESS_INTERVAL": "50", "HPD_STRESS_MODEL_INTERVAL": "50", "HPD_STRESS_DETECT_TYPE": "all"}
    new |= {"HPD_STRESS_TIME_BUDGET": "1ms", "HPD_STRESS_PATIENCE": "1m", "HPD_METRICS_INTERVAL": "0.001ms"}
    hand_over(daemons.folder, 0, **new)
    assert "different stress settings" in daemon.event("stress_round", check="hccs", rank=0)["reason"]
    hand_over(daemons.folder, 1, **new)
    for check in ("aic", "hccs", "model"):
        daemon.event("stress_round", check=check, verdict="pass", rank=1)

    def has_metrics_for_ten_steps_in_a_row():
        steps = [event["step"] for event in daemon.events("metrics", rank=0)]
        return any(last - first == 9 for first, last in zip(steps, steps[9:], strict=False))

    wait_for(has_metrics_for_ten_steps_in_a_row)
    assert (daemon.events("incident"), len(daemon.events("generation_started"))) == ([], 1)
