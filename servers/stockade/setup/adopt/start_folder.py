"""A server that finds its code through the folder in which the client starts it."""

import os
from pathlib import Path

from stockade.calls.tool import Failure
from stockade.setup.adopt.conversion import values_of
from stockade.setup.adopt.entry import Entry
from stockade.setup.adopt.needs import Needs, refuse_home
from stockade_policy import scalars

# The programs that look for a project around them, and the subcommands that do.
_RUNNERS = {
    "npm": ("run", "run-script", "start"),
    "pnpm": ("run", "start", "exec"),
    "yarn": ("run", "start", "exec"),
    "bun": ("run", "start"),
    "deno": ("task",),
    "poetry": ("run",),
    "pipenv": ("run",),
    "pdm": ("run",),
    "cargo": ("run",),
    "bundle": ("exec",),
}
_NAME_ANOTHER_FOLDER = ("--prefix", "--dir", "--cwd", "--directory", "--project", "--manifest-path", "-C")


def _needs_its_folder(entry: Entry) -> bool:
    program, arguments = os.path.basename(entry.words[0]), entry.words[1:]
    if any(values_of(arguments, *_NAME_ANOTHER_FOLDER)):
        return False
    first = next((word for word in arguments if not word.startswith("-")), "")
    if first in _RUNNERS.get(program, ()):
        return True
    if not entry.project:
        return False
    names = [module.partition(".")[0] + ending for module in values_of(arguments, "-m") for ending in ("", ".py")]
    if program in ("npx", "bunx") and first and "/" not in first:
        names.append(f"node_modules/.bin/{first}")
    if program == "uv" and first == "run":
        names.append("pyproject.toml")
    return any((entry.project / name).exists() for name in names if name)


def _start_in(needs: Needs, folder: Path) -> None:
    """A sandbox starts in its first grant, and those for writing come first."""
    spelt = scalars.escape(str(folder))
    if spelt in needs.write:
        needs.write = [spelt, *(grant for grant in needs.write if grant != spelt)]
        return
    if needs.write:
        raise Failure(
            f"it must start in {folder}, but in a sandbox it would start in {needs.write[0]}, which it writes. "
            "Name its script by its full path, and run this again"
        )
    refuse_home(folder)
    needs.read.insert(0, spelt)
    needs.notes.append(
        f"It starts in {folder} and may read it, but for hidden files such as .env. "
        "Whoever can change its code there gets its variables and its network."
    )


def add_start_folder(needs: Needs) -> None:
    entry = needs.entry
    if _needs_its_folder(entry):
        if not entry.project:
            raise Failure(
                "what it runs depends on the folder in which the client starts it. "
                "Give it a `cwd` that is a full path, and run this again"
            )
        _start_in(needs, entry.project)
    elif entry.settings.get("cwd") and not needs.trial:  # a recipe knows what its server needs
        if not entry.project:
            raise Failure("its `cwd` depends on where and how the client is started")
        if needs.write or Path.home().is_relative_to(entry.project):
            needs.notes.append(f"It no longer starts in {entry.project}, and does not see that folder.")
        else:
            _start_in(needs, entry.project)
