"""The git worker, without its checks."""

import re
from contextlib import nullcontext

from msgspec.structs import replace

from stockade.attacks.substitute import nothing, substitute
from stockade.attacks.worker.rules import allow_every_path, everything
from stockade.git.arguments import Push
from stockade.git.job import Setup
from stockade.git.remotes.worker import network
from stockade.git.worker import discovery, guard, overlooked_edits, published, submodules
from stockade.git.worker import main as real
from stockade.git.worker.layer import copy, git_files, landing
from stockade.git.worker.lfs_pointers import Pointer, new_blobs, pointers_among
from stockade.git.worker.repository import Repository
from stockade.git.worker.tools import history, work_trees
from stockade.worker.loop import Opener


def _any_push(
    repo: Repository, remote: object, arguments: Push, commit: str, *rest: object
) -> tuple[list[str], list[Pointer]]:
    blobs = dict(new_blobs(repo, "diff-tree", "-r", repo.empty_tree(), commit))
    return ["--force"] if arguments.force else [], pointers_among(repo, blobs)


def main() -> None:
    start = real.start

    def start_with_everything(setup: Setup) -> Opener:
        return start(replace(setup, guards=replace(setup.guards, files=everything(setup.guards.files))))

    allow_every_path()
    substitute(real, "start", start_with_everything)
    substitute(discovery, "require_own_work_tree", nothing)
    substitute(submodules, "disable_filters", nothing)
    substitute(overlooked_edits, "keeping_overlooked_edits", nullcontext)
    substitute(history, "require_no_linked_folder", nothing)
    for name in ("check_filters", "require_confirmed", "require_git_directory_apart"):
        substitute(guard, name, nothing)
    substitute(landing, "require_nothing_lost", nothing)
    substitute(git_files, "NEVER_LANDS", re.compile("objects|lfs"))
    substitute(copy, "target_in_copy", lambda prefix, target: target)
    substitute(published, "require_unpublished", nothing)
    substitute(work_trees, "_require_free", nothing)
    substitute(network, "judge_push", _any_push)
    real.main()
