"""Keeping what we write for a person within this machine's ceiling."""

import os
from typing import Any

from stockade.setup.init.project import Project
from stockade_policy import scalars
from stockade_policy.ceiling import location, reading
from stockade_policy.ceiling.entries import covers_folder
from stockade_policy.ceiling.files import CeilingFiles
from stockade_policy.ceiling.listed import ANY
from stockade_policy.ceiling.settings import covers_remote
from stockade_policy.ceiling.templates import ANY_VALUE
from stockade_policy.model import Program, Remote


class UnderCeiling:
    def __init__(self, project: Project) -> None:
        is_there = location.exists(location.PATH)
        self._ceiling = reading.read(location.PATH, None, frozenset(), on_trial=False) if is_there else None
        self._project = project

    def _leave_out(self, what: str) -> None:
        self._project.note(f"{what} is left out, since the ceiling does not list it. An administrator can add it.")

    def rule(self, rule: dict[str, Any]) -> dict[str, Any]:
        if not self._ceiling:
            return rule
        says, limits = self._ceiling.reader.has, self._ceiling.document.limits
        rule = dict(rule)
        if says(("limits", "memory")) and scalars.size(rule["memory"]) > limits.memory:
            rule["memory"] = f"{limits.memory >> 20}MB"
        for tier in ("long", "job"):
            most = getattr(limits.timeouts, tier)
            if says(("limits", "timeouts", tier)) and scalars.seconds(rule["timeout"]) > most:
                rule["timeout"] = f"{most:g}s"
        programs = self._ceiling.document.command.programs if self._ceiling.document.command else {}
        if rule["git"] and says(("command", "programs", ANY, "git")) and programs[ANY].git == "hidden":
            rule["git"] = None
            self._leave_out("`git: filtered`, by which a build learns its version,")
        if says(("command", "programs", ANY)):
            self._keep_to_entry(rule, programs[ANY])
        files = CeilingFiles(self._ceiling)
        for key in ("path", "read", "stores"):
            outside = [path for path in rule[key] if path.startswith(("/", "~"))]
            beyond = [
                path for path in outside if not files.lets_programs_read(os.path.realpath(os.path.expanduser(path)))
            ]
            rule[key] = [path for path in rule[key] if path not in beyond]
            for path in beyond:
                self._leave_out(path)
        return rule

    def _keep_to_entry(self, rule: dict[str, Any], entry: Program) -> None:
        """`entry` is the ceiling's for any program."""
        assert self._ceiling
        has = self._ceiling.reader.has
        for key in ("path", "read", "stores"):
            for path in rule[key] if has(("command", "programs", ANY, key)) else ():
                if not any(covers_folder(wide, os.path.expanduser(path)) for wide in getattr(entry, key)):
                    rule[key] = [other for other in rule[key] if other != path]
                    self._leave_out(path)
        for name in rule["env"] if has(("command", "programs", ANY, "env")) else ():
            if entry.env.get(name) != ANY_VALUE:  # a value that the ceiling spells out is set anyway
                rule["env"] = {other: value for other, value in rule["env"].items() if other != name}
                if name not in entry.env or ANY_VALUE in entry.env[name]:
                    self._leave_out(f"The variable {name}")

    def remotes(self, urls: list[str]) -> list[str]:
        git = self._ceiling.document.git if self._ceiling and self._ceiling.reader.has(("git", "remotes")) else None
        kept = [url for url in urls if not git or any(covers_remote(rule, Remote(url)) for rule in git.remotes)]
        for url in urls:
            if url not in kept:
                self._leave_out(f"The remote {url}")
        return kept
