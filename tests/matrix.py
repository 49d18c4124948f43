"""Run the tests on other Pythons and releases of torch. What follows `--` goes to pytest.

Each row gets an environment under `.venv-matrix`, which is kept for the next run.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import uv

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / ".venv-matrix"


class Build(NamedTuple):
    source: str  # "system": on PATH or from pyenv. "conda": from conda-forge
    python: str
    torch: str  # a release on PyPI, or "conda:RELEASE" for conda-forge's CPU build

    def __str__(self):
        return f"{self.source}-{self.python}-torch-{self.torch.replace(':', '-')}"


class Row(NamedTuple):
    daemon: Build
    job: Build | None = None  # through PYTHON_EXEC; it runs only the core scenarios


ROWS = {
    "3.10": Row(Build("conda", "3.11", "conda:2.13.0"), job=Build("conda", "3.10", "conda:2.9.1")),
    "3.12": Row(Build("system", "3.12", "2.16.0")),
    "3.13": Row(Build("system", "3.13", "2.9.0")),
    "3.14": Row(Build("conda", "3.14", "2.16.0")),
    "3.15": Row(Build("conda", "3.15", "2.15.0")),
}
CORE_SCENARIOS = (
    "supervision",
    "warm_start",
    "hangs",
    "nccl_stand_ins",
    "state",
    "store",
    "stress_rounds",
    "doctor",
    "reload",
)
CORE = ["tests/compat", *(f"tests/scenarios/test_{name}.py" for name in CORE_SCENARIOS)]


def run(*command):
    subprocess.run(command, check=True, cwd=ROOT)


def system_python(version):
    root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = max(root.glob(f"versions/{version}.*/bin/python"), default=shutil.which(f"python{version}"))
    return found or sys.exit(f"Python {version} is neither on PATH nor in pyenv.")


def install(build, *, tests):
    """Returns the environment's interpreter."""
    prefix = FOLDER / str(build)
    python = prefix / "bin" / "python"
    from_conda, _, release = build.torch.rpartition(":")
    if build.source == "system" and not python.exists():
        run(system_python(build.python), "-m", "venv", "--without-pip", prefix)
    elif not python.exists():
        packages = [f"python={build.python}", *([f"pytorch={release}=cpu*"] if from_conda else [])]
        micromamba = shutil.which("micromamba") or sys.exit(f"{build} needs micromamba on PATH.")
        run(
            micromamba,
            "create",
            "--quiet",
            "--yes",
            "--prefix",
            prefix,
            "--channel",
            "conda-forge",
            *packages,
        )
    pins = FOLDER / "constraints.txt"
    lines = (ROOT / "constraints.txt").read_text().splitlines(keepends=True)
    pins.write_text("".join(line for line in lines if not line.startswith("torch==")))
    wanted = ["--constraint", pins, "--editable", ".[test]"] if tests else ["--editable", "."]
    run(uv.find_uv_bin(), "pip", "install", "--quiet", "--python", python, f"torch=={release}", *wanted)
    return python


def passes(row, core, more):
    environment = dict(os.environ)
    if row.job:
        environment["TEST_PYTHON_EXEC"] = str(install(row.job, tests=False))
    command = [install(row.daemon, tests=True), "-m", "pytest", "--numprocesses=auto", "--maxprocesses=8"]
    chosen = any(word.startswith("tests") for word in more)
    command += ["--dist=worksteal", *(CORE if (core or row.job) and not chosen else []), *more]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def main():
    words = [*sys.argv[1:], "--"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--core", action="store_true", help="only the core scenarios")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    arguments = parser.parse_args(words[: words.index("--")])
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(ROWS)}")
    FOLDER.mkdir(exist_ok=True)
    results = {}
    for row in map(ROWS.get, arguments.rows or ROWS):
        title = f"{row.daemon}, with jobs on {row.job}" if row.job else str(row.daemon)
        print(f"== {title}", flush=True)
        results[title] = passes(row, arguments.core, words[words.index("--") + 1 : -1])
    for title, passed in results.items():
        print(f"{'passed' if passed else 'FAILED'}  {title}")
    sys.exit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    main()
