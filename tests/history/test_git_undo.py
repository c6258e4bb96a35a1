import subprocess

import pytest

from stockade.attacks.session import YES
from support import audit_lines


def collect_garbage(repo):
    repo.git("reflog", "expire", "--expire=now", "--all")
    repo.git("gc", "-q", "--prune=now")


def test_stashes_merges_and_conflicts_are_taken_back(desk):
    repo = desk.repo
    repo.branch("theirs", {"a.txt": "theirs\n"})
    repo.commit({"a.txt": "ours\n", ".envrc": "old"})
    repo.branch("guarded", {".envrc": "new"})
    repo.write({"src/b.py": "the person's stash\n"})
    repo.git("stash")
    repo.write({"src/b.py": "uncommitted\n"})
    first = desk.state()
    desk.serve().answer = lambda _: YES
    desk.ok("git_stash")
    desk.ok("git_stash", action="pop", index=1)
    desk.ok("git_checkout", branch_name="guarded")
    assert "conflicts" in desk.session.call("git_merge", repo_path=".", branch="theirs").text
    desk.undo_all()
    assert desk.state() == first and not (desk.project / ".git/MERGE_HEAD").exists()


def test_stashes_keep_their_dates(desk):
    repo = desk.repo
    dated = ["env", "GIT_COMMITTER_DATE=2020-02-02 12:00 +0530", "git", "-C", repo.path]
    stash = [*dated, "-c", "user.name=Me", "-c", "user.email=me@example.com", "stash", "-q"]
    repo.write({"a.txt": "stored later than it was made"})
    subprocess.run([*stash[:-1], "store", repo.git("stash", "create")], check=True)
    for name in ("dropped", "newest"):
        repo.write({"a.txt": name})
        subprocess.run(stash, check=True)
    listed = repo.git("stash", "list", "--date=iso")
    assert listed.count("2020-02-02 12:00:00 +0530") == 3
    desk.serve()
    desk.ok("git_stash", action="drop", index=1)
    desk.undo()
    assert repo.git("stash", "list", "--date=iso") == listed


def test_a_pruned_stash_does_not_keep_the_others_from_coming_back(desk):
    repo = desk.repo
    for name in ("keep", "old"):
        repo.write({"a.txt": name})
        repo.git("stash", "-m", name)
    repo.git("tag", "mine", "stash")  # so the drop makes nothing unreachable, and the history keeps nothing
    desk.serve()
    desk.ok("git_stash", action="drop")
    repo.git("tag", "-d", "mine")
    repo.git("gc", "-q", "--prune=now")
    desk.ok("git_stash", action="drop")
    said = desk.undo_all(code=1)
    assert repo.git("stash", "list", "--format=%gs") == "On main: keep" and repo.git("show", "stash:a.txt") == "keep"
    assert "(On main: old)" in said and "git has pruned" in said


@pytest.mark.parametrize("pruned", [False, True])
def test_a_pop_stays_if_its_stash_is_pruned(desk, pruned):
    repo = desk.repo
    repo.write({"a.txt": "precious"})
    repo.git("stash")
    repo.git("tag", "mine", "stash")
    desk.serve()
    desk.ok("git_stash", action="pop")
    if pruned:
        repo.git("tag", "-d", "mine")
        repo.git("gc", "-q", "--prune=now")
        assert "git has pruned the stash" in desk.undo_all(code=1)
    else:
        desk.undo_all()
        assert repo.git("show", "stash:a.txt") == "precious"
    assert ((desk.project / "a.txt").read_text() == "precious") == pruned


@pytest.mark.parametrize("pruned", [False, True])
def test_a_deleted_branch_comes_back_with_its_reflog(desk, pruned):
    repo = desk.repo
    repo.git("switch", "-qc", "topic/x")
    precious = repo.commit({"g": "precious"}, "Größe")
    repo.git("reset", "-q", "--hard", "HEAD~")
    repo.git("switch", "-q", "main")
    log = repo.git("reflog", "--format=%H %gs", "topic/x")
    repo.git("tag", "mine", precious)
    desk.serve()
    desk.ok("git_delete_branch", branch_name="topic/x")
    if pruned:
        repo.git("tag", "-d", "mine")
        collect_garbage(repo)
    desk.undo()
    if pruned:
        repo.git("fsck")
        assert repo.git("reflog", "--format=%H %gs", "topic/x") == "\n".join(log.splitlines()[::2])
    else:
        assert precious in log and repo.git("reflog", "--format=%H %gs", "topic/x") == log
        desk.undo()
        desk.undo()
        assert repo.git("reflog", "--format=%H %gs", "topic/x") == log


def test_a_commit_that_the_person_built_on_stays(desk):
    desk.serve()
    desk.ok("write_file", path="new", content="")
    desk.ok("git_add", files=["new"])
    desk.ok("git_commit", message="Agent")
    assert audit_lines(desk.folder)[-1]["commits"] == [desk.repo.git("rev-parse", "HEAD")]
    mine = desk.repo.commit({"a.txt": "mine"})
    assert "refs/heads/main" in desk.undo(code=1) and desk.repo.git("rev-parse", "HEAD") == mine


def test_what_git_has_moved_on_from_is_left_and_named(desk, tmp_path):
    repo = desk.repo
    repo.branch("other", {"other": ""})
    repo.write({"a.txt": "staged, and then pruned"})
    repo.git("add", "a.txt")
    repo.git("tag", "blob", ":a.txt")
    desk.serve()
    desk.ok("git_reset")
    desk.ok("git_create_branch", branch_name="used")
    repo.git("worktree", "add", "-q", tmp_path / "elsewhere", "used")
    repo.git("tag", "-d", "blob")
    collect_garbage(repo)
    before = desk.state()
    said = desk.undo_all(code=1)
    assert "git has pruned" in said and "another work tree" in said and desk.state() == before

    desk.ok("git_checkout", branch_name="other")
    (desk.project / ".git/index.lock").touch()
    assert "index.lock exists" in desk.undo(code=1)
    (desk.project / ".git/index.lock").unlink()
    repo.commit({"mine": ""})
    before = desk.state()
    assert "new commits since" in desk.undo(code=1) and desk.state() == before
