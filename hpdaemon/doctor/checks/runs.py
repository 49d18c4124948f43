"""Helpers with which the checks find events in the jobs' runs."""

from collections.abc import Mapping, Sequence

from ...protocol.events import Event
from ..jobs import Run
from ..plan import Machine
from ..rows import Result

Runs = Mapping[str, Run]

REPORT = "Report it as a bug, with the output of `hpdaemon doctor --json`."
SLOW = "If the machine is only slow or busy, raise --timeout."


class NoEvidence(Exception):
    """The events that a check needs are missing."""

    def __init__(self, result: Result) -> None:
        self.result = result


def require_run(runs: Runs, name: str) -> Run:
    if name not in runs:
        raise NoEvidence(Result("untried", "The first job could not train."))
    return runs[name]


def require_events(run: Run, what: str, event: str, **fields: object) -> list[Event]:
    """The matching events. With none, the row is `untried` if the job failed, and `fail` otherwise."""
    if events := run.events(event, **fields):
        return events
    if run.exit_code == 0:
        fix = f"See the job's output, and whether a feature is off. If neither shows a cause: {REPORT}"
        raise NoEvidence(Result("fail", f"The {run.name} job finished without {what}.", fix, job=run.name))
    raise NoEvidence(Result("untried", f"The {run.name} job did not get to {what}.", job=run.name))


def all_events(runs: Runs, event: str) -> list[Event]:
    return [found for run in runs.values() for found in run.events(event)]


def from_every_rank(machine: Machine, events: Sequence[Event]) -> bool:
    return {event.get("rank") for event in events} == set(range(machine.ranks))


def describe_exit(run: Run) -> str:
    if run.exit_code is None:
        return f"had not ended after {run.seconds:.0f} s, and was stopped."
    if faults := run.events("node_quarantined"):  # only in doctor's scratch state folder
        return f"was ended by a device fault: {faults[0]['reason']}"
    summaries = [event.get("summary") for event in run.events("incident")] or run.output
    return f"exited with {run.exit_code}" + (f": {summaries[-1]}" if summaries else ".")
