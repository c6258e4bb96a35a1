"""A sandbox that was started before its call behaves like one that is started for it."""

import os
import shutil
import time

import pytest

from stockade.programs.prestarted import IDLE_SECONDS, MAX_SPARES
from support import alive, descendants, eventually, plant, proc

SH = {"options": {"-c": "text"}}


def waiting(session):
    """The exec shims that wait for their command."""
    shims = (pid for pid in descendants(session.process.pid) if proc(pid, "comm").startswith("python"))
    return {pid for pid in shims if "exec_shim" in proc(pid, "cmdline") and "bwrap" not in proc(pid, "cmdline")}


def with_spare(session):
    session.run("sh", "-c", "true")
    eventually(lambda: waiting(session))
    return session


def save_as_an_editor_does(path, text):
    """Twice, since the second new file tends to get the first one's inode."""
    for _ in range(2):
        path.with_name("draft").write_text(text)
        path.with_name("draft").replace(path)


@pytest.mark.parametrize("write", [False, "staged", True])
def test_rules_that_alternate_each_use_their_own_spare(serve, write):
    session = serve({name: SH | {"write": write, "env": {"RULE": name}} for name in ("sh", "bash")})
    for name in ("sh", "bash"):
        session.run(name, "-c", "true")
    eventually(lambda: len(waiting(session)) == 2)
    spares = waiting(session)
    for left, name in ((1, "sh"), (0, "bash")):
        assert session.run(name, "-c", "echo $RULE; cat", stdin="input").text.endswith(f"{name}\ninput")
        assert sum(map(alive, spares)) == left


def test_spares_are_few(serve):
    words = [str(number) for number in range(MAX_SPARES + 2)]
    session = serve({f"true {word}": {} for word in words} | {"sleep": {"arguments": "any"}})
    for word in words:
        assert session.run("true", word).text == "Exit code: 0"
    eventually(lambda: len(waiting(session)) >= MAX_SPARES)
    session.run("sleep", "0.3")
    assert len(waiting(session)) == MAX_SPARES


@pytest.mark.parametrize("write", ["staged", True])
def test_a_spare_shows_later_edits_and_hides_what_was_hidden_later(serve, project, write):
    session = with_spare(serve({"sh": SH | {"write": write}}))
    save_as_an_editor_does(project / "readme", "edited\n")
    assert session.run("sh", "-c", "cat readme").text.endswith("edited\n")
    for name in (".env", "app/.env"):
        (project / name).parent.mkdir(exist_ok=True)
        with_spare(session)
        save_as_an_editor_does(project / name, "KEY=secret\n")
        result = session.run("sh", "-c", f"cat readme {name}")
        assert "edited" in result.text and "secret" not in result.text


def test_a_spare_in_place_protects_what_was_replaced_meanwhile(serve, project):
    plant(project, {"deep/er/.envrc": "old", ".husky/pre-commit": "old"})
    session = serve({"sh": SH | {"write": True}})

    def replace_folder(name):
        shutil.copytree(project / name, project / "draft")
        shutil.rmtree(project / name)
        os.rename(project / "draft", project / name)

    for number, change in enumerate(
        [
            lambda: save_as_an_editor_does(project / "deep/er/.envrc", "old"),
            lambda: replace_folder(".husky"),
            lambda: replace_folder("deep"),
        ]
    ):
        with_spare(session)
        change()
        session.run("sh", "-c", f"echo new | tee deep/er/.envrc .husky/pre-commit open{number}")
        assert (project / f"open{number}").read_text() == "new\n"
        assert (project / "deep/er/.envrc").read_text() == (project / ".husky/pre-commit").read_text() == "old"


def test_a_spare_hides_a_folder_of_its_toolchain_that_was_made_again(serve, tmp_path):
    tools = plant(tmp_path / "tools", {"plain": "plain\n", ".ssh/key": "KEY=old\n"})
    session = with_spare(serve({"sh": SH | {"write": True, "read": [tools]}}))
    shutil.rmtree(tools / ".ssh")
    plant(tools, {".ssh/key": "KEY=new\n"})
    result = session.run("sh", "-c", f"cat {tools}/plain {tools}/.ssh/key")
    assert "plain\n" in result.text and "KEY=" not in result.text


def test_the_newest_rule_gets_a_spare_in_place_of_an_idle_one(serve):
    words = [str(number) for number in range(MAX_SPARES + 1)]
    session = serve({f"true {word}": {} for word in words})
    for word in words[:-1]:
        session.run("true", word)
    eventually(lambda: len(waiting(session)) == MAX_SPARES)
    earlier = waiting(session)
    time.sleep(IDLE_SECONDS)
    session.run("true", words[-1])
    eventually(lambda: len(waiting(session) - earlier) == 1 and len(waiting(session) & earlier) == MAX_SPARES - 1)


@pytest.mark.parametrize("write", ["staged", True])
def test_a_toolchain_that_was_made_again_is_scanned_again(serve, tmp_path, write):
    tools = plant(tmp_path / "tools", {"plain": "old\n"})
    session = with_spare(serve({"sh": SH | {"write": write, "read": [tools]}}))
    shutil.rmtree(tools)
    plant(tools, {"plain": "new\n", ".env": "KEY=secret\n"})
    result = session.run("sh", "-c", f"cat {tools}/plain {tools}/.env")
    assert "new\n" in result.text and "KEY=" not in result.text


@pytest.mark.parametrize("write", ["staged", True])
def test_a_spare_loads_nothing_from_the_rules_library_path(serve, project, write):
    """An overlay would also remember that the folder was missing."""
    libraries = project / "build/lib"
    session = with_spare(serve({"sh": SH | {"write": write, "env": {"LD_LIBRARY_PATH": str(libraries)}}}))
    assert not any("\0LD_LIBRARY_PATH" in "\0" + proc(pid, "environ") for pid in waiting(session))
    plant(libraries, {"new": "built\n"})
    result = session.run("sh", "-c", "cat $LD_LIBRARY_PATH/new; env")
    assert "built\n" in result.text and "FOR_COMMAND" not in result.text


def test_a_script_without_a_first_line_runs_in_place_each_time(serve, project):
    (plant(project, {"build": "echo built\n"}) / "build").chmod(0o755)
    session = serve({"build": {"write": True, "path": [project]}})
    assert [session.run("build").text for _ in range(2)] == ["Exit code: 0\nstdout:\nbuilt\n"] * 2


def test_a_staged_script_without_a_first_line_gets_advice_that_works(serve, project):
    (plant(project, {"build": "echo built\n"}) / "build").chmod(0o755)
    session = serve({"build": {"write": "staged", "path": [project]}})
    notice = session.run("build").notice
    assert "#!/bin/sh" in notice and ".read" not in notice
    (project / "build").write_text("#!/bin/sh\necho built\n")
    assert session.run("build").text.endswith("built\n")
