import re
from pathlib import Path

import pytest

from hpdaemon.errors import UsageError
from tests.cli.test_run_flags import job

FORMS = {
    "static": "--nnodes 2",
    "c10d": "--nnodes 2 --rdzv-backend c10d",
    "etcd": "--nnodes 2 --rdzv-backend etcd --rdzv-endpoint db --rdzv-id j",
}


@pytest.mark.parametrize("form", FORMS.values())
def test_every_key_that_torch_reads_is_accepted_with_every_backend(form):
    from torch.distributed.elastic import rendezvous

    source = "".join(path.read_text() for path in Path(rendezvous.__file__).parent.glob("*.py"))
    keys = set(re.findall(r'params(?:\.config)?\.get\w*\(\s*"(\w+)"', source))
    keys |= {f"{name}_timeout" for name in re.findall(r'_get_timeout\(params, "(\w+)"', source)}
    assert {"close_timeout", "is_host", "cacert", "rank"} < keys
    for key in keys:
        value = __file__ if "cert" in key or key == "key" else "HTTPS" if key == "protocol" else 1
        assert job(f"{form} --rdzv-conf {key}={value}").rendezvous != job(form).rendezvous


@pytest.mark.parametrize(
    ("conf", "node_timeout_s", "ignored"),
    [
        ("keep_alive_interval=30,heartbeat_timeout=20,keep_alive_max_attempt=4", 120, ("heartbeat_timeout",)),
        ("keep_alive_interval=2,is_host=t", 6, ()),
        ("read_timeout=60,keep_alive_max_attempt=2", 60, ()),
        ("close_timeout=300,store_type=tcp,ca_cert=/nowhere", 15, ("close_timeout", "store_type", "ca_cert")),
    ],
)
def test_keys_are_honoured_or_listed_for_a_warning(conf, node_timeout_s, ignored):
    spec = job(f"{FORMS['c10d']} --rdzv-conf {conf}")
    assert (spec.membership.node_timeout_s, spec.rendezvous.ignored_keys) == (node_timeout_s, ignored)


@pytest.mark.parametrize("conf", ["join_timeout=7,timeout=9", "timeout=9,join_timeout=7"])
def test_join_timeout_beats_timeout(conf):
    assert job(f"--rdzv-conf {conf}").membership.join_timeout_s == 7


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ("close_timout=3", "close_timout is not supported. Did you mean close_timeout?"),
        ("keep_alive_max_attempt=0", "keep_alive_max_attempt 0 should be a whole number from 1"),
        ("store_type=file", "store_type file is not supported"),
    ],
)
def test_a_bad_key_or_value_is_refused_by_name(conf, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        job(f"{FORMS['c10d']} --rdzv-conf {conf}")


def test_one_node_needs_no_file_store():
    assert (
        job("--rdzv-backend c10d --rdzv-endpoint /a/b --rdzv-conf store_type=file").rendezvous.backend
        == "alone"
    )


def test_a_spare_may_have_a_node_rank():
    assert [job(f"{FORMS[form]} --node-rank 5").rendezvous.node_rank for form in ("c10d", "etcd")] == [5, 5]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--nnodes 2", "--master-addr"),
        ("--nnodes 2 --master-addr localhost", None),
        (f"{FORMS['c10d']} --rdzv-endpoint [::1]:7", "--rdzv-endpoint"),
        (f"{FORMS['etcd']} --rdzv-endpoint localhost", "--local-addr"),
        (f"{FORMS['etcd']} --rdzv-endpoint localhost --local-addr 192.0.2.1", None),
    ],
)
def test_a_lead_on_loopback_names_the_flag_that_lets_others_join(flags, named):
    assert re.findall(r"--[\w-]+", job(flags).membership.waiting_hint) == [named] * bool(named)
