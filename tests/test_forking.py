"""Most tests start a fork in place of the real command, so the two must look the same."""

import os
from contextlib import nullcontext

import pytest

from forking import real_starts
from support import descendants, plant, proc, stockade


@pytest.mark.parametrize("forked", [True, False], ids=["forked", "real"])
def test_a_server_is_a_child_with_its_own_environment_and_directory(start, tmp_path, forked):
    plant(tmp_path, {"app/a": "text"})
    with nullcontext() if forked else real_starts():
        session = start("filesystem", "app", cwd=tmp_path, env={"MARKER": "mine"})
    pid = session.process.pid
    assert ("forkserver.py" in proc(pid, "cmdline")) == forked
    assert pid in descendants(os.getpid())
    assert "MARKER=mine" in proc(pid, "environ").split("\0")
    assert session.call("read_text_file", path=tmp_path / "app/a").text == "text"
    session.process.stdin.close()
    assert session.process.wait(10) == 0


@pytest.mark.parametrize("arguments", [["--version"], ["no-such-command"]], ids=["success", "failure"])
def test_output_and_exit_code_are_the_same(arguments):
    forked = stockade(*arguments)
    with real_starts():
        real = stockade(*arguments)
    assert (forked.returncode, forked.stdout, forked.stderr) == (real.returncode, real.stdout, real.stderr)


def test_a_variable_that_is_read_at_start_gets_a_new_interpreter(start, tmp_path):
    session = start("filesystem", tmp_path, env={"TZ": "Pacific/Chatham"})
    assert "forkserver.py" not in proc(session.process.pid, "cmdline")
