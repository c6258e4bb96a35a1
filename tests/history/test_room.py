"""The bounds of the history."""

import os
import time

import pytest

from stockade.attacks.session import YES
from stockade.registry import installation
from stockade_policy.loading.load import load
from stockade_policy.model import History
from support import eventually, plant

KB = 1024


def bytes_kept(desk):
    return sum(path.stat().st_size for path in desk.history.rglob("*") if path.is_file() and "-wal" not in path.name)


def test_dependencies_go_first_and_the_reply_and_the_list_say_so(desk):
    desk.repo.write({"work": os.urandom(300 * KB), **{f"node_modules/p/{n}": os.urandom(100 * KB) for n in range(60)}})
    work = (desk.project / "work").read_bytes()
    desk.serve(history={"max_bytes": "1MB", "full": "confirm"})
    assert "no longer keeps earlier versions of node_modules" in desk.sh("rm -r work node_modules").notice
    assert "no longer kept: node_modules" in desk.cli("changes").stdout and bytes_kept(desk) < 1024 * KB
    assert "node_modules: the history no longer keeps it" in desk.undo(code=1)
    assert (desk.project / "work").read_bytes() == work and not (desk.project / "node_modules").exists()


def test_the_model_cannot_flush_it_with_its_own_files(desk):
    desk.repo.write({"a.txt": "uncommitted", "log": "mine"})
    first = desk.state()
    desk.serve(history={"max_bytes": "1MB", "full": "confirm"}).answer = lambda _: pytest.fail("nobody need be asked")
    desk.ok("git_stash")
    desk.ok("write_file", path="log", content="agent", append=True)
    desk.ok("delete_file", path="src", recursive=True)
    for number in range(12):
        desk.ok("write_file", path="a.txt", content=f"{number}" * 200 * KB)
    desk.undo_all()
    assert desk.state() == first


@pytest.mark.parametrize("how", ["delete_file", "command", "git_restore", "through a build folder"])
def test_losing_the_persons_files_for_good_needs_confirmation(desk, how):
    desk.repo.commit({"first": "", "second": ""})
    desk.repo.write({"first": os.urandom(700 * KB), "second": os.urandom(700 * KB)})
    session = desk.serve(history={"max_bytes": "1MB", "full": "confirm"})
    desk.ok("delete_file", path="first")
    path = desk.project / "second"
    if how == "through a build folder":
        desk.ok("create_directory", path="build")
        desk.ok("move_file", source="second", destination="build/second")
        path = desk.project / "build/second"
    asked = []

    def destroy(answer):
        session.answer = lambda request: asked.append(request["params"]["message"]) or answer
        if how == "command":
            return desk.sh("rm second")
        if how == "git_restore":
            return session.call("git_restore", repo_path=".", paths=["second"])
        return session.call("delete_file", path=path)

    assert destroy({"action": "decline"}).failed and path.stat().st_size == 700 * KB
    done = destroy(YES)
    assert not done.failed and "no longer keeps" in done.notice and not (path.exists() and path.stat().st_size)
    assert len(asked) == 2 and "could no longer be undone" in asked[0]
    desk.undo()
    assert path.stat().st_size == 700 * KB


def test_by_default_the_oldest_go_unasked_but_not_for_a_change_that_could_never_fit(desk):
    desk.repo.write({"first": os.urandom(700 * KB), "second": os.urandom(700 * KB), "huge": os.urandom(5000 * KB)})
    desk.serve(history={"max_bytes": "1MB"})
    desk.ok("delete_file", path="first")
    assert "earlier versions of huge" in desk.ok("delete_file", path="huge").notice and len(desk.changes()) == 2
    assert "one old change" in desk.ok("delete_file", path="second").notice
    assert "no longer keeps 1 older" in desk.cli("changes").stderr


def test_old_changes_expire_and_so_does_a_history_that_nobody_uses(desk, start, tmp_path):
    desk.serve(history={"keep": "1s"})
    desk.ok("write_file", path="a.txt", content="FIRST")
    time.sleep(1.1)
    desk.ok("write_file", path="b.txt", content="")
    assert all(change["paths"][0]["path"].endswith("b.txt") for change in desk.changes())
    [folder] = (path for path in desk.history.iterdir() if path.is_dir())
    desk.session.process.terminate()
    desk.session.process.wait()
    time.sleep(1.1)
    start("postgres", env=desk.env)
    eventually(lambda: not folder.exists())


def test_it_can_be_turned_off(desk):
    desk.repo.write({"a.txt": "MARK-OF-THE-PERSON"})
    desk.serve(history=False)
    desk.ok("git_restore", paths=["a.txt"])
    desk.ok("write_file", path="a.txt", content="new")
    desk.sh("rm -r src")
    desk.sh("true", "dash")
    assert desk.changes() == [] and "history: false" in desk.undo(code=1) and not (desk.project / "src").exists()


@pytest.mark.parametrize(
    ("base", "text", "expected"),
    [
        ("", "", History()),
        ("", "history: off", None),
        ("history: false", "history: {keep: 2d}", History(keep=2 * 86400)),
        ("history: {full: confirm}", "history: {max_bytes: 1 GB}", History(max_bytes=1 << 30, full="confirm")),
    ],
)
def test_the_section_as_people_type_it(tmp_path, base, text, expected):
    programs = "command: {programs: {a: {write: staged}, b: {write: yes}, c: {write: false}}}"
    plant(tmp_path, {"base.yaml": f"version: 1\n{base}", "policy.yaml": f"extends: base.yaml\n{programs}\n{text}"})
    policy = load(str(tmp_path / "policy.yaml"), installation())
    assert policy.history == expected
    assert [program.write for program in policy.document.command.programs.values()] == ["staged", True, False]
