"""What a change makes unreachable comes back after `git gc`."""

import os
import shutil
from pathlib import Path

import pytest

from repos import Repo
from stockade.history.steps import DATABASE, HistorySetup
from stockade.history.worker.store import History
from support import as_ordinary_user, git


def collect_garbage(repo, *lost):
    """`lost` are objects that git must then no longer have."""
    repo.git("-c", "safe.directory=*", "reflog", "expire", "--expire=now", "--all")
    repo.git("-c", "safe.directory=*", "gc", "-q", "--prune=now")
    listed = repo.git("-c", "safe.directory=*", "cat-file", "--batch-check", "--batch-all-objects")
    assert not [name for name in lost if name in listed]


def start_again(desk, *options):
    shutil.rmtree(desk.project)
    desk.repo = Repo(desk.project, None, *options)
    return desk.repo


@pytest.mark.parametrize("kind", ["sha1", "sha256", "ordinary user"])
def test_stashes_branches_tags_and_staged_files_survive(desk, kind):
    repo = start_again(desk, "--object-format=sha256") if kind == "sha256" else desk.repo
    repo.git("switch", "-qc", "topic")
    only_in_reflog = repo.commit({"g": "reset away"})
    repo.git("reset", "-q", "--hard", "HEAD~")
    topic = repo.commit({"h": "on the branch"})
    repo.git("switch", "-q", "main")
    repo.git("tag", "-m", "Annotated", "v1", repo.branch("tagged", {"t": "tagged"}))
    repo.git("branch", "-D", "tagged")
    for name in ("popped", "dropped"):
        repo.write({"a.txt": name})
        repo.git("stash")
    repo.write({"src/b.py": "only staged"})
    repo.git("add", "src/b.py")
    repo.write({"src/b.py": "edited again"})
    lost = [only_in_reflog, topic, *repo.git("rev-parse", "v1", "stash@{0}", "stash@{1}", ":src/b.py").split()]
    log = repo.git("reflog", "--date=raw", "--format=%H %gd %gn %gs", "topic")
    first = desk.state()
    desk.write_policy()
    if kind == "ordinary user":
        desk.prefix = as_ordinary_user(desk.folder)
    desk.serve()

    desk.ok("git_add", files=["src/b.py"])
    desk.ok("git_stash", action="drop")
    desk.ok("git_stash", action="pop")
    desk.ok("git_delete_branch", branch_name="topic")
    desk.ok("git_tag", action="delete", name="v1")
    collect_garbage(repo, *lost)
    if kind == "ordinary user":
        as_ordinary_user(desk.folder)  # git has written files as root
    desk.undo_all()

    assert desk.state() == first
    assert repo.git("-c", "safe.directory=*", "reflog", "--date=raw", "--format=%H %gd %gn %gs", "topic") == log
    repo.git("-c", "safe.directory=*", "fsck", "--strict")


def test_a_newer_change_can_hold_the_ancestors(desk):
    repo = desk.repo
    base = repo.branch("base", {"base": "shared"})
    repo.git("switch", "-q", "base")
    top = repo.branch("top", {"top": "on top"})
    repo.git("switch", "-q", "main")
    desk.serve()
    desk.ok("git_delete_branch", branch_name="top")
    desk.ok("git_delete_branch", branch_name="base")
    collect_garbage(repo, base, top)
    desk.undo(desk.changes()[-1]["id"])
    assert repo.git("branch", "--format=%(refname:short)").split() == ["main", "top"]
    assert repo.git("show", "top:base") == "shared"
    repo.git("fsck")


def test_a_branch_whose_ancestors_the_person_has_pruned_is_named(desk):
    repo = desk.repo
    base = repo.branch("base", {"base": "shared"})
    repo.git("switch", "-q", "base")
    repo.branch("top", {"top": "on top"})
    repo.git("switch", "-q", "main")
    whole = repo.branch("whole", {"whole": ""})
    desk.serve()
    desk.ok("git_delete_branch", branch_name="top")
    desk.ok("git_delete_branch", branch_name="whole")
    repo.git("branch", "-D", "base")
    collect_garbage(repo, base, whole)
    assert "refs/heads/top in" in desk.undo_all(code=1)
    assert repo.git("branch", "--format=%(refname:short)").split() == ["main", "whole"]
    repo.git("fsck")


def test_moved_branches_a_detached_head_and_an_undo_itself(desk):
    repo = desk.repo
    amended = repo.commit({"m": "amended"})
    repo.git("switch", "-q", "--detach")
    detached = repo.commit({"d": "detached"})
    first = desk.state()
    desk.serve()
    desk.ok("git_checkout", branch_name="main")
    desk.ok("git_commit", message="Reworded", amend=True)
    desk.ok("write_file", path="new", content="the agent's")
    desk.ok("git_add", files=["new"])
    desk.ok("git_commit", message="New")
    last = desk.state()
    newest = repo.git("rev-parse", "HEAD")
    collect_garbage(repo, amended, detached)
    desk.undo_all()
    assert desk.state() == first and repo.git("rev-parse", "HEAD") == detached
    collect_garbage(repo, newest)
    desk.undo()
    assert desk.state() == last
    repo.git("fsck")


def test_an_aborted_rebase_can_be_taken_up_again(desk):
    repo = desk.repo
    repo.git("switch", "-qc", "topic")
    repo.commit({"clean": "replayed"})
    repo.commit({"a.txt": "topic\n"})
    repo.git("switch", "-q", "main")
    repo.commit({"a.txt": "main\n"})
    repo.git("switch", "-q", "topic")
    repo.write({"src/b.py": "stashed by the rebase"})
    repo.git("rebase", "--autostash", "main", check=False)
    repo.write({"a.txt": "resolved\n"})
    repo.git("add", "a.txt")
    autostash = (desk.project / ".git/rebase-merge/autostash").read_text().strip()
    lost = [autostash, *repo.git("rev-parse", "HEAD", ":a.txt").split()]
    first = desk.state()
    desk.serve()
    desk.ok("git_sequence", action="abort")
    (desk.project / ".git/AUTO_MERGE").unlink(missing_ok=True)
    collect_garbage(repo, *lost)
    desk.undo()
    assert desk.state() == first
    repo.git("-c", "core.editor=true", "rebase", "--continue")
    assert repo.git("show", "topic:a.txt") == "resolved"
    assert (desk.project / "src/b.py").read_text() == "stashed by the rebase"


def test_a_removed_work_tree_keeps_its_head_and_reflog(desk):
    repo = desk.repo
    tree = desk.project / "tree"
    repo.git("worktree", "add", "-q", "--detach", tree)
    commits = []
    for message in ("only in the reflog", "detached"):
        git(tree, "reset", "-q", "--hard", "main")
        git(tree, "commit", "-q", "--allow-empty", "-m", message)
        commits.append(git(tree, "rev-parse", "HEAD"))
    log = git(tree, "reflog")
    desk.serve()
    desk.ok("git_worktree", action="remove", path="tree")
    collect_garbage(repo, *commits)
    desk.undo()
    assert git(tree, "reflog") == log and git(tree, "status", "--porcelain") == ""
    repo.git("fsck")


@pytest.mark.parametrize("option", ["--depth=1", "--filter=blob:none", "--filter=tree:0"])
def test_a_shallow_or_partial_clone_needs_no_remote(desk, tmp_path, option):
    origin = Repo(tmp_path / "origin")
    origin.git("config", "uploadpack.allowFilter", "true")
    origin.git("switch", "-qc", "topic")
    for version in ("one", "two"):
        origin.commit({"topic": f"version {version}"})
    origin.git("switch", "-q", "main")
    shutil.rmtree(desk.project)
    env = os.environ | {"GIT_NO_LAZY_FETCH": "0"}
    git(tmp_path, "clone", "-q", "--no-single-branch", option, f"file://{origin.path}", desk.project, env=env)
    repo = desk.repo
    mine = repo.git("commit-tree", "-p", "origin/topic", "-m", "Mine", "HEAD^{tree}")
    repo.git("branch", "topic", mine)
    repo.git("update-ref", "-d", "refs/remotes/origin/topic")
    shutil.rmtree(origin.path)
    log = repo.git("log", "--format=%H", "topic")
    desk.serve()
    desk.ok("git_delete_branch", branch_name="topic")
    collect_garbage(repo, mine)
    desk.undo()
    assert repo.git("log", "--format=%H", "topic") == log
    repo.git("fsck")


def test_a_reflog_that_names_a_missing_commit_stops_nothing(desk):
    repo = desk.repo
    repo.git("switch", "-qc", "topic")
    missing = repo.commit({"g": "gone"})
    repo.git("reset", "-q", "--hard", "HEAD~")
    tip = repo.commit({"h": "kept"})
    repo.git("switch", "-q", "main")
    (desk.project / ".git/objects" / missing[:2] / missing[2:]).unlink()
    desk.serve()
    desk.ok("git_delete_branch", branch_name="topic")
    collect_garbage(repo, tip)
    desk.undo()
    assert repo.git("show", "topic:h") == "kept"
    repo.git("fsck")


def test_ordinary_work_keeps_no_copy_of_what_git_has(desk):
    repo = desk.repo
    repo.commit({"big": os.urandom(1 << 20)})
    repo.branch("ahead", {"big": os.urandom(1 << 20)})
    desk.serve()
    desk.ok("git_checkout", branch_name="ahead")
    desk.ok("git_checkout", branch_name="main")
    desk.ok("git_merge", branch="ahead")
    desk.ok("git_delete_branch", branch_name="ahead")
    desk.ok("write_file", path="big", content="small")
    desk.ok("git_add", files=["big"])
    desk.ok("git_commit", message="Shrink it")
    assert not kept_packs(desk)
    desk.ok("git_commit", message="Reworded", amend=True)
    [pack] = kept_packs(desk)
    assert len(pack) < 1000


def kept_packs(desk):
    [database] = desk.history.glob(f"*/{DATABASE}")
    packs = History(HistorySetup(str(database.parent), (), None)).packs()
    return [pack if isinstance(pack, bytes) else Path(pack).read_bytes() for pack in packs]
