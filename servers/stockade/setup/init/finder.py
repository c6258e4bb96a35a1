"""Finds a program as the person's shell would, and what it must read to start.

Nothing is trusted that the model could have written. A link or a `#!` line in the project leads only to an interpreter
that the person has chosen: one on their PATH, or one of a toolchain manager's versions. What a folder looks like says
which of its parts a program needs, and never that it can be trusted.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from stockade.setup.init.knowledge import Installation, toolchains
from stockade.setup.init.managers import Managers, below
from stockade.setup.init.needs import Needs, is_private
from stockade.setup.init.project import Project, expand_values
from stockade_policy.paths import within, within_any
from stockade_sandbox.bwrap import SYSTEM
from stockade_sandbox.links import MAX_LINKS, follow

_MAX_INTERPRETERS = 5
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*t?|node|bun|deno|ruby|perl|java|(ba|z)?sh")
# pip, uv and pnpm write launchers in shell, which name the real program in quotes.
_LAUNCHED = re.compile(r"""^(?:'''exec'| *exec) .*""", re.MULTILINE)
_QUOTED_PATH = re.compile(r"""["' ](\$basedir/[^"']+|/[^"']+)["']""")


class Finder:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._managers = Managers(project)
        self._search = [os.path.normpath(folder) for folder in os.get_exec_path() if os.path.isabs(folder)]

    def find(
        self,
        name: str,
        first: Sequence[str] = (),
        last: Sequence[str] = (),
        depth: int = 0,
        *,
        chosen_by_project: bool = False,
    ) -> Needs | None:
        """None if it is not installed. `first` and `last` are the project's folders to search around the PATH."""
        folders = [*map(self._project.path, first), *self._search, *map(self._project.path, last)]
        for rank, folder in enumerate(folders, -len(first)):
            program = self._managers.program_in(folder, name)
            if not program:
                continue
            if self._project.holds(program):
                needs = Needs(path={os.path.dirname(program): rank})
            elif self._project.trusts(program):
                if chosen_by_project and not _INTERPRETER.fullmatch(name) and not self._is_persons_interpreter(program):
                    self._project.note(
                        f"A script's `#!` line leads to {program}, which is no known toolchain and is not granted. "
                        "If it is your interpreter, add it to the rule's `read` and `path`."
                    )
                    return Needs()
                program = _without_linked_folders(program)
                needs = Needs(path={program: rank})
            else:
                continue
            needs.add(self.needs_of(program, depth))
            return needs
        return None

    def needs_of(self, program: str, depth: int = 0, *, chosen_by_project: bool = False) -> Needs:
        needs = Needs()
        if depth > _MAX_INTERPRETERS or not os.path.isfile(program):
            return needs
        hops = list(self._hops(program))
        outside = [hop for hop in hops if not self._project.holds(hop)]
        if outside and not self._project.trusts(outside[0]):
            return needs
        untrusted = chosen_by_project or bool(self._project.writable.on_the_way_to(program))
        if outside and untrusted and not self._is_persons_interpreter(outside[0]):
            self._project.note(
                f"The project leads to {outside[0]}, which is no known toolchain and is not granted. "
                "If it is your interpreter, put its folder on your PATH and run this again."
            )
            return needs
        for hop in outside:
            needs.add(self._installed_with(hop, depth))
        if outside:
            needs.read.append(outside[0])
        if not os.path.exists(os.path.join(os.path.dirname(program), "..", "pyvenv.cfg")):
            for hop in outside:
                needs.add(self._managers.needs_of(hop))
        script = hops[-1]
        is_writable = self._project.holds(script) or bool(self._project.writable.on_the_way_to(script))
        for word in _started_by(script):
            if os.path.isabs(word):
                needs.add(self.needs_of(word, depth + 1, chosen_by_project=is_writable))
            elif "/" not in word:
                needs.add(self.find(word, depth=depth + 1, chosen_by_project=is_writable) or Needs())
        return needs

    def _hops(self, path: str) -> Iterator[str]:
        """Each name on the way to the file. Folders keep their spelling, unless the project has a say in them."""
        for _ in range(MAX_LINKS):
            folder, name = os.path.split(path)
            if follow(folder, [self._project.root]).stopped or ".." in folder.split("/"):
                folder = os.path.realpath(folder)
            path = os.path.normpath(os.path.join(folder, name))
            yield path
            if not os.path.islink(path):
                break
            path = os.path.join(folder, os.readlink(path))
        if os.path.realpath(path) != path:
            yield os.path.realpath(path)

    @cached_property
    def _interpreters_on_path(self) -> list[str]:
        """Each link on the way to one, and the folder that it really lies in."""
        places = []
        for folder in self._search:
            for path in below(folder, "*"):
                if _INTERPRETER.fullmatch(os.path.basename(path)) and not self._project.writable.on_the_way_to(path):
                    route = follow(path)
                    places += [os.path.dirname(route.end), *(link for link, _ in route.links)]
        return places

    def _is_persons_interpreter(self, path: str) -> bool:
        route = follow(path)
        if not within_any(route.end, SYSTEM) and not _INTERPRETER.fullmatch(os.path.basename(route.end)):
            return False

        def is_known(step: str) -> bool:
            is_on_path = not {step, os.path.dirname(step)}.isdisjoint(self._interpreters_on_path)
            return is_on_path or within_any(step, (*SYSTEM, *self._managers.installs))

        # A link anywhere else might be the model's to redirect later.
        links = [link for link, _ in route.links if not within(str(Path.home()), link)]
        return all(map(is_known, (route.end, *links)))

    def _installed_with(self, path: str, depth: int) -> Needs:
        """The parts of the installation that the file belongs to."""
        needs = Needs()
        top, kind = _installation(path)
        if within_any(path, SYSTEM) and within_any(os.path.realpath(path), SYSTEM):
            return needs
        if kind:
            parts = [os.path.normpath(part) for pattern in kind.parts for part in below(top, pattern)]
            if is_private(top):  # such as ~/.local, whose `bin` holds the person's other programs
                parts = [part for part in parts if part != os.path.join(top, "bin")]
            needs.read += [part for part in parts if within(os.path.realpath(part), os.path.realpath(top))]
            needs.env |= expand_values(kind.env, {"top": top})
            if kind.starts and not os.path.basename(path).startswith(os.path.basename(kind.starts)):
                needs.add(self.needs_of(os.path.join(top, kind.starts), depth + 1))
        modules, is_package, _ = path.partition("/node_modules/")
        if is_package:
            needs.read.append(f"{modules}/node_modules")
        for install in self._managers.installs:
            if within(path, install) and not any(below(install, name) for name in toolchains().settings):
                needs.read.append(install)
        return needs


def _without_linked_folders(program: str) -> str:
    """The version that a link such as SDKMAN's `current` stands for."""
    folder, name = os.path.split(program)
    return program if within_any(folder, SYSTEM) else os.path.join(os.path.realpath(folder), name)


def _installation(program: str) -> tuple[str, Installation | None]:
    folder = os.path.dirname(program)
    top = os.path.dirname(folder)
    if os.path.basename(folder) == "bin":
        for kind in toolchains().installations.values():
            whole = "." in kind.parts
            if all(below(top, mark) for mark in kind.marks) and not (whole and is_private(top)):
                return top, kind
    return top, None


def _started_by(script: str) -> list[str]:
    """The interpreter of a script, and the program that it launches: each a path, or a name to look up."""
    start = b""
    with suppress(OSError), open(script, "rb") as file:
        start = file.read(4096)
    if not start.startswith(b"#!"):
        return []
    text = os.fsdecode(start).replace("\0", "")
    words = text[2:].partition("\n")[0].split()
    names = [word for word in words if os.path.basename(word) != "env" and not word.startswith("-")][:1]
    if names == ["/bin/sh"]:
        for line in _LAUNCHED.findall(text):
            names += [path.replace("$basedir", os.path.dirname(script)) for path in _QUOTED_PATH.findall(line)]
            if " node " in line:
                names.append("node")
            if "'python'" in line:
                names.append(os.path.join(os.path.dirname(script), "python"))
    return list(dict.fromkeys(names))
