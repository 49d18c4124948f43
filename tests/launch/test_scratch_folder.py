import errno
import os
import shutil

import pytest

from hpdaemon.launch import scratch_folder


@pytest.fixture
def folder():
    made, problem = scratch_folder.usable(None, 2)
    assert problem is None
    yield made
    shutil.rmtree(made, ignore_errors=True)


def full(monkeypatch, where):
    def allocate(descriptor, offset, size):
        if where in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", allocate)


def test_a_folder_that_was_removed_is_made_again_for_its_owner_alone(folder):
    os.rmdir(folder)
    assert scratch_folder.usable(folder, 2) == (folder, None)
    assert (os.stat(folder).st_mode & 0o777, os.listdir(folder)) == (0o700, [])


def test_a_folder_with_no_room_moves_with_its_links(folder, monkeypatch):
    os.symlink("/proc/1/fd/9", f"{folder}/slot")
    full(monkeypatch, os.path.dirname(folder))
    moved, problem = scratch_folder.usable(folder, 2)
    try:
        assert (problem.errno, problem.filename) == (errno.ENOSPC, os.path.dirname(folder))
        assert (os.readlink(f"{moved}/slot"), os.path.exists(folder)) == ("/proc/1/fd/9", False)
    finally:
        shutil.rmtree(moved)


def test_with_no_room_anywhere_the_first_place_is_named_and_kept(folder, monkeypatch):
    full(monkeypatch, "/")
    with pytest.raises(OSError, match=os.path.dirname(folder)):
        scratch_folder.usable(folder, 2)
    assert os.path.isdir(folder)
