"""What a logged call means: NCCL's names and numbers, and their counterparts in nccl-tests."""

from typing import NamedTuple

TESTS = {
    "AllReduce": "all_reduce_perf",
    "Broadcast": "broadcast_perf",
    "Reduce": "reduce_perf",
    "SendRecv": "sendrecv_perf",
    "AllGather": "all_gather_perf",
    "ReduceScatter": "reduce_scatter_perf",
    "Gather": "gather_perf",
    "Scatter": "scatter_perf",
    "AllToAll": "alltoall_perf",
}
# The log gives one rank's share of these, and the tests take the whole buffer.
SHARDED = frozenset({"AllGather", "ReduceScatter", "Gather", "Scatter", "AllToAll"})
ROOTED = frozenset({"Broadcast", "Reduce", "Gather", "Scatter"})
REDUCING = frozenset({"AllReduce", "Reduce", "ReduceScatter"})
PAIRED = frozenset({"Send", "Recv"})
ONE_SIDED = frozenset({"PutSignal", "Signal", "WaitSignal"})

# In the order of ncclDataType_t and ncclRedOp_t.
TYPE_SIZES = {
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "uint64": 8,
    "half": 2,
    "float": 4,
    "double": 8,
    "bfloat16": 2,
    "f8e4m3": 1,
    "f8e5m2": 1,
}
_TYPES = tuple(TYPE_SIZES)
_REDUCTIONS = ("sum", "prod", "max", "min", "avg")
RCCL_TYPES = {"f8e4m3": "fp8_e4m3", "f8e5m2": "fp8_e5m2"}

MAX_RANKS = 2**24
_MAX_COUNT = 2**48

_SPELLINGS = (
    {op: op for op in (*TESTS, *PAIRED, *ONE_SIDED) if op != "SendRecv"}
    | {name + form: "AllToAll" for name in ("AllToAll", "AlltoAll") for form in ("", "Pivot", "Gda")}
    | {name + form: "AllToAllv" for name in ("AllToAllv", "AlltoAllv") for form in ("", "Gda")}
)
OPS = {prefix + name: op for prefix in ("", "mscclFunc", "mscclpp_nccl") for name, op in _SPELLINGS.items()}


class Call(NamedTuple):
    """One call, as far as the ranks must agree on it. For Send and Recv, `root` is the peer."""

    op: str
    elements: int
    datatype: str
    reduction: str = "sum"
    root: int = 0

    def __str__(self) -> str:
        text = f"{self.op} count={self.elements} datatype={self.datatype}"
        if self.op in REDUCING:
            text += f" op={self.reduction}"
        if self.op in ROOTED or self.op in PAIRED:
            text += f" {'root' if self.op in ROOTED else 'peer'}={self.root}"
        return text


# Marks a lost or unreadable record in a rank's history. Later calls have no known position.
LOST = Call("lost", 0, "int8")


def decode(name: str, arguments: str) -> Call | None:
    """The call that `count N datatype D op O root R` stands for, or None if NCCL has no such call."""
    count, datatype, reduction, root = map(int, arguments.split()[1::2])
    op = OPS.get(name)
    if op is None or datatype >= len(_TYPES) or count >= _MAX_COUNT or root >= MAX_RANKS:
        return None
    # Past the built-in reductions, the number is a handle that differs on every rank.
    reduction_name = _REDUCTIONS[reduction] if reduction < len(_REDUCTIONS) else "mulsum"
    return Call(op, count, _TYPES[datatype], reduction_name, root)


def why_no_command(call: Call) -> str | None:
    if call.op not in TESTS and call.op not in PAIRED:
        return f"no test replays {call.op}"
    if call.elements == 0:
        return "0 elements"  # `-b 0` never ends
    return None
