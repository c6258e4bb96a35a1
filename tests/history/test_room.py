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


def never_asks(session):
    session.answer = lambda _: pytest.fail("nobody need be asked")


def test_what_could_never_fit_is_named_in_the_question_and_the_rest_is_kept(desk):
    desk.repo.write({"work": os.urandom(300 * KB), "node_modules/huge": os.urandom(6000 * KB), "old": "old"})
    first = desk.state()
    session = desk.serve(history={"max_bytes": "1MB"})
    desk.ok("delete_file", path="old")
    asked = []
    session.answer = lambda request: asked.append(request["params"]["message"]) or YES
    assert "no longer keeps earlier versions of node_modules/huge" in desk.sh("rm -r work node_modules").notice
    assert "could then not be brought back: node_modules/huge." in asked[0] and desk.kept_bytes() < 1024 * KB
    assert "no longer kept: node_modules/huge" in desk.cli("changes").stdout
    assert "node_modules/huge: the history no longer keeps it" in desk.undo_all(code=1)
    assert {name for name in first if desk.state().get(name) != first[name]} == {"node_modules/huge"} | {
        "status --porcelain"
    }


def test_a_jobs_change_that_does_not_fit_is_said_to_wait_and_lands_once_there_is_room(desk):
    desk.repo.write({"first": os.urandom(700 * KB), "second": os.urandom(700 * KB)})
    desk.serve(history={"max_bytes": "1MB"})
    desk.ok("delete_file", path="first")
    desk.sh("rm second; echo removed; sleep 60", background=True)
    eventually(lambda: "removed" in desk.ok("job_output", job="job-1", wait=0.1).text)
    desk.ok("list_directory", path=".")
    assert "has not landed. Each call tries again" in desk.ok("job_output", job="job-1", wait=0).notice
    assert (desk.project / "second").exists()
    assert desk.cli("forget", "--yes").returncode == 0
    desk.ok("list_directory", path=".")
    assert not (desk.project / "second").exists()


def test_with_no_policy_a_deletion_that_cannot_be_kept_is_not_done_unasked(desk, start):
    with open(desk.project / "huge", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 2100 * KB * KB)
    session = start("filesystem", desk.project, env=desk.env)
    assert "history.full" in session.call("write_file", path="huge", content="").text
    assert (desk.project / "huge").stat().st_size and not session.call("write_file", path="a.txt", content="").failed
    (desk.project / "huge").unlink()


def test_a_version_is_kept_once_whichever_call_or_name_it_came_from(desk):
    ours, theirs = os.urandom(5000 * KB), os.urandom(5000 * KB)
    desk.repo.commit({"large": ours})
    desk.repo.branch("other", {"large": theirs})
    desk.repo.write({"twin": ours})
    first = desk.state()
    never_asks(desk.serve(history={"max_bytes": "12MB"}))
    for number in range(11):
        desk.ok("git_checkout", branch_name="main" if number % 2 else "other")
    desk.ok("delete_file", path="twin")
    assert 10_000 * KB <= desk.kept_bytes() < 10_100 * KB
    desk.undo_all()
    assert desk.state() == first


def test_a_file_that_only_looks_like_the_models_is_the_persons(desk):
    thesis = os.urandom(600 * KB)
    desk.repo.write({"data/thesis": thesis, "other": os.urandom(600 * KB)})
    desk.serve(history={"max_bytes": "1MB"}).answer = lambda _: {"action": "decline"}
    desk.sh(f"mkdir d; head -c {600 * KB} /dev/urandom > d/thesis; touch -r data/thesis d/thesis")
    desk.ok("move_file", source="d", destination="away")
    desk.ok("move_file", source="data", destination="d")
    assert "added d/sparse" in desk.sh("truncate -s 2100M d/sparse").notice
    desk.ok("delete_file", path="d", recursive=True)
    desk.ok("delete_file", path="away", recursive=True)
    assert "history.full" in desk.session.call("delete_file", path="other").text
    desk.undo_all()
    assert (desk.project / "data/thesis").read_bytes() == thesis


@pytest.mark.parametrize("precious", ["src/build/plan.py", "node_modules/patched.js", "branch", "stash"])
def test_nothing_of_the_persons_goes_when_the_model_fills_it(desk, precious):
    repo = desk.repo
    repo.commit({"src/build/plan.py": "committed"})
    repo.branch("branch", {"only-there": "work"})
    repo.write({"a.txt": "stashed"})
    repo.git("stash")
    repo.write({"src/build/plan.py": "uncommitted", "node_modules/patched.js": "patched"})
    first = desk.state()
    session = desk.serve(history={"max_bytes": "1MB"})
    session.answer = lambda request: {"action": "decline"} if "history" in request["params"]["message"] else YES
    if precious == "branch":
        desk.ok("git_delete_branch", branch_name="branch")
    elif precious == "stash":
        desk.ok("git_stash", action="drop")
    else:
        desk.ok("delete_file", path=precious)
    for _ in range(4):
        assert "junk" in desk.sh(f"head -c {600 * KB} /dev/urandom > junk").notice
    assert "history.full" in desk.sh("mkdir many; cd many; seq 4000 | xargs touch").notice
    desk.undo_all()
    assert desk.state() == first


def test_files_are_weighed_by_the_disk_that_they_take(desk):
    desk.repo.write({"data/name0": os.urandom(300 * KB), "data/sparse": "start"})
    os.truncate(desk.project / "data/sparse", 1 << 40)
    for number in range(1, 30):
        os.link(desk.project / "data/name0", desk.project / f"data/name{number}")

    def shape(folder):
        files = [path.stat() for path in sorted((desk.project / folder).iterdir())]
        return [(each.st_size, each.st_nlink, each.st_blocks < 1000) for each in files]

    first = shape("data")
    never_asks(desk.serve(history={"max_bytes": "1MB"}))
    desk.ok("copy_file", source="data", destination="copy")
    assert shape("copy") == first
    desk.ok("delete_file", path="data", recursive=True)
    desk.sh("rm -r copy")
    assert desk.kept_bytes() < 400 * KB
    desk.undo(*(change["id"] for change in desk.changes()[:2]))
    assert shape("data") == shape("copy") == first


def test_the_model_cannot_flush_it_with_its_own_files(desk):
    desk.repo.write({"a.txt": "uncommitted", "log": "mine"})
    first = desk.state()
    never_asks(desk.serve(history={"max_bytes": "1MB"}))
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
    session = desk.serve(history={"max_bytes": "1MB"})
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


def test_with_full_drop_the_oldest_go_unasked_but_not_for_a_change_that_could_never_fit(desk):
    desk.repo.write({"first": os.urandom(700 * KB), "second": os.urandom(700 * KB), "huge": os.urandom(5000 * KB)})
    desk.serve(history={"max_bytes": "1MB", "full": "drop"})
    desk.ok("delete_file", path="first")
    assert "earlier versions of huge" in desk.ok("delete_file", path="huge").notice and len(desk.changes()) == 2
    assert "one old change" in desk.ok("delete_file", path="second").notice
    assert "no longer keeps 1 older" in desk.cli("changes").stderr
    assert "no longer keeps some changes" in desk.undo_all(code=1) and (desk.project / "second").exists()


def test_a_server_that_keeps_less_long_does_not_expire_anothers_changes(desk):
    desk.serve()
    desk.ok("delete_file", path="a.txt")
    began = desk.began
    desk.serve(history={"keep": "1s"})
    time.sleep(1.1)
    desk.ok("write_file", path="new", content="")
    assert any(change["tool"] == "delete_file" for change in desk.changes("--since", began))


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
        ("history: {full: drop}", "history: {max_bytes: 1 GB}", History(max_bytes=1 << 30, full="drop")),
    ],
)
def test_the_section_as_people_type_it(tmp_path, base, text, expected):
    programs = "command: {programs: {a: {write: staged}, b: {write: yes}, c: {write: false}}}"
    plant(tmp_path, {"base.yaml": f"version: 1\n{base}", "policy.yaml": f"extends: base.yaml\n{programs}\n{text}"})
    policy = load(str(tmp_path / "policy.yaml"), installation())
    assert policy.history == expected
    assert [program.write for program in policy.document.command.programs.values()] == ["staged", True, False]


@pytest.mark.parametrize("then", ["undo", "delete"])
def test_a_file_that_a_program_has_moved_stays_the_persons_though_it_was_not_kept(desk, then):
    desk.repo.write({"data/thesis": os.urandom(5000 * KB)})
    first = desk.state()
    session = desk.serve(history={"max_bytes": "1MB"})
    session.answer = lambda _: YES
    assert "no longer keeps" in desk.sh("mv data moved").notice
    session.answer = lambda _: {"action": "decline"}
    if then == "delete":
        assert "history.full" in session.call("delete_file", path="moved/thesis").text
    desk.undo()
    assert desk.state() == first


def test_an_edited_file_that_is_deleted_counts_as_the_persons(desk):
    desk.repo.write({"thesis": os.urandom(300 * KB).hex()[: 400 * KB], "other": os.urandom(700 * KB)})
    session = desk.serve(history={"max_bytes": "1MB"})
    desk.ok("write_file", path="thesis", content="agent", append=True)
    edited = (desk.project / "thesis").read_bytes()
    desk.ok("delete_file", path="thesis")
    asked = []
    session.answer = lambda request: asked.append(request["params"]["message"]) or {"action": "decline"}
    assert session.call("delete_file", path="other").failed and "Allow delete_file (deleted other)?" in asked[0]
    desk.undo()
    assert (desk.project / "thesis").read_bytes() == edited


def test_the_persons_version_outlasts_a_version_made_from_it_that_is_dropped(desk):
    desk.repo.write({"thesis": "the person's"})
    never_asks(desk.serve(history={"max_bytes": "1MB", "keep": "8s"}))
    desk.sh(f"head -c {2000 * KB} /dev/urandom >> thesis")
    expired = time.monotonic() + 8
    time.sleep(6)
    assert "no longer keeps" in desk.ok("write_file", path="thesis", content="gone").notice
    time.sleep(max(0, expired - time.monotonic()))
    desk.undo_all()
    assert (desk.project / "thesis").read_text() == "the person's"


@pytest.mark.parametrize("script", ["mv data data.1; touch data", "mv data lib/data"])
def test_a_file_that_was_not_kept_comes_back_from_where_a_program_moved_it(desk, script):
    desk.repo.write({"data": os.urandom(5000 * KB)})
    first = desk.state()
    desk.serve(history={"max_bytes": "1MB"}).answer = lambda _: YES
    desk.ok("move_file", source="src", destination="lib")
    assert "no longer keeps" in desk.sh(script).notice
    desk.undo_all()
    assert desk.state() == first


def test_a_yes_to_forget_an_edit_does_not_lose_the_edited_file_too(desk):
    desk.repo.write({"thesis": os.urandom(50 * KB), "a": os.urandom(600 * KB), "b": os.urandom(600 * KB)})
    desk.serve(history={"max_bytes": "1MB"}).answer = lambda _: YES
    desk.sh("echo agent >> thesis; rm a")
    edited = desk.state()
    assert "one old change" in desk.sh("echo oops > thesis; rm b").notice
    desk.undo()
    assert desk.state() == edited


def test_builds_do_not_fill_it_because_the_first_removed_a_file_of_the_persons(desk):
    desk.repo.write({"dist/index-old.js": "1"})
    never_asks(desk.serve(history={"max_bytes": "1MB"}))
    for number in range(8):
        assert "added dist/" in desk.sh(f"rm dist/*; head -c {300 * KB} /dev/urandom > dist/index-{number}.js").notice


def test_a_restored_file_is_the_persons_though_it_has_the_inode_of_the_models_copy(desk):
    desk.repo.write({"thesis": os.urandom(5000 * KB), "other": os.urandom(7000 * KB)})
    desk.serve(history={"max_bytes": "10MB"}).answer = lambda _: {"action": "decline"}
    desk.sh("cp -p thesis backup")
    inode = (desk.project / "backup").stat().st_ino
    desk.ok("delete_file", path="backup")
    desk.ok("delete_file", path="thesis")
    desk.undo_all()
    assert (desk.project / "thesis").stat().st_ino == inode
    desk.ok("delete_file", path="other")
    assert "history.full" in desk.session.call("delete_file", path="thesis").text
