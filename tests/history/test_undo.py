import os
import pty
import shutil
import signal
import subprocess

import pytest

from support import STOCKADE, as_ordinary_user, eventually, git, plant, proc, stockade, tree_of

LINES = "".join(f"line {number}\n" for number in range(20))


@pytest.mark.parametrize("ordinary_user", [False, True])
def test_a_wrecked_project_comes_back_with_the_persons_edit(desk, ordinary_user):
    repo = desk.repo
    repo.commit({".gitignore": "*.log\ncache/\n", "src/c.py": "x=1\n", "docs/d.md": LINES, "mine.txt": "mine\n"})
    repo.branch("other", {"src/b.py": "other\n", "only/there": ""})
    repo.write({"a.txt": "uncommitted\n", "staged": "s", "notes/ü\n.txt": "untracked", "x.log": b"\0\xff", ".env": "K"})
    repo.write({"cache/big": os.urandom(5 << 20), "run.sh": "#!/bin/sh\n"})
    repo.git("add", "staged")
    (desk.project / "run.sh").chmod(0o750)
    (desk.project / "empty").mkdir(0o710)
    (desk.project / "link").symlink_to("src")
    desk.write_policy()
    if ordinary_user:
        desk.prefix = as_ordinary_user(desk.folder)
    first = desk.state()
    desk.serve()

    desk.ok("git_restore", paths=["a.txt"])
    desk.ok("write_file", path="x.log", content="overwritten")
    desk.ok("edit_file", path="docs/d.md", edits=[{"oldText": "line 3\n", "newText": ""}])
    desk.ok("move_file", source="docs", destination="notes/docs")
    desk.ok("copy_file", source="src", destination="copy")
    desk.ok("create_directory", path="new/inner")
    desk.ok("delete_file", path="notes", recursive=True)
    repo.write({"mine.txt": "edited meanwhile\n"})
    assert "changed src/c.py" in desk.sh("sed -i 's/=/ = /' src/*.py; chmod 600 run.sh").notice
    assert "deleted cache/ (1 file)" in desk.sh("rm -rf cache empty link run.sh .env .git; mkdir run.sh").notice
    desk.ok("git_add", files=["src", "docs", "copy"])
    desk.ok("git_commit", message="Wreck it")
    desk.ok("git_create_branch", branch_name="agent/x")
    desk.ok("git_checkout", branch_name="other")
    wrecked = desk.state()

    desk.undo_all()
    first["mine.txt"] = first["mine.txt"][0], b"edited meanwhile\n"
    assert " M mine.txt" in desk.state()["status --porcelain"]
    assert desk.state() | {"status --porcelain": ""} == first | {"status --porcelain": ""}
    desk.undo()  # the undo itself
    assert desk.state() == wrecked


def test_a_later_edit_is_merged_where_that_is_clean_and_otherwise_named(desk):
    desk.repo.write({"clean": LINES, "clash": LINES, "gone": "old", "plain": "old"})
    desk.serve()
    desk.sh("sed -i 's/line 1$/agent/' clean clash; rm gone; echo new | tee plain made; mkdir folder")
    desk.repo.write({"clean": LINES.replace("line 1\n", "agent\n") + "mine\n", "clash": "mine", "gone": "mine"})
    desk.repo.write({"made": "mine", "folder/file": "mine"})
    said = desk.undo(code=1)
    contents = {name: (desk.project / name).read_text() for name in ("clash", "gone", "made", "folder/file")}
    assert set(contents.values()) == {"mine"} and (desk.project / "plain").read_text() == "old"
    assert (desk.project / "clean").read_text() == LINES + "mine\n"
    assert all(f"leave    {name}: it has been changed since" in said for name in ("clash", "gone", "made"))


def test_it_asks_first_and_takes_back_only_what_is_chosen(desk):
    desk.serve()
    for name in ("one", "two", "three"):
        desk.sh(f"touch {name} {name}.too")
    third, second, first = (change["id"] for change in desk.changes())

    def answering(answer, *words):
        argv = [*STOCKADE, "undo", *words]
        env = os.environ | desk.env
        return subprocess.run(argv, input=answer, capture_output=True, text=True, cwd=desk.project / "src", env=env)

    def names():
        return {path.name for path in desk.project.glob("[ot]*")}

    declined = answering("n\n")
    assert declined.returncode == 1 and "remove   three" in declined.stdout and len(names()) == 6
    assert answering("").returncode == 2 and answering("y\n", "nonsense").returncode == 2 and len(names()) == 6
    assert answering("y\n", second[:6]).returncode == 0 and names() == {"one", "one.too", "three", "three.too"}
    assert answering("y\n", first, third, "--path", "../one").returncode == 0
    assert names() == {"one.too", "three", "three.too"}


def test_it_follows_no_link_and_plants_nothing_guarded(desk, tmp_path):
    outside = plant(tmp_path / "outside", {"b.py": "outside"})
    desk.repo.write({".vscode/extensions.json": "{}"})
    desk.serve()
    desk.ok("delete_file", path="src/b.py")
    desk.ok("move_file", source=".vscode", destination="editor")
    moved, deleted = (change["id"] for change in desk.changes())
    desk.sh(f"rmdir src; ln -s {outside} src; echo run > editor/tasks.json", "dash")
    (outside / "b.py").unlink()
    said = desk.undo(deleted, moved, code=1)
    assert os.listdir(outside) == [] and "a link or a file is where its folder was" in said
    assert os.listdir(desk.project / ".vscode") == ["extensions.json"] and "guarded" in said


def test_a_large_deletion_and_its_undo_copy_nothing(desk):
    desk.repo.write({"data/big": os.urandom(6 << 20), **{f"data/small/{number}": "x" for number in range(400)}})
    inode = (desk.project / "data/big").stat().st_ino
    first = desk.state()
    desk.serve()
    for delete in (lambda: desk.ok("delete_file", path="data", recursive=True), lambda: desk.sh("rm -r data")):
        delete()
        kept = {path.stat().st_ino for path in desk.history.glob("*/contents/*")}
        assert not (desk.project / "data").exists() and inode in kept
        desk.undo()
        assert desk.state() == first and (desk.project / "data/big").stat().st_ino == inode


def test_with_the_history_on_another_file_system(desk, tmp_path_factory):
    state = f"/dev/shm/{tmp_path_factory.mktemp('state').name}-{os.getpid()}"
    desk.env["XDG_STATE_HOME"] = state
    desk.repo.write({"data/big": os.urandom(6 << 20)})
    first = desk.state()
    try:
        desk.serve()
        desk.ok("delete_file", path="data", recursive=True)
        desk.ok("write_file", path="a.txt", content="new")
        desk.undo_all()
        assert desk.state() == first
    finally:
        desk.session.process.terminate()
        desk.session.process.wait()
        shutil.rmtree(state)


def test_the_diff_applies_and_is_safe_on_a_terminal(desk, tmp_path):
    desk.repo.write({"binary": b"\0one", "docs/a b": LINES, "tool": ""})
    copy = shutil.copytree(desk.project, tmp_path / "copy", symlinks=True)
    desk.serve()
    desk.ok("write_file", path="a.txt", content="no newline \x1b[2J")
    desk.ok("edit_file", path="a.txt", edits=[{"oldText": "no", "newText": "still no"}])
    desk.ok("move_file", source="docs", destination="papiere ü")
    desk.sh(r"printf '\0two' > binary; rm -r src; ln -s a.txt link; chmod +x tool; mkdir d; echo x > 'd/\"q\"'")
    git(copy, "apply", input=desk.cli("changes", "--diff").stdout)
    assert tree_of(copy) == tree_of(desk.project)

    ours, theirs = pty.openpty()
    subprocess.run([*STOCKADE, "changes", "--diff"], stdout=theirs, cwd=desk.project, env=os.environ | desk.env)
    shown = os.read(ours, 1 << 16)
    assert b"\x1b[32m+still no newline \\x1b[2J" in shown and b"\x1b[2J" not in shown


def test_what_cannot_be_undone_is_listed_as_such(desk, tmp_path):
    desk.repo.publish(tmp_path / "remote.git")
    desk.repo.branch("agent/x", {"new": ""})
    desk.serve(git={"remotes": [{"url": "remote.git", "push": ["agent/*"]}]})
    desk.ok("git_push", remote="origin", branch="agent/x")
    assert desk.session.call("git_push", repo_path=".", remote="origin", branch="main").failed
    desk.sh("touch in-place", "dash")
    assert [(change["tool"], change["not_undoable"][:17]) for change in desk.changes()] == [
        ("run_command", "it wrote in place"),
        ("git_push", "a push cannot be "),
    ]
    assert "not undoable" in desk.undo_all(code=1) and (desk.project / "in-place").exists()
    assert "`dash` writes in place. With `write: staged`" in stockade("policy", "check", desk.policy).stdout


def test_it_is_on_without_a_policy_and_private(desk, start, tmp_path):
    session = start("filesystem", desk.project, env=desk.env)
    assert not session.call("write_file", path="a.txt", content="new").failed
    assert desk.history.stat().st_mode & 0o077 == 0
    run = {"capture_output": True, "text": True, "env": os.environ | desk.env}
    assert (
        "No changes" in subprocess.run([*STOCKADE, "changes"], cwd=plant(tmp_path / "other", {"x": ""}), **run).stdout
    )
    assert subprocess.run([*STOCKADE, "undo", "--yes"], cwd=desk.project, **run).returncode == 0
    assert (desk.project / "a.txt").read_text() == "one\n"


def test_a_path_is_followed_through_moves_and_the_diff_is_what_all_comes_to(desk, tmp_path):
    copy = shutil.copytree(desk.project, tmp_path / "copy")
    desk.serve()
    desk.ok("write_file", path="src/b.py", content="edited\n")
    desk.ok("move_file", source="src", destination="lib")
    desk.ok("write_file", path="lib/b.py", content="WRECKED\n")
    desk.ok("write_file", path="brief", content="x")
    desk.ok("delete_file", path="brief")
    desk.ok("move_file", source="a.txt", destination="moved.txt")
    git(copy, "apply", input=desk.cli("changes", "--diff").stdout)
    assert tree_of(copy) == tree_of(desk.project)
    desk.undo("--since", desk.began, "--path", desk.project / "src")
    assert sorted(tree_of(desk.project)) == ["moved.txt", "src", "src/b.py"]
    assert (desk.project / "src/b.py").read_text() == "two\n" and not any(each["undone_by"] for each in desk.changes())


def test_a_file_that_you_edited_is_named_if_a_folder_keeps_it_out(desk):
    """That a folder was there before all the changes does not make up for the edit."""
    (desk.project / "data").mkdir()
    desk.serve()
    desk.ok("delete_file", path="data", recursive=True)
    desk.ok("write_file", path="data", content="the agent's\n")
    (desk.project / "data").write_text("mine\n")
    desk.sh("rm data; mkdir data")
    (desk.project / "data/later").write_text("mine too\n")
    assert "leave    data:" in desk.undo_all(code=1)
    assert (desk.project / "data/later").read_text() == "mine too\n"


@pytest.mark.parametrize("command", ["undo", "forget"])
def test_ctrl_c_at_the_question_ends_the_command_and_does_nothing(desk, command):
    desk.serve()
    desk.ok("write_file", path="a.txt", content="new")
    argv = [*STOCKADE, command, "--policy", str(desk.policy)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | desk.env) as process:
        shown = b""
        while b"Go ahead?" not in shown and (more := os.read(process.stdout.fileno(), 4096)):
            shown += more
        eventually(lambda: proc(process.pid, "stat").rpartition(") ")[2].startswith("S"))  # it reads the answer
        process.send_signal(signal.SIGINT)
        assert process.wait(20) and b"Go ahead?" in shown
    assert (desk.project / "a.txt").read_text() == "new" and len(desk.changes()) == 1
