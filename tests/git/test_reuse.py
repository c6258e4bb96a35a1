"""What a reader keeps from one call to the next, and that it follows each change."""

import os
import shutil
import signal

import pytest

from repos import Repo
from support import descendants, eventually, plant, proc, write_policy


@pytest.fixture
def traced(start, tmp_path):
    """A repository behind its own server. `starts(word)` counts the runs of git that had this argument."""
    repo, log = Repo(tmp_path / "repo"), tmp_path / "trace"
    strace = ["strace", "-fqq", "--seccomp-bpf", "-s", "100", "-e", "trace=execve", "-o", str(log)]
    repo.session = start("git", "-r", repo.path, prefix=strace)
    repo.starts = lambda word: sum('/git", [' in line and f'"{word}"' in line for line in log.read_text().splitlines())
    return repo


def committer(repo):
    repo.write({"a.txt": repo.git("rev-parse", "HEAD")})
    repo.git("add", "a.txt")
    repo.ok("commit", message="Change")
    return repo.git("log", "-1", "--format=%cn")


def test_the_configuration_is_listed_again_only_when_it_has_changed(traced):
    assert committer(traced) == "Local"
    traced.git("switch", "-qc", "other")
    assert committer(traced) == "Local" and traced.starts("--show-origin") == 1
    config = traced.path / ".git/config"
    config.write_text(config.read_text().replace("Local", "Other"))
    assert committer(traced) == "Other" and traced.starts("--show-origin") == 2


def test_a_change_sees_an_included_file_that_has_just_changed(repo):
    repo.git("config", "include.path", "more")
    assert committer(repo) == "Local"
    for name in ("One", "Two"):
        repo.write({".git/more": f"[user]\nname = {name}\n"})
        assert committer(repo) == name


def test_a_change_sees_the_settings_for_the_current_branch(start, tmp_path):
    repo = Repo(tmp_path / "repo")
    repo.git("config", "--unset", "user.name")
    personal = '[user]\nname = Usual\n[includeIf "onbranch:other"]\npath = other\n'
    home = plant(tmp_path / "home", {".gitconfig": personal, "other": "[user]\nname = Other\n"})
    repo.session = start("git", "-r", repo.path, env={"HOME": str(home)})
    assert committer(repo) == "Usual"
    repo.git("switch", "-qc", "other")
    assert committer(repo) == "Other"


@pytest.mark.parametrize("index", ["--index-version=2", "--index-version=4", "--split-index"])
def test_a_submodule_is_found_as_soon_as_the_index_has_it(repo, index):
    inner = Repo(repo.path / "inner")
    inner.git("config", "include.path", "elsewhere")
    assert "inner/" in repo.ok("status")
    repo.git("add", "inner")
    repo.git("update-index", index)
    assert "git.submodules" in repo.call("status").text


def test_the_index_of_a_repository_without_submodules_is_not_listed(traced):
    traced.ok("diff_unstaged")
    assert traced.starts("diff") == 1 and traced.starts("ls-files") == 0


def spares(repo):
    return [pid for pid in descendants(repo.session.process.pid) if "\0--stdin\0" in proc(pid, "cmdline")]


def with_spares(repo):
    """Leave a git waiting for `git_log` and one for `git_show`, each of which has got as far as its input."""
    repo.ok("log")
    repo.ok("show", revision="HEAD")
    eventually(lambda: sum("pipe" in proc(pid, "wchan") for pid in spares(repo)) == 2)
    return set(spares(repo))


def test_a_waiting_git_is_used_once_and_sees_what_has_changed_since_its_start(repo):
    waiting = with_spares(repo)
    commit = repo.commit({"a.txt": "later\n", ".gitattributes": "a.txt -diff\n"})
    repo.git("gc", "-q", "--prune=now")
    assert commit in repo.ok("log")
    shown = repo.ok("show", revision="main")
    assert shown.startswith(f"commit {commit}") and "Binary files a/a.txt" in shown
    assert waiting.isdisjoint(with_spares(repo))
    repo.write({".git/shallow": f"{commit}\n"})
    assert repo.ok("log").count("Commit: ") == 1
    repo.git("switch", "-q", "--orphan", "empty")
    assert repo.ok("log") == "Commit history:\n"


def test_a_waiting_git_is_not_used_after_the_configuration_has_changed(repo):
    with_spares(repo)
    repo.git("config", "diff.noprefix", "true")
    assert "diff --git a.txt a.txt" in repo.ok("show", revision="HEAD")


def test_a_waiting_git_is_not_used_in_a_folder_that_was_replaced(repo):
    with_spares(repo)
    old = repo.path.rename(repo.path.with_name(f"{repo.path.name}-old"))
    repo.write({".gitattributes": "a.txt -diff\n"})
    shutil.move(old / ".git", repo.path)
    assert "Binary files /dev/null and b/a.txt" in repo.ok("show", revision="HEAD")


def test_a_waiting_git_that_was_killed_is_replaced(repo):
    for pid in with_spares(repo):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not spares(repo))
    assert repo.git("rev-parse", "HEAD") in repo.ok("log")


def test_at_most_two_gits_wait(repo):
    for count in range(1, 6):
        repo.ok("log", max_count=count)
    repo.ok("status")
    assert len(spares(repo)) == 2


def test_a_new_work_tree_is_seen(repo):
    repo.git("branch", "side")
    assert "  side" in repo.ok("branch", branch_type="local")
    repo.git("worktree", "add", "-q", f"{repo.path}-side", "side")
    assert "+ side" in repo.ok("branch", branch_type="local")


def test_without_a_sandbox_nothing_is_kept_in_the_shared_tmp(start, tmp_path):
    repo = Repo(tmp_path / "repo")
    repo.session = start("git", "--policy", write_policy(tmp_path, files={"read": ["repo"]}, sandbox=False))
    assert repo.git("rev-parse", "HEAD") in repo.ok("log")
    repo.ok("status")
    assert not spares(repo)


def test_git_is_started_once_for_all_revisions_and_for_each_version_of_the_index(traced):
    traced.branch("side", {"c.txt": "side\n"})
    traced.commit({"d.txt": "main\n"})
    traced.ok("create_branch", branch_name="other")
    assert (traced.starts("--batch-check"), traced.starts("ls-files")) == (1, 0)
    assert traced.ok("merge", branch="side").endswith(traced.git("rev-parse", "HEAD"))
    assert (traced.starts("--batch-check"), traced.starts("ls-files"), traced.starts("pack-objects")) == (2, 2, 0)
