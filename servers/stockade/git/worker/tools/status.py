"""`git_status`, and the entries of the status for other tools."""

import re

from stockade.calls.tool import Reply
from stockade.git import arguments as a
from stockade.git.worker import advice, submodules
from stockade.git.worker.formats import excluding
from stockade.git.worker.repository import Repository
from stockade.git.worker.tools.replies import bounded
from stockade.git.worker.tracked_folders import tracked_folders

_ENTRY = re.compile(r"^\t(.*)$", re.MULTILINE)


def status_entries(repo: Repository, *words: str) -> list[tuple[str, str]]:
    """Return git's two status letters and the path of each entry of the status."""
    submodules.disable_filters(repo)
    return [(line[:2], line[3:]) for line in repo.run_fields("status", "--porcelain", "-z", "--no-renames", *words)]


def hidden_notice(count: int) -> str:
    paths = "path" if count == 1 else "paths"
    return f"The policy hides {count} changed {paths}, left out here." if count else ""


def _possible_paths(entry: str) -> list[str]:
    """Return every path that a line of the long status could stand for."""
    rest = entry.partition(":")[2].lstrip(" ")
    return [entry, rest, *rest.split(" -> "), rest.rpartition(" (")[0] + "/"]


def git_status(repo: Repository, arguments: a.InRepo) -> Reply:
    submodules.disable_filters(repo)
    folders = tracked_folders(repo)
    with repo.stream("status", "--long") as out:
        if folders:  # git looks for untracked files last; if it gets there before these patterns do, it is only slower
            repo.scratch.also_ignore(folders.patterns())
        output, cut = repo.read_bounded(out)
    hidden: set[str] = set()
    # The long form is ambiguous. It only shows whether a second run, in the exact form, is needed.
    if any('"' in entry or any(map(repo.hidden, _possible_paths(entry))) for entry in _ENTRY.findall(output)):
        hidden = {found for _, path in status_entries(repo) if (found := repo.hidden(path))}
    if hidden:
        output, cut = repo.run_bounded("status", "--long", "--", ".", *excluding(sorted(hidden)))
    output = advice.for_tools(output, repo.setup.usable)
    return bounded(
        repo, f"Repository status:\n{output}", cut, "Use git_diff_unstaged with stat.", hidden_notice(len(hidden))
    )
