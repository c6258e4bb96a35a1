"""`git_status`, and the helpers for status and for long output that other tools share."""

import re

from stockade.calls.tool import Cut, Reply
from stockade.git import arguments as a
from stockade.git.worker import advice, submodules
from stockade.git.worker.repository import Repository, excluding

_ENTRY = re.compile(r"^\t(.*)$", re.MULTILINE)


def status_entries(repo: Repository, *words: str) -> list[tuple[str, str]]:
    """Return git's two status letters and the path of each entry of the status."""
    submodules.disable_filters(repo)
    return [(line[:2], line[3:]) for line in repo.names("status", "--porcelain", "-z", "--no-renames", *words)]


def hidden_notice(count: int) -> str:
    paths = "path" if count == 1 else "paths"
    return f"The policy hides {count} changed {paths}, left out here." if count else ""


def _possible_paths(entry: str) -> list[str]:
    """Return every path that a line of the long status could stand for."""
    rest = entry.partition(":")[2].lstrip(" ")
    return [entry, rest, *rest.split(" -> "), rest.rpartition(" (")[0] + "/"]


def git_status(repo: Repository, arguments: a.InRepo) -> Reply:
    submodules.disable_filters(repo)
    output, cut = repo.head("status", "--long")
    hidden: set[str] = set()
    # The long form is ambiguous. It only shows whether a second run, in the exact form, is needed.
    if any('"' in entry or any(map(repo.hidden, _possible_paths(entry))) for entry in _ENTRY.findall(output)):
        hidden = {found for _, path in status_entries(repo) if (found := repo.hidden(path))}
    if hidden:
        output, cut = repo.head("status", "--long", "--", ".", *excluding(sorted(hidden)))
    output = advice.for_tools(output, repo.setup.usable)
    return bounded(
        repo, f"Repository status:\n{output}", cut, "Use git_diff_unstaged with stat.", hidden_notice(len(hidden))
    )


def bounded(repo: Repository, output: str, cut: bool, advice: str, notice: str = "", *, pages: Cut = "part") -> Reply:
    """Return a reply that fits the limit, with `advice` if it is cut. A cut between lines is of the kind `pages`."""
    output = output.removesuffix("\n")
    if cut or len(output) > repo.room:
        whole_lines = output[: repo.room].rpartition("\n")[0]
        output = whole_lines if len(whole_lines) > repo.room // 2 else output[: repo.room]
        notice = f"Cut at {repo.room} characters (limits.output_chars). {advice}\n{notice}"
        return Reply(output, notice.strip(), cut=pages if output == whole_lines else "part")
    return Reply(output, notice.strip())
