"""What programs must be given to work."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from stockade.setup.init.knowledge import toolchains
from stockade.setup.init.project import Project, expand_all
from stockade_policy.paths import within, within_any
from stockade_sandbox.bwrap import CERTIFICATES, SYSTEM, SYSTEM_PATH


@dataclass
class Needs:
    path: dict[str, int] = field(default_factory=dict)  # each program, or folder of the project's, and its rank
    read: list[str] = field(default_factory=list)
    stores: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    git: bool = False

    def add(self, other: "Needs") -> None:
        """Where the two disagree, what was there first stays."""
        self.path = self.path | other.path | self.path
        self.read = list(dict.fromkeys(self.read + other.read))
        self.stores = list(dict.fromkeys(self.stores + other.stores))
        self.env = self.env | other.env | self.env
        self.git = self.git or other.git


def is_private(path: str) -> bool:
    """Whether the path is, or holds, something of the person's that no program should see."""
    private = [str(Path.home()), *expand_all(toolchains().private)]
    real = os.path.realpath(path)
    return any(within(os.path.realpath(each), real) for each in private)


def _may_be_granted(project: Project, path: str) -> bool:
    if not os.path.isabs(path) or project.holds(path) or not project.trusts(path):
        return False
    if is_private(path) or within(project.root, os.path.realpath(path)):
        project.note(f"{path} holds more than a toolchain, so it is not granted.")
        return False
    return True


def search_path(project: Project, needs: Needs) -> list[str]:
    """A folder of the person's PATH is named only if the sandbox has all of it anyway, as part of an installation."""
    whole = [*SYSTEM, *(path for path in needs.read if os.path.isdir(path) and _may_be_granted(project, path))]
    search = []
    for entry in sorted(needs.path, key=needs.path.__getitem__):
        if project.holds(entry):
            search.append(os.path.relpath(entry, project.root))
        elif os.path.isfile(entry) and within_any(os.path.dirname(entry), whole):
            search.append(os.path.dirname(entry))
        elif _may_be_granted(project, entry):
            search.append(entry)
    search = list(dict.fromkeys(search))
    while search and search[-1] in SYSTEM_PATH.split(":"):  # these come last anyway
        search.pop()
    return search


def stores(project: Project, needs: Needs) -> list[str]:
    return _outermost([path for path in needs.stores if _may_be_granted(project, path)])


def read(project: Project, needs: Needs) -> list[str]:
    """Without what the program sees anyway. A link is kept, since it may lead elsewhere."""
    seen = [*SYSTEM, *CERTIFICATES, *search_path(project, needs)]
    in_stores = stores(project, needs)
    paths = [path for path in needs.read if os.path.exists(path) and _may_be_granted(project, path)]
    paths = [path for path in paths if not within_any(path, in_stores)]
    return _outermost([path for path in paths if not _shown_by(seen, path)])


def _shown_by(folders: list[str], path: str) -> bool:
    real_folders = [os.path.realpath(folder) for folder in folders if os.path.isabs(folder)]
    return within_any(path, folders) and within_any(os.path.realpath(path), real_folders)


def _outermost(paths: list[str]) -> list[str]:
    unique = list(dict.fromkeys(paths))
    return [path for path in unique if not _shown_by([other for other in unique if other != path], path)]
