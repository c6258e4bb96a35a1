"""What a program on this machine must read to start: where its links and its `#!` line lead."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from stockade_policy.paths import within
from stockade_sandbox.bwrap import SYSTEM, SYSTEM_PATH
from stockade_sandbox.links import follow


def _chain(program: str, search: str, untrusted: Sequence[str] = ()) -> Iterator[str]:
    """The program, and then each interpreter. It ends at a file that the model could have written."""
    for _ in range(5):
        yield program
        if follow(program, untrusted).stopped:
            return
        with open(program, "rb") as file:
            line = file.readline(500)
        words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
        names = [word for word in words if os.path.basename(word) != "env" and not word.startswith("-")]
        # An installer gives a script a `#!/bin/sh` line if its interpreter's path is long.
        if names[:1] == ["/bin/sh"] and os.path.exists(python := os.path.join(os.path.dirname(program), "python")):
            names = [python]
        if not names or not (program := shutil.which(names[0], path=search) or ""):
            return


def _hops(path: str) -> Iterator[str]:
    for _ in range(40):
        yield path
        if not os.path.islink(path):
            return
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))


def needs(name: str, own: Sequence[str], project: str) -> tuple[list[str], list[str]] | None:
    """The `path` and `read` of a program, or None if it is not installed. `own` are folders of the project."""
    home = str(Path.home())
    search = ":".join([*(os.path.join(project, folder) for folder in own), *filter(os.path.isabs, os.get_exec_path())])
    if not (program := shutil.which(name, path=search)):
        return None
    path: list[str] = []
    read: list[str] = []
    for step in _chain(program, search):
        folder = os.path.dirname(step)
        if folder not in SYSTEM_PATH.split(":") and shutil.which(os.path.basename(step), path=search) == step:
            path.append(os.path.relpath(folder, project) if within(folder, project) else folder)
        for hop in _hops(step):
            parent = os.path.dirname(hop)
            prefix = os.path.dirname(parent) if os.path.basename(parent) in ("bin", "shims") else parent
            # ~/.local holds far more than programs.
            prefix = parent if within(f"{home}/.local", prefix) else prefix
            if not any(within(prefix, known) for known in (project, *SYSTEM, *read)) and not within(home, prefix):
                read = [*(known for known in read if not within(known, prefix)), prefix]
    return list(dict.fromkeys(path)), read


def installation_of(argv: Sequence[str], search: str, writable: Sequence[str]) -> list[str]:
    """The least that a server needs to start. Nothing, if the model could have chosen where its links lead."""
    scripts = [word for word in argv[1:] if word.startswith("/") and "/node_modules/" in word]
    steps = [*_chain(argv[0], search, writable), *scripts]
    if any(follow(step, writable).stopped for step in steps):
        return []
    found: list[str] = []
    for hop in (hop for step in filter(os.path.isfile, steps) for hop in _hops(step)):
        folder, name = os.path.split(hop)
        prefix, modules, _ = hop.partition("/node_modules/")
        if modules:
            found.append(f"{prefix}/node_modules")
        elif os.path.basename(folder) == "bin" and re.fullmatch(r"python[\d.]*|node", name):
            found += [os.path.join(os.path.dirname(folder), part) for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
        found.append(hop)
    if any(follow(path, writable).stopped for path in found):
        return []
    return [path for path in found if os.path.exists(path)]
