"""How many lines of source there are, and how many of them each server command runs outside a sandbox.

It starts the real servers and makes a call of each. `tests/monitor/test_trusted.py` checks the same sets of modules.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import grimp
import yaml

from stockade.attacks import stand_in
from stockade.attacks.listener import Listener
from stockade.attacks.session import Result, Session
from stockade.attacks.web import WebClient, WebServer, entry_for

CHECKOUT = Path(__file__).resolve().parent.parent
PACKAGES = {"stockade": "servers", "stockade_policy": "policy", "stockade_sandbox": "sandbox"}  # and their folders
ENTRY_POINTS = ("stockade.__main__", "stockade.cli.main", "stockade.cli.servers")

# `python -m stockade`, which lists its modules in the file of its first argument when it gets SIGUSR1.
_BOOT = """
import os, runpy, signal, sys

def list_modules(*_, path=sys.argv.pop(1)):
    with open(path + ".new", "w") as file:
        file.write(" ".join(sys.modules))
    os.rename(path + ".new", path)

signal.signal(signal.SIGUSR1, list_modules)
runpy.run_module("stockade", run_name="__main__", alter_sys=True)
"""
_NAMED_IN_A_TABLE = re.compile(r'"(stockade[\w.]*):\w+"')  # for `pkgutil.resolve_name`
_CALLS: dict[str, dict[str, Any]] = {
    "write_file": {"path": "note", "content": "text"},
    "git_add": {"repo_path": ".", "files": ["."]},
    "query": {"sql": "SELECT 1"},
    "run_command": {"command": ["true"]},
}


class Loaded(NamedTuple):
    """The modules of a server's own process, libraries included."""

    at_start: set[str]
    after_calls: set[str]
    results: dict[str, Result]  # by tool


def ours(modules: Iterable[str]) -> set[str]:
    return {name for name in modules if name.partition(".")[0] in PACKAGES}


def file_of(module: str) -> Path:
    path = CHECKOUT.joinpath(PACKAGES[module.partition(".")[0]], *module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def count_lines(files: Iterable[Path]) -> int:
    return sum(file.read_bytes().count(b"\n") for file in files)


def reachable() -> set[str]:
    """All that a server could load under any policy: by an import, however late, or by its name in a table."""
    graph = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)
    found: set[str] = set()
    waiting = list(ENTRY_POINTS)
    while waiting:
        module = waiting.pop()
        if module and module not in found:
            found.add(module)
            waiting.append(module.rpartition(".")[0])
            waiting += graph.find_modules_directly_imported_by(module)
            waiting += _NAMED_IN_A_TABLE.findall(file_of(module).read_text())
    return found


class Project:
    """A repository to serve. `port` is a listener of ours, which stands in for a database."""

    def __init__(self, folder: Path, port: int) -> None:
        self._folder = folder
        self._list = folder / "modules"
        self.repository = folder / "repository"
        self.url = f"postgresql://reader@127.0.0.1:{port}/shop"
        subprocess.run(["git", "init", "-q", self.repository], check=True)

    def policy(self, *servers: str, **keys: object) -> list[str]:
        """The option for a policy that turns those servers on."""
        wrapped = {"command": [sys.executable, stand_in.__file__], "read": [os.path.dirname(stand_in.__file__)]}
        sections = {
            "filesystem": {},
            "git": {},
            "postgres": {"databases": {"shop": {"url": self.url}}},
            "command": {"programs": {"true": {}}},
            "servers": {"other": wrapped | {"tools": ["act"]}},
        }
        document = {"version": 1, "files": {"write": [str(self.repository)]}}
        path = self._folder / f"policy-{os.urandom(4).hex()}.yaml"
        path.write_text(yaml.safe_dump(document | {name: sections[name] for name in servers} | keys))
        return ["--policy", str(path)]

    def commands(self) -> dict[str, list[str]]:
        everything = "filesystem", "git", "postgres", "command", "servers"
        code_mode = {"mode": "code"}
        http = {"users": {"alice": entry_for("alice")}}
        return {
            "filesystem": ["filesystem", str(self.repository)],
            "git": ["git", "--repository", str(self.repository)],
            "postgres": ["postgres", self.url],
            "command": ["command", *self.policy("command")],
            "serve, files and git": ["serve", *self.policy("filesystem", "git")],
            "serve, all on": ["serve", *self.policy(*everything, tools=code_mode)],
            "serve --http, all on": ["serve", "--http", "0", *self.policy(*everything, tools=code_mode, http=http)],
        }

    def load(self, arguments: Sequence[str]) -> Loaded:
        """Start a server, and call a tool of each kind. Those that it lacks are refused."""
        argv = [sys.executable, "-I", "-c", _BOOT, str(self._list), *arguments]
        env = os.environ | {"XDG_STATE_HOME": str(self._folder / "state"), "STOCKADE_POLICY": ""}
        with ExitStack() as stack:
            if "--http" in arguments:
                server = stack.enter_context(WebServer(argv, env))
                client = WebClient(server.port, "alice")
                stack.callback(client.connection.close)
            else:
                server = client = stack.enter_context(Session(argv, env))
                client.initialize()
            at_start = self._modules(server.process)
            client.request("tools/list", {})
            results = {tool: client.call(tool, **values) for tool, values in _CALLS.items()}
            return Loaded(at_start, self._modules(server.process), results)

    def _modules(self, process: subprocess.Popen[bytes]) -> set[str]:
        self._list.unlink(missing_ok=True)
        process.send_signal(signal.SIGUSR1)
        deadline = time.monotonic() + 30
        while not self._list.exists():
            if time.monotonic() > deadline:
                raise TimeoutError("The server did not list its modules.")
            time.sleep(0.01)
        return set(self._list.read_text().split())


def main() -> None:
    source = [file for package, folder in PACKAGES.items() for file in (CHECKOUT / folder / package).rglob("*.py")]
    print(f"{count_lines(source):7,}  lines of source")
    print(f"{count_lines(map(file_of, reachable())):7,}  can run outside a sandbox in some server, under some policy")
    with tempfile.TemporaryDirectory() as folder, Listener() as database:
        project = Project(Path(folder), database.port)
        for name, arguments in project.commands().items():
            modules = ours(project.load(arguments).after_calls)
            print(f"{count_lines(map(file_of, modules)):7,}  {name}")


if __name__ == "__main__":
    main()
