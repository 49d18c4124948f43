"""Tell a fault of the script, which any node would have had, from a fault of one rank or node."""

import re
import signal
import zlib
from collections.abc import Sequence
from dataclasses import replace

from ..errors import exit_status
from ..protocol.cluster import Certainty, Fault

# Ranks reach the same error at different times, so the first to fail waits this long for the others.
ALIKE_WAIT_S = 2.0
# Imports from a shared file system are much slower on some nodes than on others.
LOAD_ERROR_WAIT_S = 5.0

_LOAD_ERRORS = {"SyntaxError", "IndentationError", "TabError", "ImportError", "ModuleNotFoundError"}
# No state of a node causes these.
_NAME_ERRORS = {"NameError", "UnboundLocalError"}
_TYPOS = _LOAD_ERRORS | _NAME_ERRORS | {"AttributeError", "TypeError"}
# A rank that left no report ends so after an error of its own, and after a peer's failure too.
_UNEXPLAINED = "unexplained"
# Other signals come from outside the rank.
_OWN_SIGNALS = (signal.SIGSEGV, signal.SIGILL, signal.SIGFPE)
_NODE_TROUBLE = re.compile(
    r"\bECC\b|\bXid\b|NVLink|\b[Dd]river\b|No \w+ GPUs are available|busy or unavailable|launch failure"
    r"|CUDA unknown error|Input/output error"
)


def signature(code: int | None, own_code: int | None, errors: Sequence[str]) -> str:
    """The kind of a rank's failure and a detail, the same for ranks that failed alike. It may be empty."""
    if errors:
        kind, _, message = errors[0].partition(":")
        if kind.endswith("MemoryError"):  # it lists whatever held memory
            message = ""
        elif kind == "ImportError" or kind not in _LOAD_ERRORS:
            message = re.sub(r"\w+", _without_number, message)
        return f"{kind[:100]} {zlib.crc32(message[:500].encode(errors='replace')):08x}"
    if own_code:
        return f"exit {own_code}"
    status = exit_status(code or 0)
    if status in (1, 128 + signal.SIGABRT):
        return f"{_UNEXPLAINED} {status}"
    return f"exit {status}" if 0 < status <= 128 or status - 128 in _OWN_SIGNALS else ""


def _without_number(word: re.Match[str]) -> str:
    """Ranks, pids, addresses and most host names hold a digit."""
    return "0" if any(map(str.isdigit, word[0])) else word[0]


def _kind(fault: Fault) -> str:
    return fault.signature.partition(" ")[0]


def is_load_error(fault: Fault) -> bool:
    """Whether it is a syntax or import error."""
    return _kind(fault) in _LOAD_ERRORS


def is_refused_state(fault: Fault) -> bool:
    """Whether `State.restore` refused the saved state, even if the script has wrapped that error."""
    text = f"{fault.evidence.get('error', '')}\n{fault.evidence.get('traceback', '')}"
    return re.search(r"^([\w.]+\.)?RefusedStateError: ", text, re.MULTILINE) is not None


def is_script_fault(fault: Fault) -> bool:
    """Whether `attribute` has cleared the nodes of it."""
    return bool(fault.evidence.get("script_fault"))


def alike_wait_s(fault: Fault, *, stepped: bool) -> float:
    """How long the other ranks get to fail alike. After a step, only a typo is worth a slower restart."""
    if not fault.signature or (stepped and _kind(fault) not in _TYPOS):
        return 0.0
    return LOAD_ERROR_WAIT_S if is_load_error(fault) else ALIKE_WAIT_S


def attribute(first: Fault, faults: Sequence[Fault], nodes: int, world_size: int, *, stepped: bool) -> Fault:
    """The root cause `first`, marked if it is the script's fault, with no culprit if ranks failed alike.

    `faults` has one for each node that failed. A rank that we stopped, or that lost its peers, might have
    failed alike a moment later, so most ranks are enough if none failed in another way.
    """
    cleared = replace(first, evidence=first.evidence | {"script_fault": True})
    if is_refused_state(first):
        return replace(cleared, culprits=())
    own = [fault for fault in faults if fault.certainty is not Certainty.SECONDARY]
    if not first.signature or any(fault.signature != first.signature for fault in own):
        return first
    if nodes == 1 and _NODE_TROUBLE.search(first.evidence.get("error", "")):
        return first
    kind, count = _kind(first), sum(fault.alike for fault in own)
    most = 2 * count > world_size and 2 * len(own) > nodes
    if kind == _UNEXPLAINED:
        return cleared if most and count > 1 and not stepped else first
    if most and (count > 1 or is_load_error(first)):
        who = "Every rank" if count == world_size else f"{count} of {world_size} ranks"
        what = re.sub(r"^Rank \d+ ", "", first.summary)
        what = what if count == world_size else re.sub("^was ", "were ", what)
        summary = f"{who} {what} The fault is in the script or its input, so no node is blamed."
        return replace(
            first, culprits=(), summary=summary, evidence=cleared.evidence | {"ranks_alike": count}
        )
    if kind in _NAME_ERRORS or (nodes == 1 and kind in _TYPOS) or (most and "error" in first.evidence):
        return cleared
    return first
