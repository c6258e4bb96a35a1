"""What a reader keeps from one call to the next, and that it follows each change."""

import pytest

from repos import Repo
from support import plant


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
