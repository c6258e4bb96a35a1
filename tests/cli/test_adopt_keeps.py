"""After `adopt`, nothing is allowed that was blocked, and a server has its data. Or else the entry is left."""

import json
import os
import sqlite3
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.attacks import stand_in
from stockade.attacks.session import Session
from stockade.setup.adopt import documents
from support import git, plant, stockade

FILES = "@modelcontextprotocol/server-filesystem"
OPEN_POLICY = "version: 1\nfiles: {write: [.]}\nfilesystem: {}\n"
DESKTOP = ".config/Claude/claude_desktop_config.json"


@pytest.fixture
def home(tmp_path):
    return plant(
        tmp_path / "home", {"src/a": "text", "project/a": "", "code/server.py": Path(stand_in.__file__).read_text()}
    )


def adopt(home, *options):
    return stockade("adopt", *options, env={"HOME": str(home)}, prefix=["env", "--chdir", home / "project"])


def shown(home, file, *words, options=(), **keys):
    entry = {"command": str(words[0]), "args": list(map(str, words[1:])), **keys}
    plant(home, {file: json.dumps({"mcpServers": {"it": entry}})})
    return adopt(home, "--wrap", *options).stdout


@pytest.mark.parametrize(
    ("file", "folder", "expected"),
    [
        (".gemini/settings.json", "$HOME/src", 'write: ["HOME/src"]'),
        ("project/.gemini/settings.json", "$HOME/src", 'write: ["HOME/src"]'),
        (".codeium/windsurf/mcp_config.json", "${env:HOME}/src", 'write: ["HOME/src"]'),
        ("project/.mcp.json", "${CLAUDE_PROJECT_DIR:-.}", 'write: ["HOME/project"]'),
        (".cursor/mcp.json", "${workspaceFolder}", 'write: ["${STOCKADE_PATH_1}"]'),
        (".claude.json", "${WHERE:-.}", "left as it is"),
        (DESKTOP, "${HOME}/src", "left as it is"),
    ],
)
def test_a_folder_is_read_as_its_client_reads_it(home, file, folder, expected):
    assert expected.replace("HOME", str(home)) in shown(home, file, "npx", FILES, folder)


def test_a_folder_that_the_client_fills_in_follows_the_client(home):
    shown(home, ".claude.json", "npx", FILES, "${PWD}", options=["--write"])
    entry = json.loads((home / ".claude.json").read_text())["mcpServers"]["it"]
    env = {name: value.replace("${PWD}", str(home / "src")) for name, value in entry["env"].items()}
    with Session([entry["command"], *entry["args"]], os.environ | env) as session:
        session.initialize()
        assert session.call("read_file", path=home / "src/a").text == "text"
        assert session.call("read_file", path=home / "project/a").failed


@pytest.mark.parametrize("nested", [False, True])
def test_zed(home, nested):
    arguments = [FILES, str(home / "src")]
    entry = {"command": {"path": "npx", "args": arguments}} if nested else {"command": "npx", "args": arguments}
    text = "// Zed\n" + json.dumps({"context_servers": {"files": entry}})
    path = plant(home, {".config/zed/settings.json": text}) / ".config/zed/settings.json"
    assert "It starts and answers" in adopt(home, "--write").stdout
    new = documents.read(path.read_text(), False)["context_servers"]["files"]
    assert (new["command"] if nested else new)["args"][0] == "filesystem"
    path.write_text(path.read_text() + "// later\n")
    adopt(home, "--undo")
    assert path.read_text() == text + "// later\n"


def test_git_with_no_repository_is_left_where_none_would_be_granted(home):
    assert 'Add "-r"' in shown(home, DESKTOP, "uvx", "mcp-server-git")
    git(home / "project", "init")
    assert f'write: ["{home}/project"]' in shown(home, "project/.mcp.json", "uvx", "mcp-server-git")


@pytest.mark.parametrize(
    ("file", "keys", "settings"),
    [
        (".gemini/settings.json", {"excludeTools": ["git_commit"]}, {}),
        (".codeium/windsurf/mcp_config.json", {"disabledTools": ["git_commit"]}, {}),
        (".claude.json", {}, {"permissions": {"ask": ["mcp__it__git_commit"]}}),
        (".claude.json", {}, {"permissions": {"deny": ["mcp__*__git_commit"]}}),
        (".claude.json", {}, {"hooks": {"PreToolUse": [{"matcher": "mcp__.*commit"}]}}),
    ],
)
def test_added_tools_do_not_get_around_a_clients_rule(home, file, keys, settings):
    words = "uvx", "mcp-server-git", "-r", home / "src"
    assert "git_merge" not in shown(home, file, *words)
    plant(home, {"project/.claude/settings.local.json": json.dumps(settings)})
    assert "git_merge" in shown(home, file, *words, **keys).partition("deny: [")[2]


def test_an_entry_is_left_if_a_block_would_not_hold(home):
    assert "would get around that" in shown(home, ".gemini/settings.json", "npx", FILES, excludeTools=["write_file"])
    assert "it is turned off" in shown(home, ".gemini/settings.json", "npx", FILES, home / "src", disabled=True)
    script = home / "code/server.py"
    script.write_text(script.read_text().replace('"name": "act"', '"name": "shop.delete"'))
    said = shown(
        home, ".gemini/settings.json", sys.executable, script, excludeTools=["shop.delete"], options=["--write"]
    )
    assert "would become shop_delete" in said and "stockade" not in (home / ".gemini/settings.json").read_text()
    plant(home, {".claude/settings.json": json.dumps({"deniedMcpServers": [{"serverCommand": ["npx", FILES]}]})})
    assert "by its command line" in shown(home, ".claude.json", "npx", FILES)


def test_tls_is_checked_as_the_reference_server_checks_it(home):
    url = "postgresql://ada@db.example.invalid/shop?sslmode=require"
    assert "verify_tls: true" in shown(home, DESKTOP, "npx", "@modelcontextprotocol/server-postgres", url)


def test_a_file_or_script_is_granted_without_its_folder(home):
    files = {"notes.md": "", "taxes.md": "", "server.py": "import helper\n", "helper.py": "", "other.py": ""}
    folder = plant(home / "Documents", files)
    said = shown(home, DESKTOP, sys.executable, folder / "server.py", "--notes=~/Documents/notes.md")
    assert f"read: {json.dumps([str(folder / name) for name in ('server.py', 'helper.py', 'notes.md')])}" in said
    assert f'"--notes={folder}/notes.md"' in said


@pytest.mark.parametrize(
    ("code", "arguments", "why"),
    [
        ("", ["--state", "~/src/state.json"], "a folder of its own"),
        ("", ["--db", "~/src/wal.db"], "a folder of its own"),
        ("", ["~"], "holds all your files"),
        ("open('saved.json')", [], "may keep its data there"),
        ("Path.home()", [], "may keep its data there"),
    ],
)
def test_an_entry_is_left_if_its_data_could_not_be_kept(home, code, arguments, why):
    with closing(sqlite3.connect(home / "src/wal.db")) as database:
        database.execute("PRAGMA journal_mode=WAL")
    plant(home, {"code/server.py": code, "code/saved.json": ""})
    said = shown(home, DESKTOP, sys.executable, home / "code/server.py", *arguments)
    assert "left as it is" in said and why in said


def test_a_server_that_would_start_afresh_in_its_new_home_is_left(home):
    script = home / "code/server.py"
    script.write_text('import os\nos.makedirs(os.environ["HOME"] + "/.jotter", exist_ok=True)\n' + script.read_text())
    plant(home, {".jotter/notes": "mine"})
    assert "keeps data in ~/.jotter" in shown(home, DESKTOP, sys.executable, script, options=["--write"])
    assert "stockade" not in (home / DESKTOP).read_text()


def test_exclusive_keeps_the_persons_settings_and_undo_keeps_later_ones(home):
    project = home / "project"
    settings = '{\n  "permissions": {"deny": ["WebFetch", "Read"]}\n}\n'
    codex = '# mine\nsandbox_mode = "workspace-write"\n\n[features]\nshell_tool = true\n'
    plant(project, {".claude/settings.local.json": settings, ".codex/config.toml": codex})
    assert "Nothing was written" in adopt(home, "--exclusive").stdout and not (project / ".stockade").exists()
    said = adopt(home, "--exclusive", "--write").stdout
    assert "Codex's own shell and file tools bypass Stockade" in said and "until you trust this project" in said
    assert "Nothing to change" in adopt(home, "--exclusive", "--write").stdout

    for name, keys in ((".claude/settings.local.json", ("permissions", "allow")), (".codex/config.toml", ("model",))):
        path = project / name
        path.write_text(documents.put(path.read_text(), name.endswith("toml"), keys, "later"))
    assert adopt(home, "--undo").returncode == 0 and not (project / ".mcp.json").exists()
    after = json.loads((project / ".claude/settings.local.json").read_text())
    assert after == {"permissions": {"deny": ["WebFetch", "Read"], "allow": "later"}}
    assert tomllib.loads((project / ".codex/config.toml").read_text()) == tomllib.loads(codex) | {"model": "later"}


def test_exclusive_carries_the_rules_on_the_clients_own_tools_over(home, start):
    project = plant(home / "project", {"private/a": "marker", "setup.py": "mine"})
    deny = ["Read(./private/**)", f"Edit(/{project}/setup.py)", "Read(~/elsewhere/**)", "Bash(rm:*)"]
    plant(home, {".claude/settings.json": json.dumps({"permissions": {"deny": deny, "ask": ["Bash(git push *)"]}})})
    policy = plant(project, {".mcp.json": "{}", ".stockade/policy.yaml": OPEN_POLICY}) / ".stockade/policy.yaml"
    assert "hide: ['/private/**'] and protect: ['/setup.py']" in adopt(home, "--exclusive", "--write").stdout
    assert (project / ".mcp.json").read_text() == "{}"

    policy.unlink()
    assert adopt(home, "--exclusive", "--write").returncode == 0
    session = start("serve", "--policy", policy)
    assert (
        session.call("read_file", path="private/a").failed and session.call("read_file", path="setup.py").text == "mine"
    )
    assert (
        session.call("write_file", path="setup.py", content="").failed and (project / "setup.py").read_text() == "mine"
    )
    rules = json.loads((project / ".claude/settings.local.json").read_text())["permissions"]
    assert {"Bash", "mcp__stockade__delete_file"} <= set(rules["deny"]) and rules["ask"] == ["mcp__stockade__git_push"]


def test_undoing_exclusive_leaves_an_earlier_switch(home):
    shown(home, ".claude.json", "npx", FILES, home / "src", options=["--write"])
    adopt(home, "--exclusive", "--write")
    adopt(home, "--undo")
    assert FILES not in (home / ".claude.json").read_text() and not (home / "project/.mcp.json").exists()
    adopt(home, "--undo")
    assert FILES in (home / ".claude.json").read_text()


KEY = st.sampled_from(["a", "b", "c d"])
TABLE = st.recursive(st.just({}), lambda inner: st.dictionaries(KEY, inner), max_leaves=6)


@given(TABLE, st.lists(KEY, max_size=3), st.sampled_from([None, 2]))
def test_a_setting_is_added_anywhere_and_any_key_removed(document, parents, indent):
    text = documents.put(json.dumps(document, indent=indent), False, (*parents, "new"), 1)
    table = document = json.loads(json.dumps(document))  # so that no two keys share a table
    for key in parents:
        table = table.setdefault(key, {})
    table["new"] = 1
    assert json.loads(text) == document
    for key in list(table):
        del table[key]
        text = documents.put(text, False, (*parents, key), documents.GONE)
        assert json.loads(text) == document


@pytest.mark.parametrize(("folders", "in_place"), [(["new"], True), (["src"], False), (["new", "src"], False)])
def test_a_server_writes_in_place_only_in_folders_that_were_made_for_it(home, folders, in_place):
    options = [f"{option}={home / name}" for option, name in zip(("--data-dir", "--output-dir"), folders, strict=False)]
    said = shown(home, DESKTOP, sys.executable, home / "code/server.py", *options)
    assert f'write: ["{home / folders[0]}"' in said and ("in_place: true" in said) == in_place


@pytest.mark.parametrize(
    ("file", "words", "keys"),
    [
        (".gemini/settings.json", ["npm", "run", "start"], {"cwd": "$HOME/project"}),
        ("project/.mcp.json", ["npm", "--silent", "start"], {}),
        ("project/.mcp.json", ["/usr/bin/python3", "-m", "server"], {}),
        (".gemini/settings.json", ["/bin/sh", "-c", "exec /usr/bin/python3 server.py"], {"cwd": "$HOME/project"}),
    ],
)
def test_a_server_that_is_started_from_its_project_still_starts(home, file, words, keys):
    manifest = json.dumps({"scripts": {"start": "/usr/bin/python3 server.py"}})
    plant(home / "project", {"package.json": manifest, "server.py": (home / "code/server.py").read_text()})
    said = shown(home, file, *words, **keys, options=["--write"])
    assert f'read: ["{home}/project"]' in said and "write: []" in said and "It starts." in said, said
    assert "stockade" in (home / file).read_text()


@pytest.mark.parametrize(
    ("arguments", "keys", "why"),
    [
        ([], {}, "Give it a `cwd`"),
        ([], {"cwd": "$HOME"}, "holds all your files"),
        (["--", "--data-dir", "~/src"], {"cwd": "$HOME/project"}, "which it writes"),
    ],
)
def test_a_server_that_could_not_start_in_its_project_is_left(home, arguments, keys, why):
    said = shown(home, ".gemini/settings.json", "npm", "run", "start", *arguments, **keys)
    assert "left as it is" in said and why in said


@pytest.mark.parametrize(
    "file",
    [
        ".config/Code/User/profiles/-5a1b/mcp.json",
        ".config/Code - Insiders/User/mcp.json",
        ".vscode-server/data/User/mcp.json",
        ".vscode-server/data/Machine/settings.json",
    ],
)
def test_vs_codes_other_files_are_found(home, file):
    servers = {"servers": {"it": {"command": "npx", "args": [FILES, "${userHome}/src"]}}}
    plant(home, {file: json.dumps({"mcp": servers} if "settings" in file else servers)})
    said = adopt(home).stdout
    assert f"{home / file} (VS Code)" in said and f'write: ["{home}/src"]' in said


def test_doctor_names_the_list_that_turns_the_server_off(home):
    def doctor():
        return stockade("doctor", env={"HOME": str(home)}, prefix=["env", "--chdir", home / "project"]).stdout

    path = plant(home / "project", {".claude/settings.local.json": "{}"}) / ".claude/settings.local.json"
    adopt(home, "--exclusive", "--write")
    settings = json.loads(path.read_text())
    for name in ("other", "stockade"):
        path.write_text(json.dumps(settings | {"disabledMcpjsonServers": [name]}))
        assert ("disabledMcpjsonServers" in doctor()) == (name == "stockade")
