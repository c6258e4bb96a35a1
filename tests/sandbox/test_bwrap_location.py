"""`bwrap` runs outside any sandbox, so one that the model could have written must never run."""

import os
import shlex
import shutil

import pytest

from support import plant, write_policy


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "grant").mkdir()
    return write_policy(tmp_path, files={"write": ["grant"]})


def plant_bwrap(folder, mark):
    """It leaves `mark`, and then does the real one's work."""
    script = f'#!/bin/sh\necho > {shlex.quote(str(mark))}\nexec {shlex.quote(shutil.which("bwrap"))} "$@"\n'
    plant(folder, {"bwrap": script})
    (folder / "bwrap").chmod(0o755)
    return folder


@pytest.mark.parametrize(("place", "runs"), [("outside/bin", True), ("grant/bin", False)])
def test_the_first_bwrap_on_path_runs_unless_it_lies_in_a_write_grant(start, policy, tmp_path, place, runs):
    folder = plant_bwrap(tmp_path / place, tmp_path / "ran")
    session = start("filesystem", "--policy", policy, env={"PATH": f"{folder}:{os.environ['PATH']}"})
    assert not session.call("write_file", path="made", content="text").failed
    assert (tmp_path / "grant/made").read_text() == "text"
    assert (tmp_path / "ran").exists() == runs


def test_no_call_runs_if_the_only_bwrap_lies_in_a_write_grant(start, policy, tmp_path):
    folder = plant_bwrap(tmp_path / "grant/bin", tmp_path / "ran")
    session = start("filesystem", "--policy", policy, env={"PATH": str(folder)})
    result = session.call("write_file", path="made", content="text")
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "grant/made").exists()
    assert "lies inside a write grant" in result.text
