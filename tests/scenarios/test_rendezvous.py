"""How nodes find their lead, and in which order they get their ranks."""

import subprocess
import sys

import pytest

from tests.jobs import Etcd
from tests.support import HPDAEMON, free_port, lacking, program

SAY_PLACE = ("--no-python", "sh", "-c", "echo $GROUP_RANK")


@pytest.fixture
def isolated(daemons):
    """Runs daemons in one network namespace that has only loopback. Its /etc/hosts is `isolated.hosts`."""
    unshare = [program("unshare"), "--net", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        lacking("namespaces need root")
    hosts, lookup = daemons.folder / "hosts", daemons.folder / "nsswitch.conf"
    hosts.write_text("127.0.0.1 localhost\n127.0.1.1 debian\n")
    lookup.write_text("hosts: files\n")
    setup = f"{program('ip')} link set lo up && mount --bind {hosts} /etc/hosts"
    setup += f" && mount --bind {lookup} /etc/nsswitch.conf && echo ready && read _"
    with subprocess.Popen(
        [*unshare, "sh", "-c", setup], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"ready\n"

        def run(node, *words):
            enter = [
                program("nsenter"),
                f"--target={holder.pid}",
                "--net",
                "--mount",
                f"--wd={daemons.folder}",
            ]
            return daemons.start([*enter, *HPDAEMON, "run", "--nnodes", "2", *map(str, words)], node=node)

        run.hosts = hosts
        yield run


def places(nodes):
    return [int(node.succeeds().stdout) for node in nodes]


@pytest.mark.parametrize("backend", ["c10d", "etcd"])
def test_node_ranks_are_honoured_although_node_rank_0_comes_last(daemons, tmp_path, request, backend):
    if backend == "etcd":
        request.addfinalizer((etcd := Etcd(tmp_path)).kill)
        etcd.start()
    endpoint = etcd.endpoint if backend == "etcd" else f"127.0.0.1:{free_port()}"
    flags = ["--nnodes", 3, "--rdzv-backend", backend, "--rdzv-endpoint", endpoint, "--rdzv-id", "j"]
    flags += ["--rdzv-conf", "last_call_timeout=300,close_timeout=1,heartbeat_timeout=1"]
    nodes = [daemons.run(*flags, "--node-rank", rank, *SAY_PLACE, node=f"n{-rank % 3}") for rank in (2, 1)]
    for node in nodes:
        node.event("waiting")
    nodes.append(lead := daemons.run(*flags, "--node-rank", 0, *SAY_PLACE, node="z"))
    assert places(nodes) == [2, 1, 0]
    assert lead.events("rank_order_differs") == []
    (ignored,) = lead.events("flag_ignored")
    assert "close_timeout, heartbeat_timeout" in ignored["summary"]


def test_an_endpoint_whose_name_resolves_late_leads_and_says_that_it_is_not_node_rank_0(isolated):
    c10d = ("--rdzv-backend", "c10d", "--rdzv-endpoint", "late:29400", "--rdzv-conf")
    static = ("--master-addr", "late", "--node-rank")
    nodes = [
        isolated("a", *c10d, "last_call_timeout=0.5", "--node-rank", 1, *SAY_PLACE),
        isolated("b", *c10d, "is_host=no", "--node-rank", 0, *SAY_PLACE),
        *(isolated(f"n{rank}", *static, rank, *SAY_PLACE) for rank in (0, 1)),
    ]
    for node in nodes:
        node.event("waiting")
    with isolated.hosts.open("a") as hosts:
        hosts.write("127.0.0.7 late\n")
    assert places(nodes) == [0, 1, 0, 1]
    assert "a has node rank 0, not 1" in nodes[0].event("rank_order_differs")["summary"]


def test_a_lead_that_is_given_a_name_listens_everywhere_and_a_loopback_address_is_explained(isolated):
    # The store must be reachable wherever the lead is.
    meet = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); print(d.get_rank())"

    def pair(port, host, *words):
        return [
            isolated(
                f"{host}-{rank}", "--master-port", port, "--master-addr", address, "--node-rank", rank, *words
            )
            for rank, address in enumerate([host, "127.0.0.2"])
        ]

    named = pair(1, "localhost", "--no-python", sys.executable, "-c", meet) + pair(2, "debian", *SAY_PLACE)
    lead, other = pair(3, "127.0.0.1", *SAY_PLACE)
    assert places(named) == [0, 1, 0, 1]
    assert "127.0.0.1 is a loopback address" in lead.event("waiting")["summary"]
    assert "nothing listens there" in other.event("waiting")["summary"]
