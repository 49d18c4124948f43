"""A machine to install on: a real systemd as PID 1 of private namespaces, with no network but loopback."""

import contextlib
import os
import re
import shutil
import site
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from tests.support import lacking, program, wait_for

CHECKOUT = "/opt/checkout"
PYTHON = "/opt/venv/bin/python"
PROGRAM = "/opt/venv/bin/hpdaemon"
BASE = "/opt/hpdaemon"
WHEELS = "/srv/wheels"

_PYTHON_NAME = "python{}.{}".format(*sys.version_info)
SITE_PACKAGES = f"lib/{_PYTHON_NAME}/site-packages"
# pip reads no-build-isolation inverted: false makes it build with the hatchling that is installed.
_PIP_CONF = f"[global]\nno-index = true\nfind-links = {WHEELS}\nno-build-isolation = false\n"
_NAMESPACES = ["--cgroup", "--ipc", "--mount", "--net", "--pid", "--uts"]
_SHELL = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"}


class Container:
    def __init__(self, pid):
        self._pid = pid

    def path(self, inside):
        return Path(f"/proc/{self._pid}/root{inside}")

    def write(self, inside, content):
        (path := self.path(inside)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)

    def run(self, *words, user=None, check=True):
        """A command as from a login shell, which has no HPD_* variable."""
        login = ["setpriv", "--reuid", user, "--regid", user, "--init-groups", "--reset-env"] if user else []
        command = ["nsenter", "--target", str(self._pid), *_NAMESPACES, *login, *map(str, words)]
        done = subprocess.run(command, env=_SHELL, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0 or not check, f"{words}:\n{done.stdout}{done.stderr}\n{self.journal()}"
        return done

    def show(self, unit, name):
        return self.run("systemctl", "show", "--value", "--property", name, unit).stdout.strip()

    def journal(self, *selection):
        return self.run("journalctl", "--output", "cat", "--all", *selection, check=False).stdout

    def wait_for(self, condition, what):
        return wait_for(condition, lambda: f"{what}:\n{self.journal()[-6000:]}", timeout=90)

    def pids_of(self, user):
        """Of the processes that live, zombies aside."""
        rows = map(str.split, self.run("ps", "-o", "pid=,stat=", "-u", user, check=False).stdout.splitlines())
        return {int(pid) for pid, state in rows if not state.startswith("Z")}

    def build(self, version):
        """Copy the checkout with another `__version__`, and return the copy's folder."""
        folder = f"/srv/build-{version}"
        for part in ("hpdaemon", "deploy", "systemd"):
            source, copy = self.path(f"{CHECKOUT}/{part}"), self.path(f"{folder}/{part}")
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
        self.run("cp", f"{CHECKOUT}/pyproject.toml", f"{CHECKOUT}/README.md", folder)
        self.edit(f"{folder}/hpdaemon/__init__.py", r"^__version__ = .*", f'__version__ = "{version}"')
        return folder

    def edit(self, inside, pattern, replacement):
        text, count = re.subn(pattern, replacement, self.path(inside).read_text(), flags=re.MULTILINE)
        assert count, f"{pattern} is not in {inside}"
        self.write(inside, text)

    def make_base(self):
        """Make install.sh's base environment from the tests' packages, since pip has no network."""
        self.run(PYTHON, "-m", "venv", "--without-pip", BASE)
        packages = sorted(f"/opt/packages/{each.name}" for each in self.path("/opt/packages").iterdir())
        self.write(f"{BASE}/{SITE_PACKAGES}/tests.pth", "\n".join(packages))
        self.write(f"{BASE}/bin/pip", f'#!/bin/sh\nexec {BASE}/bin/python -m pip "$@"\n')
        self.path(f"{BASE}/bin/pip").chmod(0o755)
        self.path(f"{BASE}/releases").mkdir()

    def install_build(self, version, *roles):
        """Install a copy of the checkout that has this `__version__` as a release, with its install.sh."""
        if not self.path(f"{BASE}/bin").exists():
            self.make_base()
        return self.run(f"{self.build(version)}/deploy/install.sh", *(roles or ["node"]))


@contextlib.contextmanager
def booted(folder):
    """It has this checkout at CHECKOUT, and the tests' Python and packages as PYTHON and PROGRAM."""
    if os.geteuid() != 0:
        lacking("a private systemd needs root")
    for name in ("systemctl", "unshare", "nsenter", "setpriv", "ps", "useradd"):
        program(name)
    # Not where they are outside, which may be a home that an unprivileged unit cannot enter.
    packages = {
        f"/opt/packages/{n}": path for n, path in enumerate(filter(os.path.isdir, site.getsitepackages()))
    }
    mounts = {"/opt/python": sys.base_prefix, CHECKOUT: Path(__file__).parents[1]} | packages
    with _cgroup() as cgroup, _systemd(folder, cgroup, mounts) as container:
        container.write("/etc/ld.so.conf.d/python.conf", "/opt/python/lib\n")
        container.run("ldconfig")
        container.write("/etc/pip.conf", _PIP_CONF)
        container.path(WHEELS).mkdir()
        container.run(f"/opt/python/bin/{_PYTHON_NAME}", "-m", "venv", "--without-pip", "/opt/venv")
        container.write(f"/opt/venv/{SITE_PACKAGES}/tests.pth", "\n".join([CHECKOUT, *packages]))
        container.write(PROGRAM, f"#!{PYTHON}\nfrom hpdaemon.cli import main\nraise SystemExit(main())\n")
        container.path(PROGRAM).chmod(0o755)
        yield container


@contextlib.contextmanager
def _cgroup():
    roots = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "cgroup2"]
    if not roots:
        lacking("a private systemd needs cgroup v2")
    ours = Path("/proc/self/cgroup").read_text().partition("0::")[2].partition("\n")[0]
    cgroup = Path(roots[0] + ours, f"hpdaemon-test-{uuid.uuid4().hex[:8]}")
    try:
        cgroup.mkdir()
    except OSError as error:
        lacking(f"a private systemd needs a cgroup of its own: {error}")
    try:
        yield cgroup
    finally:
        wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "the container to end")
        for inner, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(inner)


@contextlib.contextmanager
def _systemd(folder, cgroup, mounts):
    (root := folder / "root").mkdir()
    command = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', cgroup]
    command += ["setpriv", "--pdeathsig", "KILL", "unshare", *_NAMESPACES, "--kill-child"]
    command += ["bash", Path(__file__).with_name("boot-container.sh"), root, cgroup]
    command += [f"{outside}:{inside}" for inside, outside in mounts.items()]
    with (log := folder / "boot.log").open("wb") as file:
        unshare = subprocess.Popen(command, env=_SHELL, stdin=subprocess.DEVNULL, stdout=file, stderr=file)

    def up():
        if unshare.poll() is not None:
            lacking(f"a private systemd cannot start here: {log.read_text()}")
        for child in psutil.Process(unshare.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.name() == "systemd":
                    container = Container(child.pid)
                    active = container.run("systemctl", "is-active", "multi-user.target", check=False)
                    return container if active.returncode == 0 else None
        return None

    try:
        yield wait_for(up, lambda: f"systemd to start: {log.read_text()}")
    finally:
        unshare.kill()
        unshare.wait()
