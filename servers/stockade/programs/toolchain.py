"""What a program on this machine must read to start: where its links and its `#!` line lead."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence

from stockade_sandbox.links import follow

MAX_INTERPRETERS = 5
MAX_SHEBANG_BYTES = 500
MAX_LINK_HOPS = 40


def _interpreter_chain(program: str, search: str, untrusted: Sequence[str] = ()) -> Iterator[str]:
    """Yield the program, and then each interpreter that a `#!` line names.

    Stop at a file that the model could have written, without reading it.
    """
    for _ in range(MAX_INTERPRETERS):
        yield program
        if follow(program, untrusted).stopped:
            return
        with open(program, "rb") as file:
            line = file.readline(MAX_SHEBANG_BYTES)
        words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
        names = [word for word in words if os.path.basename(word) != "env" and not word.startswith("-")]
        # An installer gives a script a `#!/bin/sh` line if its interpreter's path is long.
        if names[:1] == ["/bin/sh"] and os.path.exists(python := os.path.join(os.path.dirname(program), "python")):
            names = [python]
        if not names:
            return
        interpreter = shutil.which(names[0], path=search)
        if not interpreter:
            return
        program = interpreter


def _link_hops(path: str) -> Iterator[str]:
    for _ in range(MAX_LINK_HOPS):
        yield path
        if not os.path.islink(path):
            return
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))


def installation_of(argv: Sequence[str], search: str, writable: Sequence[str]) -> list[str]:
    """Return the fewest paths that a server needs to start, or none if the model could have redirected one."""
    scripts = [word for word in argv[1:] if word.startswith("/") and "/node_modules/" in word]
    steps = [*_interpreter_chain(argv[0], search, writable), *scripts]
    if any(follow(step, writable).stopped for step in steps):
        return []
    found: list[str] = []
    for hop in (hop for step in filter(os.path.isfile, steps) for hop in _link_hops(step)):
        folder, name = os.path.split(hop)
        prefix, modules, _ = hop.partition("/node_modules/")
        if modules:
            found.append(f"{prefix}/node_modules")
        elif os.path.basename(folder) == "bin" and re.fullmatch(r"python[\d.]*|node", name):
            found += [os.path.join(os.path.dirname(folder), part) for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
        elif name == "uvx":  # uvx only starts the `uv` beside it
            found.append(os.path.join(folder, "uv"))
        found.append(hop)
    if any(follow(path, writable).stopped for path in found):
        return []
    return [path for path in found if os.path.exists(path)]
