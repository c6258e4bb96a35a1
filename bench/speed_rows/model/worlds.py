"""The projects that rows work in, and steps that change them."""

import fcntl
import hashlib
import inspect
import os
import shutil
import subprocess
import sys
import sysconfig
from functools import partial

from harness import WORK, git
from speed_rows.model.row import World

TEXT = "0123456789" * 300


def cached(make, scale):
    """A folder that `make` has filled. It is kept between runs, until this file changes."""
    digest = hashlib.sha256((inspect.getsource(sys.modules[__name__]) + sys.version).encode()).hexdigest()[:12]
    folder = WORK / "speed" / f"{make.__name__}-{scale}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.made", "a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if stamp.read() != digest:
            stamp.truncate(0)
            shutil.rmtree(folder, ignore_errors=True)
            make(folder, scale)
            stamp.write(digest)
    return folder


def _copy(source, target):
    subprocess.run(["cp", "-a", source, target], check=True)


def _append(path, line):
    with open(path, "a") as file:
        file.write(line)


def standard_library(tree, scale):
    """Python's, which has about 2,300 files. A larger project has further copies in subfolders."""
    ignored = shutil.ignore_patterns("site-packages", "__pycache__", "config-*", "lib-dynload")
    for target in (tree, *(tree / f"copy{number}" for number in range(1, scale))):
        shutil.copytree(sysconfig.get_path("stdlib"), target, ignore=ignored)
    if not (tree / "test/test_os.py").exists():  # without its tests, it has under a third of the files
        sys.exit("This Python comes without its tests, so the project would be too small. Use pyenv's Python.")


def small_modules(folder, scale):
    for number in range(2000 * scale):
        if not number % 20:
            (inner := folder / f"package{number // 200}/lib{number // 20}").mkdir(parents=True)
        (inner / f"module{number}.js").write_text(f"// {number}\n" * 50)


def repository(folder, scale):
    """50 commits of three files each on the branch `work`, which is tagged `start`, and a bare remote that has them.

    Three more files are changed, and one is staged.
    """
    standard_library(tree := folder / "tree", scale)
    git(tree, "init", "-qb", "work")
    git(tree, "add", ".")
    files = sorted(tree.glob("*.py"))
    for number in range(50 * scale):
        git(tree, "commit", "-qam", f"Change {number}")
        for offset in range(3):
            _append(files[(3 * number + offset) % len(files)], f"# change {number}\n")
    _append(tree / "json/tool.py", "# staged\n")
    git(tree, "add", "json/tool.py")
    git(tree, "tag", "start")
    git(folder, "clone", "-q", "--bare", "--no-local", "tree", "remote.git")


def _files(side, tree):
    _copy(cached(standard_library, side.scale), tree)
    (tree / "small.txt").write_text(TEXT * side.scale)
    (tree / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + os.urandom(100_000 * side.scale))
    (tree / "wide").mkdir()
    for number in range(200 * side.scale):
        (tree / f"wide/file{number}.txt").touch()


def _repository(side, tree, scale=None):
    _copy(f"{cached(repository, scale or side.scale)}/.", side.root)
    (side.root / "trees").mkdir()
    git(tree, "remote", "add", "origin", side.root / "remote.git")
    git(tree, "fetch", "-q", "origin")
    git(tree, "status")  # the copy has new inodes, so the index is out of date


def _node_modules(side, tree):
    for number in range(100_000):
        if not number % 20:
            (inner := tree / f"node_modules/package{number // 200}/lib{number // 20}").mkdir(parents=True)
        (inner / f"module{number}.js").touch()


def _one_file(side, tree):
    tree.mkdir()
    (tree / "small.txt").write_text(TEXT * side.scale)


FILES = World(_files)
REPOSITORY = World(_repository)
ONE_FILE = World(_one_file)
# These have one size, which their rows' names give.
REPOSITORY_OF_20000 = World(partial(_repository, scale=9), sizes=["usual"])
NODE_MODULES_OF_100000 = World(_node_modules, sizes=["usual"])


def edit(name):
    return lambda side: _append(side.tree / name, f"# edit {side.number}\n")


def write(name, text):
    return lambda side: (side.tree / side.fill(name)).write_text(side.fill(text))


def add_modules(name):
    """A folder of 2,000 small files at the usual size."""
    return lambda side: _copy(cached(small_modules, side.scale), side.tree / side.fill(name))
