import os
import pty
import signal
import subprocess

import pytest

from support import STOCKADE, audit_lines, plant, write_policy


@pytest.fixture
def run(tmp_path):
    project = plant(tmp_path / "project", {"src/a": "", ".env": "SECRET"})
    programs = {"sh": {"arguments": "any", "write": "staged"}}
    policy = write_policy(tmp_path, files={"write": [project]}, command={"programs": programs})

    def run(*words, **streams):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        return subprocess.Popen([*STOCKADE, "run", "--policy", str(policy), "--", *words], cwd=project / "src", **pipes)

    return run


def test_it_runs_as_for_the_agent_with_the_persons_input_and_the_programs_exit_code(run, tmp_path):
    process = run("sh", "-c", "tee copy; cat ../.env; touch ../.envrc; exit 7")
    stdout, stderr = process.communicate(b"\xff\x1b[2Jbytes")
    assert (process.returncode, stdout) == (7, b"\xff\x1b[2Jbytes") and b"added src/copy" in stderr
    assert (tmp_path / "project/src/copy").read_bytes() == stdout and not (tmp_path / "project/.envrc").exists()
    assert b"SECRET" not in stderr and audit_lines(tmp_path)[-1]["exit_code"] == 7

    process = run("touch", "made")
    assert process.communicate()[1].startswith(b"Access denied") and process.returncode == 125
    assert not (tmp_path / "project/src/made").exists()


def test_output_comes_at_once_a_terminal_gets_only_colours_and_ctrl_c_stops_it(run, tmp_path):
    ours, terminal = pty.openpty()
    script = r"touch made; printf '\033[31mred\033]52;c;eA==\007\033[6n\302\233 ready'; sleep 600"
    process = run("sh", "-c", script, stdout=terminal)
    assert os.read(ours, 100) == b"\x1b[31mred ready"
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 124 and b"you interrupted it" in process.communicate()[1]
    assert not (tmp_path / "project/src/made").exists()
    os.close(ours)
    os.close(terminal)
