"""Whatever cuts a change off, the disk ends in the old state or in the new one."""

import shutil
import signal
from pathlib import Path

import pytest

from support import audit_lines, descendants, eventually, proc, programs_of, tree_of


@pytest.fixture
def desk(desk):
    desk.repo.write({"src/big": bytes(5 << 20)})
    desk.write_policy()
    return desk


@pytest.mark.parametrize("how", ["cancel", signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_checkout_that_is_cut_off_leaves_no_trace(desk, tmp_path, how):
    """A filter holds git up when it has switched some of the files."""
    names = [f"many/{number:03}" for number in range(40)]
    desk.repo.commit({".gitattributes": "many/020 filter=slow\n", **dict.fromkeys(names, "old")})
    desk.repo.branch("other", {**dict.fromkeys(names, "new"), "fresh/file": ""})
    desk.repo.write({"a.txt": "uncommitted"})
    old = desk.state()
    (tmp_path / ".gitconfig").write_text('[filter "slow"]\nsmudge = sleep 60\nclean = cat\n')
    session = desk.serve(git={"filters": ["slow"]})
    request = session.begin_call("git_checkout", repo_path=".", branch_name="other")
    eventually(lambda: any(proc(pid, "comm") == "sleep\n" for pid in descendants(session.process.pid)))
    assert desk.state() == old
    (tmp_path / ".gitconfig").unlink()
    if how == "cancel":
        session.cancel(request)
        eventually(lambda: audit_lines(tmp_path)[-1]["outcome"] == "cancelled")
    else:
        session.process.send_signal(how)
        session.process.wait(30)
    if how == signal.SIGKILL:
        assert desk.state() == old
        desk.connect()
    assert desk.state() == old and not list(desk.project.glob(".git/*.lock")) and desk.changes() == []
    assert ("unknown" if how == signal.SIGKILL else "cancelled") in desk.cli("audit").stdout


def test_a_checkout_that_fails_halfway_leaves_no_trace(desk, tmp_path):
    desk.repo.commit({".gitattributes": "z filter=broken\n", "z": "old"})
    desk.repo.branch("other", {"a.txt": "new", "z": "new"})
    old = desk.state()
    (tmp_path / ".gitconfig").write_text('[filter "broken"]\nsmudge = false\nclean = cat\n')
    result = desk.serve(git={"filters": ["broken"]}).call("git_checkout", repo_path=".", branch_name="other")
    assert result.failed and desk.state() == old and desk.changes() == []


def test_a_cancelled_copy_leaves_nothing(desk):
    desk.repo.write({f"many/{number}": "" for number in range(3000)})
    before = desk.state()
    request = desk.serve().begin_call("copy_file", source="many", destination="copy")
    eventually(lambda: list(desk.project.glob(".stockade-*")))
    desk.session.cancel(request)
    eventually(lambda: audit_lines(desk.folder)[-1]["event"] == "call" and not programs_of(desk.session))
    assert desk.state() == before


def test_a_checkout_that_fills_the_disk_leaves_no_trace(desk, tmp_path):
    names = [f"file{number}" for number in range(20)]
    (desk.project / "src/big").unlink()
    desk.repo.commit(dict.fromkeys(names, "old"))
    desk.repo.branch("large", dict.fromkeys([*names, "added"], "text\n" * 40_000))
    original = desk.project.rename(tmp_path / "original")
    desk.project.mkdir()
    small_disk = 'mount -t tmpfs -o size=2m none "$1" && cp -a "$2/." "$1" && shift 2 && exec "$@"'
    desk.prefix = ["unshare", "-Urm", "sh", "-c", small_disk, "sh", str(desk.project), str(original)]
    session = desk.serve()
    assert session.call("git_checkout", repo_path=".", branch_name="large").failed
    assert tree_of(f"/proc/{session.process.pid}/root{desk.project}") == tree_of(original)
    assert "On branch main" in desk.ok("git_status").text
    desk.ok("write_file", path="next", content="works")


def test_a_git_change_says_that_the_disk_of_its_layer_is_full(desk):
    """The free space grows page by page, so that each of the call's writes in turn is the one that fails."""
    state = desk.history.parent
    state.mkdir(parents=True, exist_ok=True)
    small_disk = 'mount -t tmpfs -o size=8m none "$1" && shift && exec "$@"'
    desk.prefix = ["unshare", "-Urm", "sh", "-c", small_disk, "sh", str(state)]
    session = desk.serve()
    desk.ok("git_create_branch", branch_name="first")
    filler = Path(f"/proc/{session.process.pid}/root{state}/filler")
    replies = []
    for pages in (*range(1, 12), 500):
        filler.unlink(missing_ok=True)
        eventually(lambda: not list(filler.parent.glob("**/scratch/outcome.json")))
        filler.write_bytes(bytes(shutil.disk_usage(filler.parent).free - pages * 4096))
        result = session.call("git_create_branch", repo_path=".", branch_name=f"b{pages}")
        assert bool(desk.repo.git("branch", "--list", f"b{pages}")) != result.failed
        replies.append(result.text)
    assert any("is full" in text for text in replies) and replies[-1].startswith("Created")
    assert not [text for text in replies if "died" in text]
