"""Turn a `Log` with histories into traces, and compare them."""

from dataclasses import replace

from ..protocol.events import shorten
from .comparison import compare
from .diagnosis import Diagnosis, Trace
from .log import Log
from .members import communicator_names


def diagnose_log(log: Log) -> Diagnosis:
    if log.ray_deduplicated:
        return Diagnosis(gaps=("Ray dropped lines that looked alike; run the job with RAY_DEDUP_LOGS=0",))
    traces = []
    for member, name in zip(log.members, communicator_names(log.members), strict=True):
        assert member.history is not None
        host, pid, device = member.header or (None, None, None)
        trace = Trace(
            host=host and shorten(host, 100),
            pid=pid,
            comm=member.comm,
            nranks=member.nranks,
            calls=member.history,
            rank=member.rank,
            communicator=name and shorten(name, 100),
            device=device,
            from_start=member.from_start,
            op_counts=member.history.op_counts,
            latest=member.history.latest,
        )
        traces.append(trace)
    diagnosis = compare(traces)
    problems = (shorten(source.problem, 300) for source in log.sources if source.problem)
    return replace(diagnosis, gaps=(*diagnosis.gaps, *problems))
