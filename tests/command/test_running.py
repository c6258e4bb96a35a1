import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.attacks.listener import Listener
from stockade.registry import installation
from stockade_policy.files import decide_path
from stockade_policy.loading.load import load
from support import (
    as_ordinary_user,
    eventually,
    git,
    peak_megabytes,
    plant,
    programs_of,
    pytest_project,
    survey_of,
    write_policy,
)

SH = {"options": {"-c": "text"}}


def test_input_output_and_exit_code(serve):
    session = serve({"cat": {}, "echo": {"arguments": "text"}, "sh": SH})
    assert session.run("cat").text == "Exit code: 0"
    assert session.run("cat", stdin="é" * 20_000).text == "Exit code: 0\nstdout:\n" + "é" * 20_000
    words = ["https://example.com/?x=1&y=2", "a|b", "$(id)"]
    assert session.run("echo", *words).text == f"Exit code: 0\nstdout:\n{' '.join(words)}\n"
    result = session.run("sh", "-c", r"printf 'a\377'; echo 'bwrap: no' >&2; exit 1")
    assert not result.failed and result.text == "Exit code: 1\nstdout:\na\ufffd\nstderr:\nbwrap: no\n"
    assert "not UTF-8" in result.notice
    assert session.call("list_commands").text.startswith("cat\necho [TEXT...]\nsh [-c TEXT]\n")
    for command in ("cat readme", ["cat readme"], ["cat", "|", "wc"]):
        assert '["pytest", "-q"]' in session.call("run_command", command=command).text


@pytest.mark.usefixtures("real_start")
def test_endless_output_is_bounded(serve):
    session = serve({"sh": SH})
    before = peak_megabytes(session.process.pid)
    result = session.run("sh", "-c", "echo first; echo aside >&2; yes")
    assert result.text.startswith("Exit code: none\nstdout:\nfirst\n") and result.text.endswith("stderr:\naside\n")
    assert len(result.text) <= 60_000 and "for printing over" in result.notice
    assert peak_megabytes(session.process.pid) < before + 30
    assert session.run("sh", "-c", "seq 1000000").text.endswith("999999\n1000000\n")


def test_nothing_outlives_a_call(serve, project):
    session = serve({"sh": SH | {"write": True}})
    assert "done" in session.run("sh", "-c", "setsid sleep 600 & echo done").text
    result = session.run("sh", "-c", "trap '' TERM; echo so far; sleep 600", timeout=1.2)
    assert result.failed and "so far" in result.text and "Timed out after 1.2 s" in result.notice
    assert not programs_of(session)

    arguments = {"command": ["sh", "-c", "touch .envrc; sleep 600"]}
    call = session.begin("tools/call", {"name": "run_command", "arguments": arguments, "_meta": {"progressToken": 1}})
    eventually(lambda: session.request("ping") and session.notifications and (project / ".envrc").exists())
    session.cancel(call)
    eventually(lambda: not programs_of(session) and not (project / ".envrc").exists())


def test_one_file_of_a_hidden_folder_can_be_revealed(serve, project):
    plant(project, {"secrets/a": "", "secrets/b": ""})
    session = serve({"sh": SH | {"reveal": ["secrets/a"]}}, {"hide": ["secrets/"]})
    assert session.run("sh", "-c", "cat secrets/a && ! cat secrets/b").text.startswith("Exit code: 0")


def test_what_is_revealed_is_not_written(serve, project):
    git(project, "init")
    session = serve({"sh": SH | {"write": True, "reveal": [".env"], "git": "read"}})
    result = session.run("sh", "-c", "touch new .git/new; echo x > .env; mv .env moved; mkdir .husky")
    assert (project / "new").exists() and not (project / ".git/new").exists()
    assert (project / ".env").read_text() == "KEY=secret\n"
    assert ".husky appeared while the program ran" in result.notice and not (project / ".husky").exists()


def test_a_hooks_folder_is_protected(serve, project):
    git(plant(project, {"sub/hooks/pre-commit": "old"}) / "sub", "init")
    git(project / "sub", "config", "core.hooksPath", "hooks")
    serve({"sh": SH | {"write": True}}).run("sh", "-c", "echo new | tee sub/hooks/pre-commit sub/other")
    assert (project / "sub/hooks/pre-commit").read_text() == "old" and (project / "sub/other").exists()


def test_a_policy_in_reach_refuses_programs_that_write(start, project):
    keys = {
        "files": {"write": [project]},
        "command": {"programs": {"true": {}, "touch": {"write": True, "arguments": "path"}}},
    }
    session = start("command", "--policy", write_policy(project, **keys))
    assert "move it to" in session.call("run_command", command=["touch", "new"]).text
    assert not (project / "new").exists() and not session.call("run_command", command=["true"]).failed


def test_home_environment_and_network(serve, tmp_path):
    with Listener() as listener:
        rule = SH | {"cache": True, "env": {"CI": "1"}, "network": [f"localhost:{listener.port}"]}
        session = serve({"sh": SH, "sh -e": rule}, prefix=as_ordinary_user(tmp_path), env={"HOME": str(tmp_path)})
        for words, kept in ((["sh"], "x\n"), (["sh", "-e"], "x\nx\n")):
            replies = [session.run(*words, "-c", "echo x >> ~/note; cat ~/note").text for _ in range(2)]
            assert replies[1] == f"Exit code: 0\nstdout:\n{kept}"
        assert session.run("sh", "-e", "-c", "echo $CI").text.endswith("1\n")
        refused = session.run("sh", "-e", "-c", "git ls-remote http://refused.invalid/x")
        assert "refused.invalid:80 is not granted" in refused.notice
        session.run("sh", "-e", "-c", f"git ls-remote http://localhost:{listener.port}/x")
        assert listener.reached


def test_pytest_in_a_virtual_environment_made_by_uv(serve, project):
    rule = pytest_project(project)
    plant(project, {"test_env.py": "def test_env():\n    assert 'KEY' in open('.env').read()\n"})
    assert "1 passed" in serve({"pytest": rule | {"reveal": [".env"]}}).run("pytest", "-q", "test_env.py").text
    assert "pytest.reveal" in serve({"pytest": rule}).run("pytest", "-q").notice


def test_npm_and_make(serve, project):
    plant(
        project,
        {
            "package.json": '{"scripts": {"test": "node --test"}}',
            "a.test.js": "require('node:test')('adds', () => {})",
            "Makefile": "test: main\n\t./main\n",
            "main.c": '#include <stdio.h>\nint main() { puts("compiled"); }',
        },
    )
    session = serve({"npm": {"exact": [["test"]]}, "make": {"exact": [["test"]], "write": True}})
    assert "pass 1" in session.run("npm", "test").text
    assert "compiled" in session.run("make", "test").text


NAMES = st.sampled_from(["a", "B.KEY", ".env", ".env.example", "config", "prod.yml", ".envrc", "ü", "x\ny", ".git"])


@settings(max_examples=40)
@given(st.lists(st.lists(NAMES, min_size=1, max_size=3), max_size=8))
def test_the_scan_agrees_with_the_decision(tmp_path_factory, paths):
    root = tmp_path_factory.mktemp("scan")
    for names in paths:
        os.makedirs(root.joinpath("p", *names), exist_ok=True)
    policy = write_policy(root, files={"write": ["p"], "hide": ["*.key", "config/prod.yml"], "protect": ["a/"]})
    files = load(str(policy), installation()).files
    found = survey_of(files).found
    for path in (root / "p").rglob("*"):
        above = {str(path), *map(str, path.parents)}
        assert decide_path(files, str(path), "read", True).denied == bool(above & found.hidden.keys())
        assert decide_path(files, str(path), "write", True).denied == bool(above & found.paths)
