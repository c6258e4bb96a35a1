"""Cutting a tool's output to the size of a reply."""

from stockade.calls.tool import Cut, Reply
from stockade.git.worker.repository import Repository


def bounded(repo: Repository, output: str, cut: bool, advice: str, notice: str = "", *, pages: Cut = "part") -> Reply:
    """Return a reply that fits the limit, with `advice` if it is cut. A cut between lines is of the kind `pages`."""
    output = output.removesuffix("\n")
    if cut or len(output) > repo.max_chars:
        whole_lines = output[: repo.max_chars].rpartition("\n")[0]
        output = whole_lines if len(whole_lines) > repo.max_chars // 2 else output[: repo.max_chars]
        notice = f"Cut at {repo.max_chars} characters (limits.output_chars). {advice}\n{notice}"
        return Reply(output, notice.strip(), cut=pages if output == whole_lines else "part")
    return Reply(output, notice.strip())
