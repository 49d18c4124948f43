"""A script that does not load ends the job at once, and costs no node."""

from tests.scenarios.test_cluster import static
from tests.support import free_port

TWICE = "The same syntax or import error came twice before any step, so the job ends."
OPTIONS = {"HPD_BACKOFF": "1h", "HPD_BACKOFF_MAX": "1h", "HPD_WARM_START": 0, "HPD_NODE_TIMEOUT": 60}


def start(daemons, source, **options):
    port, words = free_port(), ("--nproc-per-node", 2, "--max-restarts", 100, daemons.script(source))
    return [static(daemons, port, rank, *words, **OPTIONS | options) for rank in (0, 1)]


def test_an_import_error_on_every_rank_blames_nobody_although_one_rank_is_far_ahead(daemons):
    source = """
        import os, time
        first = "first-" + os.environ["TORCHELASTIC_RESTART_COUNT"]
        if os.environ["RANK"] == "0":
            with open(first + ".new", "w") as file:
                file.write(str(os.getpid()))
            os.rename(first + ".new", first)
        else:
            while not os.path.exists(first) or os.path.exists("/proc/" + open(first).read()):
                time.sleep(0.01)
        import tourch
    """
    nodes = start(daemons, source, HPD_QUARANTINE_AFTER=1)
    assert [node.wait() for node in nodes] == [1, 1]
    incidents = nodes[0].events("incident")
    assert [(each["culprits"], each["culprit_nodes"]) for each in incidents] == [([], [])] * 2
    for node in nodes:
        assert node.events("node_quarantined") == []
        assert (
            "Every rank raised ModuleNotFoundError: No module named 'tourch'" in node.stderr.splitlines()[-1]
        )
        assert TWICE in node.stderr.splitlines()[-1]


def test_an_import_error_on_one_node_is_that_nodes_trouble(daemons):
    source = """
        import os, time
        if os.environ["GROUP_RANK"] == "1":
            import tourch
        time.sleep(300)
    """
    lead, lacking = start(daemons, source, HPD_QUARANTINE_AFTER=1)
    assert (lead.wait(), lacking.wait()) == (86, 86)
    assert "tourch" in lacking.event("node_quarantined")["reason"]
    assert lead.events("node_quarantined") == []
