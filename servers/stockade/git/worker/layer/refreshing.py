"""Giving the index the times of files that have just landed, so that the next `git status` need not read them."""

from collections.abc import Collection

from msgspec.structs import replace

from stockade.calls.tool import Approval
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import linked
from stockade.history.worker import disk
from stockade.history.worker.entries import Entry
from stockade.history.worker.git_steps import GitFiles, GitPart
from stockade.history.worker.landing import Landing
from stockade.history.worker.store import History
from stockade_policy.paths import join


def land_refreshed_index(repo: Repository, history: History, tracked: Collection[str] | None = None) -> None:
    """Refresh a copy of the index and land it. If git did this in place, a kill would leave its lock behind."""
    path = join(repo.layout.git_dir, "index")
    before = disk.state_of(path)
    with repo.scratch_index() as index:
        copied = disk.state_of(index)
        linked.refresh_index(repo, tracked)
    if (after := disk.state_of(index)) == copied or not before or not after:
        return
    with Landing(history, Approval()) as landing:
        holder = landing.empty_holder(repo.layout.git_dir)
        disk.make(join(holder, "index"), replace(after, mode=before.mode), index)
        git = GitFiles(
            repo.layout.git_dir, {repo.layout.git_dir: holder}, [Entry(path, before, after)], [f"{path}.lock"]
        )
        landing.land([], {}, git=GitPart([git]))
