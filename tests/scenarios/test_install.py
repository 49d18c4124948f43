"""deploy/install.sh under a real systemd: installs, upgrades and rollbacks."""

import os
import shutil
import zipfile

import pytest

from tests.container import BASE, CHECKOUT, PROGRAM, PYTHON, SITE_PACKAGES, WHEELS, booted

NODE, AGGREGATOR = "hpdaemon", "hpdaemon-aggregator"
INSTALL = f"{CHECKOUT}/deploy/install.sh"
COMMAND = "/usr/local/bin/hpdaemon"
UNIT = "/etc/systemd/system/hpdaemon.service"


@pytest.fixture
def machine(tmp_path):
    with booted(tmp_path) as container:
        yield container


def version(machine):
    return machine.run("hpdaemon", "--version", user=NODE).stdout.split()[1]


def present_release(machine):
    return os.readlink(machine.path(COMMAND)).removesuffix("/bin/hpdaemon")


def releases(machine):
    """The versions of the releases that are on disk."""
    return sorted(each.name.partition("-")[0] for each in machine.path(f"{BASE}/releases").iterdir())


def files(machine, *folders):
    """Each file's path, inode and time of change. In the base, the releases are left out."""
    skip = ["-path", f"{BASE}/releases", "-prune", "-o", "-path", f"{BASE}/previous", "-prune", "-o"]
    return set(
        machine.run("find", *folders, *skip, "!", "-type", "d", "-printf", "%p %i %C@\\n").stdout.splitlines()
    )


def publish(machine, name, number):
    """Offer pip a package with one module, whose VERSION is `number`."""
    info = f"{name}-{number}.dist-info"
    with zipfile.ZipFile(machine.path(f"{WHEELS}/{name}-{number}-py3-none-any.whl"), "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {number}\n")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


def require(machine, build, requirement):
    machine.edit(f"{build}/pyproject.toml", r"^dependencies = \[", f'dependencies = ["{requirement}",')


def imported(machine, venv, name):
    """The VERSION of a published package, as the unit's user gets it in that environment."""
    code = f"import {name}; print({name}.VERSION)"
    return int(machine.run(f"{venv}/bin/python", "-c", code, user=NODE).stdout)


def program(machine, name):
    """A command for --program that passes for the real one and prints its own name as its version."""
    machine.write(path := f"/srv/{name}/hpdaemon", f"#!/bin/sh\necho hpdaemon {name}\n")
    machine.path(path).chmod(0o755)
    return path


def test_a_first_install_puts_dependencies_in_the_base_and_an_upgrade_leaves_the_base_alone(machine):
    # Every environment gets the tests' packages, as if pip had fetched them, but brings its own pip.
    machine.run("sh", "-c", "rm -rf /opt/packages/*/pip /opt/packages/*/pip-* /opt/packages/*/hpdaemon-*")
    hook = "import glob, sys\nsys.path += glob.glob('/opt/packages/*')\n"
    machine.write(f"/opt/python/{SITE_PACKAGES}/../sitecustomize.py", hook)
    publish(machine, "dependency", 1)
    require(machine, first := machine.build("1"), "dependency")
    said = machine.run(f"{first}/deploy/install.sh", "--python", PYTHON, "node").stdout
    assert said.endswith("systemctl enable --now hpdaemon\n")
    old = present_release(machine)
    assert version(machine) == "1"
    assert machine.path(f"{BASE}/{SITE_PACKAGES}/dependency.py").exists()
    assert not machine.path(f"{BASE}/{SITE_PACKAGES}/hpdaemon").exists()
    installed = {each.name for each in machine.path(f"{old}/{SITE_PACKAGES}").iterdir()}
    assert installed == {"base.pth", "hpdaemon", "hpdaemon-1.dist-info"}

    before = files(machine, BASE, old)
    publish(machine, "dependency", 2)
    require(machine, second := machine.build("2"), "dependency>=2")
    machine.run(f"{second}/deploy/install.sh", "node")
    assert version(machine) == "2"
    assert [imported(machine, venv, "dependency") for venv in (old, present_release(machine))] == [1, 2]
    assert files(machine, BASE, old) == before


def test_an_install_by_the_older_script_is_kept_as_it_is_and_can_be_rolled_back_to(machine):
    machine.make_base()
    machine.path(f"{BASE}/releases").rmdir()
    publish(machine, "users_own", 7)
    build = machine.build("1")
    machine.run(f"{BASE}/bin/pip", "install", build, "users_own")
    machine.run(INSTALL, "--program", f"{BASE}/bin/hpdaemon", "node")
    machine.run("systemctl", "start", NODE)
    before, daemon, unit = files(machine, BASE), machine.pids_of(NODE), machine.path(UNIT).read_text()

    # Other code under the same version, as between two commits.
    machine.edit(f"{build}/hpdaemon/cli/__init__.py", "hpdaemon {__version__}", "hpdaemon changed")
    machine.edit(f"{build}/systemd/hpdaemon.service", "^Description=.*", "Description=changed")
    machine.run(f"{build}/deploy/install.sh", "node")
    assert (version(machine), machine.show(NODE, "Description")) == ("changed", "changed")
    release = present_release(machine)
    assert imported(machine, release, "users_own") == 7

    # The same build again touches neither the release nor what a rollback returns to.
    unchanged = files(machine, release, COMMAND)
    machine.run("touch", f"{build}/hpdaemon/__init__.py")
    machine.run(f"{build}/deploy/install.sh", "node")
    assert files(machine, release, COMMAND) == unchanged

    machine.run(INSTALL, "--rollback")
    assert (version(machine), machine.path(UNIT).read_text()) == ("1", unit)
    assert machine.show(NODE, "Description") != "changed"
    machine.run(INSTALL, "--rollback")
    assert (version(machine), machine.show(NODE, "Description")) == ("changed", "changed")
    assert (files(machine, BASE), machine.pids_of(NODE)) == (before, daemon)


def test_a_failed_or_killed_install_leaves_the_present_release_and_the_next_one_succeeds(machine):
    def state():
        return files(machine, COMMAND, "/etc/systemd/system", f"{BASE}/previous/")

    for name in ("earlier", "present"):
        machine.run(INSTALL, "--program", program(machine, name), "node")
    machine.make_base()
    before = state()

    require(machine, build := machine.build("1"), "dependency")
    script = f"{build}/deploy/install.sh"
    done = machine.run(script, "node", check=False)
    assert (done.returncode, "pip install failed" in done.stderr) == (2, True), done.stderr
    assert (state(), releases(machine)) == (before, [])

    # Its release is filled, and then the script dies with no chance to clean up.
    publish(machine, "dependency", 1)
    machine.write(sync := "/usr/local/bin/sync", "#!/bin/sh\nkill -KILL $PPID\n")
    machine.path(sync).chmod(0o755)
    assert machine.run(script, "node", check=False).returncode
    machine.path(sync).unlink()
    assert (state(), releases(machine)) == (before, ["1"])
    (unfinished,) = machine.path(f"{BASE}/releases").iterdir()
    shutil.rmtree(unfinished / SITE_PACKAGES / "hpdaemon/daemon")
    machine.run(script, "node")
    assert version(machine) == "1"

    before, broken = state(), machine.build("2")
    machine.write(f"{broken}/hpdaemon/cli/serve.py", "import is_not_there\n")
    done = machine.run(f"{broken}/deploy/install.sh", "node", check=False)
    assert (done.returncode, "is_not_there" in done.stderr) == (2, True), done.stderr
    assert (state(), releases(machine)) == (before, ["1"])


def test_an_old_release_is_removed_only_once_no_process_uses_it(machine):
    machine.install_build("1")
    machine.run("systemctl", "start", NODE)
    for name in ("exe", "maps", "unused"):
        machine.run("install", "-D", "/usr/bin/sleep", f"{BASE}/releases/{name}-0/file")
        machine.run("ln", "-s", f"{BASE}/releases/{name}-0/file", f"/srv/{name}")
    mapper = "import mmap, os, signal; kept = mmap.mmap(os.open('/srv/maps', os.O_RDWR), 0)\n"
    mapper += "open('/srv/mapped', 'w'); signal.pause()"
    machine.run("systemd-run", "--unit", "maps", PYTHON, "-c", mapper)
    machine.run("systemd-run", "--unit", "exe", "--service-type", "exec", "/srv/exe", "infinity")
    machine.wait_for(machine.path("/srv/mapped").exists, "the file to be mapped")

    for name in ("a", "b"):
        machine.run(INSTALL, "--program", program(machine, name), "node")
    assert releases(machine) == ["1", "exe", "maps"]
    machine.run("systemctl", "stop", NODE, "exe", "maps")
    machine.run(INSTALL, "--rollback")
    assert (version(machine), releases(machine)) == ("a", [])


def test_a_command_that_is_not_a_link_is_rolled_back_to_but_a_broken_one_is_not(machine):
    machine.run("cp", program(machine, "file"), COMMAND)
    machine.run(INSTALL, "--program", "hpdaemon", "node")
    machine.run(INSTALL, "--program", linked := program(machine, "linked"), "node")
    machine.run(INSTALL, "--program", linked, "aggregator")
    machine.run(INSTALL, "--rollback")
    assert version(machine) == "file"
    assert machine.show(AGGREGATOR, "LoadState") == "loaded"

    machine.path(linked).unlink()
    done = machine.run(INSTALL, "--rollback", check=False)
    assert (done.returncode, "cannot run" in done.stderr, version(machine)) == (2, True, "file")


def test_reload_is_advised_only_if_the_unit_could_reload_when_it_started_and_still_can(machine):
    def advice(*arguments):
        lines = machine.run(*arguments).stdout.splitlines()
        assert lines[-2].endswith("systemctl restart hpdaemon-aggregator")
        return lines[-1].rpartition(": ")[2]

    install = {}
    for number, (name, line) in enumerate({"old": "", "new": "ExecReload=true"}.items()):
        build = machine.build(str(number))
        for unit in (NODE, AGGREGATOR):
            machine.write(f"{build}/systemd/{unit}.service", f"[Service]\nExecStart=sleep infinity\n{line}\n")
        install[name] = [f"{build}/deploy/install.sh", "--program", program(machine, name), "node"]
    machine.run(*install["old"], "aggregator")
    machine.run("systemctl", "start", NODE, AGGREGATOR)
    assert [advice(*install["new"]) for _ in range(2)] == ["systemctl restart hpdaemon"] * 2
    assert machine.show(AGGREGATOR, "CanReload") == "yes"  # its unit changes with the command that it shares
    machine.run("systemctl", "restart", NODE)
    assert advice(*install["new"]) == "systemctl reload hpdaemon"
    assert advice(INSTALL, "--rollback") == "systemctl restart hpdaemon"
    assert advice(INSTALL, "--rollback") == "systemctl reload hpdaemon"


def test_installing_again_keeps_settings_and_the_running_daemon_and_systemd_finds_no_fault(machine):
    def installed():
        places = ["/etc/hpdaemon", "/etc/systemd/system", "/etc/passwd", "/etc/group", "/usr/local/bin"]
        return machine.run("tar", "--create", "--sort=name", "--mtime=@0", *places).stdout

    machine.run(INSTALL, "--program", PROGRAM, "node", "aggregator")
    assert machine.pids_of(NODE) == set()
    machine.write("/etc/hpdaemon/node.env", "HPD_NODE=mine\n")
    machine.run("systemctl", "start", NODE)
    before, daemon = installed(), machine.pids_of(NODE)
    machine.run(INSTALL, "--program", "hpdaemon", "node", "aggregator")
    assert (installed(), machine.pids_of(NODE)) == (before, daemon)
    for unit, exposure in ((NODE, 40), (AGGREGATOR, 20)):
        machine.run("systemd-analyze", "verify", "--recursive-errors=no", f"{unit}.service")
        machine.run("systemd-analyze", "security", f"--threshold={exposure}", f"{unit}.service")


def test_the_install_script_names_what_is_wrong_and_installs_no_unit(machine):
    machine.run("sh", "-c", f"chmod 700 /root && ln -s {PROGRAM} {PYTHON} /root")
    for user, words, message in [
        (None, "", "node, aggregator, or both"),
        (None, "nodes", "nodes is not node"),
        (None, "--rollback", "no earlier release"),
        (None, "--rollback node", "takes no other argument"),
        ("daemon", "node", "run it as root"),
        (None, "--python python2.0 node", "There is no python2.0"),
        (None, "--python /root/python node", "hpdaemon cannot run /root/python"),
        (None, "--program /root/hpdaemon node", "hpdaemon cannot run /root/hpdaemon"),
    ]:
        done = machine.run(INSTALL, *words.split(), user=user, check=False)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    second = machine.run("flock", "/run/hpdaemon-install/lock", INSTALL, "node", check=False)
    assert (second.returncode, "Another install.sh is running" in second.stderr) == (2, True)
    assert list(machine.path("/etc/systemd/system").iterdir()) == []
