import fcntl
import os
import subprocess
import sys

import pytest

from stockade.monitor.locks import liveness

HOLDER = """
import os, sys
from stockade.monitor.locks import liveness
liveness.hold(os.open(sys.argv[1], os.O_RDONLY))
print("held", flush=True)
sys.stdin.read()
"""


@pytest.fixture(params=["file", "folder"])
def target(request, tmp_path):
    path = tmp_path / "used"
    if request.param == "file":
        return path, path.touch, liveness.claim_file
    return path, path.mkdir, liveness.claim_folder


def test_it_can_be_claimed_only_once_its_holder_is_killed(target):
    path, make, claim = target
    make()
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(BlockingIOError), claim(str(path)):
            pass
        holder.kill()
    with claim(str(path)), pytest.raises(BlockingIOError), claim(str(path)):
        pass


@pytest.mark.parametrize("is_made_again", [False, True])
def test_what_goes_just_before_the_lock_is_not_claimed(target, monkeypatch, is_made_again):
    path, make, claim = target
    make()
    flock = fcntl.flock

    def late_flock(fd, operation):
        os.rename(path, path.with_name("gone"))
        if is_made_again:
            make()
        flock(fd, operation)

    monkeypatch.setattr(fcntl, "flock", late_flock)
    with pytest.raises(FileNotFoundError), claim(str(path)):
        pass
