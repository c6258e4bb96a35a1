"""Follows links and configuration to the paths that they make guarded.

The monitor and the workers share this. In the monitor, a finder stops where a path enters a write grant, and records a
`Lead` for the watcher to follow.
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

LINK_SEARCH_DEPTH = 3  # inside a protected folder, such as .config/systemd/user/NAME.wants


def barrier(policy: Policy, path: str) -> Sequence[str]:
    """Return the folders that the monitor must not enter on its way to one of the person's own files.

    These are normally the write grants. But if the name is guarded, as ~/.gitconfig is, then so is all that it leads
    to. The model cannot have written that, so the monitor may follow it into a write grant.
    """
    return () if policy.files.denial_for(os.path.normpath(path), "write", is_dir=False) else policy.writable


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
        """Resolve a path, and record the links on the way. `personal` marks one of the person's own files."""
        stop_at = barrier(self._policy, path) if self._policy and personal else self._stop_at
        route = follow(path, stop_at)
        for link, _ in route.links:
            self.consult(link)
        return route

    def consult(self, path: str) -> Stamp:
        """Record that the facts depend on this path, and return its stamp."""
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
        """Expand `~` to the person's home, which differs from HOME inside a sandbox."""
        if path == "~" or path.startswith("~/"):
            return self.files.home + path[1:]
        return os.path.expanduser(path)

    def guard(self, route: Route, lead: Lead) -> None:
        """Guard the end of a route, and prevent the folders and links on the way to it from being redirected."""
        self.guard_waypoints(route, lead)
        if not route.stopped:
            self.facts.guarded.add((route.end, lead.rule))

    def guard_waypoints(self, route: Route, lead: Lead) -> None:
        """Record each step of the route as a waypoint. If the route stopped at a write grant, record a lead."""
        for step in route.steps:
            self.facts.waypoints.setdefault(step, lead.rule)
        if route.stopped:
            self.facts.leads.append(Lead(lead.role, route.end, lead.rule, lead.top))

    def entry(self, path: str, *, is_dir: bool, is_link: bool) -> None:
        """For an entry with a guarded name, guard its target if it is a link, or its links' targets if a folder."""
        if is_link:
            # Under `config/*`, a link named config stands for all that is in it.
            inner = join(path, ANY_NAME)
            hidden = self.files.denial_for(inner, "read", is_dir=True)
            found = hidden or self.files.denial_for(inner, "write", is_dir=True)
            if found and found[0].kind != "never writable" and not path.endswith("/.git"):
                _, denying_rule = found
                self.target(Lead("target", path, denying_rule, path))
            elif rule := self.files.waypoint_at(path):
                self.twin(Lead("twin", path, rule, path))
        elif is_dir and (found := self.files.denial_for(path, "write", is_dir=True)):
            denial, denying_rule = found
            if denial.liftable:
                levels = LINK_SEARCH_DEPTH if denial.kind == "protected" else 1
                self.guard_link_targets(self.route(path), denying_rule, levels)

    def target(self, lead: Lead) -> None:
        """Apply the rule on a link to its target."""
        route = self.route(lead.path)
        if within(lead.top, route.end):  # a link to a folder above itself would guard the whole project
            return
        if not route.stopped and self._is_exempt(route.end, lead.rule):
            return
        self.guard(route, lead)
        if lead.rule.startswith("builtin.protect"):
            self.guard_link_targets(route, lead.rule, LINK_SEARCH_DEPTH - 1, avoid=lead.top)

    def _is_exempt(self, path: str, rule: str) -> bool:
        """Whether a `!` pattern exempts a link's target, so that `.env -> .env.example` does not hide the example.

        A policy's `!` exempts nothing from a rule of the ceiling.
        """
        rule_prefix = "ceiling." if rule.startswith("ceiling.") else ""
        denials = (denial for denial in self.files.denials if denial.rule.startswith(rule_prefix))
        patterns = (denial.patterns.entry(path, is_dir=False) for denial in denials)
        return any(pattern and pattern.negated for pattern in patterns)

    def twin(self, lead: Lead) -> None:
        """Record a link as another name of a folder.

        With `.vscode -> editor`, the rule on .vscode/tasks.json holds for editor/tasks.json.
        """
        route = self.route(lead.path)
        self.guard_waypoints(route, lead)
        if not route.stopped and (route.end, lead.top) not in self.facts.other_names:
            self.facts.other_names.append((route.end, lead.top))

    def guard_link_targets(self, folder: Route, rule: str, levels: int, avoid: str = "") -> None:
        """Guard the targets of the links in a folder, since the host runs or trusts whatever appears in it."""
        for entry in self.entries(folder):
            if entry.is_symlink():
                route = self.route(entry.path)
                if not within(entry.path, route.end) and not (avoid and within(avoid, route.end)):
                    self.guard(route, Lead("target", entry.path, rule, entry.path))
            elif levels > 1 and entry.is_dir():
                self.guard_link_targets(self.route(entry.path), rule, levels - 1, avoid)

    def command_line(self, text: str, rule: str, top: str = "") -> bool:
        """Protect the files that a configured command names. Return whether one of them lies in a write grant."""
        in_write_grant = False
        for path in self._named_files(text, top):
            route = self.route(path)
            self.program(Lead("program", path, rule))
            in_write_grant |= route.stopped
        return in_write_grant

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
        """Yield the first match for `name` on PATH, outside the write grants.

        It could be a link to a file that the model can write.
        """
        for folder in filter(os.path.isabs, os.get_exec_path()):
            if not follow(folder, self._stop_at).stopped and os.path.lexists(path := os.path.join(folder, name)):
                yield path
                return
