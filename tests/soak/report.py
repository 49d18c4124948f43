"""What the soak prints: the counts, and a failed trial's timeline."""

from collections import Counter
from itertools import pairwise

from tests.soak.log import SOURCES

_ROUTINE = ("first_step", "job_started", "link_unauthenticated", "evidence_kept", "state_copied")
_COMMON = {*SOURCES, "at", "seq", "ts", "v", "level", "job", "run", "node", "pid", "position"}


def timeline(record):
    """Without the routine: of the steps, only those at which rank 0's weights turn wrong or right."""
    lines, clean = [], True
    for entry in record.log:
        if entry.get("mark") == "step" and entry["rank"] == 0 and record.is_clean(entry) != clean:
            clean = not clean
            entry = entry | {"weights": "clean" if clean else "WRONG"}
        elif entry.get("mark") in ("step", "round", "born", "restoring", "restored"):
            continue
        if entry.get("event") in _ROUTINE or entry.get("verdict") == "pass":
            continue
        if entry.get("event") in ("state_restored", "state_empty") and entry.get("rank"):
            continue
        name = entry.get("event") or entry.get("mark") or entry["note"].upper()
        fields = " ".join(f"{k}={v}" for k, v in entry.items() if k not in _COMMON and v is not None)
        if "summary" in entry:
            fields = f"g{entry['generation']} {entry.get('cause', '')} {entry['summary']}"
        lines.append(
            f"{entry['at'] - record.log[0]['at']:7.2f} {entry.get('node', '--')} {name} {fields[:260]}"
        )
    return lines


class Totals:
    def __init__(self):
        self.faults = 0
        self.failed = []
        self._pairs = set()
        self._counts = {
            name: Counter()
            for name in ("kind", "phase", "at a time", "backend", "incidents", "runs of the job", "trials")
        }

    def add(self, record, violations):
        plan, faults, counts = record.plan, record.faults, self._counts
        together = Counter(fault["episode"] for fault in faults)
        self.faults += len(faults)
        self.failed += [plan.seed] * bool(violations)
        counts["kind"].update(fault["kind"] for fault in faults)
        counts["phase"].update(fault["phase"] for fault in faults)
        counts["at a time"].update(("alone", "in a pair")[together[fault["episode"]] - 1] for fault in faults)
        pairs = (pair for pair in pairwise(faults) if pair[0]["episode"] == pair[1]["episode"])
        self._pairs |= {(first["kind"], second["kind"]) for first, second in pairs}
        counts["backend"][f"{plan.backend}/{plan.mode}"] += len(faults)
        counts["incidents"].update(event["cause"] for event in record.log.find(event="incident"))
        endings = [max(ended["codes"].values(), default=0) for ended in record.log.find(note="ended")]
        counts["runs of the job"].update(f"exit {code}" for code in endings)
        how = "clean weights at once" if len(endings) == 1 else "clean weights when run again"
        counts["trials"]["violation" if violations else how] += 1

    def __str__(self):
        lines = [f"{self.faults} faults delivered. Seeds with a violation: {sorted(self.failed) or 'none'}"]
        for name, counts in self._counts.items():
            lines.append(f"  {name}: " + ", ".join(f"{key} {count}" for key, count in sorted(counts.items())))
        return "\n".join([*lines, f"  different pairs of kinds: {len(self._pairs)}"])
