"""Keeping a client's files out of a repository, since they name paths of this machine.

They are listed in the repository's `info/exclude`, which is not committed and which the model cannot write.
"""

import re
from pathlib import Path

from stockade.calls.tool import Failure
from stockade.guards.git_directories import top_of
from stockade.setup.init import repository

IN_GIT = "--in-git"


def _located(path: Path) -> tuple[str, str] | None:
    """The top of the work tree that holds the file, and its name there."""
    real = path.resolve()
    if not (top := top_of(str(real.parent))):
        return None
    if not repository.is_readable(top):
        raise Failure(f"git cannot read the repository {top}. Mend that, or run this again with {IN_GIT}")
    return top, str(real.relative_to(top))


def is_tracked(path: Path) -> bool:
    located = _located(path)
    return bool(located and repository.is_tracked(*located))


def seen_by_git(paths: list[Path]) -> list[Path]:
    """Those that `git add --all` would add for the first time."""
    found = {path: located for path in paths if (located := _located(path))}
    return [path for path, at in found.items() if not repository.is_tracked(*at) and not repository.is_ignored(*at)]


def escaped(name: str) -> str:
    """A pattern that matches this name."""
    return re.sub(r"[\\*?\[]", r"\\\g<0>", name).replace("\n", "?")


def exclusions(paths: list[Path]) -> dict[Path, list[str]]:
    """For each repository's list, the lines that it lacks."""
    lines: dict[Path, list[str]] = {}
    for top, name in filter(None, map(_located, seen_by_git(paths))):
        lines.setdefault(Path(repository.common_dir(top), "info/exclude"), []).append(f"/{escaped(name)}")
    return lines


def with_lines(text: str, lines: list[str]) -> str:
    new = [line for line in lines if line not in text.splitlines()]
    if new and text and not text.endswith("\n"):
        text += "\n"
    return text + "".join(f"{line}\n" for line in new)


def line_for(path: Path, exclude: Path) -> str:
    """The line that keeps this file out of git. Empty if it needs none in that list."""
    real = path.resolve()
    if not real.exists() or not (top := top_of(str(real.parent))):
        return ""
    name = str(real.relative_to(top))
    if Path(repository.common_dir(top), "info/exclude") != exclude or repository.is_tracked(top, name):
        return ""
    return f"/{escaped(name)}"


def lines_added(before: str, after: str) -> set[str]:
    return set(after.splitlines()) - set(before.splitlines()) - {""}


def without_lines(text: str, lines: set[str]) -> str:
    return "".join(line for line in text.splitlines(keepends=True) if line.rstrip("\r\n") not in lines)
