"""`git_stash`."""

from stockade.calls.tool import Effect, Failure, Reply
from stockade.git import arguments as a
from stockade.git.worker import conflicts, guard, overlooked_edits, stored_secrets
from stockade.git.worker.formats import narrowed_to
from stockade.git.worker.intent import Intent
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import reflogs
from stockade.git.worker.tools.replies import bounded
from stockade.git.worker.tools.status import status_entries


def git_stash(repo: Repository, arguments: a.Stash) -> Reply | Effect:
    if arguments.action == "list":
        output, cut = repo.run_bounded("stash", "list")
        return bounded(repo, output or "There are no stashes.", cut, "These are the latest.")
    if arguments.action == "push":
        return _push(repo, arguments.message)
    name = f"stash@{{{arguments.index}}}"
    if not (stash := repo.find_commit(name)):
        raise Failure(f"There is no {name}. The action `list` shows what there is.")
    if arguments.action == "drop":
        return _drop(repo, name, stash)
    return _apply(repo, name, stash, drop=arguments.action == "pop")


def _push(repo: Repository, message: str) -> Effect:
    paths = [path for _, path in status_entries(repo, "-uno", "--ignore-submodules=all")]
    if not paths:
        raise Failure("No tracked file has changed, so nothing was stashed. To stash a new file, git_add it first.")
    guard.check_filters(repo, paths, staging=True)
    repo.intent = Intent("stashing the changes", [repo.commit("HEAD")])
    changes = stored_secrets.differing(repo, "--ignore-submodules", "HEAD", "--", *narrowed_to(paths))
    stored_secrets.note_moved(repo, stored_secrets.blobs_of_side(changes, "old"))  # these return to the disk

    def effect() -> Reply:
        options = [f"--message={message}"] if message else []
        with overlooked_edits.keeping_overlooked_edits(repo):
            return Reply(repo.run_text("stash", "push", *options))

    return effect


def _drop(repo: Repository, name: str, stash: str) -> Effect:
    """Drop a stash. The files in it are judged, since it may hold the only copy of a guarded file."""
    untracked = repo.find_commit(f"{stash}^3")
    paths = set(repo.run_fields("ls-tree", "-r", "-z", "--name-only", untracked) if untracked else ())
    for version in (stash, f"{stash}^2"):
        paths.update(guard.differences(repo, f"{stash}^1", version, "--"))
    repo.intent = Intent(f"dropping {name}", [stash], concerns=paths, loses_reflog=reflogs.STASH)

    def effect() -> Reply:
        repo.run("stash", "drop", "-q", name)
        return Reply(f"Dropped {name} ({stash})")

    return effect


def _apply(repo: Repository, name: str, stash: str, *, drop: bool) -> Effect:
    hidden = guard.hidden_among_changes(repo, [stash])
    loses_reflog = reflogs.STASH if drop else ""
    repo.intent = Intent(f"applying {name}", [stash], hidden, loses_reflog=loses_reflog, applied_stash=stash)

    def effect() -> Reply:
        repo.run("stash", "apply", "-q", stash, codes=(0, 1))
        if repo.exit_status:
            return conflicts.conflict_reply(repo, repo.stderr, "Edit them, then use git_add. The stash is kept.")
        if drop and repo.find_commit(name) == stash:
            repo.run("stash", "drop", "-q", name)
            return Reply(f"Applied and dropped {name} ({stash})")
        return Reply(f"Applied {name}")

    return effect
