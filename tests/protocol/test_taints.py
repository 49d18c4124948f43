import random

from hpdaemon.protocol import verdict
from hpdaemon.protocol.rank import open_page
from hpdaemon.protocol.saved_state import Key
from hpdaemon.protocol.taints import Origin, Taint, is_suspect, with_inherited


def test_a_later_pass_does_not_clear_what_was_trained_from_suspect_state(tmp_path):
    Origin(2, Key(1, 29, 29), ()).record(tmp_path)
    Origin(3, Key(2, 10, 39), ("aic", "model")).record(tmp_path)
    Origin(4, Key(1, 19, 19), ("aic",)).record(tmp_path)
    assert Taint.all_in(tmp_path) == []
    Taint(1, 30, "aic").record(tmp_path)
    taints = Taint.all_in(tmp_path)
    suspect = [is_suspect(Key(restore_id, 1, 50), ["aic"], taints) for restore_id in (1, 2, 3, 4)]
    assert suspect == [False, True, True, False]
    for taint in taints:
        taint.record(tmp_path)
    assert Taint.all_in(tmp_path) == taints


def test_in_random_histories_exactly_the_descendants_of_suspect_state_are_suspect():
    for seed in range(300):
        draw = random.Random(seed)
        taint = Taint(draw.randint(1, 4), 30, "aic")
        saved, origins, corrupt = [], [], {}
        for restore_id in range(1, 9):
            key, verified = draw.choice(saved) if saved and draw.random() < 0.9 else (None, ())
            origins += [Origin(restore_id, key, verified)] if key else []
            for serial in (1, 2):
                checks = draw.choice([(), ("aic",), ("model",)])
                saved.append((new := Key(restore_id, serial, 0), checks))
                before = restore_id <= taint.restore_id
                corrupt[new] = "aic" not in checks if before else corrupt.get(key, False)
        taints = with_inherited([taint], draw.sample(origins, len(origins)))
        assert {key: is_suspect(key, checks, taints) for key, checks in saved} == corrupt, seed


def test_a_verdict_of_any_size_fits_the_page():
    result = {"check": "model", "verdict": "sdc", "culprits": [3], "step": 9, "reason": "it differs"}
    page = open_page(None)
    assert verdict.left_in(page) is None
    verdict.leave(page, result | {"evidence": {"layer": "a"}})
    assert verdict.left_in(page) == result | {"evidence": {"layer": "a"}}
    verdict.leave(page := open_page(None), result | {"evidence": {"layer": "a" * 5000}})
    assert verdict.left_in(page) == result
    verdict.leave(
        page := open_page(None), result | {"reason": "é" * 5000, "culprits": list(range(10**5, 2 * 10**5))}
    )
    assert verdict.summary_of(verdict.left_in(page)).startswith(
        "The model check found silent data corruption on rank 100000, 100001,"
    )
