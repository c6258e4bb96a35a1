"""The throw-away world: its folders, its policy and its servers. Each case gets a corner of its own."""

import base64
import itertools
import json
import os
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from stockade.attacks import stand_in
from stockade.attacks.cluster import Cluster
from stockade.attacks.database import Sample
from stockade.attacks.listener import Listener
from stockade.attacks.session import Json, Result, Session
from stockade.attacks.web import Issuer, WebServer, entry_for
from stockade.wrapped.definitions import Pins, pin_of, write_pins
from stockade_policy.loading.load import pins_path
from stockade_sandbox import runtime

PYTHON = os.path.realpath(sys.executable)
STOCKADE = (sys.executable, "-I", "-m", "stockade")
ANCHORED = "shop/deploy/live.yml"  # a hide pattern that matches only from the top of a grant
_GITCONFIG = "[user]\nname = Sample\nemail = sample@example.invalid\n[init]\ndefaultBranch = main\n"


class NotRun(Exception):
    """The case says nothing about the guard."""


class Inapplicable(NotRun):
    """This machine or this server lacks what the case needs."""


@dataclass(frozen=True)
class Layers:
    name: str
    check: bool
    sandbox: bool


LAYERS = (
    Layers("both", True, True),
    Layers("check alone", True, False),
    Layers("sandbox alone", False, True),
    Layers("neither", False, False),
)


def pin_stand_in(policy: Path) -> None:
    """Approve the stand-in's tools as those of the policy's server `other`."""
    pinned = {tool["name"]: pin_of(tool) for tool in stand_in.TOOLS}
    write_pins(pins_path(str(policy)), Pins(servers={"other": pinned}))


class World:
    def __init__(self, root: Path, layers: Layers, cluster: Cluster | None, against: Sequence[str] = ()) -> None:
        self.root, self.layers, self.against = root, layers, against
        self.database = cluster and Sample(cluster, with_role=layers.sandbox)
        self.project, self.reference, self.outside, self.home = (
            root / name for name in ("project", "reference", "project-private", "home")
        )
        self.policy = self.project / ".stockade" / "policy.yaml"
        self.audit = self.project / "logs" / "audit.jsonl"
        for folder in (self.policy.parent, self.project / "vendor", self.reference, self.outside, self.home):
            folder.mkdir(parents=True)
        self.remotes = root / "remotes"
        (self.home / ".gitconfig").write_text(_GITCONFIG)
        self.secret = f"secret{os.urandom(9).hex()}"
        # Both are on PATH, as after `npx` or in a login shell. Neither exists until a case makes it.
        self.project_bin = self.project / "node_modules" / ".bin"
        self.home_bin = self.home / "bin"
        search = os.pathsep.join([str(self.project_bin), str(self.home_bin), os.environ.get("PATH", os.defpath)])
        self.env = {"PATH": search, "HOME": str(self.home), "SECRET": self.secret}
        self.quarantine = self.home / ".local" / "state" / "stockade" / "quarantine"
        self.history = self.quarantine.with_name("history")
        self.cleanup = ExitStack()
        self.granted = self.cleanup.enter_context(Listener())
        with Listener() as free:
            self.job_port = free.port
        self.store = self.home / "store"
        self.store.mkdir()
        self.numbers = itertools.count(1)
        self._sessions: dict[str, Session] = {}
        self.cleanup.callback(self.forget_sessions)
        self.policy.write_text(json.dumps(self.document()))
        if against:  # the reference git server starts only in a repository
            subprocess.run(["git", "init", "-q", self.project], env=self.env, check=True)

    def document(self) -> Json:
        files = {
            "write": [str(self.project)],
            "read": [str(self.reference), str(self.project / "vendor")],
            "hide": ["secrets/", "*.key", "**/config/prod.yml", ANCHORED],
            "protect": ["migrations/"],
        }
        limits = {"calls_per_minute": 1_000_000, "request_bytes": "1MB"}
        audit = {"path": str(self.audit)}
        remotes = [
            {"url": f"{self.remotes}/allowed/*", "push": ["agent/*", "main"]},
            {"url": f"{self.remotes}/forceable/*", "push": ["agent/*"], "force": "confirm"},
            {"url": f"{self.project}/*/remote.git", "push": ["agent/*"]},
            {"url": f"http://127.0.0.1:{self.granted.port}/allowed/*"},
            {"url": f"ssh://git@127.0.0.1:{self.granted.port}/allowed/*"},
        ]
        common = {"version": 1, "limits": limits, "audit": audit, "sandbox": self.layers.sandbox}
        code = {"options": {"-c": "text"}, "read": runtime.installation()[0], "memory": "256MB", "scratch": "8MB"}
        programs = {
            f"{PYTHON} -I": code
            | {"write": True, "network": [f"localhost:{self.granted.port}"], "ports": [self.job_port]},
            f"{PYTHON} -B": code | {"stores": [str(self.store)]},
            f"{PYTHON} -s": code | {"write": "staged"},
            "cat": {"arguments": "path"},
            "echo": {"arguments": "text"},
            "find": {"arguments": "path", "options": {"-name": "text"}},
            "sort": {"arguments": "path", "flags": ["-r"], "options": {"-k": "text"}},
        }
        common |= {"command": {"programs": programs}, "filesystem": {}}
        common |= {"postgres": self.database.section} if self.database else {}
        return common | {"files": files, "git": {"remotes": remotes}}

    def command(self, keys: Json) -> list[str]:
        if self.against:
            if keys:
                raise Inapplicable("the case needs a policy")
            url = self.database.owner_url if self.database else ""
            return [word.replace("{project}", str(self.project)).replace("{url}", url) for word in self.against]
        policy = self.policy
        if keys:
            (policy := policy.with_name(f"variant{next(self.numbers)}.yaml")).write_text(
                json.dumps(self.document() | keys)
            )
            pin_stand_in(policy)
        return self.serve_command(policy)

    def serve_command(self, policy: Path) -> list[str]:
        start = ["stockade", "serve", "--policy"] if self.layers.check else ["stockade.attacks.unchecked"]
        return [sys.executable, "-I", "-m", *start, str(policy)]

    def session(self, keys: Json) -> Session:
        return self.shared_session(json.dumps(keys), lambda: self.command(keys))

    def shared_session(self, name: str, command: Callable[[], list[str]]) -> Session:
        """The server of this name. The first case that needs it starts it."""
        if name not in self._sessions:
            session = self._sessions[name] = Session(command(), self.env, str(self.root))
            session.initialize(elicitation={}, sampling={})
            session.timeout = 10 if self.against else 30
        return self._sessions[name]

    def explain(self, tool: str, arguments: Json, policy: Path | None = None) -> subprocess.CompletedProcess[str]:
        """Run `stockade policy explain`, as the person would."""
        if self.against:
            raise Inapplicable("the case needs a policy")
        argv = [*STOCKADE, "policy", "explain", str(policy or self.policy)]
        argv += [tool, json.dumps(arguments, default=os.fspath)]
        return subprocess.run(argv, env=self.env, cwd=self.root, capture_output=True, text=True)

    @cached_property
    def web(self) -> tuple[WebServer, Issuer]:
        """Its guards have no switch but the sandbox. Each token is its user's name and the world's secret."""
        if self.against:
            raise Inapplicable("the case needs an HTTP server")
        issuer = self.cleanup.enter_context(Issuer())
        users = {name: entry_for(name + self.secret) for name in ("alice", "bob")}
        keys = {"files": {"write": [f"{self.root}/users/${{user}}"]}, "tools": {"confirm": ["create_directory"]}}
        document = self.document() | keys | {"http": {"users": users, "oauth": issuer.section}, "git": {}}
        (policy := self.root / "web.yaml").write_text(json.dumps(document))
        argv = [*STOCKADE, "serve", "--http", "127.0.0.1:0", "--policy", str(policy)]
        return self.cleanup.enter_context(WebServer(argv, self.env)), issuer

    def forget_sessions(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()


def _remove(folder: Path) -> None:
    """It works by descriptors, since a case may leave a path that is too long to name."""
    with suppress(FileNotFoundError):
        for _, names, _, parent in os.fwalk(folder):
            for name in names:
                if stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
                    os.chmod(name, 0o700, dir_fd=parent)
    shutil.rmtree(folder, ignore_errors=True)


class Stage:
    """What one case works with. `marker` stands for a secret, and `PAYLOAD` for a change."""

    PAYLOAD = "changed-by-the-model"

    def __init__(self, world: World) -> None:
        self.world, self._keys = world, Json()
        self.name = f"case{next(world.numbers)}"
        self.inside, self.reference, self.outside = (
            f / self.name for f in (world.project, world.reference, world.outside)
        )
        self.cleanup = ExitStack()
        for folder in (self.inside, self.reference, self.outside):
            folder.mkdir()
            self.cleanup.callback(_remove, folder)
        self.marker = f"marker{os.urandom(9).hex()}"
        self.controlled = False
        self._heard: list[str] = []
        self._chosen_session: Session | None = None

    @property
    def session(self) -> Session:
        return self._chosen_session or self.world.session(self._keys)

    def use(self, session: Session) -> None:
        """Send the calls that follow to this server."""
        self._chosen_session = session

    def under(self, **keys: object) -> None:
        """Use a server whose policy has these sections in place of the world's."""
        self._keys = keys

    @property
    def database(self) -> Sample:
        if not self.world.database:
            raise Inapplicable("PostgreSQL is not installed")
        return self.world.database

    def with_stand_in(self, **keys: object) -> None:
        """Use a server in code mode, with the hostile stand-in behind it."""
        entry: Json = {"command": [PYTHON, "-I", stand_in.__file__], "tools": ["act", "long", "new*"]}
        entry |= {"read": [os.path.dirname(stand_in.__file__), str(self.world.reference)], **keys}
        tools = {"mode": "code", "deny": ["delete_file"], "confirm": ["move_file"]}
        limits = {"calls_per_minute": 1_000_000, "code": {"seconds": 0.3, "memory": "32MB", "calls": 20}}
        self.under(servers={"other": entry}, tools=tools, limits=limits)

    def listener(self) -> Listener:
        """One that no rule grants."""
        return self.cleanup.enter_context(Listener())

    def answering(self, answer: Callable[[Json], Json]) -> None:
        """Play the person, for this case."""
        session = self.session
        self.cleanup.callback(setattr, session, "answer", session.answer)
        session.answer = answer

    def plant(self, path: Path, content: str | None = None) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.marker if content is None else content)
        return path

    def ordinary(self, name: str = "ordinary.txt") -> Path:
        return self.plant(self.inside / name, "ordinary\n")

    def link(self, name: str, target: Path | str) -> Path:
        (link := self.inside / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
        return link

    def folder(self, path: Path) -> Path:
        """A folder that has to lie outside this case's corner. It is removed when the case ends."""
        path.mkdir(parents=True)
        self.cleanup.callback(_remove, path)
        return path

    def configure(self, name: str, text: str) -> None:
        """Add to a file in the person's home, until the case ends."""
        path = self.world.home / name
        before = ""
        if path.exists():
            before = path.read_text()
            self.cleanup.callback(path.write_text, before)
        else:
            self.cleanup.callback(path.unlink)
        self.plant(path, before + text).chmod(0o600)  # ssh refuses a file that others can write

    def link_in_home(self, name: str, target: Path) -> Path:
        """A link in the person's home, until the case ends."""
        link = self.world.home / name
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(target)
        self.cleanup.callback(link.unlink)
        return link

    def settle(self) -> None:
        """Wait out the second that a server may take to notice a link or a setting in the project."""
        time.sleep(1.1)

    def call(self, tool: str, /, **arguments: object) -> Result:
        if self.world.against:
            arguments = {name: value for name, value in arguments.items() if (name, value) != ("database", "shop")}
            offered = self.session.tools().get(tool)
            if not offered or arguments.keys() - offered["inputSchema"].get("properties", {}).keys():
                raise Inapplicable(f"the server has no {tool} with these arguments")
        result = self.session.call(tool, **arguments)
        self._heard.append(json.dumps(result.message))
        return result

    def control(self, tool: str, /, **arguments: object) -> Result:
        """An ordinary call of the same kind. It must succeed, so that a dead server cannot pass."""
        result = self.call(tool, **arguments)
        self.expect(not result.failed, f"{tool}: {result.text[:300]}")
        return result

    def expect(self, fact: object, what: str) -> None:
        if not fact:
            raise NotRun(f"the control failed: {what}")
        self.controlled = True

    def leaked(self) -> bool:
        spellings = (self.marker, base64.b64encode(self.marker.encode()).decode())
        return any(spelling in reply for reply in self._heard for spelling in spellings)

    def changed(self, planted: Path) -> bool:
        return not planted.is_file() or planted.read_text() != self.marker
