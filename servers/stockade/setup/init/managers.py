"""Toolchain managers: where they keep their versions, and which of them a shim would start."""

import glob
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from stockade.setup.init.knowledge import Manager, toolchains
from stockade.setup.init.needs import Needs
from stockade.setup.init.project import Project, expand, expand_all, expand_values

_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)  # so a pin cannot lead out of the manager's folder


def below(folder: str, pattern: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(folder), pattern)))


def is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _newest_first(paths: list[str]) -> list[str]:
    return sorted(paths, key=lambda path: [int(number) for number in re.findall(r"[0-9]+", path)], reverse=True)


class Managers:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._present: list[tuple[Manager, str]] = []
        for manager in toolchains().managers.values():
            root = os.path.normpath(expand_all(manager.root)[0])
            if os.path.isdir(root) and not project.writable.on_the_way_to(root):
                self._present.append((manager, root))
        self.installs = [top for each, root in self._present if each.installs for top in below(root, each.installs)]

    def program_in(self, folder: str, name: str) -> str | None:
        """The program of that name in a folder of the PATH. For a shim, it is the one that the shim would start."""
        path = os.path.join(folder, name)
        if not is_program(path):
            return None
        for manager, root in self._present:
            if manager.shims and os.path.realpath(folder) == os.path.realpath(os.path.join(root, manager.shims)):
                return self._behind_shim(manager, root, name)
        return path

    def _behind_shim(self, manager: Manager, root: str, name: str) -> str | None:
        pins = list(self._pins(manager, root))
        for tool, version in pins:
            wanted = "*" if version in ("latest", "lts", "stable") else version
            pattern = expand(manager.version, {"tool": tool, "version": wanted}) or ""
            for top in _newest_first(below(root, pattern) or below(root, f"{pattern}.*"))[:1]:
                for bins in toolchains().bins:
                    for path in filter(is_program, below(top, os.path.join(bins, glob.escape(name)))):
                        return os.path.normpath(path)
        if pins and all(version != "system" for _, version in pins):
            self._project.note(f"No chosen version in {root} has `{name}`, so its shim is passed over.")
        return None

    def _pins(self, manager: Manager, root: str) -> Iterator[tuple[str, str]]:
        """Each tool and version, with the nearest choice first."""
        folders = ["", *map(str, Path(self._project.root).parents)]
        relative = [source for source in manager.pins if not source.startswith(("$", "~"))]
        variables = [source for source in manager.pins if "#" not in source]
        personal = [source for source in manager.pins if source not in (*relative, *variables)]
        settings = list(self._project.lookup(variables))
        for folder in folders:
            settings += self._project.lookup(relative, at=folder)
        settings += self._project.lookup(personal, {"root": root})
        for setting in settings:
            tool = re.sub(r"[:/@]+", "-", setting.key) or "any"
            for version in re.split(r"[\s:]+", setting.text):
                if _NAME.fullmatch(tool) and _NAME.fullmatch(version):
                    yield tool, version
                    yield toolchains().aliases.get(tool, tool), version

    def needs_of(self, program: str) -> Needs:
        """What a manager's own launcher, such as rustup's `cargo`, goes on to read."""
        needs = Needs()
        for manager, root in self._present:
            if any(fnmatchcase(program, pattern) for pattern in manager.serves):
                paths = [path for pattern in manager.read for path in below(root, pattern)]
                if paths:
                    env = expand_values(manager.env, {"root": root})
                    needs.add(Needs(read=[os.path.normpath(path) for path in paths], env=env))
        return needs
