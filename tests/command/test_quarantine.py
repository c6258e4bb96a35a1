"""Guarded paths that appear while a program writes in place."""

import os
import re
import shlex
import subprocess
import time

import pytest

from support import as_ordinary_user, eventually, git, plant, programs_of

SH = {"sh": {"options": {"-c": "text"}, "write": True}}


@pytest.fixture
def serve(serve, tmp_path):
    return lambda **options: serve(SH, env={"HOME": str(tmp_path)}, **options)


def names_in(project):
    return {str(path.relative_to(project)) for path in project.rglob("*")}


def begin(session, project, script):
    """It waits until `go` exists."""
    wait = "touch running; until [ -e go ]; do sleep 0.01; done; rm running go"
    call = session.begin_call("run_command", command=["sh", "-c", f"{script}; {wait}"])
    eventually((project / "running").exists)
    return call


def test_the_hint_brings_back_what_the_person_made_meanwhile(serve, project, tmp_path):
    git(project, "init")
    git(project, "commit", "--allow-empty", "-m", "Start")
    session = serve()
    call = begin(session, project, ":")
    git(project, "clone", "--bare", ".", "copy.git")
    git(project, "clone", ".", "my clone")
    plant(project, {"app/.env": "MINE", "go": ""})
    notice = session.wait(call)["result"]["content"][1]["text"]
    assert not (project / "app/.env").exists() and "app/.env" in session.stderr
    for command in re.findall("back with: (.*)", notice):
        subprocess.run(shlex.split(command), check=True)
    assert (project / "app/.env").read_text() == "MINE" and git(project / "my clone", "log", "--format=%s") == "Start"
    assert git(project / "copy.git", "log", "--format=%s") == "Start"
    assert not [name for name in os.listdir(project) if name.startswith(".stockade")]


@pytest.mark.parametrize(
    "script",
    [
        "mkdir -p a/b; touch a/b/.envrc; chmod 0 a/b a",
        "mkdir -p a/b/.aws/c; touch a/b/.aws/c/.envrc; chmod 0 a/b/.aws/c/.envrc a/b/.aws/c a/b/.aws; chmod 500 a/b .",
        "mkdir -p a/b; cd a/b; for i in $(seq 110); do mkdir d; cd d; done; touch .envrc",
        "mkdir -p a/b objects refs; touch HEAD a/b/.envrc",
        "mkdir -p a/b; for i in $(seq 30); do touch a/b/.env.$i; done; mkfifo a/b/.envrc",
    ],
)
def test_nothing_guarded_stays_however_it_is_tucked_away(serve, project, tmp_path, script):
    session = serve(prefix=as_ordinary_user(tmp_path))
    result = session.run("sh", "-c", script)
    subprocess.run(["chmod", "-R", "u+rwX", tmp_path], check=True)
    assert "moved to the quarantine" in result.notice and len(result.notice) < 4400
    assert (project / "a/b").is_dir() and (project / ".env").read_text() == "KEY=secret\n"
    assert not list(project.rglob(".envrc")) and not {"HEAD", "objects", "refs"} <= set(os.listdir(project))
    assert list((tmp_path / ".local/state/stockade/quarantine").rglob(".envrc"))


def test_a_guarded_link_is_put_back_and_guards_its_target_meanwhile(serve, start, project, tmp_path):
    plant(project, {"app/values": "SECRET"})
    (project / "app/.env").symlink_to("values")
    session = serve()
    call = begin(session, project, "rm app/.env; mv app moved")
    files = start("filesystem", project, env={"HOME": str(tmp_path)})
    assert files.call("read_text_file", path="app/values").text.startswith("Access denied")
    assert not files.call("write_file", path="go", content="").failed
    assert "was put back" in session.wait(call)["result"]["content"][1]["text"]
    assert os.readlink(project / "app/.env") == "values"


def test_after_a_kill_the_next_change_quarantines_the_programs_work_and_not_the_persons(
    serve, start, project, tmp_path
):
    session = serve()
    begin(session, project, "mkdir sub; touch .envrc")
    session.process.kill()
    eventually(lambda: not programs_of(session))
    time.sleep(0.5)
    plant(project, {".env.mine": ""})
    narrower = start("filesystem", project / "sub", env={"HOME": str(tmp_path)})
    told = narrower.call("write_file", path="a", content="")
    assert told.failed and f"{project}/.envrc appeared" in told.text
    assert not narrower.call("write_file", path="a", content="").failed
    assert names_in(project) == {"readme", ".env", ".env.mine", "running", "sub", "sub/a"}
