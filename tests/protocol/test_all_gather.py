"""Threads stand for ranks, each with its own connection to a real store."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from hpdaemon.protocol.all_gather import Incomplete, all_gather, all_have_left


@pytest.fixture
def store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def come(store, rank, name="a", size=3, **options):
    """The values of all, or whether this rank was late."""
    try:
        return all_gather(
            store, name, {"of": rank}, lambda v: list(v.items()), rank=rank, size=size, **options
        )
    except Incomplete as error:
        return "late" if error.late else "gave up"


def test_all_get_the_values_in_the_order_of_the_ranks_and_no_key_is_left(store):
    before = store.num_keys()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda rank: come(store.clone(), rank, timeout_s=60), (10, 2, 7)))
    assert results == [[[rank, {"of": rank}] for rank in (2, 7, 10)]] * 3
    assert store.num_keys() == before


@pytest.mark.parametrize("ends", [{"timeout_s": 0.0}, {"timeout_s": 600, "give_up": lambda: True}])
def test_once_one_has_given_up_the_others_neither_wait_nor_go_on(store, ends):
    assert come(store, 0, **ends) == "gave up"
    assert (come(store, 1, timeout_s=600), all_have_left(store, "a")) == ("late", False)
    assert (come(store, 2, timeout_s=600), all_have_left(store, "a")) == ("late", True)


def test_with_a_timeout_close_to_the_others_arrival_all_have_the_same_outcome(store):
    def rounds(rank):
        own = store.clone()
        return [isinstance(come(own, rank, str(n), timeout_s=n % 4 * 3e-4), list) for n in range(200)]

    with ThreadPoolExecutor(3) as pool:
        first, second, third = pool.map(rounds, range(3))
    assert first == second == third
