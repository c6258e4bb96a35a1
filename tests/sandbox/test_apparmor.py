"""Ubuntu's restriction of user namespaces. No kernel here has it, so a script in front of bubblewrap stands for it."""

import os
import re
import shutil

import pytest
from click.testing import CliRunner

from stockade.cli import doctor_fix
from stockade.cli.main import doctor
from stockade_sandbox import apparmor
from support import as_ordinary_user, bwrap_that, plant, stockade, write_policy


@pytest.fixture
def restricted(tmp_path, monkeypatch):
    """bubblewrap fails until the profile has been loaded."""
    failure = "echo 'bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted' >&2; exit 1"
    env = bwrap_that(tmp_path, f'[ "$1" = --help ] || [ -e {tmp_path}/loaded ] || {{ {failure}; }}')
    programs = {"sudo": 'exec "$@"', "apparmor_parser": f'[ "$1" = -r ] && cp "$2" {tmp_path}/loaded'}
    plant(tmp_path, {"setting": "1\n", **{f"sbin/{name}": f"#!/bin/sh\n{text}\n" for name, text in programs.items()}})
    for name in programs:
        (tmp_path / "sbin" / name).chmod(0o755)
    monkeypatch.setattr(apparmor, "SETTING", tmp_path / "setting")
    monkeypatch.setattr(apparmor, "PROFILE", tmp_path / "profile")
    monkeypatch.setattr(doctor_fix, "ADMIN_PATH", (str(tmp_path / "sbin"), "/usr/bin"))
    return lambda *options, answer="": CliRunner(env=env).invoke(doctor, options, input=answer)


def test_the_rule_is_shown_and_installed_only_after_a_yes(restricted, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor_fix, "_require_installed_by_root", lambda bwrap: None)
    plain = restricted()
    assert plain.exit_code == 1 and "stockade doctor --fix" in plain.output
    for answer in ("n\n", "\n", ""):
        declined = restricted("--fix", answer=answer)
        assert declined.exit_code == 1 and "  userns,\n" in declined.output and not (tmp_path / "profile").exists()
    mended = restricted("--fix", answer="y\n")
    assert mended.exit_code == 0, mended.output
    loaded = (tmp_path / "loaded").read_text()
    assert loaded in mended.output and f"profile stockade-bwrap {tmp_path}/bin/bwrap flags=(unconfined)" in loaded
    assert "Install it?" not in restricted("--fix").output


def test_only_the_systems_bubblewrap_gets_the_rule(restricted, tmp_path):
    doctor_fix._require_installed_by_root(doctor_fix.Path(shutil.which("bwrap")).resolve())
    refused = restricted("--fix", answer="y\n")
    assert "is not the system's bubblewrap" in refused.output and not (tmp_path / "profile").exists()


def test_no_program_but_bubblewrap_makes_a_user_namespace(tmp_path):
    project = plant(tmp_path / "project", {"a": ""})
    policy = write_policy(tmp_path, files={"write": [project]}, command={"programs": {"touch b": {"write": "staged"}}})
    log = tmp_path / "calls"
    tracing = ["strace", "-f", "-qq", "-Y", "-o", str(log), "-e", "trace=clone,clone3,unshare,mount"]
    prefix = [*as_ordinary_user(tmp_path), *tracing]
    done = stockade("run", "--policy", policy, "--", "touch", "b", prefix=prefix, env={"HOME": str(tmp_path)})
    assert done.returncode == 0 and os.path.exists(project / "b"), done.stderr
    calls = log.read_text()
    assert 'mount("overlay"' in calls
    assert set(re.findall(r"^\d+<(.*?)> .*CLONE_NEWUSER", calls, re.MULTILINE)) == {"bwrap"}
