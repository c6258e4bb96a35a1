"""What a change notes of the index and the refs, what it leaves in the index, and what it leaves running."""

import pytest

from repos import Repo
from support import descendants, eventually, proc, stockade, write_policy

ODD_NAMES = ["tab 1\there", "é", "z\udcff", "src-2", "src.c", "\uff5a"]


def serve(start, repo, **keys):
    repo.policy = write_policy(repo.path.parent, files={"write": [repo.path]}, **{"git": {}, **keys})
    repo.env = {"HOME": str(repo.path.parent)}
    repo.session = start("git", "--policy", repo.policy, env=repo.env)
    return repo


def index_of(repo):
    return repo.git("ls-files", "--stage", "-v"), repo.git("status", "--short")


@pytest.mark.parametrize("kind", ["plain", "version 4", "split", "sha256"])
def test_each_entry_that_changes_is_taken_back(start, tmp_path, kind):
    repo = Repo(tmp_path / "project", None, *(["--object-format=sha256"] if kind == "sha256" else []))
    repo.commit(dict.fromkeys([*ODD_NAMES, "empty"], ""))
    repo.write({"intended": "", **dict.fromkeys(ODD_NAMES, "edited")})
    repo.git("add", "-N", "intended")
    repo.git("update-index", "--assume-unchanged", "a.txt")
    repo.git("update-index", *{"version 4": ["--index-version=4"], "split": ["--split-index"]}.get(kind, []))
    before = index_of(repo)
    serve(start, repo).ok("add", files=["intended"])  # only the flag differs afterwards
    assert "A  intended" in index_of(repo)[1]
    repo.ok("add", files=["."])
    repo.ok("commit", message="All")
    assert not index_of(repo)[1]
    done = stockade("undo", "--yes", "--since", "1h", "--policy", repo.policy, env=repo.env)
    assert done.returncode == 0 and index_of(repo) == before, done.stdout


def test_a_deletion_alone_can_be_committed(repo):
    repo.git("rm", "-q", "a.txt")
    repo.ok("commit", message="Delete")
    assert "No changes are staged" in repo.call("commit", message="Nothing").text


@pytest.mark.parametrize("count", [2, 150])
def test_the_index_has_the_times_of_what_git_wrote(repo, count):
    repo.branch("side", {f"new/{number} *": "side" for number in range(count)})
    repo.commit({"a.txt": "written twice by the rebase\n"})
    repo.ok("rebase", onto="side")
    assert not repo.git("diff-files")


def test_a_restored_file_that_is_not_tracked_does_not_keep_the_index_stale(repo):
    repo.branch("side", {"untracked": "side"})
    repo.write({"a.txt": "edited"})
    repo.ok("restore", paths=["a.txt", "untracked"], source="side")
    assert (repo.path / "untracked").exists() and not repo.git("diff-files")


def test_a_spare_follows_the_facts_of_its_call(repo):
    repo.write({"first": ""})
    repo.ok("add", files=["."])
    repo.git("config", "core.hooksPath", "scripts")
    repo.write({"second": "", "scripts/pre-commit": ""})
    assert "not tracked yet: scripts/pre-commit" in repo.call("add", files=["."]).notice


def test_a_revision_that_ends_git_does_not_spoil_the_next(repo):
    repo.git("branch", "side")
    assert "not a branch, tag or commit" in repo.call("checkout", branch_name="side@{99}").text
    assert "no upstream" in repo.call("checkout", branch_name="side@{upstream}").text
    assert "detached" in repo.ok("checkout", branch_name="side@{0}")


def test_nothing_outlives_a_change(start, tmp_path):
    repo = Repo(tmp_path / "project")
    repo.write({".gitattributes": "a.txt filter=own\n", "a.txt": "edited"})
    (tmp_path / ".gitconfig").write_text('[filter "own"]\nclean = "setsid sleep 60 >/dev/null 2>&1 & cat"\n')
    serve(start, repo, git={"filters": ["own"]}).ok("add", files=["a.txt"])
    assert "sleep\n" not in [proc(pid, "comm") for pid in descendants(repo.session.process.pid)]
    history = tmp_path / ".local/state/stockade/history"
    eventually(lambda: not any(history.glob("*/layers/*/scratch/outcome.json")))
    repo.ok("commit", message="Last")
    repo.session.process.stdin.close()
    assert repo.session.process.wait(30) == 0 and not any(history.glob("*/layers/*"))


@pytest.mark.parametrize("is_staged", [False, True])
def test_a_rebase_names_uncommitted_changes_and_keeps_them(repo, is_staged):
    repo.branch("side", {"c.txt": "side\n"})
    head = repo.commit({"d.txt": "main\n"})
    repo.git("config", "rebase.autoStash", "true")
    repo.write({"a.txt": "edited"})
    if is_staged:
        repo.git("add", "a.txt")
    before = index_of(repo)
    assert "uncommitted changes: a.txt" in repo.call("rebase", onto="side").text
    assert index_of(repo) == before and repo.git("rev-parse", "HEAD") == head


def test_each_change_of_a_burst_sees_the_one_before(repo):
    for number in range(4):
        (repo.path / "a.txt").write_text(str(number))
        repo.ok("add", files=["a.txt"])
        repo.ok("commit", message=str(number))
        repo.ok("create_branch", branch_name=f"at{number}")
    for number in range(4):
        repo.ok("checkout", branch_name=f"at{number}")
        assert (repo.path / "a.txt").read_text() == str(number)
    assert repo.git("log", "-4", "--format=%s").split() == list("3210") and not index_of(repo)[1]
