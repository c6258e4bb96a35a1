"""The tools that take files from a commit or the index."""

import os
from collections.abc import Sequence
from contextlib import suppress

from stockade.calls.tool import Effect, Failure, Reply
from stockade.git import arguments as a
from stockade.git.worker import published, stored_secrets, submodules, unfinished
from stockade.git.worker.conflicts import list_visible
from stockade.git.worker.formats import listed, literal, narrowed_to, nul_list
from stockade.git.worker.guard import Differences, differences, paths_differing_from_head
from stockade.git.worker.intent import Incoming, Intent
from stockade.git.worker.path_arguments import relative_path
from stockade.git.worker.repository import Repository
from stockade.history.worker.disk import parent_of
from stockade_policy.paths import join

_STILL_MERGING = "The merge is still under way. Use git_add again, or its commit will leave out what is now unstaged."


def git_checkout(repo: Repository, arguments: a.OneBranch) -> Effect:
    name = arguments.branch_name
    if name == "HEAD":
        name = repo.branch() or name
    if not name.startswith("-") and repo.has_ref(f"refs/heads/{name}"):
        commit = repo.commit(f"refs/heads/{name}")
        options = ["--no-guess", "--end-of-options", name]
    elif not repo.find_commit(name) and len(tracked := remote_branch_commits(repo, name)) == 1:
        commit = tracked[0]
        options = ["--no-track", f"--create={name}", commit]
    else:
        commit = repo.commit(name)
        options = ["--detach", commit]
    unfinished.require_none_under_way(repo)
    repo.intent = Intent(f"a checkout of '{name}'", [commit], incoming=Incoming(commit))

    def effect() -> Reply:
        repo.run("switch", "-q", *options)
        return Reply(
            f"HEAD is now detached at {commit[:7]}" if options[0] == "--detach" else f"Switched to branch '{name}'"
        )

    return effect


def remote_branch_commits(repo: Repository, name: str) -> list[str]:
    """Return the commit of each remote-tracking branch with this name."""
    rows = (row.split() for row in repo.run_text("for-each-ref", "refs/remotes").splitlines())
    return [commit for commit, _, ref in rows if ref.split("/", 3)[3:] == [name]]


def git_restore(repo: Repository, arguments: a.Restore) -> Reply | Effect:
    named = [relative_path(repo, path) for path in arguments.paths]
    if "" in named and not arguments.staged:
        raise Failure(
            "Name the files or folders to restore, not the whole repository. git_stash sets everything aside."
        )
    submodules.disable_filters(repo)
    source = repo.commit(arguments.source or "HEAD") if arguments.source or arguments.staged else ""
    sides = ["--cached"] if arguments.staged else []
    if source:
        sides.append(source)
    changes = stored_secrets.differing(repo, *sides, "--", *literal(named))
    paths = {path: record[-1] for record, path in changes}  # each with its status letter
    if not paths:
        return Reply("Nothing was restored: no tracked file there differs from the source.")
    stored_secrets.note_moved(repo, stored_secrets.blobs_of_side(changes, "old"), [source], staged=not source)
    if arguments.staged:
        repo.intent = Intent("changing what is staged", [source], concerns=paths, takes_whole_commits=False)
    else:
        repo.intent = Intent("restoring files", [source], takes_whole_commits=False)

    def effect() -> Reply:
        _restore(repo, paths, source, staged=arguments.staged)
        return Reply(f"Restored {list_visible(repo, paths)}")

    return effect


def _restore(repo: Repository, paths: Differences, source: str, *, staged: bool) -> None:
    """Restore the paths with plumbing commands, since `git restore` takes time quadratic in the number of paths."""
    if staged:
        null_id = "0" * len(source)
        in_source = (
            entry.partition("\t") for entry in repo.run_fields("ls-tree", "-r", "-z", source, "--", *narrowed_to(paths))
        )
        records = [f"0 {null_id}\t{path}" for path in paths]
        records += [f"{about}\t{path}" for about, _, path in in_source if path in paths]
        repo.run("update-index", "--replace", "-z", "--index-info", stdin=nul_list(records))
        return
    if not source:
        if unmerged := repo.index().unmerged_paths().intersection(paths):
            raise Failure(f"These have conflicts: {listed(unmerged)}. Name a `source`, such as HEAD.")
        repo.run("checkout-index", "--force", "--index", "-z", "--stdin", stdin=nul_list(paths))
        return
    for path in sorted(
        (path for path, status in paths.items() if status == "A"), reverse=True
    ):  # the source lacks these
        _remove_with_empty_folders(repo, path)
    repo.will_check_out = source, paths
    with repo.scratch_index():
        repo.run("read-tree", "--reset", source)
        present = [path for path, status in paths.items() if status != "A"]
        repo.run("checkout-index", "--force", "-z", "--stdin", stdin=nul_list(present))


def git_reset(repo: Repository, arguments: a.Reset) -> Reply | Effect:
    named = [relative_path(repo, path) for path in arguments.paths]
    if named and arguments.mode == "soft":
        raise Failure("`paths` are reset in the index, which the mode `soft` leaves alone. Leave one of them out.")
    submodules.disable_filters(repo)
    if named and arguments.target:
        return git_restore(
            repo, a.Restore(repo_path=repo.top, paths=arguments.paths, source=arguments.target, staged=True)
        )
    if arguments.target or arguments.mode == "soft":
        return _move_branch(repo, arguments.target or "HEAD", arguments.mode)
    return _unstage(repo, named)


def _unstage(repo: Repository, named: Sequence[str]) -> Effect:
    def effect() -> Reply:
        staged = differences(repo, "--cached", "--", *literal(named)) if named else {}
        if named and not staged:
            return Reply("Nothing was unstaged: no change is staged there.")
        repo.run("reset", "-q", "--", *literal(named or [""]))  # with a path, a merge in progress stays so
        notice = _STILL_MERGING if unfinished.has_file(repo, "MERGE_HEAD") else ""
        return Reply(f"Unstaged {list_visible(repo, staged)}" if named else "All staged changes reset", notice)

    return effect


def _move_branch(repo: Repository, target: str, mode: str) -> Effect:
    """Move the branch, and leave the work tree alone.

    Guarded files that differ in the target are still asked about, since the next commit would put their present content
    on top of another history.
    """
    commit = repo.commit(target)
    head = repo.commit("HEAD")
    if commit != head:
        unfinished.require_none_under_way(repo)
    published.require_unpublished(repo, head, f"^{commit}")
    repo.intent = Intent(f"a reset to '{target}'", [commit, head], concerns=paths_differing_from_head(repo, commit))

    def effect() -> Reply:
        repo.run("reset", "-q", f"--{mode}", commit, "--")
        return Reply(f"HEAD is now at {commit}. It was at {head}.")

    return effect


def _remove_with_empty_folders(repo: Repository, path: str) -> None:
    with suppress(FileNotFoundError, IsADirectoryError), parent_of(join(repo.work_tree, path)) as folder:
        os.unlink(os.path.basename(path), dir_fd=folder)
    with suppress(OSError):  # stops at the first folder that is not empty
        while path := os.path.dirname(path):
            with parent_of(join(repo.work_tree, path)) as folder:
                os.rmdir(os.path.basename(path), dir_fd=folder)
