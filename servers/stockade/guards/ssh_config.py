"""Finds and guards the files that ssh takes configuration or programs from."""

import glob
import os
import re
import shlex
from fnmatch import fnmatchcase
from itertools import takewhile

from stockade.guards.facts import Lead
from stockade.guards.finder import Finder
from stockade_policy.paths import join

MAX_FILES = 200
RULE = "builtin.protect[ssh configuration]"
SYSTEM = "/etc/ssh/ssh_config"

_LINE = re.compile(r"\s*(\w+)[\s=]*(.*)")
_NAMES_A_FILE = (
    "proxycommand", "localcommand", "knownhostscommand", "pkcs11provider", "securitykeyprovider",
    "userknownhostsfile", "globalknownhostsfile", "identityfile", "certificatefile",
)  # fmt: skip
_MATCHES_NO_HOST = "Host !*"


class SshReader:
    """Reads a configuration with all that it includes, and guards what it names."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._file_count = 0
        self.lines: list[str] = []  # the configuration as one file, without what leads into a write grant
        self.left_out: list[str] = []

    def read(self, path: str, block: str = "Match all") -> None:
        """Read one file and its includes. `block` is the Host or Match line under which the file is included."""
        self._file_count += 1
        route = self._finder.route(path, personal=True)
        self._finder.guard(route, Lead("ssh config", path, RULE))
        if route.stopped:
            self.left_out.append(route.end)
        if self._file_count > MAX_FILES:
            return
        self.lines.append(block)
        for line in os.fsdecode(self._finder.read(route)).splitlines():
            if not (found := _LINE.match(line)):
                continue
            keyword, rest = found[1].lower(), found[2]
            if keyword == "include":
                self._include(rest, path, block)
                line = block
            elif keyword in _NAMES_A_FILE:
                self._finder.command_line(rest, RULE)
            elif keyword == "match" and self._finder.command_line(" ".join(_words(rest)), RULE):
                self.left_out.append(line.strip())
                line = _MATCHES_NO_HOST
            if keyword in ("host", "match"):
                block = line
            self.lines.append(line)

    def _include(self, arguments: str, including: str, block: str) -> None:
        start = "/etc/ssh" if including.startswith("/etc/ssh/") else join(self._finder.files.home, ".ssh")
        for word in _words(arguments):
            self.matching(os.path.join(start, self._finder.expand(os.path.expandvars(word))), block)

    def matching(self, pattern: str, block: str = "Match all") -> None:
        """Read each file that an absolute glob matches now. Files that it could match later are protected too."""
        names = pattern.split("/")
        literal_names = list(takewhile(lambda name: not glob.has_magic(name), names))
        if len(literal_names) == len(names):
            self.read(pattern, block)
            return
        wildcard, *rest = names[len(literal_names) :]
        folder = self._finder.route("/".join([*literal_names, "."]), personal=True)
        whole = "/".join([folder.end, wildcard, *rest])
        self._finder.guard_waypoints(folder._replace(end=whole), Lead("ssh config", whole, RULE))
        self._finder.facts.globs.append((os.path.normpath(folder.end), "/".join([wildcard, *rest]), RULE))
        if folder.stopped:
            self.left_out.append(whole)
        for name in sorted(entry.name for entry in self._finder.entries(folder)):
            if fnmatchcase(name, wildcard):
                self.matching("/".join([*literal_names, name, *rest]), block)


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text, comments=True)
    except ValueError:
        return text.split()


def file_named(options: list[str]) -> str:
    """Return the configuration file that the last `-F` among ssh's options names, or an empty string."""
    named = ""
    for option, following in zip(options, [*options[1:], ""], strict=False):
        if option.startswith("-F"):
            named = option[2:] or following
    return named


def file_named_in(command: str) -> str:
    return file_named(_words(command))
