"""A new user's first day where a dev container puts things. `scripts/machine` adds Btrfs, NFS and Linux 6.1."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support import OLD_BWRAP, as_ordinary_user, bwrap_that

HOME_ON_OVERLAYFS = "mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work,userxattr none home"
VOLUMES = "mount --bind volume $PROJECT/deps && mount -t tmpfs -o mode=777 none $PROJECT/lib/cache"
SETUPS = {
    # the mounts, the project, whether a temporary folder is on a disk, and what `doctor` says about a copy
    "the home on overlayfs": ([HOME_ON_OVERLAYFS], "project", True, None),
    "volumes in the project": ([VOLUMES], "project", True, "is a mount inside it"),
    "all on overlayfs": ([HOME_ON_OVERLAYFS], "home/project", False, "with its layer on overlay"),
    "all on overlayfs, with volumes": ([HOME_ON_OVERLAYFS, VOLUMES], "home/project", False, "is a mount inside it"),
}


@pytest.mark.parametrize("name", SETUPS)
def test_the_first_day(tmp_path, name):
    mounts, project, has_disk, why_copied = SETUPS[name]
    for folder in ("lower", "work", "home", "volume", "temporary"):
        (tmp_path / folder).mkdir()
    for folder in ("deps", "lib/cache"):
        (tmp_path / project.replace("home", "upper") / folder).mkdir(parents=True)
    (tmp_path / "upper").mkdir(exist_ok=True)
    env = os.environ | bwrap_that(tmp_path, OLD_BWRAP)
    env |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "temporary"), "PROJECT": project}
    view = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", "/tmp", "/tmp", "--dev-bind", str(tmp_path), str(tmp_path)]
    view += ["--bind" if has_disk else "--ro-bind", str(tmp_path / "temporary"), "/var/tmp"]
    first_day = [sys.executable, str(Path(__file__).with_name("first_day.py")), str(tmp_path / project)]
    script = " && ".join([*mounts, shlex.join([*view, *as_ordinary_user(tmp_path), *first_day])])
    namespace = ["unshare", "-m" if os.geteuid() == 0 else "-Urm"]

    done = subprocess.run([*namespace, "sh", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert why_copied in done.stdout if why_copied else "get a copy" not in done.stdout
    assert bool(list(tmp_path.glob("temporary/.*/layers"))) == (has_disk and HOME_ON_OVERLAYFS in mounts)
