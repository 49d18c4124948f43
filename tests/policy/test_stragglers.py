import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpdaemon.policy.stragglers import StragglerDetector, sample
from hpdaemon.protocol.progress import TIMED_STEPS

seeds = st.integers(0, 2**32)


def detector(size, windows, work_s, queued_s=lambda rank: 0.0):
    """The events of a synchronous job in which `work_s(rank, window)` is a step's own work."""
    judge, events = StragglerDetector(size), []
    for window in range(windows):
        steps = [[work_s(rank, window) for rank in range(size)] for _ in range(TIMED_STEPS)]
        for rank in range(size):
            own = sample([(max(step), max(step) - step[rank]) for step in steps], queued_s(rank))
            if event := judge.add(window, {rank: own}):
                events.append(event)
    return events


@settings(max_examples=30)
@given(seed=seeds, size=st.integers(2, 16))
def test_a_rank_that_is_30_percent_slower_is_named_once_within_50_steps(seed, size):
    noise = random.Random(seed)
    slow = noise.randrange(size)

    (event,) = detector(size, 100, lambda rank, _: noise.uniform(0.098, 0.102) * (1.3 if rank == slow else 1))

    assert event["culprits"] == [slow]
    assert event["step"] <= 50
    assert event["evidence"]["throughput_lost"] == pytest.approx(0.3 / 1.3, abs=0.04)


@settings(max_examples=30)
@given(seed=seeds, size=st.integers(2, 16), spread=st.floats(0, 0.8))
def test_a_balanced_job_names_nobody_however_uneven_its_batches(seed, size, spread):
    noise = random.Random(seed)
    assert detector(size, 150, lambda *_: 0.1 * noise.lognormvariate(0, spread)) == []


def test_a_slow_rank_among_uneven_batches_is_named_in_the_long_run():
    noise = random.Random(0)
    events = detector(4, 200, lambda rank, _: noise.uniform(0.05, 0.15) * (1.5 if rank == 2 else 1))
    assert [event["culprits"] for event in events] == [[2]]


def test_a_short_slow_spell_or_a_short_lack_of_a_cpu_is_passed_over():
    assert detector(4, 20, lambda rank, window: 0.2 if (rank, window // 2) == (1, 3) else 0.1) == []
    assert detector(4, 20, lambda rank, _: 0.1 + 0.05 * (rank == 1), lambda rank: 0.05 * (rank == 1)) == []


def test_a_rank_is_named_again_only_after_it_has_kept_up_for_long():
    def spells(gap):
        return detector(
            2, gap + 20, lambda rank, window: 1.5 if rank and not 10 <= window < 10 + gap else 1.0
        )

    assert (len(spells(20)), len(spells(100))) == (1, 2)
