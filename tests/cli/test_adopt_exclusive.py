"""What `adopt --exclusive` leaves in git and takes back, and what `doctor` makes of it."""

import json
from pathlib import Path

import pytest

from stockade.adopt import backups
from support import git, plant, stockade

CLIENTS = {".claude.json": "{}", ".codex/config.toml": "", ".gemini/settings.json": "{}"}


@pytest.fixture
def run(tmp_path):
    home = plant(tmp_path / "home", CLIENTS)
    return lambda folder, *words: stockade(*words, env={"HOME": str(home)}, cwd=folder)


def repository(folder, files):
    git(plant(folder, {"a": "", **files}), "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "first")
    return folder


def status(folder):
    return set(git(folder, "status", "--porcelain", "--untracked-files=all").splitlines())


@pytest.mark.parametrize("name", ["", "packages/[a] b*"])
def test_its_files_stay_out_of_git_and_undo_keeps_the_persons_lines(name, run, tmp_path):
    top = repository(tmp_path / "project", {str(Path(name, "b")): ""})
    exclude = plant(top, {".git/info/exclude": "mine"}) / ".git/info/exclude"
    assert "info/exclude: + " in run(top / name, "adopt", "--exclusive").stdout and exclude.read_text() == "mine"
    assert run(top / name, "adopt", "--exclusive", "--write").returncode == 0
    assert (top / name / ".mcp.json").exists() and not status(top)
    assert "Nothing to change" in run(top / name, "adopt", "--exclusive", "--write").stdout
    exclude.write_text(f"{exclude.read_text()}later\n")
    assert run(top / name, "adopt", "--undo").returncode == 0
    assert exclude.read_text() == "mine\nlater\n" and not status(top)


def test_a_tracked_file_changes_only_if_the_person_chooses(run, tmp_path):
    project = repository(tmp_path / "project", {".gemini/settings.json": "{}", ".mcp.json": "{}"})
    done = run(project, "adopt", "--exclusive", "--write")
    assert done.returncode == 1 and "--in-git" in done.stdout and not status(project)
    run(project, "adopt", "--undo")
    assert run(project, "adopt", "--exclusive", "--in-git", "--write").returncode == 0
    assert status(project) >= {" M .gemini/settings.json", " M .mcp.json", "?? .codex/config.toml"}


def test_a_rule_that_brings_a_file_back_into_git_is_named(run, tmp_path):
    project = repository(tmp_path / "project", {".gitignore": "!.mcp.json\n"})
    assert f"Git still sees {project}/.mcp.json" in run(project, "adopt", "--exclusive", "--write").stdout


def test_undo_leaves_another_projects_entry_in_a_shared_file(run, tmp_path):
    first, second = (repository(tmp_path / name, {".mcp.json": "{}"}) for name in ("first", "second"))
    for project in (first, second):
        assert run(project, "adopt", "--exclusive", "--write").returncode == 0
    run(first, "adopt", "--undo")
    projects = json.loads((tmp_path / "home/.claude.json").read_text())["projects"]
    assert [name for name, own in projects.items() if own.get("mcpServers")] == [str(second)]
    assert not (first / ".claude").exists() and (second / ".claude/settings.local.json").exists()


def test_undo_at_the_top_takes_back_what_was_written_in_a_subfolder(run, tmp_path):
    project = repository(tmp_path / "project", {"src/a": ""})
    for folder in (project, project / "src"):
        run(folder, "adopt", "--exclusive", "--write")
    assert (project / "src/.gemini/settings.json").exists() and not status(project)
    run(project, "adopt", "--undo")
    assert not (project / "src/.gemini").exists() and (project / ".gemini/settings.json").exists()
    assert not status(project)


def test_a_backup_of_the_first_version_is_undone(run, tmp_path, monkeypatch):
    after = '{"permissions": {"deny": ["Bash"]}}'
    path = plant(tmp_path / "project", {".claude/settings.json": after}) / ".claude/settings.json"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    plant(backups._folder(path), {"1.json": json.dumps({"version": 1, "before": None, "after": after})})
    said = run(path.parents[1], "doctor").stdout
    assert "Some of Claude Code's own tools bypass" in said and "CronCreate" in said
    assert run(path.parents[1], "adopt", "--undo").returncode == 0 and not path.exists()


def test_doctor_says_when_the_policy_lets_the_model_write_the_settings(run, tmp_path):
    project = repository(tmp_path / "project", {})
    run(project, "adopt", "--exclusive", "--write")
    assert "Claude Code's own shell and file tools are off" in run(project, "doctor").stdout
    lifted = 'version: 1\nfiles: {write: [.], except: [".claude/settings*.json"]}\nfilesystem: {}\n'
    plant(project, {".stockade/policy.yaml": lifted})
    assert "The model can turn Claude Code's own tools on again" in run(project, "doctor").stdout


def test_settings_behind_a_link_cannot_be_written_under_their_other_name(run, start, tmp_path):
    project = plant(tmp_path / "project", {"agents/a": ""})
    (project / ".claude").symlink_to("agents")
    run(project, "adopt", "--exclusive", "--write")
    session = start("serve", "--policy", project / ".stockade/policy.yaml")
    assert not session.call("write_file", path="control", content="").failed
    session.call("write_file", path="agents/settings.local.json", content="{}")
    assert "Bash" in (project / ".claude/settings.local.json").read_text()


@pytest.mark.parametrize(
    ("rules", "trusted"),
    [
        ({}, False),
        ({"": "TRUST_FOLDER"}, True),
        ({"other": "TRUST_PARENT"}, True),
        ({"": "TRUST_FOLDER", "project": "DO_NOT_TRUST"}, False),
    ],
)
def test_gemini_cli_is_closed_only_in_a_folder_that_it_trusts(rules, trusted, run, tmp_path):
    rules = {str(tmp_path / name): level for name, level in rules.items()}
    plant(tmp_path, {"home/.gemini/trustedFolders.json": json.dumps(rules), "project/a": ""})
    said = run(tmp_path / "project", "adopt", "--exclusive", "--write").stdout
    assert ("Gemini CLI's own shell and file tools are off" in said) == trusted
    assert ("until you trust this folder" in said) != trusted
