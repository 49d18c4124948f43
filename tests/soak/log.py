"""What has happened in a trial, in the order in which the driver learnt of it."""

from bisect import bisect_left
from collections import defaultdict

SOURCES = ("event", "mark", "note")  # of a daemon, of the script, of the driver


class Log(list):
    """Each entry has a name under one of SOURCES, its time `at`, and its place `seq`."""

    def __init__(self, entries=()):
        self._places = defaultdict(list)
        for entry in entries:
            self.append(entry)

    def append(self, entry):
        self._places[_name(entry)].append(len(self))
        super().append(entry | {"seq": len(self)})

    def find(self, since=0, **fields):
        """The entries from that place on. One field must name them. A tuple stands for any of its values."""
        wanted = {key: value if isinstance(value, tuple) else (value,) for key, value in fields.items()}
        source, names = _name(wanted)
        lists = (self._places[source, name] for name in names)
        found = (self[i] for i in sorted(i for each in lists for i in each[bisect_left(each, since) :]))
        return [entry for entry in found if all(entry.get(key) in wanted[key] for key in wanted)]


def _name(entry):
    return next((source, entry[source]) for source in SOURCES if source in entry)
