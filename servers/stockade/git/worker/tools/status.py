"""`git_status`, and the same facts for the other tools."""

import re

from stockade.calls.tool import Cut, Reply
from stockade.git import arguments as a
from stockade.git.worker import advice, submodules
from stockade.git.worker.repository import Repository, excluding

_ENTRY = re.compile(r"^\t(.*)$", re.MULTILINE)


def entries(repo: Repository, *words: str) -> list[tuple[str, str]]:
    """Pairs of git's two status letters and a path."""
    submodules.disable_filters(repo)
    return [(line[:2], line[3:]) for line in repo.names("status", "--porcelain", "-z", "--no-renames", *words)]


def left_out(count: int) -> str:
    paths = "path" if count == 1 else "paths"
    return f"The policy hides {count} changed {paths}, left out here." if count else ""


def _readings(entry: str) -> list[str]:
    """Every path that a line of the long status could stand for."""
    rest = entry.partition(":")[2].lstrip(" ")
    return [entry, rest, *rest.split(" -> "), rest.rpartition(" (")[0] + "/"]


def git_status(repo: Repository, arguments: a.InRepo) -> Reply:
    submodules.disable_filters(repo)
    said, cut = repo.head("status", "--long")
    hidden: set[str] = set()
    # The long form is ambiguous, so it only tells us when the exact one is worth a second run.
    if any('"' in entry or any(map(repo.hidden, _readings(entry))) for entry in _ENTRY.findall(said)):
        hidden = {found for _, path in entries(repo) if (found := repo.hidden(path))}
    if hidden:
        said, cut = repo.head("status", "--long", "--", ".", *excluding(sorted(hidden)))
    said = advice.for_tools(said, repo.setup.usable)
    return bounded(repo, f"Repository status:\n{said}", cut, "Use git_diff_unstaged with stat.", left_out(len(hidden)))


def bounded(repo: Repository, said: str, cut: bool, advice: str, notice: str = "", *, pages: Cut = "part") -> Reply:
    """`pages` holds if the cut falls between two lines."""
    said = said.removesuffix("\n")
    if cut or len(said) > repo.room:
        whole_lines = said[: repo.room].rpartition("\n")[0]
        said = whole_lines if len(whole_lines) > repo.room // 2 else said[: repo.room]
        notice = f"Cut at {repo.room} characters (limits.output_chars). {advice}\n{notice}"
        return Reply(said, notice.strip(), cut=pages if said == whole_lines else "part")
    return Reply(said, notice.strip())
