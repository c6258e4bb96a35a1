"""One server in a client's configuration, read as that client reads it."""

import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stockade.calls.tool import Failure
from stockade.setup.adopt.clients import Client, Place
from stockade.setup.adopt.documents import Keys
from stockade.setup.adopt.hosts import Host
from stockade.setup.adopt.launchers import launched
from stockade_policy import scalars

_PROJECT_VARIABLES = ("workspaceFolder", "CLAUDE_PROJECT_DIR")


@dataclass(frozen=True)
class Entry:
    name: str
    client: Client
    project: Path | None  # where it starts, if that is known
    words: list[str]
    env: dict[str, str]
    settings: dict[str, Any]  # all of it
    host: Host | None = None  # where its client runs, if not here

    @property
    def command(self) -> list[str]:
        """Its words, without what only Windows needs to start a program."""
        return self.host.command_of(self.words) if self.host else self.words

    def _fixed(self) -> dict[str, str]:
        """The variables that have the same value at each start."""
        fixed = dict.fromkeys(("HOME", "userHome"), str(self.host.home if self.host else Path.home()))
        if self.host:
            fixed["USERPROFILE"] = str(self.host.home)
        if self.project:
            fixed |= dict.fromkeys(_PROJECT_VARIABLES, str(self.project))
        return fixed

    def has_variable(self, word: str) -> bool:
        return bool(self.client.variable.search(word))

    def varies(self, word: str) -> bool:
        return any(found["name"] not in self._fixed() for found in self.client.variable.finditer(word))

    def expand(self, word: str) -> str:
        """As if the client were started here and now."""
        here = dict.fromkeys(("PWD", "workspaceFolder"), str(self.project or Path.cwd()))
        known = self._fixed() if self.host else {**os.environ, **here, **self._fixed()}

        def value(found: re.Match[str]) -> str:
            if (text := known.get(found["name"]) or found["default"]) is None:
                raise Failure(f"only the client knows the value of {found[0]}")
            return text

        return self.client.variable.sub(value, word)

    def host_path(self, word: str) -> str:
        path = self.expand(word)
        if self.host:
            path = self.host.path(re.sub(r"^~(?=$|[/\\])", lambda _: self._fixed()["HOME"], path))
        path = os.path.expanduser(path)
        if not os.path.isabs(path) and not self.project:
            raise Failure(f"{word} is not an absolute Linux path, so its meaning depends on the client")
        return os.path.normpath(os.path.join(self.project or "/", path))

    def fixed_path(self, word: str) -> str:
        if self.varies(word):
            raise Failure(f"{word} depends on where and how the client is started")
        return self.host_path(word)

    def policy_path(self, word: str, env: dict[str, str]) -> str:
        """How a policy spells the path. One that varies is filled in by the client, through a variable in `env`."""
        if not self.varies(word):
            return scalars.escape(self.host_path(word))
        if not self.expand(word).startswith(("/", "~")) or re.match(r"\$\{[^}]*:-[^/~]", word):
            raise Failure(f"{word} may be a relative path, so its meaning depends on the client")
        variable = f"STOCKADE_PATH_{len(env) + 1}"
        env[variable] = word
        return f"${{{variable}}}"


def launch_of(keys: Keys, settings: dict[str, Any]) -> tuple[Keys, str, dict[str, Any]]:
    """The object that holds `args` and `env`, after its keys and its word for the program. Zed may nest it."""
    if isinstance(settings.get("command"), dict):
        return (*keys, "command"), "path", settings["command"]
    return keys, "command", settings


def words_of(settings: dict[str, Any]) -> list[str]:
    _, program, launch = launch_of((), settings)
    command, arguments = launch.get(program), launch.get("args") or []
    if not isinstance(command, str) or not command.strip():
        raise Failure("it is not started by a command")
    if not isinstance(arguments, list) or not all(isinstance(word, str) for word in arguments):
        raise Failure("its `args` is not a list of strings")
    return [*([command] if arguments or os.path.exists(command) else command.split()), *arguments]


def our_command() -> list[str]:
    """Absolute, since desktop clients have a short PATH."""
    script = Path(sys.executable).with_name("stockade")
    return [str(script)] if script.exists() else [sys.executable, "-I", "-m", "stockade"]


def is_ours(settings: dict[str, Any]) -> bool:
    try:
        words = launched(words_of(settings))
    except Failure:
        return False
    if not words:
        return False
    return os.path.basename(words[0]) == "stockade" or words[1:4] == ["-I", "-m", "stockade"]


def is_off(settings: dict[str, Any]) -> bool:
    return settings.get("disabled") is True or settings.get("enabled") is False


def entry_at(place: Place, keys: Keys, settings: dict[str, Any]) -> Entry:
    words = words_of(settings)
    env = launch_of(keys, settings)[2].get("env") or {}
    if not isinstance(env, dict) or any("=" in name for name in env):
        raise Failure("its `env` is not an object of variables")
    host, project = place.host, place.project
    if keys[0] == "projects":
        project = Path(host.path(keys[1]) if host else keys[1])
    env = {name: str(value) for name, value in env.items()}
    entry = Entry(keys[-1], place.client, project, words, env, settings, host)
    if not isinstance(folder := settings.get("cwd"), str):
        return entry
    return replace(entry, project=None if entry.varies(folder) else Path(entry.host_path(folder)))
