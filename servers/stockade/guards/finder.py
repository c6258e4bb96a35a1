"""Following links and configuration to the paths that they make guarded.

The monitor and the workers share this. The monitor's finder stops where a path enters a write grant, and leaves a lead.
"""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress

from stockade.guards.facts import Facts, Lead
from stockade.guards.git_directories import read_small
from stockade.guards.stamp import Stamp, stamp
from stockade_policy.files import ANY_NAME, Files
from stockade_policy.paths import join, within, within_any
from stockade_policy.policy import Policy
from stockade_sandbox.links import Route, follow

LEVELS_OF_LINKS = 3  # inside a protected folder, such as .config/systemd/user/NAME.wants


def barrier(policy: Policy, path: str) -> Sequence[str]:
    """Where the monitor stops on its way to one of the person's own files.

    A name such as ~/.gitconfig is guarded, and so is all that it leads to. So that may be followed into a write grant.
    """
    return () if policy.files.denial_for(os.path.normpath(path), "write", False) else policy.writable


class Finder:
    def __init__(self, files: Files, git: str, policy: Policy | None = None) -> None:
        """`policy` is given outside a sandbox, where write grants must not be looked into."""
        self.files = files
        self.git = git
        self.facts = Facts()
        self.consulted: dict[str, Stamp] = {}  # if none of these changes, the facts hold
        self._policy = policy
        self._stop_at = policy.writable if policy else ()

    def route(self, path: str, *, personal: bool = False) -> Route:
        stop_at = barrier(self._policy, path) if self._policy and personal else self._stop_at
        route = follow(path, stop_at)
        for link, _ in route.links:
            self.consult(link)
        return route

    def consult(self, path: str) -> Stamp:
        if path not in self.consulted:
            self.consulted[path] = stamp(path, follow=False)
        return self.consulted[path]

    def read(self, route: Route) -> bytes:
        if route.stopped:
            return b""
        self.consult(route.end)
        return read_small(route.end)

    def entries(self, route: Route) -> list[os.DirEntry[str]]:
        if not route.stopped:
            self.consult(route.end)
            with suppress(OSError, ValueError), os.scandir(route.end) as listing:
                return list(listing)
        return []

    def expand(self, path: str) -> str:
        """A sandbox has a home of its own, so `~` must be the person's."""
        if path == "~" or path.startswith("~/"):
            return self.files.home + path[1:]
        return os.path.expanduser(path)

    def guard(self, route: Route, lead: Lead) -> None:
        """Guard the end of a route, and keep the way to it as it is."""
        self.keep_the_way(route, lead)
        if not route.stopped:
            self.facts.guarded.add((route.end, lead.rule))

    def keep_the_way(self, route: Route, lead: Lead) -> None:
        for step in route.steps:
            self.facts.waypoints.setdefault(step, lead.rule)
        if route.stopped:
            self.facts.leads.append(Lead(lead.role, route.end, lead.rule, lead.top))

    def entry(self, path: str, *, is_dir: bool, is_link: bool) -> None:
        """For a name that a rule may be about. If it is a link, the rule holds for its target."""
        if is_link:
            # Under `config/*`, a link named config stands for all that is in it.
            inner = join(path, ANY_NAME)
            found = self.files.denial_for(inner, "read", True) or self.files.denial_for(inner, "write", True)
            if found and found[0].kind != "never writable" and not path.endswith("/.git"):
                self.target(Lead("target", path, found[1], path))
            elif rule := self.files.waypoint_at(path):
                self.twin(Lead("twin", path, rule, path))
        elif is_dir and (found := self.files.denial_for(path, "write", True)) and found[0].liftable:
            levels = LEVELS_OF_LINKS if found[0].kind == "protected" else 1
            self.links_inside(self.route(path), found[1], levels)

    def target(self, lead: Lead) -> None:
        route = self.route(lead.path)
        if within(lead.top, route.end):  # a link to a folder above itself would guard the whole project
            return
        if not route.stopped and self._excepted(route.end, lead.rule):
            return
        self.guard(route, lead)
        if lead.rule.startswith("builtin.protect"):
            self.links_inside(route, lead.rule, LEVELS_OF_LINKS - 1, avoid=lead.top)

    def _excepted(self, path: str, rule: str) -> bool:
        """`.env -> .env.example` does not hide the example. A policy's `!` takes nothing back from the ceiling."""
        family = "ceiling." if rule.startswith("ceiling.") else ""
        patterns = (each.patterns.entry(path, False) for each in self.files.denials if each.rule.startswith(family))
        return any(pattern and pattern.negated for pattern in patterns)

    def twin(self, lead: Lead) -> None:
        """With `.vscode -> editor`, the rule on .vscode/tasks.json holds for editor/tasks.json."""
        route = self.route(lead.path)
        self.keep_the_way(route, lead)
        if not route.stopped and (route.end, lead.top) not in self.facts.other_names:
            self.facts.other_names.append((route.end, lead.top))

    def links_inside(self, folder: Route, rule: str, levels: int, avoid: str = "") -> None:
        """The host runs or trusts what is in the folder, so a link there guards its target."""
        for entry in self.entries(folder):
            if entry.is_symlink():
                route = self.route(entry.path)
                if not within(entry.path, route.end) and not (avoid and within(avoid, route.end)):
                    self.guard(route, Lead("target", entry.path, rule, entry.path))
            elif levels > 1 and entry.is_dir():
                self.links_inside(self.route(entry.path), rule, levels - 1, avoid)

    def command_line(self, text: str, rule: str, top: str = "") -> bool:
        """Protect the files that a configured command names. Says whether one of them lies in a write grant."""
        inside = False
        for path in self._named_files(text, top):
            route = self.route(path)
            self.program(Lead("program", path, rule))
            inside |= route.stopped
        return inside

    def program(self, lead: Lead) -> None:
        route = self.route(lead.path)
        if route.stopped or not os.path.isdir(route.end):
            self.guard(route, lead)

    def _named_files(self, text: str, top: str) -> Iterator[str]:
        lexer = shlex.shlex(text.removeprefix("!")[:4096], posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:
            words = text.removeprefix("!").split()
        for word in words:
            word = word.rpartition("=")[2]
            for spelling in ("$HOME", "${HOME}", "%d"):
                word = word.replace(spelling, self.files.home)
            word = self.expand(os.path.expandvars(word) if self._policy else word)
            if word.startswith("/"):
                yield word
            elif top and ("/" in word or self._is_file(join(top, word))):
                yield join(top, word)
            elif self._policy and "/" not in word:
                yield from self._on_path(word)

    def _is_file(self, path: str) -> bool:
        if within_any(path, self._stop_at):
            return False
        self.consult(path)
        return os.path.isfile(path)

    def _on_path(self, name: str) -> Iterator[str]:
        """A trusted folder can hold a link to the model's file."""
        for folder in filter(os.path.isabs, os.get_exec_path()):
            if not follow(folder, self._stop_at).stopped and os.path.lexists(path := os.path.join(folder, name)):
                yield path
                return
