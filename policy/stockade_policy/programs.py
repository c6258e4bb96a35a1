"""The file rules as one program meets them."""

import os.path
from collections.abc import Iterable

from msgspec.structs import replace

from stockade_policy.files import Denial, Files
from stockade_policy.patterns import Patterns, gitignore


def files_for(files: Files, grant: str, reveal: Iterable[str], *, shows_git: bool) -> Files:
    """What the program may also read is no longer hidden, but protected. It runs in `grant`."""
    shown = []
    for text in reveal:
        shown.append(gitignore(text, ("/",)) if text.startswith("/") else gitignore(f"/{text}", (grant,)))
    if shows_git:
        shown.append(gitignore(".git", ("/",)))
    if not shown:
        return files
    patterns = Patterns(tuple(shown))
    denials = (*files.denials, Denial("command.reveal", "protected", patterns))
    return replace(files, revealed=patterns, denials=denials, shows_git=shows_git)


def argument_path(files: Files, directory: str, word: str) -> str:
    """No `~` expands, since no shell runs."""
    return files.absolute(os.path.join(directory, word))


def grant_of(files: Files, directory: str) -> str:
    grant = files.grant_for(directory)
    return grant.path if grant else "/"


def search_path(grant: str, folders: Iterable[str]) -> list[str]:
    return [os.path.normpath(os.path.join(grant, folder)) for folder in folders]
