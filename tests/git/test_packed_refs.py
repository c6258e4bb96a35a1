"""The person's `git pack-refs` between git's run in the layer and the landing."""

import os
import shutil
import signal
import time

import pytest

from repos import Repo
from stockade.attacks.session import Result
from stockade.git.worker.layer import git_files
from stockade.git.worker.saved import state
from stockade.history.worker import disk
from stockade.history.worker.entries import Entry
from stockade.history.worker.stage import ChangedMeanwhile
from support import write_policy


@pytest.fixture(params=["overlay", "copy"])
def repo(request, start, tmp_path):
    repo = Repo(tmp_path / "project")
    repo.git("config", "core.logAllRefUpdates", "false")  # a changed reflog would give the person away
    shutil.rmtree(repo.path / ".git/logs")
    keys = {"files": {"write": [repo.path]}, "git": {}, "sandbox": request.param == "overlay"}
    repo.session = start("git", "--policy", write_policy(tmp_path, **keys), env={"HOME": str(tmp_path)})
    return repo


def interrupted(repo, commands, tool, **arguments):
    """The server is stopped once git has a layer, so its worker finishes and the landing waits for the person."""
    history = repo.path.parent / ".local/state/stockade/history"
    server = repo.session.process.pid
    request = repo.session.begin_call(f"git_{tool}", repo_path=".", **arguments)
    deadline = time.monotonic() + 30
    try:
        while True:
            os.kill(server, signal.SIGSTOP)
            time.sleep(0.02)
            if any(history.glob("*/layers/*/scratch/outcome.json")):
                break
            assert time.monotonic() < deadline
            if not any(history.glob("*/layers/*/scratch/objects")):
                os.kill(server, signal.SIGCONT)
                time.sleep(0.001)
        for words in commands:
            repo.git(*words.split())
    finally:
        os.kill(server, signal.SIGCONT)
    return Result(repo.session.wait(request))


@pytest.mark.parametrize(
    ("ref", "packing", "tool", "arguments"),
    [
        ("refs/heads/b", "--prune", "delete_branch", {"branch_name": "b"}),
        ("refs/heads/d/b", "--no-prune", "delete_branch", {"branch_name": "d/b"}),
        ("refs/tags/t", "--prune", "tag", {"action": "delete", "name": "t"}),
        ("refs/stash", "--prune", "stash", {"action": "drop"}),
    ],
)
def test_a_ref_that_is_packed_meanwhile_is_deleted(repo, ref, packing, tool, arguments):
    if tool == "stash":
        repo.write({"a.txt": "stashed"})
        repo.git("stash")
    else:
        repo.git("update-ref", ref, "HEAD")
    result = interrupted(repo, [f"pack-refs --all {packing}"], tool, **arguments)
    assert not result.failed, result.blocks
    assert repo.git("for-each-ref", "--format=%(refname)") == "refs/heads/main"


def test_a_branch_that_the_person_makes_and_packs_meanwhile_stays(repo):
    theirs = repo.git("commit-tree", "-m", "Theirs", "HEAD^{tree}")
    result = interrupted(repo, [f"branch new {theirs}", "pack-refs --all"], "create_branch", branch_name="new")
    assert result.failed and repo.git("rev-parse", "new") == theirs


def test_a_commit_goes_on_top_of_what_the_person_has_packed_meanwhile(repo):
    theirs = repo.git("commit-tree", "-p", "HEAD", "-m", "Theirs", "HEAD^{tree}")
    repo.write({"a.txt": "new"})
    repo.git("add", "a.txt")
    result = interrupted(repo, [f"update-ref HEAD {theirs}", "pack-refs --all"], "commit", message="Ours")
    assert not result.failed, result.blocks
    assert repo.git("rev-parse", "HEAD~") == theirs


def test_a_deletion_takes_the_lock_of_the_packed_refs(tmp_path):
    git_dir = str(Repo(tmp_path / "project").path / ".git")
    ref = f"{git_dir}/refs/heads/main"
    removal = [Entry(ref, disk.state_of(ref), None)]
    entries = git_files.pin_packed_refs(git_dir, removal, str(tmp_path), time.time_ns(), deletes=False)
    assert git_files.locks(git_dir, entries) == [f"{git_dir}/packed-refs.lock", f"{ref}.lock"]


@pytest.mark.parametrize("after", [{"stash": ""}, {"refs/heads/b": ""}])
def test_a_deletion_that_left_no_entry_notices_the_packing(tmp_path, after):
    repo = Repo(tmp_path / "project")
    repo.git("pack-refs", "--all")
    git_dir = str(repo.path / ".git")
    assert git_files.pin_packed_refs(git_dir, [], str(tmp_path), 0, deletes=False) == []
    with pytest.raises(ChangedMeanwhile, match="packed-refs"):
        git_files.pin_packed_refs(git_dir, [], str(tmp_path), 0, deletes=state.deletes_a_ref(after))


def test_a_stale_lock_of_the_packed_refs_does_not_keep_refs_from_being_added(repo):
    repo.write({"a.txt": "new"})
    repo.git("add", "a.txt")
    repo.git("pack-refs", "--all")
    repo.write({".git/packed-refs.lock": ""})
    repo.ok("create_branch", branch_name="new")
    repo.ok("commit", message="Ours")
    assert repo.git("rev-parse", "main~") == repo.git("rev-parse", "new")
    assert (repo.path / ".git/packed-refs.lock").exists()
