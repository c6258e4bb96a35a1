import glob
import os

import pytest

from stockade.attacks.session import Result
from support import OLD_BWRAP, REFUSING_BWRAP, audit_lines, bwrap_that, eventually, plant, programs_of, tree_of


def layers(desk):
    return [path for path in desk.history.glob("*/layers/*") if not path.name.startswith("copy-")]


def nothing_is_left(desk):
    """But for a layer that waits for the next call, in which no program has touched a.txt."""
    return len(layers(desk)) <= 1 and not list(desk.history.glob("*/layers/*/*/upper/a.txt"))


def begin(desk, script):
    """The program has run `script`, and goes on for a second."""
    call = desk.session.begin_call("run_command", command=["sh", "-c", f"{script}; touch running; sleep 1; rm running"])
    eventually(lambda: any(glob.glob(f"{desk.history}/*/layers/{part}/upper/running") for part in ("*/*", "copy-*")))
    return call


@pytest.mark.parametrize("bwrap", ["", OLD_BWRAP, REFUSING_BWRAP])
def test_changes_land_and_guarded_ones_are_dropped_and_named(desk, tmp_path, bwrap):
    desk.repo.write({".env": "SECRET", "app/.env": "SECRET", "app/x": "", ".envrc": "old", "vendor/v": "old"})
    desk.serve(env=bwrap_that(tmp_path, bwrap), files={"read": [desk.project / "vendor"]})
    assert desk.sh("ls -A . app .git | xargs").text.endswith(".: .envrc .git a.txt app src vendor .git: app: x\n")
    before = tree_of(desk.project)
    result = desk.sh(
        "echo new | tee a.txt .env .envrc vendor/v .git/config; rm -r app; mkdir -p n/.aws n/g/objects n/g/refs; "
        "touch n/ok n/g/HEAD; ln -s n .vscode; mkfifo pipe; cp /bin/true n/set; chmod 4755 n/set; exit 3"
    )
    after = tree_of(desk.project)
    assert {name for name in before | after if before.get(name) != after.get(name)} == {
        "a.txt",
        "app/x",
        "n",
        "n/ok",
        "n/set",
    }
    assert after["n/set"][0] == "0o100755" and not os.listxattr(desk.project / "n")
    assert "The program changed a.txt, added n/ (2 files), deleted app/x." in result.notice
    assert all(f" {name} (" in result.notice for name in (".env", ".envrc", ".git", ".vscode", "n/.aws", "n/g", "pipe"))
    line = audit_lines(tmp_path)[-1]
    assert line["exit_code"] == 3 and f"{desk.project}/app/x" in line["paths"]
    eventually(lambda: nothing_is_left(desk))
    assert f"exit code 3  changed {desk.project}/a.txt" in desk.cli("audit").stdout


def test_a_program_with_no_write_may_write_and_nothing_stays(desk, tmp_path):
    notes = plant(tmp_path / "notes", {"x": ""})
    desk.serve(files={"read": [notes]})
    before = tree_of(tmp_path / "notes") | desk.state()
    result = desk.sh(f"mkdir .cache && touch .cache/a {notes}/y && rm a.txt && cat .cache/a", "bash")
    assert result.text == "Exit code: 0" and tree_of(notes) | desk.state() == before and not desk.changes()
    assert (
        result.notice
        == f"Its changes were discarded (command.programs.bash.write is not `staged`): {notes}/y, .cache/, a.txt."
    )
    assert desk.sh("cat a.txt", "bash").notice == ""
    eventually(lambda: nothing_is_left(desk))


def test_nothing_lands_after_a_timeout_a_cancellation_a_crash_or_too_much(desk):
    desk.serve(limits={"layer_bytes": "2MB"})
    before = desk.state()
    assert "did not finish, so its changes were discarded: a.txt" in desk.sh("rm a.txt; sleep 60", timeout=0.5).notice
    assert "crashed" in desk.sh("rm a.txt; kill -SEGV $$").notice
    desk.session.cancel(begin(desk, "rm a.txt"))
    eventually(lambda: not programs_of(desk.session) and nothing_is_left(desk))
    fill = "rm a.txt; mkdir d; head -c 3000000 /dev/zero > d/big; chmod 0 d"
    for script in (fill, f"{fill}; sleep 60"):
        result = desk.sh(script)
        assert result.failed and "limits.layer_bytes" in result.notice
    assert desk.state() == before
    eventually(lambda: nothing_is_left(desk))

    begin(desk, "rm a.txt")
    desk.session.process.kill()
    desk.session.process.wait()
    assert not nothing_is_left(desk)
    desk.connect()
    eventually(lambda: layers(desk) == [])
    assert desk.state() == before and "unknown" in desk.cli("audit").stdout
    assert "deleted a.txt" in desk.sh("rm a.txt").notice


@pytest.fixture(params=["overlay", "copy"])
def either_layer(request, desk, tmp_path):
    if request.param == "copy":
        desk.env |= bwrap_that(tmp_path, REFUSING_BWRAP)


def test_what_the_person_does_meanwhile_stays(desk, either_layer):
    desk.repo.write({"gone": "old", "folder/old": "", "other": "old"})
    desk.serve()
    call = begin(desk, "echo agent | tee a.txt both other; rm -r folder src")
    desk.repo.write({"a.txt": "mine", "both": "mine", "folder/new": "mine", "src/b.py": "mine"})
    desk.repo.git("worktree", "add", "-q", ".worktrees/x")
    notice = Result(desk.session.wait(call)).notice
    contents = {name: content for name, (_, content) in tree_of(desk.project).items()}
    assert {contents.get(name) for name in ("a.txt", "both", "folder/new", "src/b.py")} == {b"mine"}
    assert (desk.project / ".worktrees/x/.git").exists() and not (desk.project / "folder/old").exists()
    assert (desk.project / "other").read_text() == "agent\n" and "keep that version: a.txt, both, " in notice

    call = begin(desk, "echo agent >> gone")
    (desk.project / "gone").unlink()
    assert "keep that version: gone" in Result(desk.session.wait(call)).notice and not (desk.project / "gone").exists()


def test_what_the_person_moves_in_meanwhile_stays(desk, either_layer):
    desk.repo.write({"lib/d/a": "old", "lib/d/b": "old", "other/d/a": "mine", "other/d/b": "mine"})
    desk.serve()
    call = begin(desk, "echo agent >> lib/d/a; rm lib/d/b")
    (desk.project / "lib").rename(desk.project / "old")
    (desk.project / "other").rename(desk.project / "lib")
    assert "keep that version: lib/d/a, lib/d/b" in Result(desk.session.wait(call)).notice
    assert {(desk.project / "lib/d" / name).read_text() for name in "ab"} == {"mine"}


@pytest.mark.parametrize("background", [False, True])
def test_a_folder_is_renamed_in_a_layer(desk, background):
    desk.repo.write({"dist/old.js": "old", "dist/deep/er/x": "x", "one/a": "a", "full/b": "b"})
    (desk.project / "dist/deep").chmod(0o555)
    before = desk.state()
    desk.serve()
    perl = """
        mkdir q(next); open F, q(>next/new.js); close F;
        rename q(dist), q(dist.old) or die $!; rename q(next/), q(dist/) or die $!;
        rename q(one), q(full) and die; print $!{ENOTEMPTY} ? qq(not empty\\n) : $!;
        rename q(one), q(/tmp/one) and die; print $!{EXDEV} ? qq(other disk\\n) : $!;
        chdir q(src); rename q(../one), q(two) or die $!"""
    result = desk.sh(f"perl -e '{perl}'", background=background)
    if background:
        result = desk.ok("job_output", job="job-1", wait=60)
    assert result.text == "Exit code: 0\nstdout:\nnot empty\nother disk\n", result.blocks
    after = tree_of(desk.project)
    assert [name for name in after if name.startswith(("dist/", "one"))] == ["dist/new.js"]
    assert after["dist.old/deep/er/x"][1] == b"x" and after["dist.old/deep"][0] == "0o40555"
    assert after["src/two/a"][1] == b"a" and not any(".stockade" in name for name in after)
    desk.undo_all()
    assert desk.state() == before


def test_hundreds_of_hidden_paths_and_a_very_long_one_refuse_no_command(desk, tmp_path):
    for number in range(260):
        for top in (desk.project, tmp_path / "notes"):
            plant(top / f"r{number}", {".git/HEAD": "", ".env": "secret", "open": "open"})
    folder = os.open(desk.project, os.O_RDONLY)
    for _ in range(25):
        os.mkdir("d" * 200, dir_fd=folder)
        folder, above = os.open("d" * 200, os.O_RDONLY, dir_fd=folder), folder
        os.close(above)
    os.close(folder)
    desk.serve(files={"read": [tmp_path / "notes"]})
    result = desk.sh("cat r7/.env r7/open ../notes/r7/.env ../notes/r7/open; touch made ../notes/made")
    assert "openopen" in result.text and "secret" not in result.text and "Read-only" in result.text
    assert result.notice.startswith("The program added made.") and not (tmp_path / "notes/made").exists()
    assert "`write: staged` in place of" in desk.sh("true", "dash").text


def test_closed_and_replaced_folders_land_and_come_back(desk):
    desk.repo.write({"ro/file": "old", "swap/a": "old", "swap/b": "old", "becomes-folder": "old"})
    (desk.project / "ro").chmod(0o555)
    before = desk.state()
    desk.serve()
    desk.sh(
        "chmod u+w ro; echo new > ro/file; chmod u-w ro; rm -r swap becomes-folder; mkdir -p swap becomes-folder/in; "
        "echo new > swap/a; touch becomes-folder/in/x; chmod 500 becomes-folder/in; chmod 700 src"
    )
    after = tree_of(desk.project)
    assert after["ro/file"][1] == after["swap/a"][1] == b"new\n" and "swap/b" not in after
    assert [after[name][0] for name in ("ro", "becomes-folder/in", "src")] == ["0o40555", "0o40500", "0o40700"]
    desk.undo()
    assert desk.state() == before


def test_where_no_layer_can_be_made(desk, tmp_path):
    desk.env |= bwrap_that(tmp_path, REFUSING_BWRAP)
    desk.repo.write({"large": "x" * 2_000_000})
    desk.serve(limits={"layer_bytes": "1MB"})
    assert "Read-only file system" in desk.sh("touch new", "bash").text
    refusal = desk.sh("touch new").text
    assert refusal.startswith("Access denied") and "would be over 1" in refusal and not (desk.project / "new").exists()
    doctor = desk.cli("doctor")
    assert doctor.returncode == 1 and "No private layer" in doctor.stdout and nothing_is_left(desk)
    del desk.env["PATH"]
    assert desk.cli("doctor").returncode == 0


def test_no_tool_makes_a_file_that_git_would_take_for_a_head(desk):
    """The other parts of a git directory could wait in a commit, for the person's own `git stash`."""
    head = "ref: refs/heads/main\n"
    desk.repo.write({"draft": head, "half/HEAD": "ref: "})
    desk.serve()
    for tool, arguments in [
        ("write_file", {"path": "src/HEAD", "content": head}),
        ("write_file", {"path": "half/HEAD", "content": "refs/heads/main", "append": True}),
        ("edit_file", {"path": "half/HEAD", "edits": [{"oldText": "ref: ", "newText": "1" * 40}]}),
        ("move_file", {"source": "draft", "destination": "src/HEAD"}),
        ("copy_file", {"source": "draft", "destination": "src/HEAD"}),
    ]:
        assert desk.session.call(tool, **arguments).text.startswith("Access denied"), tool
    for script in (
        "cp draft src/HEAD",
        "ln -s refs/heads/main src/HEAD",
        "mkdir d; cp draft d/HEAD; chmod 0 d/HEAD",
    ):
        assert "HEAD (builtin.hide[a git directory])" in desk.sh(script).notice
    assert not [name for name in tree_of(desk.project) if name.endswith("HEAD") and name != "half/HEAD"]
    assert (desk.project / "half/HEAD").read_text() == "ref: "
    desk.ok("write_file", path="src/HEAD", content="<head>")
    assert desk.session.call("git_add", repo_path=".", files=["src/HEAD"]).failed
    assert "HEAD" not in desk.repo.git("ls-files")


def test_what_is_moved_to_a_place_where_it_cannot_land_stays_where_it_was(desk):
    desk.repo.write({"new": "new", "hooks/deep/one": "one", "app/.env": "x", "app/code": "code"})
    desk.serve()
    notice = desk.sh("mv new .envrc; mv hooks .husky; rm a.txt; mv app app2").notice
    assert "new (it was moved to a place where" in notice and "app (the folder holds something" in notice
    after = tree_of(desk.project)
    assert after["new"][1] == b"new" and after["hooks/deep/one"][1] == b"one" and "a.txt" not in after
    assert after["app2/code"][1] == b"code" and "app/code" not in after
