"""Every change of a job's phase. The lead changes phase only through this table."""

from enum import Enum, auto

from ..protocol.cluster import Phase


class Trigger(Enum):
    NODES_READY = auto()  # enough of them, and no reason to wait for more
    JOIN_TIMEOUT = auto()  # too few for too long
    FAULT = auto()  # a rank failed, or a check found a hang or corruption
    NODE_LOST = auto()
    REQUEST = auto()  # to restart, or to let a node leave
    GROWTH = auto()  # spares allow a larger job
    SUCCESS = auto()  # every rank exited with code 0
    RESTART = auto()  # the generation is over, and another may follow
    NO_RESTART = auto()  # its fault ends the job
    DEPARTURE = auto()  # the job was told to end, or cannot go on without a node that leaves


TRANSITIONS = {
    (Phase.WAIT, Trigger.NODES_READY): Phase.RUN,
    (Phase.WAIT, Trigger.JOIN_TIMEOUT): Phase.FINISH,
    (Phase.WAIT, Trigger.DEPARTURE): Phase.FINISH,
    (Phase.WAIT, Trigger.RESTART): Phase.WAIT,  # a new lead concludes its predecessor's last generation
    (Phase.RUN, Trigger.FAULT): Phase.STOP,
    (Phase.RUN, Trigger.NODE_LOST): Phase.STOP,
    (Phase.RUN, Trigger.REQUEST): Phase.STOP,
    (Phase.RUN, Trigger.GROWTH): Phase.STOP,
    (Phase.RUN, Trigger.SUCCESS): Phase.FINISH,
    # STOP ends once every node has reaped its ranks or is lost.
    (Phase.STOP, Trigger.SUCCESS): Phase.FINISH,
    (Phase.STOP, Trigger.RESTART): Phase.WAIT,
    (Phase.STOP, Trigger.NO_RESTART): Phase.FINISH,
}


class IllegalTransition(Exception):
    """A bug in the lead."""


def next_phase(phase: Phase, trigger: Trigger) -> Phase:
    if (phase, trigger) not in TRANSITIONS:
        raise IllegalTransition(f"{trigger.name} cannot happen in phase {phase.name}")
    return TRANSITIONS[phase, trigger]
