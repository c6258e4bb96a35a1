"""Linked work trees, and the corners of a repository's state that an undo must bring back."""

import json
import os
import shutil

import pytest

from repos import Repo
from support import connect, git, stockade, write_policy


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """With a history of its own."""
    (tmp_path / "work").mkdir()
    policy = write_policy(tmp_path, files={"write": ["work"]}, filesystem={}, git={})
    with connect("serve", "--policy", policy) as session:
        repo = Repo(tmp_path / "work/main", session)
        repo.policy = policy
        repo.other = tmp_path / "work/other"
        monkeypatch.chdir(repo.path)
        yield repo


def picture(repo):
    found = [repo.git("for-each-ref", "--format=%(refname) %(objectname) %(symref)"), repo.git("worktree", "list")]
    for top in sorted(repo.path.parent.iterdir()):
        found += [top.name, git(top, "status", "--short", "--branch"), git(top, "ls-files", "--stage", "-v")]
        found += [git(top, "diff"), git(top, "config", "--list"), sorted(os.listdir(top))]
    return found


def undo(repo, *words, code=0):
    done = stockade("undo", "--yes", *words)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def commit_in(repo, top, name):
    assert not repo.session.call("write_file", path=top / name, content="new\n").failed
    repo.ok("add", files=[name], repo_path=top)
    repo.ok("commit", message=name, repo_path=top)


def test_work_in_a_work_tree_that_has_gone_is_taken_back(repo):
    start = picture(repo)
    repo.ok("worktree", action="add", path=repo.other, branch="agent/fix")
    commit_in(repo, repo.other, "new.txt")
    repo.ok("worktree", action="remove", path=repo.other)
    repo.ok("merge", branch="agent/fix")
    repo.ok("delete_branch", branch_name="agent/fix")
    undo(repo, "--since", "1h")
    assert picture(repo) == start


def test_the_persons_work_tree_comes_back_whole_even_if_another_took_its_place(repo):
    repo.commit({"far/c.txt": "three\n"})
    repo.git("worktree", "add", "-q", "-b", "mine", repo.other)
    git(repo.other, "sparse-checkout", "set", "src")
    git(repo.other, "config", "--worktree", "user.email", "other@example.invalid")
    git(repo.other, "update-ref", "refs/worktree/keep", "HEAD")
    (repo.other / "a.txt").write_text("the person's\n")
    git(repo.other, "commit", "-qam", "Mine")
    start = picture(repo)
    repo.ok("reset", target="HEAD~1", mode="soft", repo_path=repo.other)
    repo.ok("stash", action="push", repo_path=repo.other)
    repo.ok("stash", action="drop")
    repo.ok("worktree", action="remove", path=repo.other)
    repo.ok("worktree", action="add", path=repo.other, branch="agent/fix")
    end = picture(repo)

    undo(repo, "--since", "1h")
    assert picture(repo) == start
    assert git(repo.other, "rev-parse", "refs/worktree/keep") == repo.git("rev-parse", "HEAD")
    assert git(repo.other, "sparse-checkout", "list") == "src" and "commit: Mine" in git(repo.other, "reflog")
    undo(repo)
    assert picture(repo) == end


def test_staged_work_keeps_a_work_tree(repo):
    repo.git("sparse-checkout", "set", "src")
    assert "full checkout" in repo.call("worktree", action="add", path=repo.other).notice
    (repo.other / "a.txt").write_text("only staged\n")
    git(repo.other, "add", "a.txt")
    (repo.other / "a.txt").write_text("one\n")
    assert "has been used since" in undo(repo, code=1)
    moved = repo.other.rename(repo.other.with_name("moved"))
    assert "git worktree repair" in repo.call("worktree", action="remove", path=repo.other).text
    assert git(moved, "show", ":a.txt") == "only staged"

    git(moved, "reset", "-q")
    start = picture(repo)
    repo.ok("worktree", action="remove", path=repo.other)
    undo(repo)
    assert picture(repo) == start


def test_removing_an_emptied_and_detached_work_tree_names_its_commit(repo):
    repo.git("worktree", "add", "-q", "--detach", repo.other)
    commit_in(repo, repo.other, "new.txt")
    commit = git(repo.other, "rev-parse", "HEAD")
    listed = json.loads(stockade("changes", "--json").stdout)
    assert [each["tool"] for each in listed] == ["git_commit", "git_add", "write_file"]
    shutil.rmtree(repo.other / "src")
    said = repo.ok("worktree", action="remove", path=repo.other)
    assert commit in said and "on no branch: 1" in said and not repo.other.exists()


def test_symbolic_branches_and_intended_files_come_back_as_such(repo):
    repo.git("symbolic-ref", "refs/heads/trunk", repo.git("symbolic-ref", "HEAD"))
    repo.git("symbolic-ref", "refs/heads/alias", repo.git("symbolic-ref", "HEAD"))
    repo.write({"intended": "soon\n", "empty": ""})
    repo.git("add", "-N", "intended")
    repo.git("add", "empty")
    start = picture(repo)
    repo.ok("reset")
    commit_in(repo, repo.path, "new.txt")
    repo.ok("delete_branch", branch_name="alias")
    undo(repo, "--since", "1h")
    assert picture(repo) == start


def test_a_branch_that_a_bisection_or_a_rebase_awaits_is_kept(repo):
    repo.git("switch", "-qc", "topic")
    for name in ("low", "middle", "high"):
        repo.commit({name: ""})
        repo.git("branch", name)
    repo.git("bisect", "start", "HEAD", "HEAD~3")
    assert repo.call("delete_branch", branch_name="topic").failed
    repo.git("bisect", "reset")
    repo.git("-c", "sequence.editor=sed -i 1ibreak", "rebase", "-q", "-i", "--update-refs", "HEAD~2")
    assert repo.call("delete_branch", branch_name="middle").failed
    repo.ok("delete_branch", branch_name="low")
    assert {"low", "middle", "topic"} & set(repo.git("branch").split()) == {"middle", "topic"}


@pytest.mark.parametrize("file", ["config", "config.worktree"])
def test_a_git_directory_serves_only_the_work_tree_that_it_names(repo, file):
    own, other, git_dir = (repo.path / name for name in ("own", "other", "store"))
    repo.git("init", "-q", "--separate-git-dir", git_dir, own)
    repo.git("config", "--file", git_dir / file, "core.worktree", "../own")
    other.mkdir()
    (other / ".git").write_text(f"gitdir: {git_dir}\n")
    assert not repo.session.call("git_status", repo_path=own).failed
    assert "does not list it as a work tree" in repo.session.call("git_status", repo_path=other).text


def test_a_submodule_with_a_sparse_checkout_can_be_granted_alone(tmp_path, start):
    inner, outer = Repo(tmp_path / "inner", None), Repo(tmp_path / "outer", None)
    outer.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", inner.path, "sub")
    outer.git("-C", "sub", "sparse-checkout", "set", "d")
    assert "worktree" in (outer.path / ".git/modules/sub/config.worktree").read_text()
    assert not start("git", "-r", outer.path / "sub").call("git_status", repo_path=outer.path / "sub").failed
