"""A fresh look at which hidden and protected paths exist, so that the kernel can guard them. Only names are read."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from stockade.calls.tool import Failure
from stockade_policy.files import Files
from stockade_policy.paths import join, within
from stockade_policy.patterns import Patterns

MAX_DEPTH = 100
MAX_GUARDED = 500  # each is a mount, and many mounts are slow
_LIST = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC


@dataclass
class Found:
    hidden: dict[str, bool] = field(default_factory=dict)  # and whether it is a directory
    protected: set[str] = field(default_factory=set)
    links: dict[str, str] = field(default_factory=dict)  # guarded ones, with their text; no mount can cover a link
    closed: set[str] = field(default_factory=set)  # folders that could not be looked into
    repositories: list[str] = field(default_factory=list)

    @property
    def paths(self) -> set[str]:
        return {*self.hidden, *self.protected, *self.links}


class Scanner:
    def __init__(self, files: Files) -> None:
        self._files = files
        lists = (*(denial.patterns for denial in files.denials), files.waypoints)
        self._every = Patterns(tuple(pattern for each in lists for pattern in each.patterns))
        self._revealed = [base.rstrip("/") + p.text for p in files.revealed.patterns for base in p.bases]

    def scan(
        self, roots: Iterable[str], levels: int | None = None, unchanged: Mapping[str, str] | None = None
    ) -> Found:
        found, roots = Found(), set(roots)
        for root in sorted(roots):
            if not any(within(root, other) for other in roots - {root}) and self._note(found, root, True, False):
                self._descend(found, None, root, root, 1, levels)
        # A rule holds for what a name resolves to. Of links that a program has just made, only the name counts.
        for link, _ in found.links.items() & (found.links if unchanged is None else unchanged).items():
            target = os.path.realpath(link)
            if os.path.exists(target) and self._files.grant_for(target) and not within(link, target):
                if self._files.denial_for(link, "read", os.path.isdir(target)):
                    found.hidden[target] = os.path.isdir(target)
                elif self._files.denial_for(link, "write", os.path.isdir(target)):
                    found.protected.add(target)
        return found

    def _note(self, found: Found, path: str, is_dir: bool, is_link: bool) -> bool:
        """Whether what lies below may be seen."""
        files = self._files
        if path.endswith("/.git"):
            found.repositories.append(os.path.dirname(path))
        if is_link:
            if files.denial_for(path, "write", True) or files.waypoints.entry(path, True):
                found.links[path] = os.readlink(path)
        elif files.denial_for(path, "read", is_dir) and not (is_dir and self._holds_revealed(path)):
            found.hidden[path] = is_dir
            return False
        elif files.denial_for(path, "write", is_dir):
            found.protected.add(path)
            return not path.endswith("/.git")
        return True

    def _holds_revealed(self, folder: str) -> bool:
        """Such a hidden folder stays open, and each other thing in it is covered."""
        return any(within(path, folder) for path in self._revealed) and bool(
            self._files.denial_for(folder, "read", True)
        )

    def _descend(self, found: Found, parent: int | None, name: str, path: str, depth: int, levels: int | None) -> None:
        try:
            if depth > MAX_DEPTH:
                raise PermissionError
            fd = os.open(name, _LIST, dir_fd=parent)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError:
            found.closed.add(path)
            return
        try:
            with os.scandir(fd) as listing:
                entries = list(listing)
            folders = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
            if entries and not os.access(".", os.X_OK, dir_fd=fd):
                found.closed.add(path)
                return
            names = [entry.name for entry in entries]
            if suspects := set(names if self._revealed and self._holds_revealed(path) else self._every.suspects(names)):
                for entry in (entry for entry in entries if entry.name in suspects):
                    is_dir = entry.is_dir(follow_symlinks=False)
                    if not self._note(found, join(path, entry.name), is_dir, entry.is_symlink()) and is_dir:
                        folders.remove(entry.name)
            for folder in folders if depth != levels else ():
                self._descend(found, fd, folder, join(path, folder), depth + 1, levels)
        except FileNotFoundError:
            raise Failure(f"{path} changed while it was being scanned. Try again.") from None
        finally:
            os.close(fd)
