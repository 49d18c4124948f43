import os

import pytest

from hpdaemon.protocol.saved_state import SETUP_VARIABLE
from tests.snapshots.trainer import end_process


@pytest.fixture(autouse=True)
def events(rank_events):
    yield rank_events
    end_process()
    os.environ.pop(SETUP_VARIABLE, None)
