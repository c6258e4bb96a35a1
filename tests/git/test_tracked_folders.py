"""`git_status` has git skip the folders that hold only tracked files. Its answer must stay that of plain git."""

import mmap
import os
import random
import shutil
import time
from contextlib import suppress

import pytest

from repos import Repo
from stockade.git.job import Config, Job, Layout, Setup
from stockade.git.worker import tracked_folders as module
from stockade.git.worker.runner import GitRunner
from stockade.git.worker.scratch import Scratch
from stockade.git.worker.tracked_folders import TrackedFolders, tracked_folders
from stockade.guards.setup import GuardSetup
from stockade.guards.stamp import SETTLED_NS, stamp
from stockade.history.steps import HistorySetup
from stockade_policy.model import Limits

TICK_SECONDS = 0.02  # more than a tick of the kernel's clock
FOLDERS = ("a", "a/b", "a/b/c", "d", "d/e", "*", "[ad]", "back\\", "#", "!", "space ", "line\na", "caf\udce9")
NAMES = ("one", "two", "b", "e", "out.o")


class Reader:
    """Gives git the patterns before it starts. The server starts git first, so there they may come too late."""

    def __init__(self, repo):
        self.repo, self.scratch, self.folders = repo, Scratch(is_kept=True), TrackedFolders(str(repo.path))

    def runner(self):
        setup = Setup(GuardSetup(None, b"", shutil.which("git"), ""), HistorySetup("", (), None), Limits(), (), {}, b"")
        git_dir = str(self.repo.path / ".git")
        runner = GitRunner(setup, Job(), Layout(str(self.repo.path), git_dir, git_dir), Config())
        runner.scratch = self.scratch
        return runner

    def check(self, settled=True):
        """Compare the status with plain git's, and return the patterns."""
        time.sleep(TICK_SECONDS * settled)
        with self.runner() as runner:
            runner.run("version")  # fills the scratch folder
            self.folders.follow_index(runner, stamp(str(self.repo.path / ".git/index")))
            self.scratch.also_ignore(patterns := self.folders.patterns())
            ours = runner.run("status", "--porcelain")
        assert ours.decode().removesuffix("\n") == self.repo.git("--no-optional-locks", "status", "--porcelain")
        return patterns.splitlines()


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "SETTLED_NS", int(TICK_SECONDS * 1e9))
    repo = Repo(tmp_path / "repo")
    repo.write({f"{folder}/one": "one\n" for folder in FOLDERS})
    repo.git("add", ".")
    repo.git("commit", "-qm", "Folders")
    reader = Reader(repo)
    assert {b"/a/", b"/d/", rb"/\*/"} <= set(reader.check())
    yield reader
    reader.scratch.remove()


def test_only_the_way_to_a_new_file_is_listed(reader):
    reader.repo.write({"a/b/new": ""})
    patterns = reader.check()
    assert b"/a/b/c/" in patterns and b"/d/" in patterns and b"/a/" not in patterns
    reader.repo.git("add", "a")
    assert b"/a/" in reader.check()


def test_a_folder_that_has_just_changed_is_left_to_git(reader, monkeypatch):
    monkeypatch.setattr(module, "SETTLED_NS", 3600 * 10**9)
    assert not reader.check()


def test_a_file_that_leaves_the_index_is_seen(reader):
    reader.repo.git("rm", "-q", "--cached", "a/b/c/one")
    reader.repo.git("commit", "-qm", "Untrack")
    assert b"/a/" not in reader.check()


def test_a_folder_whose_time_was_set_back_is_seen(reader):
    before = (folder := reader.repo.path / "d/e").stat()
    (folder / "new").touch()
    os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert b"/d/" not in reader.check()


def test_writes_that_raise_no_event_in_the_folder_are_seen(reader, tmp_path):
    os.utime(reader.repo.path / "d/one", (1, 1))  # git tells times apart only to the second
    reader.repo.git("update-index", "--refresh")
    os.link(reader.repo.path / "a/one", tmp_path / "other name")
    (tmp_path / "other name").write_text("through a link\n")
    with open(reader.repo.path / "d/one", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:3] = b"ONE"
        assert {b"/a/", b"/d/"} <= set(reader.check())
        assert reader.repo.git("diff", "--name-only") == "a/one\nd/one"


def test_the_repositorys_own_exclude_file_still_counts(reader):
    reader.repo.write({"one.o": "", "two.tmp": ""})
    for rule in ("*.o", "*.tmp\n"):
        reader.repo.write({".git/info/exclude": rule})
        assert b"/a/" in reader.check()
    assert os.path.islink(f"{reader.scratch.path}/info/exclude")


def test_the_patterns_do_not_reach_into_a_submodule(reader):
    inner = Repo(reader.repo.path / "inner")
    reader.repo.git("add", "inner")
    reader.repo.git("commit", "-qm", "Submodule")
    inner.write({"a/new": ""})
    assert b"/a/" in reader.check()


def random_change(repo, chance):
    folder, other = (repo.path / chance.choice(FOLDERS) for _ in range(2))
    path = folder / chance.choice(NAMES)
    relative = str(path.relative_to(repo.path))
    rules = chance.choice([repo.path / ".gitignore", folder / ".gitignore", repo.path / ".git/info/exclude"])
    changes = [
        lambda: repo.write({relative: str(chance.random())}),
        lambda: repo.write({f"{relative}/inner": ""}),
        lambda: path.mkdir(parents=True),
        lambda: path.unlink(),
        lambda: (path.unlink(), repo.write({f"{relative}/inner": ""})),
        lambda: (shutil.rmtree(folder), folder.symlink_to(other)),
        lambda: (shutil.rmtree(folder), folder.touch()),
        lambda: folder.rename(other / "moved"),
        lambda: (folder.rename(repo.path / "swap"), other.rename(folder), (repo.path / "swap").rename(other)),
        lambda: rules.write_text(chance.choice(["*.o", "b/", "!*/", "*\n!one", ""])),
        lambda: repo.git("update-index", "--force-remove", folder / "one", check=False, errors="replace"),
        lambda: repo.git("rm", "-rqf", "--cached", f":(literal){folder}", check=False, errors="replace"),
        lambda: repo.git("update-index", chance.choice(["--split-index", "--no-split-index"])),
        lambda: repo.git("reset", "-q", chance.choice(["--mixed", "--hard"]), "HEAD~", check=False, errors="replace"),
        *[lambda: (repo.git("add", "-A"), repo.git("commit", "-qm", "All", check=False))] * 3,
    ]
    with suppress(OSError):
        chance.choice(changes)()


@pytest.mark.parametrize("seed", range(4))
def test_the_status_is_gits_after_any_changes(reader, seed):
    chance = random.Random(seed)
    skipped = 0
    for _ in range(50):
        random_change(reader.repo, chance)
        skipped += len(reader.check(settled=chance.random() < 0.8))
    assert skipped > 20


@pytest.mark.parametrize("setting", ["core.ignorecase", "core.sparsecheckout"])
def test_git_lists_every_folder_where_names_need_not_match_the_index(reader, monkeypatch, setting):
    monkeypatch.setattr(module, "MIN_INDEX_BYTES", 0)
    with reader.runner() as runner:
        assert tracked_folders(runner)
        runner.use_settings([(setting, "true")])
        assert not tracked_folders(runner)


def test_git_lists_every_folder_on_a_network_file_system(reader, monkeypatch):
    monkeypatch.setattr(module, "MIN_INDEX_BYTES", 0)
    monkeypatch.setattr(module, "file_system_type", lambda _: 0x6969)  # NFS
    with reader.runner() as runner:
        assert not tracked_folders(runner)


def test_a_large_project_through_the_server(repo):
    repo.write({f"folder{number % 10}/file{number}": "" for number in range(1200)})
    repo.git("add", ".")
    repo.git("commit", "-qm", "Many")
    time.sleep(SETTLED_NS / 1e9)
    index = (repo.path / ".git/index").read_bytes()
    assert len(index) > module.MIN_INDEX_BYTES and "working tree clean" in repo.ok("status")
    repo.write({"folder1/new": "", "folder2/file2": "changed\n", "folder3/.env": ""})
    result = repo.call("status")
    assert "folder1/new" in result.text and "folder2/file2" in result.text and "hides 1 changed" in result.notice
    assert (repo.path / ".git/index").read_bytes() == index
