import asyncio
import json
from types import SimpleNamespace

import pytest

from hpdaemon import health, settings
from hpdaemon.daemon.hardware import Hardware
from hpdaemon.daemon.node import Node
from hpdaemon.daemon.watchers import hang_notes, losses, stragglers, taints
from hpdaemon.daemon.watchers.base import Watcher
from hpdaemon.daemon.watchers.group import Watchers, note_of
from hpdaemon.keeper.interface import Keeper
from hpdaemon.protocol.cluster import Note
from hpdaemon.protocol.progress import Progress
from hpdaemon.protocol.rank_status import RankStatus
from tests.brokers import until


@pytest.fixture
async def node(tmp_path, monkeypatch):
    node = Node(
        settings.load({"HPD_STATE_DIR": str(tmp_path), "HPD_HEALTH_INTERVAL": "10ms"}), "run", Keeper()
    )
    node.told = []
    monkeypatch.setattr(
        node, "emit", lambda name, *_, **fields: node.told.append((name, fields.get("summary")))
    )
    return node


@pytest.mark.parametrize(
    ("topic", "body"),
    [
        (hang_notes.PROGRESS, Progress(1.5, group_timeout_s=30.0)),
        (hang_notes.ANSWER, hang_notes.Answer("q", hang_notes.NodeStatus([RankStatus(3)], Progress(1.0)))),
        (hang_notes.ANSWER, hang_notes.Answer("q", Progress(2.0))),
        (hang_notes.ANSWER, hang_notes.Answer("q", "packed")),
        (losses.NON_FINITE, losses.NonFiniteLoss(4, 1, "loss", "NaN")),
        (taints.TAINT, taints.Corruption("aic", None)),
        (stragglers.WORK, [(2, [(0, 0.1, 0.2, 0.3, 0.0, 0.0)])]),
    ],
)
async def test_a_note_arrives_with_its_type_and_only_from_the_side_that_is_listened_to(node, topic, body):
    watcher, heard = Watcher(SimpleNamespace(node=node)), []
    watcher.from_nodes(topic, lambda *arguments: heard.append(arguments))
    sent = note_of(topic, 0, body)
    for sender in ("n1", None):
        Watchers([watcher]).on_note(Note(sent.topic, 0, json.loads(json.dumps(sent.body))), sender)
    assert (heard, type(heard[0][0]), node.told) == ([(body, "n1")], type(body), [])


async def test_a_watchers_failure_is_reported_once_and_the_others_go_on(node):
    class Broken(Watcher):
        def environment(self, place):
            raise KeyError("oops")

    class Sound(Watcher):
        def environment(self, place):
            return {"A": "1"}

    watchers = Watchers([kind(SimpleNamespace(node=node)) for kind in (Broken, Sound)])
    assert [await watchers.environment(None) for _ in range(2)] == [{"A": "1"}] * 2
    assert node.told == [
        ("internal_error", "hpdaemon's Broken failed with KeyError('oops'). Training goes on.")
    ]


async def test_a_failure_of_the_health_readings_is_reported(node, monkeypatch):
    async def watch(*_, **__):
        raise ValueError("a bad reading")

    monkeypatch.setattr(health, "watch", watch)
    task = asyncio.create_task(Hardware(node, lambda: None, None).watch())
    await until(lambda: node.told)
    task.cancel()
    assert node.told[0][0] == "internal_error"
    assert "a bad reading" in node.told[0][1]


async def test_a_quarantine_that_cannot_be_saved_holds_until_it_is_released(node, tmp_path):
    tmp_path.rmdir()
    node.quarantine("A bad fan.")
    await node.quarantine_saved()
    await node.reread_quarantine()
    assert ([name for name, _ in node.told], node.quarantined) == (
        ["node_quarantined", "state_not_saved"],
        "A bad fan.",
    )
    await node.release("Mended.")
    assert node.quarantined is None
