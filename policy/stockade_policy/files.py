"""Who may read and write which path. Pure: the caller says what is on the disk."""

import os.path
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from itertools import chain, repeat
from typing import Literal

from msgspec import Struct

from stockade_policy.backups import COPIES, Original, originals
from stockade_policy.decision import Decision, allow, deny
from stockade_policy.paths import below, join, upwards, within
from stockade_policy.patterns import Pattern, Patterns

Access = Literal["read", "write"]

MAX_PATH = 4096
ANY_NAME = "\x01"  # a stand-in for an arbitrary file name: only a wildcard matches it
CEILING_HIDE = "ceiling.hide"  # neither `files.except` nor a program's `reveal` lifts this rule
CEILING_PROTECT = "ceiling.protect"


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
    revealed: Patterns = Patterns()  # hidden paths that one program may read; set only in that program's rules
    shows_git: bool = False  # whether that program may read git directories
    unprotected: Patterns = Patterns()  # paths on which `files.protect` does not bind that program
    twins: dict[str, tuple[str, ...]] = {}  # a folder, and others whose rules hold in it too, such as other work trees

    def absolute(self, path: str) -> str:
        """Return the absolute, normalised path that decisions are made on. The caller resolves links inside a grant."""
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
        for grant in self._longest_first:
            if within(path, grant.path):
                return grant
        return None

    @cached_property
    def cached_decide(self) -> Callable[[str, Access, bool], Decision]:
        return lru_cache(maxsize=512)(partial(_decide, self))

    @cached_property
    def _longest_first(self) -> list[Grant]:
        return sorted(self.grants, key=lambda grant: -len(grant.path))

    @cached_property
    def hiding(self) -> Patterns:
        """Every pattern that hides, so that walks can skip `decide_path` for most names."""
        lists = [denial.patterns for denial in self.denials if denial.kind == "hidden"]
        return Patterns((COPIES, *(pattern for each in lists for pattern in each.patterns)))

    @cached_property
    def every_pattern(self) -> Patterns:
        """All patterns that guard. An entry whose name matches the end of none is guarded only if its folder is."""
        lists = [*(denial.patterns for denial in self.denials), self.waypoints]
        return Patterns((COPIES, *(pattern for each in lists for pattern in each.patterns)))

    def needs_own_decision(self, name: str) -> bool:
        """Whether an entry of this name could be decided differently from its folder.

        If the policy has `files.except`, any entry could, since that can open a path inside a guarded folder.
        """
        return bool(self.lifted.patterns or self.every_pattern.may_match(name))

    def needing_own_decision(self, names: list[str]) -> set[str]:
        return set(names if self.lifted.patterns else self.every_pattern.suspects(names))

    @property
    def roots(self) -> list[str]:
        return [grant.path for grant in self.grants]

    @property
    def write_roots(self) -> list[str]:
        return [grant.path for grant in self.grants if grant.write]

    def other_names(self, path: str) -> Iterator[tuple[str, str]]:
        """Yield each twin of a folder above `path`, with the path that corresponds to `path` in that twin."""
        if self.twins:
            for folder in upwards(os.path.dirname(path)):
                for twin in self.twins.get(folder, ()):
                    yield twin, join(twin, below(path, folder))

    def denial_for(self, path: str, access: Access, is_dir: bool, lift: bool = True) -> tuple[Denial, str] | None:
        """Return the first denial that covers the path under any of its names, and the name of the rule.

        A backup is hidden if its original is, unless a `!` pattern names the backup.
        With `lift` false, `files.except` is ignored.
        """
        backed_up = list(originals(path))
        for denial in self.denials:
            if access == "read" and denial.kind != "hidden":
                continue
            matches = self._matches(denial, path, is_dir)
            if backed_up and denial.kind == "hidden":
                matches = chain(matches, self._matches_of_originals(denial, backed_up, is_dir))
            for name, pattern in matches:
                revealable = denial.kind == "hidden" and denial.rule != CEILING_HIDE
                revealed = revealable and _matches_either(self.revealed, path, name, is_dir)
                lifted = lift and denial.liftable and _matches_either(self.lifted, path, name, is_dir)
                unprotected = denial.rule == "files.protect" and _matches_either(self.unprotected, path, name, is_dir)
                if not revealed and not lifted and not unprotected:
                    return denial, f"{denial.rule}[{pattern.text}]"
        return None

    def _matches(self, denial: Denial, path: str, is_dir: bool) -> Iterator[tuple[str, Pattern]]:
        """Yield each name of the path that the denial matches, here or in a twin, with the matching pattern."""
        if pattern := denial.patterns.match(path, is_dir):
            yield path, pattern
        if denial.kind == "never writable":
            return
        for twin, name in self.other_names(path):
            pattern = denial.patterns.match(name, is_dir)
            # Skip a rule that covers the whole twin: it is about that one work tree, not the repository's files.
            if pattern and not denial.patterns.match(join(twin, ANY_NAME), is_dir=True):
                yield name, pattern

    def _matches_of_originals(
        self, denial: Denial, backed_up: list[Original], is_dir: bool
    ) -> Iterator[tuple[str, Pattern]]:
        for original in backed_up:
            for name, pattern in self._matches(denial, original.path, is_dir):
                if not _is_opened(denial.patterns, name, original.backups, is_dir):
                    yield name, pattern

    def waypoint_at(self, path: str) -> str | None:
        """Return a rule whose pattern passes through this path. A link here would redirect that rule."""
        for name in (path, *(name for _, name in self.other_names(path))):
            pattern = self.waypoints.entry(name, is_dir=True)
            if pattern and not _matches_either(self.lifted, path, name, is_dir=True):
                return f"files.protect[{pattern.text}]"
        return None


def _is_opened(patterns: Patterns, original: str, backups: tuple[str, ...], is_dir: bool) -> bool:
    """Whether, wherever a pattern hides the original or a folder above it, a `!` pattern names that entry's backup."""
    for height, (entry, backup) in enumerate(zip(upwards(original), chain(backups, repeat("")), strict=False)):
        is_folder = is_dir or height > 0
        hiding, opening = patterns.entry(entry, is_folder), patterns.entry(backup, is_folder)
        if hiding and not hiding.negated and not (opening and opening.negated):
            return False
    return True


def _matches_either(patterns: Patterns, path: str, other_name: str, is_dir: bool) -> bool:
    return bool(patterns.match(path, is_dir) or patterns.match(other_name, is_dir))


def decide_path(files: Files, path: str, access: Access, is_dir: bool = False) -> Decision:
    """Decide on a path from `Files.absolute`. No grant means no access, and a denial beats a grant."""
    return files.cached_decide(path, access, is_dir)


def decide_name(files: Files, path: str, access: Access) -> Decision:
    """Decide without knowing what is on the disk.

    The path is denied only if it is denied both as a file and as a directory.
    """
    decision = decide_path(files, path, access)
    if decision.denied and not (as_directory := decide_path(files, path, access, is_dir=True)).denied:
        return as_directory
    return decision


def _decide(files: Files, path: str, access: Access, is_dir: bool) -> Decision:
    grant = files.grant_for(path)
    if grant is None:
        return deny(
            f"files.{access}", f"{path} is outside the allowed directories", _allowed_directories_hint(files, access)
        )
    if found := files.denial_for(path, access, is_dir):
        denial, rule = found
        instead = "Other files in the allowed directories are open." if denial.kind == "hidden" else "It can be read."
        if denial.liftable:
            instead += " The user can lift this rule with files.except in a policy."
        return deny(rule, f"{path} is {denial.kind}", instead)
    if access == "write" and not grant.write:
        return deny(grant.rule, f"{path} is read-only", _allowed_directories_hint(files, access))
    return allow(grant.rule)


def _allowed_directories_hint(files: Files, access: Access) -> str:
    paths = [grant.path for grant in files.grants if grant.write or access == "read"]
    word = "Allowed" if access == "read" else "Writable"
    return f"{word} directories: {', '.join(paths) or 'none'}."
