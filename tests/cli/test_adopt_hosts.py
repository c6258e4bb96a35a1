"""`adopt` in WSL2 and in Lima. Plain folders stand in for the host's disk, and no launcher is run."""

import getpass
import json
import os
import re
from pathlib import Path

import pytest
import yaml

from stockade.attacks.session import Session
from stockade.calls.tool import Failure
from stockade.setup.adopt import hosts
from support import git, plant, stockade

FILES = "@modelcontextprotocol/server-filesystem"
WSL = [r"C:\Windows\System32\wsl.exe", "--distribution", "Ubuntu", "--user", getpass.getuser(), "--cd", "~", "--exec"]
LIMA = ["/opt/homebrew/bin/limactl", "shell", "--workdir", "/", "box"]
WINDOWS_DESKTOP = "AppData/Roaming/Claude/claude_desktop_config.json"
MAC_DESKTOP = "Library/Application Support/Claude/claude_desktop_config.json"


class Machine:
    def __init__(self, folder, host):
        own = plant(folder / "home", {"notes/a": "text"})
        self.env = {"HOME": str(own)}
        if host == "Windows":
            self.home, self.launcher = folder / "mnt/c/Users/Zoë Li", WSL
            apps = f"{self.home}/AppData/Local/Microsoft/WindowsApps"
            self.env |= {"WSL_DISTRO_NAME": "Ubuntu", "PATH": f"/usr/bin:/bin:{apps}"}
        else:
            self.home, self.launcher = folder / "Users/zoe", LIMA
            self.env |= {"STOCKADE_HOST_HOME": str(self.home), "STOCKADE_LIMACTL": LIMA[0], "PATH": "/usr/bin:/bin"}
            self.env |= {"STOCKADE_LIMA_INSTANCE": "box"}
        plant(self.home, {"my & shop/a": "text", "my & shop/.env": "secret", "beside": "secret"})
        self.project = self.home / "my & shop"

    def adopt(self, *options):
        return stockade("adopt", *options, env=self.env, cwd=self.project).stdout

    def configure(self, file, words, **keys):
        words = [word.replace("HOST", str(self.home)) for word in words]
        entry = {"command": words[0], "args": words[1:], **keys}
        return plant(self.home, {file: json.dumps({"mcpServers": {"it": entry}})}) / file

    def check_entry(self, entry):
        """What follows the launcher must serve the project, and nothing else."""
        words = [entry["command"], *entry["args"]]
        assert words[: len(self.launcher)] == self.launcher
        with Session(words[len(self.launcher) :], os.environ | self.env) as session:
            session.initialize()
            assert session.call("read_file", path=self.project / "a").text == "text"
            assert all(session.call("read_file", path=self.project / name).failed for name in (".env", "../beside"))


@pytest.mark.parametrize(
    ("host", "file", "words"),
    [
        ("Windows", WINDOWS_DESKTOP, ["cmd", "/c", "npx", "-y", FILES, r"C:\Users\Zoë Li\my & shop"]),
        ("macOS", MAC_DESKTOP, ["/opt/homebrew/bin/npx", "-y", FILES, "HOST/my & shop"]),
    ],
)
def test_a_hosts_entry_is_found_converted_and_undone(host, file, words, tmp_path):
    machine = Machine(tmp_path, host)
    path = machine.configure(file, words, env={"PATH": "the host's"})
    before = path.read_text()
    said = machine.adopt("--write")
    assert f"(Claude Desktop, on {host})" in said and "It starts and answers" in said
    machine.check_entry(json.loads(path.read_text())["mcpServers"]["it"])
    assert "already Stockade" in machine.adopt("--wrap")
    machine.adopt("--undo")
    assert path.read_text() == before


SHOP = 'write: ["HOST/my & shop"]'
STORE_DESKTOP = "AppData/Local/Packages/Claude_abc/LocalCache/Roaming/Claude/claude_desktop_config.json"


@pytest.mark.parametrize(
    ("host", "file", "words", "expected"),
    [
        ("Windows", STORE_DESKTOP, [r"C:\Program Files\nodejs\npx.cmd", FILES, "c:/Users/Zoë Li/my & shop/"], SHOP),
        ("Windows", ".cursor/mcp.json", ["npx", FILES, r"${userHome}\my & shop"], SHOP),
        ("Windows", ".claude.json", ["uvx.exe", "mcp-server-git", "-r", r"~\my & shop"], SHOP),
        ("Windows", "my & shop/.mcp.json", ["node", rf"C:\npm\{FILES}\dist\index.js", "."], SHOP),
        ("Windows", ".claude.json", ["docker", "run", "-v", r"C:\Users\Zoë Li\my & shop:/projects", "mcp/filesystem"],
         SHOP),
        ("Windows", ".claude.json", ["npx", FILES, r"C:\Users\Zoë Li"], "which are not guarded"),
        ("Windows", ".claude.json", ["npx", FILES, "${PATH}"], "only the client knows"),
        ("Windows", ".claude.json", ["npx", FILES], "Name them in its `args`"),
        ("Windows", ".claude.json", ["npx", "other-server"], "a program of Windows"),
        ("macOS", "Library/Application Support/Code/User/mcp.json", ["npx", FILES, "~/my & shop"], SHOP),
        ("macOS", MAC_DESKTOP, ["npx", FILES, "/etc"], "one of Linux's own folders"),
        ("macOS", MAC_DESKTOP, ["npx", FILES, "~/Library"], "which are not guarded"),
        ("macOS", MAC_DESKTOP, ["npx", "@modelcontextprotocol/server-postgres", "postgres://db/a"], "command line"),
    ],
)  # fmt: skip
def test_a_hosts_entry_is_read_as_the_host_reads_it(host, file, words, expected, tmp_path):
    machine = Machine(tmp_path, host)
    machine.configure(file, words)
    assert expected.replace("HOST", str(machine.home)) in machine.adopt("--wrap")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("D:\\", "/mnt/d"),
        (r"\\wsl.localhost\ubuntu\home\zoe", "/home/zoe"),
        (r"\\wsl$\Ubuntu\srv", "/srv"),
        (r"src\lib", "src/lib"),
        (r"\\wsl$\Debian\srv", None),
        (r"\\server\share\a", None),
        ("/etc", None),
        ("C:relative", None),
    ],
)
def test_a_path_of_windows(text, expected):
    windows = hosts.Windows(Path("/mnt/c/Users/zoe"), Path("/mnt"), "Ubuntu")
    if expected:
        assert windows.path(text) == expected
    else:
        with pytest.raises(Failure):
            windows.path(text)


def test_a_databases_url_crosses_into_wsl_by_name(tmp_path):
    machine = Machine(tmp_path, "Windows")
    words = ["npx", "@modelcontextprotocol/server-postgres", "${SHOP_URL}"]
    path = machine.configure(".claude.json", words, env={"PGPASSWORD": "secret", "PATH": r"C:\bin"})
    machine.adopt("--write")
    entry = json.loads(path.read_text())["mcpServers"]["it"]
    assert entry["env"]["WSLENV"] == "PGPASSWORD:DATABASE_URL" and entry["env"]["DATABASE_URL"] == "${SHOP_URL}"
    assert "secret" not in str(entry["args"])


def test_the_hosts_own_rules_are_kept(tmp_path):
    machine = Machine(tmp_path, "Windows")
    machine.configure(".claude.json", ["npx", FILES, r"~\my & shop"])
    assert "copy_file" not in machine.adopt()
    deny = ["mcp__it__write_file", "Read(//c/Users/Zoë Li/my & shop/private/**)"]
    plant(machine.home, {".claude/settings.json": json.dumps({"permissions": {"deny": deny}})})
    said = machine.adopt("--exclusive")
    assert "copy_file" in said and "/private/**" in said


def test_an_empty_variable_leaves_the_host_out(tmp_path):
    machine = Machine(tmp_path, "Windows")
    machine.configure(WINDOWS_DESKTOP, ["npx", FILES, r"~\my & shop"])
    machine.configure("my & shop/.mcp.json", ["npx", FILES, "."])
    machine.env["STOCKADE_HOST_HOME"] = ""
    said = machine.adopt()
    assert "becomes" in said and "Desktop" not in said and "wsl.exe" not in said


@pytest.mark.parametrize(("host", "holds_below"), [("Windows", False), ("macOS", True)])
def test_exclusive_in_a_project_on_the_hosts_disk(host, holds_below, tmp_path):
    machine = Machine(tmp_path, host)
    plant(machine.home, {".claude.json": "{}"})
    git(machine.project, "init")
    said = machine.adopt("--exclusive", "--write")
    assert "tools are off" in said and ("starts in a subfolder" not in said) == holds_below
    machine.check_entry(json.loads((machine.project / ".mcp.json").read_text())["mcpServers"]["stockade"])


def test_the_lima_template_sets_what_adopt_reads(monkeypatch):
    template = yaml.safe_load((Path(__file__).parents[2] / "lima/stockade.yaml").read_text())
    (profile,) = (step["content"] for step in template["provision"] if step["mode"] == "data")
    monkeypatch.delenv("WSL_DISTRO_NAME", raising=False)
    for name, value in re.findall(r'export (STOCKADE_\w+)="(.*)"', profile):
        monkeypatch.setenv(name, value)
    assert hosts.current().launcher([])[0] == ["{{.Param.limactl}}", "shell", "--workdir", "/", "{{.Name}}"]
