import json
import os
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.attacks.session import Session
from stockade.calls.tool import Failure
from stockade.setup.adopt import clients, documents
from stockade.setup.adopt.convert import convert, recognise
from stockade.setup.adopt.entry import Entry, is_ours
from support import as_ordinary_user, git, plant, stockade

FILES = "@modelcontextprotocol/server-filesystem"
VSCODE = (
    '\ufeff{\r\n  // mine\r\n  "servers": {\r\n    "other": {"command": "x", "env": {"TOKEN": "secret"}},\r\n'
    '    "files": {\r\n      "command": "npx", /* why */\r\n'
    f'      "args": ["-y", "{FILES}", "${{workspaceFolder}}/src",],\r\n    }},\r\n  }},\r\n}}\r\n'
)


@pytest.fixture
def adopt(tmp_path):
    (home := tmp_path / "home").mkdir()
    return lambda *words: stockade("adopt", *words, env={"HOME": str(home)})


def test_write_again_and_undo(adopt, tmp_path):
    path = plant(tmp_path, {".vscode/mcp.json": VSCODE, "src/a": "text", "beside": ""}) / ".vscode/mcp.json"
    shown = adopt(path)
    assert path.read_bytes().decode() == VSCODE and not list((tmp_path / "home").iterdir())
    assert "other: left as it is" in shown.stdout and "own shell" in shown.stdout and 'secret"' not in shown.stdout
    assert "It starts and answers." in adopt(path, "--write").stdout
    text = path.read_bytes().decode()
    kept = [line for line in VSCODE.splitlines(True) if "npx" not in line and FILES not in line]
    assert [line for line in text.splitlines(True) if "stockade" not in line] == kept and "/* why */" in text

    entry = documents.read(text, False)["servers"]["files"]
    with Session([entry["command"], *entry["args"]], {"PATH": "/usr/bin", "HOME": str(tmp_path / "home")}) as session:
        session.initialize()
        assert session.call("read_file", path="a").text == "text" and "delete_file" not in session.tools()
        assert session.call("read_file", path=tmp_path / "beside").failed
    assert "Nothing to change" in adopt(path, "--write").stdout and path.read_bytes().decode() == text
    assert adopt(path, "--undo").returncode == 0 and path.read_bytes().decode() == VSCODE


def test_found_in_a_home_and_undone_after_other_changes(adopt, tmp_path, cluster):
    git(plant(tmp_path / "repo", {"a": ""}), "init")
    database = {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-postgres", cluster.url()]}
    claude = {"projects": {str(tmp_path): {"mcpServers": {"db": database}}}}
    codex = f'# top\n[mcp_servers.git]\ncommand = "uvx" # why\nargs = ["mcp-server-git", "-r", "{tmp_path}/repo"]\n'
    home = plant(tmp_path / "home", {".claude.json": json.dumps(claude, indent=2), ".codex/config.toml": codex})
    done = adopt("--write")
    assert done.returncode == 0 and "stockade role" in done.stdout and cluster.password not in done.stdout
    assert all(cluster.password not in path.read_text() for path in home.glob(".config/stockade/*.yaml"))
    text = (home / ".codex/config.toml").read_text()
    assert tomllib.loads(text)["mcp_servers"]["git"]["args"][0] == "git" and "# why" in text and "# top" in text

    changed = json.loads((home / ".claude.json").read_text())
    assert changed["projects"][str(tmp_path)]["mcpServers"]["db"]["env"] == {"DATABASE_URL": cluster.url()}
    (home / ".claude.json").write_text(json.dumps(changed | {"later": 1}))
    adopt("--undo")
    database["env"] = {}
    assert json.loads((home / ".claude.json").read_text()) == claude | {"later": 1}
    assert (home / ".codex/config.toml").read_text() == codex


def test_an_entry_whose_url_would_be_refused_is_left(adopt, tmp_path, cluster):
    def entry(url):
        return {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-postgres", url]}

    entries = {"misspelt": entry(f"{cluster.url()}?sslmod=require"), "good": entry(cluster.url())}
    path = plant(tmp_path, {"a.json": json.dumps({"mcpServers": entries})}) / "a.json"
    done = adopt(path, "--write")
    assert done.returncode == 1 and "Left as it is: Option 1 after the `?`" in done.stdout
    assert cluster.password not in done.stdout + done.stderr
    after = json.loads(path.read_text())["mcpServers"]
    assert after["misspelt"] == entries["misspelt"] and after["good"]["args"][0] == "postgres"


def test_a_broken_file_is_named_and_left(adopt, tmp_path):
    done = adopt(plant(tmp_path, {"a.json": '{\n"mcpServers": {"a" 1}}'}) / "a.json", "--write")
    assert done.returncode == 1 and "not valid JSON" in done.stdout and "line 2" in done.stdout
    assert "Nothing to change" not in done.stdout


def test_an_ordinary_users_file_is_adopted_whatever_its_group(tmp_path):
    old = json.dumps({"mcpServers": {"fs": {"command": "npx", "args": [FILES, str(tmp_path / "src")]}}})
    plant(tmp_path, {"mine.json": old, "group.json": old, "theirs.json": old, "src/a": ""})
    prefix = as_ordinary_user(tmp_path)
    cases = [("mine.json", (-1, -1), 0o664, 0)]
    if prefix:  # only root can give a file away
        cases += [("group.json", (-1, 0), 0o644, 0), ("theirs.json", (0, 0), 0o664, 1)]
    for name, owner, mode, code in cases:
        os.chown(path := tmp_path / name, *owner)
        path.chmod(0o664)
        done = stockade("adopt", path, "--write", env={"HOME": str(tmp_path)}, prefix=prefix)
        assert (done.returncode, path.stat().st_mode & 0o777) == (code, mode), done.stdout
        assert (path.read_text() == old) == ("another user" in done.stdout) == bool(code)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python3 -m mcp_server_git --repository=/usr/bin", 'write: ["/usr/bin"]'),
        ("uvx --from mcp-server-git==1 mcp-server-git -v -r /usr", 'write: ["/usr"]'),
        (f"npx {FILES}@latest /usr /etc", 'write: ["/usr", "/etc"]'),
        (
            "docker run -i --mount type=bind,src=/usr,dst=/projects/u,ro -v /etc:/x mcp/filesystem /projects",
            'write: []\n  read: ["/usr"]',
        ),
        ("docker run -v /usr:/data:rw mcp/filesystem /data/lib", 'write: ["/usr/lib"]'),
        ("docker run mcp/postgres postgres://host.docker.internal/a", "postgres://localhost/a"),
        ("uvx mcp-server-git", "['git'] {} "),
        ("docker run --mount type=bind,src=/usr,dst=/usr mcp/git", 'write: ["/usr"]'),
        ("uv --directory /usr run mcp-server-git -rlib", 'write: ["/usr/lib"]'),
        (f"npx {FILES} --read-only /usr", "--read-only is unknown"),
        (f"npx {FILES}", "--trust-roots"),
        (f"npx {FILES} .", "depends on the client"),
        (f"npx {FILES} ${{input:folder}}", "only the client knows"),
        (f"ssh box npx {FILES} /usr", "through ssh"),
        ("docker run -v data:/projects mcp/filesystem /projects", "a volume"),
    ],
)
def test_command_lines(line, expected):
    try:
        entry = Entry("it", clients.UNKNOWN, None, line.split(), {}, {})
        found = convert(entry, *recognise(entry.words), "")
        said = f"{found.arguments} {found.env} {found.policy}"
    except Failure as failure:
        said = str(failure)
    assert expected in said


TEXT = st.text('"\\/*{}[],: \né')
VALUE = st.recursive(st.none() | st.integers() | TEXT, lambda x: st.lists(x) | st.dictionaries(TEXT, x), max_leaves=6)


@given(st.dictionaries(TEXT, VALUE, min_size=1), TEXT, VALUE, st.sampled_from([None, 2, "\t"]))
def test_an_edit_changes_one_value(document, key, value, indent):
    text = documents.put(json.dumps(document, indent=indent), False, (key,), value)
    assert list(json.loads(text).items()) == list((document | {key: value}).items())
    assert documents.read(text, False) == json.loads(text)


def test_comments_inside_a_replaced_list_stay():
    for text, toml in (('{"a": ["//x", // one\n /* two */ 1]}', False), ('a = ["#x", # one\n 1, # two\n]\n', True)):
        changed = documents.put(text, toml, ("a",), ["b"])
        assert (
            documents.read(changed, toml) == {"a": ["b"]}
            and "one" in changed
            and "two" in changed
            and "x" not in changed
        )


def test_only_the_reference_servers_change_and_get_no_more_than_before(adopt, tmp_path):
    entries = {
        "files": {"command": "npx", "args": [FILES, "."], "cwd": "${workspaceFolder}/src"},
        "fork": {"command": "npx", "args": ["@acme/mcp-server-filesystem", "."], "env": {"TOKEN": "not-shown"}},
        "mine": {"command": "stockade", "args": ["old"]},
    }
    path = plant(tmp_path, {".mcp.json": json.dumps({"mcpServers": entries}), "src/a": ""}) / ".mcp.json"
    said = adopt(path, "--write").stdout
    assert f'write: ["{tmp_path}/src"]' in said and "fork: left as it is" in said and "not-shown" not in said
    path.write_text(path.read_text().replace('"old"', '"new"'))
    adopt(path, "--undo")
    assert json.loads(path.read_text())["mcpServers"] == entries | {"mine": {"command": "stockade", "args": ["new"]}}


@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("systemd-run --user --scope -q -p Delegate=yes /bin/stockade serve", True),
        ("/usr/bin/systemd-run --user --scope -qp Delegate=yes -- env A=1 python -I -m stockade git", True),
        ("env -u DEBUG -C /srv A=1 stockade serve", True),
        (r"C:\Windows\System32\WSL.EXE --distribution Ubuntu --cd ~ --exec /bin/stockade git", True),
        ("wsl ~ -d Ubuntu -- stockade git", True),
        ("/opt/homebrew/bin/limactl --tty=false shell --workdir / default -- /bin/stockade git", True),
        ("lima stockade git", True),
        ("limactl shell stockade npx server", False),
        ("limactl start default stockade", False),
        ("wsl.exe -d stockade npx server", False),
        ("systemd-run --user --unit stockade npx server", False),
        ("env -C /srv/stockade npx server /srv/stockade", False),
        ("env HOME=/srv/stockade", False),
        ("npx stockade", False),
    ],
)
def test_an_entry_is_known_as_ours_behind_a_launcher(line, ours):
    command, *arguments = line.split()
    assert is_ours({"command": command, "args": arguments}) == ours
