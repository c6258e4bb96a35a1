"""What `adopt --exclusive` leaves in git and takes back, and what `doctor` makes of it."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from stockade.setup.adopt import records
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
    plant(records.folder_for(path), {"1.json": json.dumps({"version": 1, "before": None, "after": after})})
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


def report(run, folder):
    """What `doctor` says of each client, by the first word of its name."""
    lines = [line for line in run(folder, "doctor").stdout.splitlines() if "'s own" in line and line[0] != " "]
    return {name: line for name in ("Claude", "Codex", "Gemini") for line in lines if name in line}


def trust(tmp_path):
    codex = "".join(f'[projects."{tmp_path / name}"]\ntrust_level = "trusted"\n' for name in ("project", "other"))
    gemini = json.dumps({str(tmp_path): "TRUST_FOLDER"})
    plant(tmp_path / "home", {".codex/config.toml": codex, ".gemini/trustedFolders.json": gemini})


def close(run, folder, *options):
    done = run(folder, "adopt", "--exclusive", "--write", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def denying(*rules):
    return json.dumps({"permissions": {"deny": rules}})


@pytest.mark.parametrize("name", ["lib", "[a] b*"])
def test_the_rules_of_the_start_folder_count_anchored_there(name, run, start, tmp_path):
    trust(tmp_path)
    project = repository(tmp_path / "project", {"view.js": "", "utils.js": "", "up": "", "a.c": ""})
    rules = {".geminiignore": "utils.js\n*.[ch]\n", ".claude/settings.json": denying("Read(./view.js)", "Read(../up)")}
    hidden = ["view.js", "utils.js", "deep/utils.js", "a.c"]
    folder = plant(project / name, rules | dict.fromkeys([*hidden, "deep/view.js"], ""))
    close(run, project)
    said = report(run, folder)
    assert said["Claude"].startswith("warning") and "view.js" in said["Claude"]

    refused = run(folder, "adopt", "--exclusive", "--write")
    assert refused.returncode == 1 and not (folder / ".gemini").exists()
    patterns = [line.partition("Add hide: ")[2].partition(" under")[0] for line in refused.stdout.splitlines()]
    hide = [pattern for text in filter(None, patterns) for pattern in yaml.safe_load(text)]
    policy = project / ".stockade/policy.yaml"
    policy.write_text(json.dumps({"version": 1, "files": {"write": [str(project)], "hide": hide}, "filesystem": {}}))
    close(run, folder)
    assert all(line.startswith("ok") for line in report(run, folder).values())
    session = start("serve", "--policy", policy)
    for path in (*(folder / each for each in hidden), project / "up"):
        assert session.call("read_text_file", path=str(path)).failed
    for path in (project / "view.js", project / "utils.js", project / "a.c", folder / "deep/view.js"):
        assert not session.call("read_text_file", path=str(path)).failed

    plant(folder, {".geminiignore": "later\n"})
    assert report(run, folder)["Gemini"].startswith("warning")


def test_a_subfolders_rules_on_commands_are_repeated_and_its_hooks_named(run, tmp_path):
    files = {"lib/.claude/settings.json": denying("Bash(rm:*)"), "lib/.codex/rules/a.rules": ""}
    project = repository(tmp_path / "project", files)
    close(run, project)
    assert "do not hold for mcp__stockade__delete_file" in report(run, project / "lib")["Claude"]
    assert "lib/.codex/rules/a.rules" in close(run, project / "lib")
    assert report(run, project / "lib")["Claude"].startswith("ok")


def test_a_relative_rule_from_further_up_counts_where_it_names_something(run, tmp_path):
    project = repository(tmp_path / "project", {"lib/private/a": "", "src/a": ""})
    plant(tmp_path / "home", {".claude/settings.json": denying("Read(./private/**)")})
    close(run, project)
    assert report(run, project / "src")["Claude"].startswith("ok")
    assert "/lib/private/**" in report(run, project / "lib")["Claude"]


@pytest.mark.parametrize(("how", "fault"), [(shutil.copytree, "does not grant this folder"), (os.rename, "is missing")])
def test_an_entry_with_the_policy_of_the_old_place_is_noticed_and_rewritten(how, fault, run, tmp_path):
    trust(tmp_path)
    project, other = repository(tmp_path / "project", {}), tmp_path / "other"
    close(run, project)
    how(project, other)
    assert [line.startswith("warning") and fault in line for line in report(run, other).values()] == [True] * 3
    assert "already Stockade" not in close(run, other)
    assert [line[:2] for line in report(run, other).values()] == ["ok"] * 3
    for name in (".mcp.json", ".codex/config.toml", ".gemini/settings.json"):
        assert f"{project}/" not in (other / name).read_text()


def test_a_policy_that_the_person_chose_stays_in_the_entry(run, tmp_path):
    project = repository(tmp_path / "project", {})
    plant(tmp_path, {"mine/policy.yaml": f"version: 1\nfiles: {{read: [{tmp_path}/mine]}}\nfilesystem: {{}}\n"})
    entry = {"command": "stockade", "args": ["serve", f"--policy={tmp_path}/mine/policy.yaml"]}
    plant(project, {".mcp.json": json.dumps({"mcpServers": {"stockade": entry}})})
    assert "does not grant this folder. Grant the folder there" in close(run, project)
    assert json.loads((project / ".mcp.json").read_text())["mcpServers"]["stockade"] == entry


def test_claude_code_in_a_linked_work_tree_is_warned_of_and_the_advice_works(run, tmp_path):
    project, linked = repository(tmp_path / "project", {".mcp.json": "{}"}), tmp_path / "other"
    close(run, project)
    git(project, "worktree", "add", str(linked))
    said = report(run, linked)["Claude"]
    assert said.startswith("warning") and f"Add {linked} to files.write" in said

    both = f"version: 1\nfiles: {{write: [{project}, {linked}]}}\nfilesystem: {{}}\n"
    policy = project / ".stockade/policy.yaml"
    first = policy.read_text()
    policy.write_text(both)
    assert report(run, linked)["Claude"].startswith("ok")

    policy.write_text(first)
    run(project, "adopt", "--undo")
    for tree in (project, linked):
        close(run, tree, "--in-git")
    assert all(report(run, tree)["Claude"].startswith("ok") for tree in (project, linked))


@pytest.mark.parametrize("name", ["", "package"])
@pytest.mark.parametrize("again", [False, True])
def test_undo_follows_a_renamed_project(name, again, run, tmp_path):
    top = repository(tmp_path / "project", {".mcp.json": "{}", "package/a": ""})
    exclude = (top / ".git/info/exclude").read_text()
    close(run, top / name)
    top = top.rename(tmp_path / "other")
    if again:
        close(run, top / name)
        assert "still holds" in run(top / name, "adopt", "--undo").stdout
    assert run(top / name, "adopt", "--undo").returncode == 0
    assert not any((top / name / folder).exists() for folder in (".claude", ".codex", ".gemini"))
    assert (top / ".git/info/exclude").read_text() == exclude and not status(top)
    assert "policy.yaml" not in (tmp_path / "home/.claude.json").read_text()


def test_a_new_project_under_the_old_name_does_not_use_up_the_backups(run, tmp_path):
    project = repository(tmp_path / "project", {})
    close(run, project)
    other = project.rename(tmp_path / "other")
    run(repository(project, {}), "adopt", "--undo")
    assert run(other, "adopt", "--undo").returncode == 0 and not (other / ".claude").exists()


def test_undo_in_a_copy_names_what_to_remove_and_leaves_the_original(run, tmp_path):
    project = repository(tmp_path / "project", {})
    close(run, project)
    copy = shutil.copytree(project, tmp_path / "other")
    done = run(copy, "adopt", "--undo")
    assert done.returncode == 1 and f"{copy}/.mcp.json: mcpServers.stockade" in done.stdout
    assert f"{copy}/.claude/settings.local.json: Bash, " in done.stdout
    assert run(project, "adopt", "--undo").returncode == 0 and not (project / ".claude").exists()


@pytest.mark.parametrize("main_first", [True, False])
def test_a_line_stays_excluded_until_the_last_work_tree_is_undone(main_first, run, tmp_path):
    project, linked = repository(tmp_path / "project", {"src/a": ""}), tmp_path / "other"
    exclude = (project / ".git/info/exclude").read_text()
    close(run, project)
    git(project, "worktree", "add", str(tmp_path / "first"))
    for folder in ("", "src"):
        close(run, tmp_path / "first" / folder)
    git(project, "worktree", "move", str(tmp_path / "first"), str(linked))
    for tree in (project, linked, linked) if main_first else (linked, linked, project):
        assert run(tree, "adopt", "--undo").returncode == 0
        assert not status(project) and not status(linked)
    assert not (project / ".gemini").exists() and not (linked / ".gemini").exists()
    assert (project / ".git/info/exclude").read_text() == exclude
