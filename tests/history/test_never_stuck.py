"""No state of the project or of the history makes later calls fail for good. `doctor` and `forget` help the person."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from datetime import datetime

import pytest

from support import STOCKADE, descendants, plant, stockade, tree_of

MB = 1 << 20


def works(desk):
    desk.ok("write_file", path="probe", content="probe")
    desk.undo()
    assert not (desk.project / "probe").exists() and not list(desk.project.glob("**/.stockade-transit-*"))
    return True


@pytest.fixture
def small_disk(desk):
    """Gives a function that mounts 20 MB at a folder, for the server and for commands, and gives our way to it."""
    holders = []

    def mount(folder):
        folder.mkdir(parents=True, exist_ok=True)
        script = 'mount -t tmpfs -o size=20m none "$1" && echo && exec cat'
        holder = subprocess.Popen(["unshare", "-Urm", "sh", "-c", script, "sh", folder], stdin=-1, stdout=-1)
        holder.stdout.readline()
        holders.append(holder)
        desk.prefix = ["nsenter", "-t", str(holder.pid), "-U", "-m", "--preserve-credentials"]
        return type(folder)(f"/proc/{holder.pid}/root{folder}")

    yield mount
    for holder in holders:
        holder.communicate()


def fill(path):
    with pytest.raises(OSError, match="No space"), open(path, "wb", 0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")
@pytest.mark.parametrize("size", [1, 5 * MB])
def test_a_folder_that_another_user_has_filled_is_refused_beforehand(desk, size):
    desk.repo.write({"data/mine": "mine", "data/docker/theirs": bytes(size), "loose/theirs": bytes(size)})
    (desk.project / "loose/empty").mkdir()
    of_root = ["data/docker", "data/docker/theirs", "loose/theirs", "loose/empty"]
    session = desk.serve_as_ordinary_user(of_root, history={"keep": "5s"})
    first = tree_of(desk.project)
    refused = session.call("delete_file", path="data", recursive=True)
    assert "data/docker cannot be emptied" in refused.text and tree_of(desk.project) == first and works(desk)
    desk.ok("delete_file", path="loose", recursive=True)
    desk.undo()
    assert tree_of(desk.project) == first
    desk.ok("delete_file", path="loose", recursive=True)
    assert desk.cli("forget", "--yes").returncode == 0 and desk.kept_bytes() == 0 and works(desk)


def test_a_deletion_that_the_state_disk_cannot_take_is_refused_beforehand(desk, small_disk):
    desk.repo.write({"large": os.urandom(30 * MB), "medium": os.urandom(6 * MB)})
    first = desk.state()
    small_disk(desk.folder / ".local/state")
    refused = desk.serve().call("delete_file", path="large")
    assert "No space left" in refused.text and "stockade forget" in refused.text and desk.state() == first
    desk.ok("delete_file", path="medium")
    assert works(desk)
    desk.undo_all()
    assert desk.state() == first


@pytest.mark.parametrize("words", [(), ("--before", "0s")])
def test_forget_frees_a_state_disk_that_is_full(desk, small_disk, words):
    desk.repo.write({"medium": os.urandom(6 * MB)})
    state = small_disk(desk.folder / ".local/state")
    desk.serve()
    desk.ok("delete_file", path="medium")
    desk.session.process.terminate()
    desk.session.process.wait()
    fill(state / "filler")
    done = desk.cli("forget", "--yes", *words)
    assert done.returncode == 0 and "frees 6.00 MB" in done.stdout, done.stdout + done.stderr
    desk.connect()
    assert works(desk)


def test_a_full_disk_refuses_changes_whole_and_only_for_as_long_as_it_lasts(desk, small_disk):
    state = small_disk(desk.folder / ".local/state")
    session = desk.serve()
    desk.ok("write_file", path="a.txt", content="recorded")
    before = desk.state()
    fill(state / "filler")
    assert session.call("write_file", path="a.txt", content="x" * MB).failed
    assert session.call("git_add", repo_path=".", files=["."]).failed
    assert desk.state() == before
    (state / "filler").unlink()
    assert works(desk)


DAMAGE = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "log removed": lambda path: path.with_name("changes.sqlite-wal").unlink(),
    "folder removed": lambda path: shutil.rmtree(path.parent),
    "all removed": lambda path: shutil.rmtree(path.parents[1]),
    "overwritten": lambda path: [each.write_bytes(b"damage" * 5000) for each in path.parent.glob("changes.sqlite*")],
    "journal overwritten": lambda path: path.with_name("landing.jsonl").write_bytes(b"\0damage\n{}\n"),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_change_is_recorded_or_refused_whatever_has_become_of_the_history(desk, how):
    session = desk.serve()
    desk.ok("write_file", path="first", content="")
    DAMAGE[how](next(desk.history.glob("*/changes.sqlite")))
    if session.call("write_file", path="a.txt", content="new").failed:
        assert (desk.project / "a.txt").read_text() == "one\n"
        desk.ok("write_file", path="a.txt", content="new")
    code = desk.cli("undo", "--yes", "--since", desk.began).returncode
    assert (desk.project / "a.txt").read_text() == "one\n" and works(desk)
    if how not in ("folder removed", "all removed"):  # then nothing is left to show that there was more
        assert code == int((desk.project / "first").exists())


def test_doctor_finds_damage_and_its_advice_mends_it(desk):
    desk.repo.write({"large": os.urandom(5 * MB)})
    desk.serve()
    desk.ok("delete_file", path="large")
    desk.session.process.terminate()
    desk.session.process.wait()
    assert "The history is sound (1 change, 5.00 MB)" in desk.cli("doctor").stdout
    [kept] = desk.history.glob("*/contents/*")
    kept.rename(desk.folder / "away")
    found = desk.cli("doctor")
    assert found.returncode == 1 and "earlier versions of" in found.stdout and "large" in found.stdout
    (desk.folder / "away").rename(kept)

    for path in desk.history.glob("*/changes.sqlite*"):
        path.write_bytes(b"damage" * 5000)
    found = desk.cli("doctor")
    assert found.returncode == 1 and "is damaged" in found.stdout and "stockade forget" in found.stdout
    desk.connect()
    assert "was damaged" in desk.ok("write_file", path="new", content="").notice
    found = desk.cli("doctor")
    assert found.returncode == 0 and "set aside" in found.stdout and list(desk.history.glob("*/damaged/*/contents/*"))
    assert "frees 5." in desk.cli("forget", "--yes").stdout and "set aside" not in desk.cli("doctor").stdout


def test_forget_removes_a_history_that_cannot_be_read(desk):
    desk.serve()
    desk.ok("write_file", path="a.txt", content="new")
    desk.session.process.terminate()
    desk.session.process.wait()
    for path in desk.history.glob("*/changes.sqlite*"):
        path.write_bytes(b"damage" * 5000)
    assert desk.cli("changes").returncode == 2 and desk.cli("forget", "--yes").returncode == 0
    assert desk.changes() == [] and desk.cli("doctor").returncode == 0


def test_forget_shows_what_it_would_free_and_asks(desk):
    desk.repo.write({"older": os.urandom(5 * MB), "newer": os.urandom(6 * MB)})
    desk.serve()
    desk.ok("delete_file", path="older")
    time.sleep(0.01)
    between = datetime.now().isoformat()
    desk.ok("delete_file", path="newer")

    def answering(answer):
        argv = [*STOCKADE, "forget", "--before", between]
        return subprocess.run(
            argv, input=answer, capture_output=True, text=True, cwd=desk.project, env=os.environ | desk.env
        )

    declined = answering("n\n")
    assert declined.returncode == 1 and "this change frees 5.00 MB" in declined.stdout
    assert answering("").returncode == 2 and len(desk.changes()) == 2
    assert answering("y\n").returncode == 0 and desk.kept_bytes() < 7 * MB
    assert "nothing to forget" in answering("").stdout
    assert "no longer keeps some changes" in desk.undo_all(code=1)
    assert (desk.project / "newer").exists() and not (desk.project / "older").exists() and works(desk)


def test_a_long_undo_shows_how_far_it_is(desk):
    desk.serve()
    desk.sh("mkdir many; cd many; seq 40000 | xargs touch")
    done = desk.cli("undo", "--yes")
    assert done.returncode == 0 and " of 40,00" in done.stderr
    assert not (desk.project / "many").exists()


@pytest.mark.parametrize("pattern", ["notes.sqlite*", "*.json"])
def test_doctor_reports_the_other_files_of_the_history(desk, pattern):
    desk.serve()
    desk.sh("true", "dash")
    desk.session.process.terminate()
    desk.session.process.wait()
    for path in desk.history.glob(pattern):
        path.write_bytes(b"damage" * 5000)
    found = stockade("doctor", env=desk.env, cwd=desk.project)
    assert found.returncode == 1 and str(desk.history) in found.stdout and desk.cli("changes").returncode == 0
    desk.connect()
    assert not (desk.sh("true", "dash").failed and desk.sh("true", "dash").failed)
    assert works(desk) and desk.cli("doctor").returncode == 0


def test_what_is_forgotten_does_not_count_against_a_later_undo(desk):
    desk.serve()
    desk.ok("write_file", path="first", content="")
    assert desk.cli("forget", "--yes").returncode == 0
    desk.began = datetime.now().isoformat()
    desk.ok("write_file", path="second", content="")
    desk.undo_all()
    assert not (desk.project / "second").exists()


def cut_off_landing(desk, **keys):
    """Kills a server when it has deleted some of 3,000 files."""
    desk.repo.write({f"many/{number}": str(number) for number in range(3000)})
    first = desk.state()
    session = desk.serve(**keys)
    session.begin_call("run_command", command=["sh", "-c", "rm many/*"])
    while len(os.listdir(desk.project / "many")) == 3000:
        pass
    for pid in (session.process.pid, *descendants(session.process.pid)):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    session.process.wait()
    assert next(desk.history.glob("*/landing.jsonl")).stat().st_size
    return first


def test_a_server_above_a_renamed_project_recovers_it_under_its_new_name(desk, start):
    first = cut_off_landing(desk)
    desk.project = desk.repo.path = desk.project.rename(desk.folder / "renamed")
    assert not start("filesystem", desk.folder, env=desk.env).call("list_directory", path="renamed").failed
    assert os.listdir(desk.project / "many") == [] and not list(desk.project.glob(".stockade-*"))
    assert stockade("undo", "--yes", env=desk.env, cwd=desk.project).returncode == 0 and desk.state() == first


def test_a_copy_of_a_project_that_was_cut_off_keeps_its_history_and_its_holder(desk):
    cut_off_landing(desk)
    shutil.copytree(desk.project, desk.folder / "copy", symlinks=True)
    shutil.rmtree(desk.project)
    (desk.folder / "copy").rename(desk.project)
    before = tree_of(desk.project)
    listed = desk.cli("changes")
    assert "run_command" in listed.stdout and "before this folder was copied" in listed.stderr
    assert tree_of(desk.project) == before
    desk.undo()
    assert len(os.listdir(desk.project / "many")) == 3000


def test_a_description_that_is_removed_is_written_again(desk):
    desk.serve()
    desk.ok("write_file", path="first", content="")
    next(desk.history.glob("*.json")).unlink()
    assert works(desk)


def test_doctor_finds_a_history_that_a_server_cannot_write(desk):
    desk.serve_as_ordinary_user()
    desk.ok("write_file", path="first", content="")
    path = next(desk.history.glob("*/changes.sqlite"))
    path.chmod(0o400)
    found = desk.cli("doctor")
    assert found.returncode == 1 and f"{path} cannot be written" in found.stdout
    path.chmod(0o600)
    assert desk.cli("doctor").returncode == 0


def test_a_grant_that_is_deleted_after_a_kill_does_not_jam_the_other(desk, start):
    other = plant(desk.folder / "other", {"file": "old"})
    cut_off_landing(desk, files={"write": [desk.project, other]})
    shutil.rmtree(desk.project)
    assert not start("filesystem", other, env=desk.env).call("write_file", path="file", content="new").failed
    done = stockade("undo", "--yes", env=desk.env, cwd=other)
    assert done.returncode == 0 and "is left out" in done.stderr and (other / "file").read_text() == "old"
