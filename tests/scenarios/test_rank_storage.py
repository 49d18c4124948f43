"""What ranks do when a mount hangs, or a folder is full, read-only or cleaned.

Each job has a mount namespace of its own, so nothing here touches the machine's folders.
"""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.daemons import SCRIPTS, Daemons
from tests.support import HPDAEMON, lacking, program, wait_for

SCRIPT = SCRIPTS / "resumes.py"
TWO = ["--standalone", "--nproc-per-node", "2"]
MOUNT_FUSE = """
import ctypes, sys
options = f"fd={sys.argv[2]},rootmode=40000,user_id=0,group_id=0".encode()
sys.exit(ctypes.CDLL(None).mount(b"hung", sys.argv[1].encode(), b"fuse", 0, options))
"""
HARMS = {
    "full": "cat /dev/zero > {0}/filler; true",
    "out of inodes": "for n in $(seq 600); do touch {0}/$n; done; true",
    "read-only": "mount --bind -o ro {0} {0}",
    "cleaned": "find {0} -mindepth 1 -delete",
}


@pytest.fixture(autouse=True)
def may_mount():
    if subprocess.run([program("unshare"), "--mount", "true"], capture_output=True).returncode:
        lacking("this user cannot make a mount namespace")


def start(daemons, *words, **variables):
    """A job with a small /dev/shm of its own."""
    mount = 'mount -t tmpfs -o size=4m,nr_inodes=500 tmpfs /dev/shm && exec "$@"'
    return daemons.start(["unshare", "--mount", "sh", "-c", mount, "-", *words], **variables)


def inside(job, *command, **options):
    assert os.readlink(f"/proc/{job.pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt")
    enter = [program("nsenter"), "--mount", "--target", str(job.pid)]
    subprocess.run([*enter, *map(str, command)], check=True, capture_output=True, **options)


def paused(daemons, name):
    path = daemons.folder / name
    return int(wait_for(lambda: path.exists() and path.read_text(), name, 120))


def final(job):
    return wait_for(lambda: [line for line in job.stdout.splitlines() if "final" in line], "the end", 120)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with contextlib.closing(Daemons(tmp_path_factory.mktemp("undisturbed"))) as daemons:
        return final(daemons.run(*TWO, SCRIPT).succeeds())


def test_while_the_folder_hangs_a_restart_resumes_from_memory_and_the_ranks_end(daemons, undisturbed):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        lacking("this user cannot open /dev/fuse")
    (folder := daemons.folder / "copies").mkdir()
    variables = {"HPD_SNAPSHOT_DIR": folder, "HPD_SNAPSHOT_INTERVAL": "1ms", "MISHAPS": "pause:1:4"}
    # The kernel may keep a thread of the killed rank waiting behind the other rank's call on the mount.
    variables["MISHAPS"] += " kill:1:8"
    job = start(daemons, *HPDAEMON, "run", *TWO, "--max-restarts", "1", str(SCRIPT), **variables)
    paused(daemons, "pause:1:4")
    with open("/dev/fuse", "r+b", buffering=0) as fuse:  # never served; closing it ends all waits
        inside(job, sys.executable, "-c", MOUNT_FUSE, folder, fuse.fileno(), pass_fds=[fuse.fileno()])
        (daemons.folder / "go").touch()
        restored = job.event("state_restored", generation=1)
        assert (restored["source"], restored["step"] in (6, 7)) == ("memory", True)
        assert final(job) == undisturbed
        wait_for(lambda: len(job.events("rank_exited", generation=1, exit_code=0)) == 2, "the ranks to exit")
        summary = job.events("state_not_copied", generation=1, rank=0)[0]["summary"]
        assert (str(folder) in summary, "has not answered" in summary) == (True, True)
        assert len(job.events("incident")) == 1


@pytest.mark.parametrize(
    ("harm", "cause"),
    [("full", "No space left"), ("read-only", "Read-only file system"), ("cleaned", "No such file")],
)
def test_trouble_with_dev_shm_under_running_ranks_is_named_and_fails_nobody(
    daemons, undisturbed, harm, cause
):
    job = start(daemons, *HPDAEMON, "run", *TWO, str(SCRIPT), MISHAPS="pause:1:1")
    paused(daemons, "pause:1:1")
    inside(job, "sh", "-c", HARMS[harm].format("/dev/shm"))
    (daemons.folder / "go").touch()
    assert final(job.succeeds()) == undisturbed
    summary = job.events("snapshot_skipped")[0]["summary"]
    assert ("/dev/shm" in summary, cause in summary) == (True, True)
    assert job.events("incident") == job.events("internal_error") == []


@pytest.mark.parametrize("harm", HARMS)
def test_trouble_with_dev_shm_before_a_restore_is_named_and_copies_are_still_written(
    daemons, undisturbed, harm
):
    script = daemons.script(f"""
        import os, pathlib, runpy, time
        pathlib.Path("waits-" + os.environ["RANK"]).write_text(str(os.getpid()))
        while not os.path.exists("go"):
            time.sleep(0.02)
        runpy.run_path({str(SCRIPT)!r})
    """)
    job = start(daemons, *HPDAEMON, "run", *TWO, script, HPD_SNAPSHOT_DIR="copies", HPD_SNAPSHOT_INTERVAL=0)
    for rank in range(2):
        paused(daemons, f"waits-{rank}")
    inside(job, "sh", "-c", HARMS[harm].format("/dev/shm"))
    (daemons.folder / "go").touch()
    assert final(job.succeeds()) == undisturbed
    # On the terminal, since a rank that cannot reach its daemon's socket prints its events.
    assert any("state_unprotected" in line and "/dev/shm" in line for line in job.stderr.splitlines())
    assert len(list(daemons.folder.glob("copies/*/step-00000012-*"))) == 1
    assert job.events("incident") == job.events("internal_error") == []
