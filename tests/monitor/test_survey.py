"""What is guarded for what it is."""

import pytest

from stockade.guards import host
from stockade.registry import installation
from stockade_policy.files import decide_path
from stockade_policy.loading.load import load
from support import git, plant, survey_of, write_policy


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(plant(tmp_path / "home", {".ssh/x": ""})))
    git(plant(tmp_path / "project", {"app/bin/tool": "", "app/plain": ""}), "init")
    return tmp_path / "project"


def verdict(grant, name, access):
    policy = load(str(write_policy(grant.parent, files={"write": [grant]})), installation())
    survey = survey_of(policy.files, host.read_host(policy, "/usr/bin/git", {}).facts)
    path = str(grant / name)
    return decide_path(survey.files, path, access).effect


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("alias.x", "!./app/bin/tool --all"),
        ("remote.origin.uploadpack", "app/bin/tool"),
        ("trailer.t.cmd", "app/bin/tool"),
        ("gpg.ssh.defaultKeyCommand", "app/bin/tool"),
        ("submodule.s.update", "!app/bin/tool"),
        ("mergetool.m.path", "app/bin/tool"),
        ("core.fsmonitor", "sh 'app/bin/tool'"),
    ],
)
def test_a_program_that_git_runs_is_protected(project, key, value):
    assert verdict(project, "app/bin/tool", "write") == "allow"
    git(project, "config", key, value)
    assert [verdict(project, "app/bin/tool", access) for access in ("read", "write")] == ["allow", "deny"]
    assert verdict(project, "app/plain", "write") == "allow"


def test_hooks_are_found_from_the_work_tree_that_the_configuration_names(project):
    git(project, "config", "core.hooksPath", "bin")
    assert verdict(project, "app/bin/pre-commit", "write") == "allow"
    git(project, "config", "core.worktree", project / "app")
    assert verdict(project, "app/bin/pre-commit", "write") == "deny"


def test_a_hidden_target_stays_hidden_when_git_names_it_too(project, tmp_path):
    (tmp_path / "home/.ssh/id_ed25519").symlink_to(project / "app/plain")
    git(project, "config", "--global", "core.sshCommand", "ssh -i ~/.ssh/id_ed25519")
    assert [verdict(project, name, "read") for name in ("app/plain", "app/bin/tool")] == ["deny", "allow"]


def test_a_link_in_the_repository_above_a_grant_guards_its_target(project):
    (project / ".env").symlink_to("app/plain")
    assert [verdict(project / "app", name, "read") for name in ("plain", "bin/tool")] == ["deny", "allow"]
