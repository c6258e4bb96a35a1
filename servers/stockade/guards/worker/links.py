"""Links into dependency folders, where the built-in patterns do not hold.

Such a link gives its target a name outside the folder, such as `app/.mcp.json` for `node_modules/x/.mcp.json`. Once the
link exists, the survey applies the patterns under that name. So only the change that creates a link is judged here.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from stockade_policy.builtin import DEPENDENCY_FOLDERS
from stockade_policy.files import Files
from stockade_policy.paths import below, join
from stockade_sandbox.links import follow

RULE = "builtin.protect[a link into a dependency folder]"


def in_dependency_folder(files: Files, path: str) -> bool:
    return leads_into_dependencies(files, os.path.dirname(path))


def leads_into_dependencies(files: Files, end: str) -> bool:
    """Whether `end` is a dependency folder or lies in one. The folders above a grant do not count."""
    if not any(name in end.lower() for name in DEPENDENCY_FOLDERS):
        return False
    grant = files.grant_for(end)
    return bool(grant and not set(below(end, grant.path).lower().split("/")).isdisjoint(DEPENDENCY_FOLDERS))


class Planned:
    """A view of the disk as it would be after a change."""

    def __init__(self, links: Mapping[str, str], others: Mapping[str, bool]) -> None:
        """`links` has the text of each new link. `others` says for each other changed path whether it will exist."""
        self.links = links
        self._others = others

    def readlink(self, path: str) -> str:
        if path in self._others:
            raise FileNotFoundError
        return self.links[path] if path in self.links else os.readlink(path)

    @cached_property
    def _arriving(self) -> dict[str, set[str]]:
        names: dict[str, set[str]] = {}
        for path in (*self.links, *(path for path, exists in self._others.items() if exists)):
            names.setdefault(os.path.dirname(path), set()).add(os.path.basename(path))
        return names

    def names_in(self, folder: str) -> set[str]:
        """Return the names that the folder would hold after the change. Raises PermissionError."""
        names = set(self._arriving.get(folder, ()))
        with suppress(FileNotFoundError, NotADirectoryError):
            names.update(name for name in os.listdir(folder) if self._others.get(join(folder, name), True))
        return names


def exposing(files: Files, planned: Planned) -> set[str]:
    """The new links through which something in a dependency folder would appear under a guarded name."""
    names = {link: [link, *(name for _, name in files.other_names(link))] for link in planned.links}
    for folder, others in files.twins.items():  # a new link can redirect one that is there
        if leads_into_dependencies(files, folder):
            names |= {link: [link] for link in others if link not in names}
    found: set[str] = set()
    for link, own_names in names.items():
        name = next((name for name in own_names if not in_dependency_folder(files, name)), None)
        if not name:
            continue
        route = follow(link, readlink=planned.readlink)
        new = {step for step, _ in route.links if step in planned.links}
        if new and leads_into_dependencies(files, route.end) and _holds_guarded_name(files, planned, route.end, name):
            found |= new
    return found


def _holds_guarded_name(files: Files, planned: Planned, top: str, name: str) -> bool:
    """Whether something below `top` would get a guarded name if `top` appeared at `name`.

    True if a folder cannot be listed.
    """
    waiting = [(top, name)]
    seen = {top}
    for folder, shown_as in waiting:
        try:
            inner = planned.names_in(folder)
        except OSError:
            return True
        for each in inner:
            path, shown = join(folder, each), join(shown_as, each)
            is_suspect = files.every_pattern.may_match(each)
            if (
                is_suspect
                and files.denial_for(shown, "write", is_dir=True)
                and not files.denial_for(path, "write", is_dir=True)
            ):
                return True
            end = follow(path, readlink=planned.readlink).end
            if end != path and is_suspect and files.waypoint_at(shown):
                return True
            if end not in seen and leads_into_dependencies(files, end) and not in_dependency_folder(files, shown):
                seen.add(end)
                waiting.append((end, shown))
    return False
