"""A new user's first day where a dev container puts things. `scripts/machine` adds Btrfs, NFS and Linux 6.1."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir

import pytest

from machines import first_day
from support import OLD_BWRAP, as_ordinary_user, bwrap_that

HOME_ON_OVERLAYFS = "mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work,userxattr none home"
VOLUMES = "mount --bind volume $PROJECT/deps && mount --bind cache $PROJECT/lib/cache"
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
    for folder in ("lower", "upper", "work", "home", "temporary"):
        (tmp_path / folder).mkdir()
    made = tmp_path / project.replace("home", "lower")  # as if it came with the container's image
    made.mkdir()
    with chdir(made):
        first_day.make_project()
    shutil.copytree(made / "deps", tmp_path / "volume")
    shutil.copytree(made / "lib/cache", tmp_path / "cache")
    env = os.environ | bwrap_that(tmp_path, OLD_BWRAP)
    env |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "temporary"), "PROJECT": project}
    view = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", "/tmp", "/tmp", "--dev-bind", str(tmp_path), str(tmp_path)]
    view += ["--bind" if has_disk else "--ro-bind", str(tmp_path / "temporary"), "/var/tmp"]
    command = [sys.executable, first_day.__file__, str(tmp_path / project)]
    script = " && ".join([*mounts, shlex.join([*view, *as_ordinary_user(tmp_path), *command])])
    namespace = ["unshare", "-m" if os.geteuid() == 0 else "-Urm"]

    done = subprocess.run([*namespace, "sh", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert why_copied in done.stdout if why_copied else "get a copy" not in done.stdout
    assert bool(list(tmp_path.glob("temporary/.*/layers"))) == (has_disk and HOME_ON_OVERLAYFS in mounts)
