"""Inject faults into real jobs, and judge how they end. See docs/soak.md."""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.soak import judge, machine, report, weights
from tests.soak import plan as plans
from tests.soak.log import Log

ROOT = Path(__file__).parents[2]
PROGRAMS = ("etcd", "ip", "mosquitto", "nft", "nsenter", "setpriv", "unshare")


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="deliver at least this many")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial; the others count on")
    parser.add_argument("--jobs", type=int, default=3 * os.cpu_count(), help="trials side by side")
    parser.add_argument("--episodes", type=int, default=20, help="in each trial, before its shutdown")
    parser.add_argument("--trial", type=int, nargs="+", metavar="SEED", help="run only these, and keep them")
    options = parser.parse_args()
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        parser.error(f"install {', '.join(missing)}")
    if os.geteuid() != 0 or not Path("/dev/fuse").exists():
        parser.error("the soak needs root and /dev/fuse, for its own networks and mounts")
    return options


def start(plan, folder):
    folder.mkdir()
    command = [sys.executable, "-m", "tests.soak.trial", plan.seed, len(plan.episodes) - 1, folder]
    with (folder / "driver.out").open("w") as out:
        command = ["setpriv", "--pdeathsig", "KILL", *machine.UNSHARE, *map(str, command)]
        return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, stdout=out, stderr=out)


def read(plan, folder, clean):
    log = folder / "log.jsonl"
    entries = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    output = {path.name: path.read_text(errors="replace") for path in folder.glob("*.out")}
    digests = clean.digests(max((each["step"] for each in entries if "digest" in each), default=0))
    ends = sum(each.get("note") == "ended" for each in entries)
    copies = [weights.on_disk(folder / f"kept/snapshots-{index}") for index in range(ends)]
    return judge.Record(plan, Log(entries), digests, copies, output)


def conclude(plan, folder, code, clean, options):
    record = read(plan, folder, clean)
    violations = judge.violations(record)
    if code:
        violations.append(f"driver: it exited with {code}: {record.output['driver.out'][-2000:]}")
    print(f"seed {plan.seed}: {len(record.faults)} faults, {len(violations)} violations", flush=True)
    if not violations and not options.trial:
        shutil.rmtree(folder)
        return record, violations
    lines = [str(plan), *report.timeline(record), *(f"VIOLATION {text}" for text in violations)]
    again = f"python -m tests.soak --trial {plan.seed} --episodes {options.episodes}"
    text = "\n".join([*lines, f"Kept in {folder}. To run it again: {again}\n"])
    (folder / "report.txt").write_text(text)
    print(text, flush=True)
    return record, violations


def main():
    options = parse()
    root = Path(tempfile.mkdtemp(prefix="soak-"))
    clean = weights.CleanRun(root)
    seeds = iter(options.trial or itertools.count(options.seed))
    totals, running = report.Totals(), {}

    def is_more_needed():
        planned = sum(len(episode) for plan in running.values() for episode in plan.episodes)
        return options.trial or totals.faults + planned < options.faults

    while True:
        while len(running) < options.jobs and is_more_needed() and (seed := next(seeds, None)) is not None:
            plan = plans.make(seed, options.episodes)
            running[start(plan, root / str(seed))] = plan
        if not running:
            break
        time.sleep(0.2)
        for process in [process for process in running if process.poll() is not None]:
            plan = running.pop(process)
            record, violations = conclude(plan, root / str(plan.seed), process.returncode, clean, options)
            totals.add(record, violations)
            if not record.faults:  # nothing works, and the count would never be reached
                seeds = iter(())
    print(totals)
    if not totals.failed and not options.trial:
        shutil.rmtree(root)
    return int(bool(totals.failed) or (not options.trial and totals.faults < options.faults))


sys.exit(main())
