"""Checking the paths that the model passes to a git tool, and finding how the repository spells them."""

import os
import re

from stockade.calls.text import one_line, unescaped
from stockade.calls.tool import Failure, require
from stockade.git.worker.formats import literal
from stockade.git.worker.repository import Repository
from stockade.worker.spellings import candidates_for, choose_name, has_other_spellings
from stockade_policy.files import decide_path
from stockade_policy.paths import below, join, within

_QUOTED = re.compile(r'".*\\.*"')


def relative_path(repo: Repository, asked: str) -> str:
    """Return a path argument relative to the top of the work tree. Raises if it is hidden or lies outside."""
    if _QUOTED.fullmatch(asked) and not os.path.lexists(join(repo.folder, asked)):  # git quotes unusual names
        return _readable_path(repo, unescaped(asked[1:-1]))
    path = _readable_path(repo, asked)
    if "\\" in path or not (path.isascii() or os.path.lexists(join(repo.top, path))):
        return _readable_path(repo, join(repo.top, _stored_spelling(repo, path)))
    return path


def _stored_spelling(repo: Repository, path: str) -> str:
    """Return the path as the index or the work tree spells it. Git does the listing, since it follows no link."""
    stored = ""
    for name in path.split("/"):
        if has_other_spellings(name):
            inner = _names_in(repo, stored)
            candidates = [each for each in candidates_for(name, inner) if not repo.hidden(stored + each + inner[each])]
            name = choose_name(name, candidates)
        stored += f"{name}/"
    return stored.removesuffix("/")


def _names_in(repo: Repository, folder: str) -> dict[str, str]:
    """Map each name in a folder to "/" if it is a subfolder, or else to "". `folder` is "" or ends in a slash."""
    if folder not in repo.folder_listings:
        paths = repo.run_fields("ls-files", "-z", "--cached", "--others", "--", *literal([folder]))
        parts = (path[len(folder) :].partition("/") for path in paths if path.startswith(folder))
        repo.folder_listings[folder] = {name: slash for name, slash, _ in parts}
    return repo.folder_listings[folder]


def absolute_path(repo: Repository, asked: str) -> str:
    if "\0" in asked:
        raise Failure("An argument cannot hold a NUL character.")
    return repo.files.absolute(asked if asked.startswith(("/", "~/")) else join(repo.folder, asked))


def _readable_path(repo: Repository, asked: str) -> str:
    path = absolute_path(repo, asked)
    require(decide_path(repo.files, path, "read", is_dir=os.path.isdir(path)))
    if not within(path, repo.top):
        raise Failure(f"{one_line(path)} is outside the repository {one_line(repo.top)}.")
    return below(path, repo.top)
