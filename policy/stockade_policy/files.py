"""Who may read and write which path. Pure: the caller says what is on the disk."""

import os.path
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Literal

from msgspec import Struct

from stockade_policy.decision import Decision, allow, deny
from stockade_policy.paths import below, join, within
from stockade_policy.patterns import Patterns

Access = Literal["read", "write"]

MAX_PATH = 4096


class Grant(Struct, frozen=True):
    path: str  # free of symbolic links
    write: bool

    @property
    def rule(self) -> str:
        return f"files.{'write' if self.write else 'read'}[{self.path}]"


class Denial(Struct, frozen=True):
    rule: str
    kind: Literal["hidden", "protected", "never writable"]
    patterns: Patterns
    liftable: bool = False  # by `files.except`


class Files(Struct, frozen=True, dict=True):
    grants: tuple[Grant, ...] = ()  # a relative path starts at the first
    aliases: tuple[tuple[str, str], ...] = ()  # a grant as it was spelt, and where that leads
    denials: tuple[Denial, ...] = ()
    lifted: Patterns = Patterns()
    waypoints: Patterns = Patterns()  # folders that a pattern passes through, such as `.vscode`
    home: str = "/"
    revealed: Patterns = Patterns()  # for one program alone

    def absolute(self, path: str) -> str:
        """The one spelling that decisions are made on. Links inside a grant are left to the caller."""
        if path == "~" or path.startswith("~/"):
            path = self.home + path[1:]
        elif not path.startswith("/") and self.grants:
            path = f"{self.grants[0].path}/{path}"
        path = os.path.normpath("/" + path.lstrip("/"))
        for spelt, real in self.aliases:
            if within(path, spelt):
                return join(real, below(path, spelt))
        return path

    def grant_for(self, path: str) -> Grant | None:
        return next((grant for grant in self._longest_first if within(path, grant.path)), None)

    @cached_property
    def remembered(self) -> Callable[[str, Access, bool], Decision]:
        return lru_cache(maxsize=512)(partial(_decide, self))

    @cached_property
    def _longest_first(self) -> list[Grant]:
        return sorted(self.grants, key=lambda grant: -len(grant.path))

    @cached_property
    def hiding(self) -> Patterns:
        """Every pattern that hides, so that walks can skip `decide_path` for most names."""
        return Patterns(
            tuple(p for denial in self.denials if denial.kind == "hidden" for p in denial.patterns.patterns)
        )

    def denial_for(self, path: str, access: Access, is_dir: bool, lift: bool = True) -> tuple[Denial, str] | None:
        for denial in self.denials:
            if access == "write" or denial.kind == "hidden":
                pattern = denial.patterns.match(path, is_dir)
                if pattern and denial.kind == "hidden" and self.revealed.match(path, is_dir):
                    continue
                if pattern and not (lift and denial.liftable and self.lifted.match(path, is_dir)):
                    return denial, f"{denial.rule}[{pattern.text}]"
        return None


def decide_path(files: Files, path: str, access: Access, is_dir: bool = False) -> Decision:
    """Decide on a path from `Files.absolute`. No grant means no access, and a denial beats a grant."""
    return files.remembered(path, access, is_dir)


def _decide(files: Files, path: str, access: Access, is_dir: bool) -> Decision:
    grant = files.grant_for(path)
    if grant is None:
        return deny(f"files.{access}", f"{path} is outside the allowed directories", _allowed(files, access))
    if found := files.denial_for(path, access, is_dir):
        denial, rule = found
        instead = "Other files in the allowed directories are open." if denial.kind == "hidden" else "It can be read."
        if denial.liftable:
            instead += " The user can lift this rule with files.except in a policy."
        return deny(rule, f"{path} is {denial.kind}", instead)
    if access == "write" and not grant.write:
        return deny(grant.rule, f"{path} is read-only", _allowed(files, access))
    return allow(grant.rule)


def _allowed(files: Files, access: Access) -> str:
    paths = [grant.path for grant in files.grants if grant.write or access == "read"]
    word = "Allowed" if access == "read" else "Writable"
    return f"{word} directories: {', '.join(paths) or 'none'}."
