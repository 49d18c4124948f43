"""The store that the lead runs for each generation, as scripts written for torchrun use it."""

import os
import signal
import socket
import sys
import venv

import psutil
import pytest

from hpdaemon.cluster import ports
from tests.daemons import SCRIPTS, alive
from tests.support import free_port, wait_for

USER = SCRIPTS / "store_user.py"
QUICK = {"HPD_BACKOFF": 0, "HPD_CLUSTER_SECRET": "correct horse"}


def static(port, index, host="127.0.0.1"):
    return ["--nnodes", 2, "--node-rank", index, "--master-addr", host, "--master-port", port]


def results(daemons, generation):
    return [path.read_text() for path in sorted(daemons.folder.glob(f"ok-{generation}-*"))]


def paused(daemons, generation, ranks=2):
    wait_for(lambda: len(list(daemons.folder.glob(f"paused-{generation}-*"))) == ranks, "paused ranks", 90)


def stores(daemon):
    children = psutil.Process(daemon.pid).children(recursive=True)
    return [child.pid for child in children if alive(child.pid) and child.name() == "hpdaemon-store"]


def test_across_nodes_the_store_is_on_the_links_port_fresh_and_outlives_the_leads_ranks(daemons):
    port, host = free_port(), "::1" if ports.is_local("::1") else "127.0.0.1"
    url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    uses = ["client", "server", url, "crash", "again", "early"]
    words = ["--max-restarts", 1, USER, *uses]
    nodes = [
        daemons.run(
            *static(port, index, host), "--nproc-per-node", index + 1, *words, node=f"n{index}", **QUICK
        )
        for index in range(2)
    ]
    for node in nodes:
        node.succeeds()
    assert results(daemons, 1) == [f"{port} True"] * 3
    assert [incident["culprit_nodes"] for incident in nodes[0].events("incident")] == [["n1"]]
    assert daemons.survivors() == []


def test_a_store_that_dies_is_one_incident_with_no_culprit_and_a_frozen_one_frees_its_port(daemons):
    port = free_port()
    uses = ["client", "pause", "server", f"tcp://127.0.0.1:{free_port()}", "again"]
    daemon = daemons.run(
        "--nproc-per-node", 2, "--master-port", port, "--max-restarts", 1, USER, *uses, **QUICK
    )
    paused(daemons, 0)
    os.kill(*stores(daemon), signal.SIGKILL)
    paused(daemons, 1)
    (frozen,) = stores(daemon)
    os.kill(frozen, signal.SIGSTOP)
    (daemons.folder / "go-2").touch()
    daemon.ctl("restart")
    daemon.succeeds()
    (incident,) = daemon.events("incident")
    assert (incident["cause"], incident["culprits"], incident["culprit_nodes"]) == ("crash", [], [])
    assert incident["summary"] == "The job's store, a process on node, was killed, or crashed."
    assert (results(daemons, 2), alive(frozen)) == ([f"{port} True"] * 2, False)


def test_the_store_and_its_connections_outlive_the_leads_daemon_and_sigterm(daemons):
    port, nodes = free_port(), []
    for index in range(2):
        words = [*static(port, index), "--no-python", sys.executable, USER, "client", "pause", "kept"]
        nodes.append(daemons.serve(HPD_COMMAND=" ".join(map(str, words)), node=f"n{index}", **QUICK))
    paused(daemons, 0)
    (store,) = stores(nodes[0])
    os.kill(store, signal.SIGTERM)
    with nodes[0].without_daemon():
        (daemons.folder / "go-0").touch()
    assert nodes[0].event("job_finished")["exit_code"] == 0
    assert (results(daemons, 0), nodes[0].events("incident")) == ([f"{port} True"] * 2, [])
    assert not alive(store)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port)).close()


def test_a_python_without_torch_gets_no_store_and_a_broken_torch_matters_only_to_its_clients(daemons):
    venv.create(folder := daemons.folder / "bare", symlinks=True)
    options = {"PYTHON_EXEC": folder / "bin" / "python", "HPD_WARM_START": "false"}
    script = daemons.script("""
        import os, socket, time
        if os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True":
            with socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))):
                time.sleep(300)
    """)
    daemons.run(script, **options).succeeds()

    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "torch.py").write_text("raise ImportError('libcudart is missing')")
    daemons.run(daemons.script("pass", "idle.py"), **options).succeeds()
    daemon = daemons.run(script, **options)
    assert daemon.wait() == 1
    assert "could not start: ImportError: libcudart is missing." in daemon.event("incident")["summary"]


def test_torchrun_s_variable_leaves_the_store_to_rank_0(daemons):
    command = "--standalone", "--no-python", "printenv", "TORCHELASTIC_USE_AGENT_STORE"
    assert daemons.run(*command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1).succeeds().stdout == "False\n"
    assert daemons.run(*command).succeeds().stdout == "True\n"
