"""`git_sequence`: continuing or aborting an operation that has stopped halfway. The user may have started it."""

import re
from pathlib import Path

from stockade.calls.tool import Effect, Failure, Reply
from stockade.git import arguments as a
from stockade.git.hooks import events
from stockade.git.worker import conflicts, guard, overlooked_edits, stored_secrets, submodules, unfinished
from stockade.git.worker.guard import differences
from stockade.git.worker.intent import Incoming, Intent
from stockade.git.worker.repository import Repository
from stockade.git.worker.tools import rebasing
from stockade.git.worker.tools.staging import git_commit, require_can_sign
from stockade.git.worker.unfinished import REBASE, SEQUENCER


def git_sequence(repo: Repository, arguments: a.Sequence) -> Effect:
    action = arguments.action
    kind = unfinished.under_way(repo)
    if kind == "am":
        raise Failure("The user's `git am`, or a rebase by patches, is under way. They can end it with their own git.")
    if not kind and not unfinished.has_file(repo, "SQUASH_MSG"):
        raise Failure("No rebase, cherry-pick, revert or merge is under way.")
    submodules.disable_filters(repo)
    if action == "abort":
        return _abort(repo, kind)
    if kind not in ("", "merge"):
        return _continue_or_skip(repo, kind, action)
    if action == "skip":
        raise Failure("A merge has no step to skip. Use `continue` or `abort`.")
    return git_commit(repo, a.Commit(repo_path=repo.top))


def commits_what_is_staged(repo: Repository, action: str) -> bool:
    """Return whether the action makes git run `git commit`, and so the commit hooks. A rebase does not."""
    kind = unfinished.under_way(repo)
    if action != "continue" or kind == "rebase":
        return False
    if kind in ("", "merge"):
        return True
    # The stopped step may have been committed already.
    return any(unfinished.pseudo_ref(repo, name) for name in ("CHERRY_PICK_HEAD", "REVERT_HEAD"))


def _discarded_edits_notice(repo: Repository, kind: str) -> str:
    lost = set(differences(repo, "--")) - conflicts.unmerged(repo) if kind == "rebase" else set()
    return f"As with git, edits to these were discarded too: {conflicts.list_visible(repo, lost)}." if lost else ""


def _incoming(repo: Repository) -> str:
    """Return the commit whose changes were being brought in, or "" if git has not recorded it."""
    if squashed := re.search(r"^commit (\w+)$", unfinished.read_file(repo, "SQUASH_MSG"), re.MULTILINE):
        return squashed[1]
    return unfinished.read_file(repo, "MERGE_HEAD").partition("\n")[0] or unfinished.pseudo_ref(
        repo, "CHERRY_PICK_HEAD"
    )


def _abort(repo: Repository, kind: str) -> Effect:
    head = repo.commit("HEAD")
    start = unfinished.read_file(repo, f"{REBASE}/orig-head" if kind == "rebase" else f"{SEQUENCER}/head") or head
    start = repo.commit(start)
    # Files that came from the team and have not been edited since can be removed again without loss.
    incoming = Incoming(repo.find_commit(_incoming(repo) or head) or head, back_to=start)
    name = kind or "squash"
    hidden = guard.hidden_among_changes(repo, [unfinished.autostash(repo)])
    repo.intent = Intent(f"giving up the {name}", [start, head], hidden, incoming)
    notice = _discarded_edits_notice(repo, kind)

    def effect() -> Reply:
        with overlooked_edits.keeping_overlooked_edits(repo):
            if kind:
                repo.run(kind, "--abort")
            else:  # a squash
                repo.run("reset", "-q", "--merge")
        return Reply(f"The {name} was given up. HEAD is at {repo.commit('HEAD')}.", notice)

    return effect


def _continue_or_skip(repo: Repository, kind: str, action: str) -> Effect:
    head = repo.commit("HEAD")
    steps = unfinished.remaining_commits(repo, kind)
    if action == "continue":
        conflicts.require_resolved(repo)
    if action == "continue" or steps:
        require_can_sign(repo)
    hidden = guard.hidden_among_changes(repo, [*steps, unfinished.autostash(repo)])
    repo.intent = Intent(f"going on with the {kind}", [head, *steps], hidden)
    if action == "continue":
        _require_something_to_commit(repo, kind)
        stored_secrets.note_staged_keys(repo, stored_secrets.staged_blobs(repo))
    notice = _discarded_edits_notice(repo, kind) if action == "skip" else conflicts.start_marker_search(repo)()
    makes_commit = commits_what_is_staged(repo, action)

    def effect() -> Reply:
        if repo.job.edited_message:
            Path(repo.layout.git_dir, "MERGE_MSG").write_bytes(repo.job.edited_message.encode())
        with overlooked_edits.keeping_overlooked_edits(repo):
            repo.run(kind, f"--{action}", codes=(0, 1))
            if repo.exit_status:
                reply = rebasing.stopped(repo)
                return Reply(reply.text, notice, failed=True)
        state = "has stopped where its list says" if unfinished.under_way(repo) else "is complete"
        now = repo.commit("HEAD")
        hooks = list(events.COMMIT if makes_commit else ())
        if now != head:
            hooks += events.PICK
        if kind == "rebase" and not unfinished.under_way(repo):
            hooks += events.REBASE_END
        return Reply(f"The {kind} {state}. HEAD is now at {now}.", notice, data=events.reply_data(*hooks))

    return effect


def _require_something_to_commit(repo: Repository, kind: str) -> None:
    if kind == "rebase":
        if edited := differences(repo, "--ignore-submodules=all", "--"):
            raise Failure(
                f"These have edits that are not staged: {conflicts.list_visible(repo, edited)}. Use git_add first."
            )
    elif not differences(repo, "--cached", "--") and not unfinished.has_file(repo, SEQUENCER):
        raise Failure(f"Nothing is staged, so the {kind} would make an empty commit. Use `skip` or `abort`.")
