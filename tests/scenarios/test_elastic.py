"""Elastic jobs on a real etcd."""

import json
import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.jobs import LOOP, Etcd, Loop
from tests.support import HPDAEMON, free_port, lacking, program, wait_for

QUICK = {"HPD_NODE_TIMEOUT": 4, "HPD_CLUSTER_SECRET": "correct horse", "HPD_BACKOFF": 0}
SLEEP = ("--no-python", "sleep", "300")


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as server:
        yield server


def flags(endpoint, nnodes, conf=""):
    meeting = ["--rdzv-backend", "etcd", "--rdzv-endpoint", endpoint, "--rdzv-id", "job/1"]
    return [*meeting, "--nnodes", nnodes, "--rdzv-conf", f"last_call_timeout=1,{conf}", "--max-restarts", "9"]


def nodes_of(ranks):
    return [rank["node"] for rank in ranks]


def test_a_job_outlives_its_lead_and_etcd_and_grows_back(daemons, etcd):
    loop = Loop(daemons)

    def start(node):
        return daemons.run(
            *flags(f"127.0.0.1:{free_port()},{etcd.endpoint}", "1:2"), LOOP, node=node, **QUICK
        )

    a = start("a")
    a.event("job_started")
    b = start("b")
    ranks = loop.running(world=2)
    assert nodes_of(ranks) == ["a", "b"]
    c = start("c")
    c.event("spare")

    etcd.kill()
    a.event("etcd_unreachable")
    os.kill(ranks[1]["pid"], signal.SIGKILL)
    ranks = loop.running(world=2, after=ranks[0]["generation"])
    assert nodes_of(ranks) == ["a", "b"]
    etcd.start()

    a.event("incident")  # SIGKILL would lose a line that is not written yet
    a.signal_all(signal.SIGKILL)
    ranks = loop.running(world=2, after=ranks[0]["generation"])
    assert nodes_of(ranks) == ["b", "c"]
    wait_for(lambda: len(loop.incidents()) >= 2, "the second incident")
    c.signal_all(signal.SIGKILL)
    (alone,) = loop.running(world=1, after=ranks[0]["generation"])
    a = start("a")
    assert nodes_of(loop.running(world=2, after=alone["generation"])) == ["b", "a"]

    loop.finish()
    assert (a.wait(), b.wait()) == (0, 0)
    causes = [(incident["cause"], incident["culprit_nodes"]) for incident in loop.incidents()]
    assert causes == [("crash", ["b"]), ("node_lost", ["a"]), ("node_lost", ["c"])]
    assert loop.overlaps() == []


def test_nodes_that_come_and_go_leave_a_job_on_multiples_of_its_unit(daemons, etcd):
    def start(node):
        return daemons.run(*flags(etcd.endpoint, "2:4"), *SLEEP, node=node, HPD_NODE_UNIT=2, **QUICK)

    a = start("a")
    a.event("waiting")
    doomed = start("doomed")  # joins, and dies while the job may still be waiting for more
    wait_for(lambda: doomed.events("waiting") or doomed.events("job_started"))
    doomed.process.kill()
    b = start("b")
    generation = b.event("generation_started", nodes=2)["generation"]
    c = start("c")
    c.event("spare")

    b.signal(signal.SIGTERM)  # leaves, and is back at once
    assert b.wait() == 143
    c.event("generation_started", nodes=2, generation=generation + 1)
    b, d = start("b"), start("d")
    assert d.event("generation_started")["nodes"] == 4
    a.event("generation_started", nodes=4)
    assert {event["nodes"] for event in a.events("generation_started")} == {2, 4}

    d.ctl("stop")
    assert [node.wait() for node in (a, b, c, d)] == [143] * 4
    again = daemons.run(*flags(etcd.endpoint, "1:1"), "--no-python", "true", node="new", **QUICK)
    assert again.succeeds().event("generation_started")["generation"] == 0


def test_a_stop_on_a_spare_ends_the_job_although_its_ranks_are_slow_to_exit(daemons, etcd):
    slow = "trap 'sleep 1; exit' TERM; touch trapped; while :; do sleep 0.1; done"
    words = (*flags(etcd.endpoint, "1:1"), "--no-python", "sh", "-c", slow)
    lead = daemons.run(*words, node="lead", **QUICK)
    wait_for((daemons.folder / "trapped").exists)
    spare = daemons.run(*words, node="spare", **QUICK)
    spare.event("spare")

    spare.ctl("stop")
    assert [lead.wait(30), spare.wait()] == [143, 143]
    assert len(lead.events("generation_started")) == 1


def test_when_all_members_are_gone_a_newcomer_waits_and_says_how_to_force_a_start(daemons, etcd):
    old = daemons.run(*flags(etcd.endpoint, "1:1"), *SLEEP, node="old", **QUICK)
    old.event("generation_started")
    old.process.kill()
    new = daemons.run(*flags(etcd.endpoint, "1:1"), *SLEEP, node="new", **QUICK)
    wait_for(lambda: "etcdctl del /hpdaemon/job%2F1" in new.stderr, lambda: new.stderr)
    assert new.events("generation_started") == []
    etcd.ctl("del", "/hpdaemon/job%2F1")
    new.event("generation_started")


def test_tls_and_a_password_are_checked_and_a_wrong_one_is_named(daemons, tmp_path):
    def certificate(name):
        files = tmp_path / f"{name}.crt", tmp_path / f"{name}.key"
        request = ["req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        names = ["-subj", "/O=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(
            [program("openssl"), *request, *names, "-out", files[0], "-keyout", files[1]], check=True
        )
        return files

    (crt, key), (other, _) = certificate("etcd"), certificate("other")
    tls = [
        "--cert-file",
        crt,
        "--key-file",
        key,
        "--client-cert-auth",
        "--trusted-ca-file",
        crt,
        "--bcrypt-cost",
        "4",
    ]
    with Etcd(tmp_path, *tls, scheme="https") as etcd:
        client = ["--cacert", crt, "--cert", crt, "--key", key]
        etcd.ctl(*client, "user", "add", "root:open sesame")
        etcd.ctl(*client, "auth", "enable")

        def run(ca, password):
            conf = f"ca_cert={ca},ssl_cert={crt},ssl_cert_key={key}"
            login = {"HPD_ETCD_USERNAME": "root", "HPD_ETCD_PASSWORD": password}
            return daemons.run(*flags(etcd.endpoint, "1", conf), "--no-python", "env", **login)

        good = run(crt, "open sesame").succeeds()
        assert "sesame" not in good.stdout + good.stderr
        for bad, cause in ((run(crt, "wrong"), "authentication failed"), (run(other, "open sesame"), "TLS")):
            assert bad.wait() == 2
            assert cause in bad.stderr


def test_a_job_builds_its_mesh_from_the_plan_and_shrinks_to_a_size_that_has_one(daemons, etcd):
    plan = shutil.copy(Path(__file__).parents[1] / "planner" / "data" / "toy-cpu.toml", daemons.folder)
    script = daemons.script("""
        import json, os, time
        import torch, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh

        plan = json.loads(os.environ["HPDAEMON_PLAN"])
        mesh = init_device_mesh("cpu", (plan["dp"], plan["tp"]), mesh_dim_names=("dp", "tp"))
        one = torch.ones(1)
        dist.all_reduce(one, group=mesh.get_group("dp"))
        print(json.dumps({"mesh": mesh.size(), "dp": one.item(), "planned": plan["dp"]}))
        while True:
            dist.barrier()
            time.sleep(0.1)
    """)
    nodes = [
        daemons.run(*flags(etcd.endpoint, "1:4"), script, node=n, HPD_PLAN=plan, **QUICK) for n in "abcd"
    ]

    def meshes(daemon):
        return [json.loads(line) for line in daemon.stdout.split("\n")[:-1] if line.startswith("{")]

    wait_for(lambda: all(meshes(node)[-1:] and meshes(node)[-1]["mesh"] == 4 for node in nodes), timeout=120)
    (lead,) = wait_for(lambda: [node for node in nodes if node.events("plan_chosen")], "a plan")
    gone, *others = [node for node in nodes if node is not lead]
    gone.signal_all(signal.SIGKILL)
    wait_for(
        lambda: meshes(lead)[-1]["mesh"] == 2, lambda: lead.stderr
    )  # three nodes do not divide the batch
    assert sorted(node.status()["state"] for node in others) == ["running", "spare"]
    wait_for(lambda: lead.events("plan_chosen")[-1]["world_size"] == 2, lambda: lead.stderr)
    chosen = lead.events("plan_chosen")[-1]
    assert chosen["strategy"]["dp"] == meshes(lead)[-1]["dp"] == meshes(lead)[-1]["planned"]


class Network:
    """A namespace for each node, all on one bridge in a namespace of its own, where etcd runs."""

    def __init__(self, nodes):
        self._prefix = f"hpd-{uuid.uuid4().hex[:6]}-"
        self.address = {node: f"192.0.2.{index + 1}" for index, node in enumerate(["hub", *nodes])}

    def inside(self, node):
        return [program("ip"), "netns", "exec", self._prefix + node]

    def ip(self, node, command):
        subprocess.run([program("ip"), "-n", self._prefix + node, *command.split()], check=True)

    def __enter__(self):
        for node, address in self.address.items():
            if subprocess.run([program("ip"), "netns", "add", self._prefix + node]).returncode:
                lacking("network namespaces cannot be made here")
            if node == "hub":
                self.ip(node, "link add eth0 type bridge")
            else:
                self.ip("hub", f"link add to-{node} type veth peer name eth0 netns {self._prefix}{node}")
                self.ip("hub", f"link set to-{node} master eth0 up")
            for command in ("link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0"):
                self.ip(node, command)
        return self

    def __exit__(self, *_):
        for node in self.address:
            subprocess.run([program("ip"), "netns", "delete", self._prefix + node])

    def cut_off(self, node, others):
        """From these nodes, but not from etcd, so that both sides can still claim the job."""
        peers = ", ".join(self.address[other] for other in others)
        rules = f"""table ip cut {{
            chain in {{ type filter hook input priority 0; ip saddr {{ {peers} }} drop; }}
            chain out {{ type filter hook output priority 0; ip daddr {{ {peers} }} drop; }}
        }}\n"""
        subprocess.run([*self.inside(node), program("nft"), "-f", "-"], input=rules, text=True, check=True)

    def heal(self, node):
        subprocess.run([*self.inside(node), program("nft"), "delete", "table", "ip", "cut"], check=True)


def test_a_partition_never_has_two_generations_making_steps(daemons):
    loop = Loop(daemons)
    with Network("abc") as network:
        url = f"http://{network.address['hub']}:2379"
        etcd = [program("etcd"), "--listen-client-urls", url, "--advertise-client-urls", url]
        daemons.start([*network.inside("hub"), *etcd], node="hub")

        def start(node):
            command = [
                *network.inside(node),
                *HPDAEMON,
                "run",
                *flags(url, "1:2"),
                "--shutdown-timeout",
                "2",
                LOOP,
            ]
            return daemons.start(command, node=node, GLOO_SOCKET_IFNAME="eth0", **QUICK)

        nodes = {node: start(node) for node in "abc"}
        ranks = loop.running(world=2)
        wait_for(lambda: any(node.events("spare") for node in nodes.values()))
        lead = ranks[0]["node"]
        network.cut_off(lead, set("abc") - {lead})

        def steady():
            steps = loop.steps()
            latest = [step for step in steps if step["store"] == steps[-1]["store"]]
            return steps[-1]["generation"] > ranks[0]["generation"] and latest[-1]["at"] - latest[0]["at"] > 5

        wait_for(steady, lambda: "\n".join(node.stderr[-2000:] for node in nodes.values()), 90)
        network.heal(lead)
        loop.running(world=2, after=ranks[0]["generation"])
        loop.finish()
        assert [node.wait() for node in nodes.values()] == [0, 0, 0]
    assert loop.overlaps() == []


def test_a_member_leaves_at_its_exit_barrier_timeout_and_a_later_failure_restarts_without_it(daemons, etcd):
    rank = (
        "[ $RANK = 1 -o $WORLD_SIZE = 1 -a -e fail ] || { until [ -e fail ]; do sleep 0.05; done; exit 3; }"
    )
    words = (*flags(etcd.endpoint, "1:2"), "--exit-barrier-timeout", 0, "--no-python", "sh", "-c", rank)
    lead = daemons.run(*words, node="a", **QUICK)
    lead.event("job_started")
    daemons.run(*words, node="b", **QUICK).succeeds()
    (daemons.folder / "fail").touch()
    assert lead.succeeds().event("incident")["culprits"] == [0]
    assert [event["world_size"] for event in lead.events("generation_started")] == [1, 2, 1]
