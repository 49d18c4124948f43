import contextlib

import pytest

from tests.daemons import Daemons


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Shorter than pytest's own: multiprocessing binds sockets under TMPDIR, and 107 bytes is their limit."""
    return tmp_path_factory.mktemp("test")


@pytest.fixture
def daemons(tmp_path):
    with contextlib.closing(Daemons(tmp_path)) as started:
        yield started
