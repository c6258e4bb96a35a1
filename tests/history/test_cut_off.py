"""Whatever cuts a change off, the disk ends in the old state or in the new one."""

import asyncio
import itertools
import shutil
import signal
from contextlib import suppress
from types import SimpleNamespace

import pytest

from stockade.calls.tool import Failure
from stockade.cli import undo
from stockade.cli.histories import histories
from stockade.monitor import pool, recovery
from stockade.registry import assemble, installation, turned_on
from stockade_policy.loading.load import load
from stockade_sandbox.runtime import python_command
from support import audit_lines, descendants, eventually, proc, programs_of, tree_of

CALLER = SimpleNamespace(
    name="", connection="", request_id=1, trace_id="", parent_span="", idempotency_key=None, can_ask=False
)

# The real worker, which kills itself just before its Nth step that leaves a trace.
DYING = """
import importlib, itertools, os, sys
sys.path += sys.argv[2:]
from stockade.history.worker import journal, landing, step
from stockade.git.worker.repository import Repository
steps = itertools.count(1)
def deadly(owner, name, counts=lambda *_: True):
    real = getattr(owner, name)
    def stand_in(*arguments, **options):
        if counts(*arguments) and next(steps) == {fatal}:
            os.kill(os.getpid(), 9)
        return real(*arguments, **options)
    setattr(owner, name, stand_in)
for owner, name in [(journal.Journal, "write"), (journal.Journal, "clear"), (step, "_swap"), (landing, "have_renamed")]:
    deadly(owner, name)
deadly(Repository, "run", lambda repo, word, *rest: word.startswith("update-") or rest[:1] == ("-m",))
importlib.import_module(sys.argv[1]).main()
"""
WRECK = "rm -r src; echo new > a.txt; mkdir -p made/in"


async def call(policy, tool, **arguments):
    loaded = load(str(policy), installation())
    gate = assemble(loaded, turned_on(loaded))
    try:
        await gate.recover()
        return await gate.call(tool, arguments, CALLER) if tool else None
    finally:
        await gate.close()


async def undo_newest(policy, count):
    async with histories(str(policy), None) as found:
        await undo._undo(found, await found.changes(most=count), (), yes=True)


def killed_at(fatal, work):
    """The worker dies, and the monitor does no more than if it had been killed too. Whether it got that far."""
    deaths = []

    def dying(module):
        argv = python_command(module)
        argv[argv.index("-c") + 1] = DYING.format(fatal=fatal)
        return argv

    async def dead(launcher):
        pass

    with pytest.MonkeyPatch.context() as patch, suppress(Failure):
        patch.setattr(pool, "python_command", dying)
        patch.setattr(pool._log, "warning", lambda *words: deaths.append(words))
        patch.setattr(recovery, "_recover", dead)
        asyncio.run(work)
    return bool(deaths)


@pytest.fixture
def desk(desk, monkeypatch):
    monkeypatch.setenv("HOME", str(desk.folder))
    desk.repo.write({"src/big": bytes(5 << 20)})
    desk.write_policy()
    return desk


def test_a_kill_at_each_step_of_a_landing(desk):
    old = desk.state()
    outcomes = []
    for fatal in itertools.count(1):
        died = killed_at(fatal, call(desk.policy, "run_command", command=["sh", "-c", WRECK]))
        asyncio.run(call(desk.policy, None))
        outcomes.append(desk.state())
        if outcomes[-1] != old:
            asyncio.run(undo_newest(desk.policy, 1))
            assert desk.state() == old
        if not died:
            break
    new = outcomes[-1]
    assert new != old and outcomes.count(old) >= 2 and outcomes.count(new) >= 5
    assert outcomes.count(old) + outcomes.count(new) == len(outcomes)


def test_a_kill_at_each_step_of_a_checkout(desk):
    desk.repo.branch("other", {"a.txt": "new", "fresh/file": ""})
    old = desk.state()
    outcomes = []
    for fatal in itertools.count(1):
        died = killed_at(fatal, call(desk.policy, "git_checkout", repo_path=".", branch_name="other"))
        asyncio.run(call(desk.policy, None))
        outcomes.append(desk.state())
        assert not list(desk.project.glob(".git/*.lock")) and not list(desk.project.glob(".git/.stockade-*"))
        if outcomes[-1] != old:
            desk.repo.git("switch", "-q", "main")
        if not died:
            break
    new = outcomes[-1]
    assert new != old and outcomes.count(old) >= 2 and outcomes.count(new) >= 5
    assert outcomes.count(old) + outcomes.count(new) == len(outcomes)


def test_a_kill_at_each_step_of_an_undo(desk):
    first = desk.state()
    asyncio.run(call(desk.policy, "run_command", command=["sh", "-c", WRECK]))
    asyncio.run(call(desk.policy, "git_add", repo_path=".", files=["."]))
    asyncio.run(call(desk.policy, "git_commit", repo_path=".", message="Wreck"))
    wrecked = desk.state()
    saved = desk.folder.with_name(f"{desk.folder.name}-saved")
    shutil.copytree(desk.folder, saved, symlinks=True)
    outcomes = []
    for fatal in itertools.count(1):
        died = killed_at(fatal, undo_newest(desk.policy, 3))
        asyncio.run(call(desk.policy, None))
        outcomes.append(desk.state())
        if not died:
            break
        shutil.rmtree(desk.folder)
        shutil.copytree(saved, desk.folder, symlinks=True)
    assert outcomes[-1] == first and outcomes.count(wrecked) >= 2 and outcomes.count(first) >= 8
    assert outcomes.count(wrecked) + outcomes.count(first) == len(outcomes)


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
