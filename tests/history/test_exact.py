"""An undo that exits with 0 has restored everything. Any other has restored all that it could."""

import os
import random
import shutil
import sqlite3
import subprocess
from contextlib import closing
from datetime import datetime

import pytest
from msgspec import msgpack

from stockade.history.worker import digests
from support import stockade, tree_of

LARGE = 9 << 20

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")


def rights(folder):
    """Owners, modes, lists and extended attributes."""
    paths = sorted(path for path in folder.rglob("*") if ".git" not in path.parts and not path.is_symlink())
    return {
        str(path.relative_to(folder)): (
            (path.stat().st_uid, path.stat().st_gid, oct(path.stat().st_mode)),
            {name: os.getxattr(path, name) for name in os.listxattr(path)},
        )
        for path in paths
    }


@pytest.mark.parametrize("size", [10, LARGE])
def test_a_file_with_the_same_size_time_and_inode_is_not_taken_for_the_old_one(desk, size):
    path = desk.project / "file"
    path.write_bytes(b"p" * size)
    old = path.stat()
    desk.serve()
    desk.sh(f"touch -r file /tmp/time; head -c {size} /dev/zero | tr '\\0' m > file; touch -r /tmp/time file")
    assert path.stat().st_mtime_ns == old.st_mtime_ns and path.read_bytes()[:1] == b"m"
    with closing(sqlite3.connect(next(desk.history.glob("*/changes.sqlite")))) as database, database:
        # Whether the file system uses an inode again is chance, so the record is made to say that it did.
        [(before,)] = database.execute("SELECT before FROM entries")
        inodes = (msgpack.encode(number) for number in (old.st_ino, path.stat().st_ino))
        database.execute("UPDATE entries SET before = ?", (forged := before.replace(*inodes),))
    assert forged != before
    desk.undo()
    assert path.read_bytes() == b"p" * size


def test_the_persons_edit_is_seen_though_it_keeps_the_size_and_the_time(desk):
    desk.serve()
    desk.sh(f"head -c {LARGE} /dev/urandom > made")
    path = desk.project / "made"
    old = path.stat()
    with open(path, "r+b") as file:
        file.write(b"the person's")
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert "made: it has been changed since" in desk.undo(code=1) and path.exists()


CHANGES = {
    "write": lambda desk: desk.ok("write_file", path="shared/file", content="new"),
    "edit": lambda desk: desk.ok("edit_file", path="shared/file", edits=[{"oldText": "first", "newText": "1"}]),
    "append": lambda desk: desk.ok("write_file", path="shared/file", content="new", append=True),
    "in place": lambda desk: desk.sh("echo more >> shared/file"),
    "by rename": lambda desk: desk.sh("sed -i s/first/1/ shared/file"),
    "delete": lambda desk: desk.ok("delete_file", path="shared", recursive=True),
    "remove": lambda desk: desk.sh("rm -r shared"),
    "write, move": lambda desk: [CHANGES["write"](desk), desk.ok("move_file", source="shared", destination="moved")],
    "write, delete": lambda desk: [CHANGES["write"](desk), CHANGES["delete"](desk)],
    "append, delete": lambda desk: [CHANGES["append"](desk), CHANGES["delete"](desk)],
}


@pytest.mark.parametrize(
    ("how", "size"), [*((how, 10) for how in CHANGES), *((how, LARGE) for how in ("write", "append, delete"))]
)
def test_lists_and_attributes_survive_a_change_and_its_undo(desk, how, size):
    desk.repo.write({"shared/file": "first\n" + "x" * size, "shared/plain": "plain"})
    folder = desk.project / "shared"
    (folder / "file").chmod(0o600)
    subprocess.run(["setfacl", "-m", "u:4242:rw", folder / "file"], check=True)
    subprocess.run(["setfacl", "-m", "u:4343:rx,d:u:4343:r", folder], check=True)
    for path in (folder, folder / "file", folder / "plain"):
        os.setxattr(path, "user.origin", b"\0mine")
    desk.serve_as_ordinary_user()
    first, first_rights = desk.state(), rights(desk.project)
    CHANGES[how](desk)
    changed, changed_rights = desk.state(), rights(desk.project)
    assert changed != first
    if how in ("write", "edit", "append", "in place"):
        assert changed_rights == first_rights
    desk.undo_all()
    assert desk.state() == first and rights(desk.project) == first_rights
    desk.undo()
    assert desk.state() == changed and rights(desk.project) == changed_rights


def test_a_list_that_cannot_be_carried_over_gives_the_group_nothing(desk):
    path = desk.project / "a.txt"
    path.chmod(0o600)
    subprocess.run(["setfacl", "-m", "u:4242:rw", path], check=True)
    os.link(path, desk.folder / "another name")
    desk.serve_as_ordinary_user()
    first = rights(desk.project)
    assert "could not be carried over" in desk.ok("write_file", path="a.txt", content="new").notice
    assert path.stat().st_mode & 0o777 == 0o600 and (desk.folder / "another name").read_text() == "one\n"
    desk.undo()
    assert rights(desk.project) == first and path.samefile(desk.folder / "another name")


def test_a_restored_file_is_its_own(desk):
    content = os.urandom(LARGE)
    desk.repo.write({"large": content, "twin": content})
    desk.serve()
    desk.ok("delete_file", path="twin")
    desk.ok("write_file", path="large", content="new")
    overwritten, deleted = (change["id"] for change in desk.changes())
    desk.undo(overwritten)
    with open(desk.project / "large", "r+b") as file:
        file.write(b"later")
    desk.undo(deleted)
    assert (desk.project / "twin").read_bytes() == content and desk.kept_bytes() == 0
    assert [(desk.project / name).stat().st_nlink for name in ("large", "twin")] == [1, 1]


def test_large_files_that_are_hashed_side_by_side_each_come_back(desk):
    desk.repo.write({f"data/{number}": os.urandom(2 << 20) for number in range(6)})
    before = desk.state()
    desk.serve()
    desk.ok("delete_file", path="data", recursive=True)
    assert all(digests.of_file(str(kept)).hex() == kept.name for kept in desk.history.glob("*/contents/*"))
    desk.undo()
    assert desk.state() == before


def test_a_kept_file_that_has_been_damaged_is_not_passed_off(desk):
    desk.repo.write({"large": os.urandom(LARGE)})
    desk.serve()
    desk.sh("rm large a.txt")
    kept = max(desk.history.glob("*/contents/*"), key=lambda path: path.stat().st_size)
    with open(kept, "r+b") as file:
        file.write(b"damage")
    assert "large: the history no longer keeps it" in desk.undo(code=1)
    assert (desk.project / "a.txt").exists() and not (desk.project / "large").exists()


@pytest.mark.parametrize("closer", ["agent", "person"])
def test_a_closed_folder_does_not_stop_an_undo(desk, closer):
    desk.serve_as_ordinary_user()
    first = desk.state()
    desk.sh("echo agent | tee a.txt src/b.py; mkdir made; touch made/file; chmod 000 made")
    if closer == "agent":
        desk.sh("chmod 000 src")
    else:
        (desk.project / "src").chmod(0)
    desk.undo_all()
    if closer == "person":
        assert (desk.project / "src").stat().st_mode & 0o777 == 0
        (desk.project / "src").chmod(int(first["src"][0], 8))
    assert desk.state() == first


@needs_root
def test_another_users_files_come_back_and_their_folders_are_named(desk):
    desk.repo.write({"secret": "root's", "readable": "root's too", "later/file": "old"})
    (desk.project / "secret").chmod(0o600)
    desk.serve_as_ordinary_user(of_root=["secret", "readable"])
    first = tree_of(desk.project), rights(desk.project)
    desk.ok("delete_file", path="secret")
    desk.ok("write_file", path="readable", content="new")
    desk.ok("write_file", path="later/file", content="new")
    os.chown(desk.project / "later", 0, 0)
    assert "later/file: its folder belongs to another user" in desk.undo_all(code=1)
    os.chown(desk.project / "later", 65534, 65534)
    desk.undo(desk.changes()[1]["id"])
    assert (tree_of(desk.project), rights(desk.project)) == first


def test_a_move_that_makes_paths_too_long_is_taken_back(desk):
    deep = "/".join(["d" * 200] * 11)
    desk.repo.write({f"one/{deep}/file": "mine", f"other/{deep}/file": "mine too"})
    first = desk.state()
    desk.serve()
    desk.ok("write_file", path=f"one/{deep}/file", content="agent")
    desk.ok("move_file", source="one", destination=f"other/{deep}/one")
    desk.undo_all()
    assert desk.state() == first


def test_a_move_is_taken_back_by_a_rename(desk):
    desk.repo.write({"data/large": os.urandom(LARGE)})
    inodes = [path.stat().st_ino for path in (desk.project / "data", desk.project / "data/large")]
    desk.serve()
    desk.ok("move_file", source="data", destination="src/data")
    assert "move     src/data -> data" in desk.undo() and desk.kept_bytes() == 0
    assert inodes == [path.stat().st_ino for path in (desk.project / "data", desk.project / "data/large")]


@pytest.mark.parametrize("seed", range(4))
def test_moves_that_are_in_each_others_way_are_taken_back_and_made_again(desk, seed):
    """Three files are large and alike, so that one content goes into and out of the history under several names."""
    desk.repo.write({f"{folder}/{name}": folder + name for folder in ("p", "q", "p/r") for name in "xy"})
    desk.repo.write(dict.fromkeys(["p/z", "q/z", "p/r/z"], b"large" * (1 << 20)))
    first = desk.state()
    session = desk.serve()
    choose = random.Random(seed).choice

    def change():
        paths = sorted(str(path.relative_to(desk.project)) for path in desk.project.glob("[!.]*/**/*"))
        folders = [".", *(path for path in (*paths, "p", "q") if (desk.project / path).is_dir())]
        old, new = choose([*paths, *"pqr"]), f"{choose(folders)}/{choose('pqrxyz')}"
        calls = [
            *[("move_file", {"source": old, "destination": new})] * 6,
            ("write_file", {"path": new, "content": str(choose(range(1000)))}),
            ("write_file", {"path": old, "content": "more", "append": choose([True, False])}),
            ("create_directory", {"path": new}),
            ("delete_file", {"path": old}),
        ]
        tool, arguments = choose(calls)
        session.call(tool, **arguments)

    for _ in range(2):
        earlier, since = desk.state(), datetime.now().isoformat()
        for _ in range(40):
            change()
        changed = desk.state()
        assert changed != earlier
        desk.undo("--since", since)
        assert desk.state() == earlier
        desk.undo()
        assert desk.state() == changed
    desk.undo_all()
    assert desk.state() == first


def test_a_path_chooses_the_newest_change_to_that_path(desk):
    desk.repo.write({"u.txt": "untracked"})
    desk.serve()
    desk.ok("delete_file", path="u.txt")
    desk.ok("git_create_branch", branch_name="other")
    desk.ok("write_file", path="a.txt", content="new")
    desk.ok("git_add", files=["a.txt"])
    desk.undo("--path", desk.project / "u.txt")
    assert (desk.project / "u.txt").read_text() == "untracked" and desk.repo.git("branch", "--list", "other")


def test_many_appends_to_a_large_log_need_room_for_one_copy(desk):
    log = desk.project / "log"
    log.write_bytes(content := os.urandom(1 << 20) * 20)
    desk.serve()
    for number in range(100):
        desk.ok("write_file", path="log", content=f"agent {number}\n", append=True)
        if not number % 10:
            with open(log, "a") as file:
                file.write("mine\n")
    counting = ["sh", "-c", '"$@" && grep wchar /proc/$$/io', "sh"]
    said = stockade("undo", "--yes", "--since", desk.began, "--policy", desk.policy, env=desk.env, prefix=counting)
    assert log.read_bytes() == content + b"mine\n" * 10 and desk.kept_bytes() < 1.1 * len(content)
    assert int(said.stdout.split()[-1]) < 1.5 * len(content)


def test_a_pipe_comes_back(desk):
    os.mkfifo(desk.project / "src/pipe", 0o640)
    first = desk.state()
    desk.serve()
    desk.ok("delete_file", path="src", recursive=True)
    desk.undo()
    assert desk.state() == first


@pytest.mark.parametrize("served_again", [False, True])
def test_a_history_follows_its_project_to_a_new_name(desk, start, served_again):
    first = desk.state()
    session = start("filesystem", desk.project, env=desk.env)
    assert not session.call("move_file", source="src", destination="lib").failed
    start("git", "--repository", desk.project, env=desk.env).call("git_add", repo_path=desk.project, files=["."])
    desk.project = desk.repo.path = desk.project.rename(desk.folder / "renamed")
    if served_again:
        assert not start("filesystem", desk.project, env=desk.env).call("write_file", path="a.txt", content="").failed
    assert "src -> lib" in stockade("changes", env=desk.env, cwd=desk.project).stdout
    done = stockade("undo", "--since", "1h", "--yes", env=desk.env, cwd=desk.project)
    assert done.returncode == 0 and desk.state() == first, done.stdout + done.stderr


def test_changes_keep_their_order_when_the_clock_is_set_back(desk, start):
    """Two servers with a history each write in turn. Each record is then given an earlier time than the last."""
    sessions = [desk.serve(), start("filesystem", desk.project / "src", env=desk.env)]
    for number in range(4):
        assert not sessions[number % 2].call("write_file", path=desk.project / "src/b.py", content=str(number)).failed
    for path in desk.history.glob("*/changes.sqlite"):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE changes SET time = time - 60 - 100 * (time - strftime('%s') + 5)")
    newest, *_ = changes = desk.changes()
    assert newest["time"] == min(change["time"] for change in changes)
    desk.undo(newest["id"])
    assert (desk.project / "src/b.py").read_text() == "2"
    desk.undo(*(change["id"] for change in changes[1:]))
    assert (desk.project / "src/b.py").read_text() == "two\n"


def test_an_undo_that_covers_what_cannot_be_undone_does_not_exit_with_0(desk):
    desk.serve()
    desk.ok("write_file", path="new", content="")
    desk.sh("touch in-place", "dash")
    assert "not undoable" in desk.undo_all(code=1) and not (desk.project / "new").exists()


def test_a_folder_that_comes_back_without_its_list_is_named(desk):
    subprocess.run(["setfacl", "-m", "u:4242:rwx", desk.project / "src"], check=True)
    desk.serve_as_ordinary_user()
    desk.ok("delete_file", path="src", recursive=True)
    desk.ok("create_directory", path="src")
    assert "leave    src: it is back, but" in desk.undo_all(code=1) and (desk.project / "src/b.py").exists()


def test_a_folder_that_came_back_without_its_list_gets_its_later_mode_again(desk):
    subprocess.run(["setfacl", "-m", "u:4242:rwx,g::-", desk.project / "src"], check=True)
    desk.serve_as_ordinary_user()
    desk.ok("delete_file", path="src", recursive=True)
    desk.ok("create_directory", path="src")
    later = rights(desk.project)
    desk.undo_all(code=1)
    desk.undo()
    assert rights(desk.project) == later


@pytest.mark.parametrize("how", ["by path", "move"])
def test_a_folder_that_is_made_on_the_way_is_as_it_was(desk, how):
    (desk.project / "src").chmod(0o710)
    os.setxattr(desk.project / "src", "user.origin", b"mine")
    first = rights(desk.project)
    desk.serve()
    if how == "move":
        desk.ok("move_file", source="src/b.py", destination="b.py")
    desk.ok("delete_file", path="src", recursive=True)
    desk.undo(*(["--path", desk.project / "src/b.py"] if how == "by path" else [desk.changes()[1]["id"]]))
    assert rights(desk.project) == first


def test_a_path_that_has_been_made_again_with_another_mode_is_named(desk):
    (desk.project / "src").chmod(0o700)
    desk.serve()
    desk.ok("delete_file", path="src", recursive=True)
    desk.ok("create_directory", path="src")
    assert "src: it has been made again" in desk.undo(desk.changes()[1]["id"], code=1)


def test_a_new_file_that_a_later_change_has_moved_is_named(desk):
    desk.serve()
    desk.ok("write_file", path="src/new", content="")
    desk.ok("move_file", source="src", destination="lib")
    assert "lib/new" in desk.undo(desk.changes()[1]["id"], code=1)


def test_a_folder_keeps_its_list_through_moves_out_of_it(desk):
    subprocess.run(["setfacl", "-m", "u:4242:rwx", desk.project / "src"], check=True)
    desk.serve_as_ordinary_user()
    first = rights(desk.project)
    desk.ok("move_file", source="src", destination="lib")
    desk.ok("move_file", source="lib/b.py", destination="b.py")
    desk.ok("move_file", source="a.txt", destination="lib/a.txt")
    desk.undo_all()
    assert rights(desk.project) == first


def test_attributes_are_restored_one_by_one(desk):
    os.setxattr(path := desk.project / "a.txt", "user.first", b"1")
    desk.serve()
    desk.sh("echo new > draft; mv draft a.txt")
    os.setxattr(path, "user.later", b"2")
    desk.undo()
    assert sorted(os.listxattr(path)) == ["user.first", "user.later"]


@needs_root
def test_a_capability_and_a_setgid_folder_come_back(desk):
    desk.serve_as_ordinary_user()
    os.setxattr(desk.project / "src/b.py", "security.capability", bytes([1, 0, 0, 2, 0, 4]) + bytes(14))
    os.chown(desk.project / "src", -1, 4242)
    (desk.project / "src").chmod(0o2775)
    first = rights(desk.project)
    desk.ok("delete_file", path="src", recursive=True)
    desk.undo()
    assert rights(desk.project) == first


def test_a_new_folder_under_the_old_name_does_not_get_the_history(desk):
    first = desk.state()
    desk.serve()
    desk.ok("delete_file", path="src", recursive=True)
    old = desk.project.rename(desk.folder / "old")
    desk.project.mkdir()
    assert desk.changes() == [] and "nothing to forget" in desk.cli("forget", "--yes").stdout
    desk.ok("write_file", path="new", content="")
    assert [change["tool"] for change in desk.changes()] == ["write_file"]
    assert stockade("undo", "--since", "1h", "--yes", env=desk.env, cwd=old).returncode == 0
    assert os.listdir(desk.project) == ["new"]
    desk.project = desk.repo.path = old
    assert desk.state() == first


@pytest.mark.parametrize("known_from", ["the policy", "another server"])
def test_an_undo_moves_nothing_out_of_what_is_hidden_now(desk, start, known_from):
    assert (
        not start("filesystem", desk.project, env=desk.env).call("move_file", source="src", destination="conf").failed
    )
    desk.repo.write({"conf/prod.yml": "secret"})
    desk.write_policy({"write": [desk.project / "conf"], "hide": ["prod.yml"]})
    words = ["--policy", desk.policy]
    if known_from == "another server":
        desk.connect()
        words = []
    done = stockade("undo", "--yes", *words, env=desk.env, cwd=desk.project)
    assert done.returncode == 1 and os.listdir(desk.project / "src") == ["b.py"], done.stdout + done.stderr


def test_an_undo_across_histories_is_one_and_spares_a_commit_with_the_only_copy(desk, start):
    desk.repo.write({"src/b.py": "the person's edit\n"})
    desk.serve()
    desk.ok("git_add", files=["src"])
    desk.ok("git_commit", message="Agent")
    desk.ok("write_file", path="a.txt", content="agent")
    other = start("filesystem", desk.project / "src", env=desk.env)
    for name in ("b.py", "new"):
        assert not other.call("write_file", path=name, content="agent").failed
    desk.repo.write({"src/b.py": "later"})
    before = desk.state()
    desk.undo_all(code=1)
    assert desk.repo.git("show", "HEAD:src/b.py") == "the person's edit"
    desk.undo()
    assert desk.state() == before


def test_a_merge_that_the_person_has_finished_stays_whole(desk):
    desk.repo.branch("theirs", {"a.txt": "theirs\n", "clean": "new"})
    desk.repo.commit({"a.txt": "ours\n"})
    assert "conflicts" in desk.serve().call("git_merge", repo_path=".", branch="theirs").text
    desk.repo.commit({"a.txt": "resolved\n"})
    before = desk.state()
    assert "new commits since" in desk.undo(code=1) and desk.state() == before


def run_all(desk, *calls):
    for call in calls:
        word, *paths = call.split()
        if word == "undo":
            desk.undo(*(["--since", desk.began] if paths else []))
        elif word == "move":
            desk.ok("move_file", source=paths[0], destination=paths[1])
        elif word == "delete":
            desk.ok("delete_file", path=paths[0])
        else:
            desk.ok("write_file", path=paths[0], content="agent", append=word == "append")


@pytest.mark.parametrize(
    "calls",
    [
        ["move assets static", "delete static/video", "delete backup"],
        ["move backup old", "delete old", "undo"],
        ["append backup", "delete backup", "undo"],
        ["append backup", "undo", "undo"],
        ["delete backup", "undo", "append backup", "move backup moved"],
        ["delete listed", "undo", "move listed moved"],
        ["write listed", "delete listed", "write listed", "undo all", "undo"],
    ],
    ids=", ".join,
)
def test_a_content_that_has_left_the_history_is_found_again(desk, calls):
    desk.repo.write(dict.fromkeys(["assets/video", "backup"], os.urandom(5 << 20)) | {"listed": "mine"})
    subprocess.run(["setfacl", "-m", "u:4242:rw", desk.project / "listed"], check=True)
    desk.serve_as_ordinary_user()
    first = desk.state(), rights(desk.project)
    run_all(desk, *calls, "undo all")
    assert (desk.state(), rights(desk.project)) == first


@pytest.mark.parametrize("tool", ["copy_file", "git_restore"])
def test_the_models_text_stays_out_of_a_protected_path_whichever_tool_wrote_it(desk, tool):
    desk.serve()
    if tool == "copy_file":
        desk.ok("write_file", path="draft", content="the model's")
        desk.ok("copy_file", source="draft", destination="run.sh")
    else:
        desk.ok("write_file", path="run.sh", content="the model's")
        desk.ok("git_add", files=["run.sh"])
        desk.ok("delete_file", path="run.sh")
        desk.ok("git_restore", paths=["run.sh"])
    desk.ok("delete_file", path="run.sh")
    desk.write_policy({"protect": ["run.sh"]})
    assert "the path is guarded" in desk.undo(code=1) and not (desk.project / "run.sh").exists()
    desk.write_policy()
    desk.connect()
    desk.undo()
    assert (desk.project / "run.sh").exists()


def test_a_merged_version_is_not_vouched_for(desk):
    desk.repo.write({"run.sh": "one\n" + "\n" * 10 + "two\n"})
    desk.serve()
    for line in ("one", "two"):
        desk.ok("edit_file", path="run.sh", edits=[{"oldText": line, "newText": "the model's " + line}])
    assert "merge" in desk.undo(desk.changes()[1]["id"])
    desk.ok("write_file", path="run.sh", content="harmless")
    desk.write_policy({"protect": ["run.sh"]})
    assert "the path is guarded" in desk.undo(code=1) and (desk.project / "run.sh").read_text() == "harmless"


def test_a_history_whose_folder_the_agent_has_moved_is_followed_back(desk, start):
    first = desk.state()
    desk.serve()
    assert (
        not start("filesystem", desk.project / "src", env=desk.env).call("write_file", path="b.py", content="").failed
    )
    desk.ok("move_file", source="src", destination="lib")
    desk.undo_all()
    assert desk.state() == first


def test_an_undo_over_a_time_with_the_history_off_says_so(desk):
    desk.serve()
    began = desk.began
    desk.ok("write_file", path="recorded", content="")
    desk.serve(history=False)
    desk.ok("write_file", path="unrecorded", content="")
    desk.serve()
    desk.began = datetime.now().isoformat()
    desk.ok("write_file", path="later", content="")
    desk.undo_all()
    assert "or was off" in desk.undo("--since", began, code=1) and not (desk.project / "recorded").exists()


@needs_root
@pytest.mark.parametrize("how", ["it is moved", "it is in a folder that is taken apart"])
def test_another_users_folder_that_cannot_be_moved_back_is_named(desk, how):
    desk.serve_as_ordinary_user()
    desk.ok("write_file", path="new", content="")
    if how == "it is moved":
        desk.ok("create_directory", path="theirs")
        desk.ok("move_file", source="theirs", destination="src/theirs")
        os.chown(desk.project / "src/theirs", 0, 0)
    else:
        desk.ok("delete_file", path="src/b.py")
        desk.ok("move_file", source="a.txt", destination="src/b.py")
        desk.ok("move_file", source="src", destination="lib")
        desk.repo.write({"lib/theirs/file": ""})
    assert "theirs: it or its folder belongs to another user" in desk.undo_all(code=1)
    assert not (desk.project / "new").exists() and (desk.project / "src/b.py").read_text() == "two\n"


def test_a_file_that_a_program_has_moved_stays_if_it_cannot_go_back(desk):
    desk.serve()
    desk.sh("mv a.txt moved")
    desk.repo.write({"a.txt": "another"})
    assert "moved: it was moved from" in desk.undo(code=1) and (desk.project / "moved").read_text() == "one\n"


def test_a_file_where_an_undo_had_moved_something_into_a_folder_stays(desk):
    desk.serve()
    desk.ok("move_file", source="src/b.py", destination="b.py")
    desk.ok("write_file", path="new", content="")
    desk.undo_all()
    shutil.rmtree(desk.project / "src")
    desk.repo.write({"src": "the person's"})
    desk.undo(code=1)
    assert (desk.project / "src").read_text() == "the person's"


@needs_root
def test_a_move_names_the_folder_or_group_that_is_in_its_way(desk, tmp_path):
    desk.repo.write({"vendor/mine/a": "a", "shared/b": "b", "own/c": "c"})
    (tmp_path / "other").mkdir()
    desk.serve_as_ordinary_user(of_root=["vendor"], files={"write": [desk.project, tmp_path / "other"]})
    os.chown(desk.project / "shared/b", -1, 0)
    refusal = desk.session.call("move_file", source="vendor/mine", destination="mine").text
    assert "vendor/mine cannot be removed" in refusal and (desk.project / "vendor/mine/a").exists()
    assert not desk.ok("move_file", source="own", destination=tmp_path / "other/own").notice
    notice = desk.ok("move_file", source="shared", destination=tmp_path / "other/shared").notice
    assert f"{tmp_path}/other/shared/b could not be carried over" in notice
