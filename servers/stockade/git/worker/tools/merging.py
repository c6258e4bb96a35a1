"""The tools that make one merge: `git_merge`, `git_cherry_pick` and `git_revert`."""

from pathlib import Path

from stockade.calls.text import one_line
from stockade.calls.tool import Effect, Failure, Reply
from stockade.git import arguments as a
from stockade.git.hooks import events
from stockade.git.worker import conflicts, guard, overlooked_edits, unfinished
from stockade.git.worker.formats import text
from stockade.git.worker.guard import differences
from stockade.git.worker.intent import Incoming, Intent
from stockade.git.worker.repository import Repository
from stockade.git.worker.tools.staging import require_can_sign
from stockade.guards import git_config


def _is_branch(repo: Repository, name: str) -> bool:
    """Return whether `name` is a branch. Git merges a branch like its commit, but not a tag or FETCH_HEAD."""
    ref = repo.run_text("rev-parse", "-q", "--verify", "--symbolic-full-name", name, codes=(0, 1, 128))
    return ref in (f"refs/heads/{name}", f"refs/remotes/{name}")


def merge(
    repo: Repository, name: str, message: str = "", *, ff_only: bool, squash: bool = False, commit: bool = True
) -> Reply | Effect:
    unfinished.require_none_under_way(repo)
    theirs = repo.commit(name)
    ours = repo.find_commit("HEAD")
    given_name = name
    name = one_line(name.removeprefix("refs/remotes/"))
    bases = repo.run_text("merge-base", "--all", ours, theirs, codes=(0, 1)).split() if ours else []
    if theirs in bases:
        return Reply("Already up to date.")
    is_fast_forward = not ours or ours in bases
    if not is_fast_forward and ff_only:
        other_way = ", or git_rebase" if "git_rebase" in repo.setup.usable else ""
        advice = f"Use git_merge without ff_only{other_way}."
        raise Failure(f"The branch and '{name}' have diverged, so nothing was changed. {advice}")
    always_commits = not ff_only and not git_config.boolean(repo.config.settings, "merge.ff", default=True)
    if not squash and (always_commits or not is_fast_forward):
        require_can_sign(repo)
    hidden = guard.hidden_among_changes(repo, [] if is_fast_forward else [f"{theirs} {base}" for base in bases])
    repo.intent = Intent(f"a merge of '{name}'", [theirs, ours], hidden, Incoming(theirs))

    def effect() -> Reply:
        title = message or f"Merge branch '{name}'"
        words = ["merge", "-q", "--no-stat", "--no-edit", f"--message={title}"]
        if squash:
            words += ["--squash", "--ff"]
        if ff_only:
            words.append("--ff-only")
        if not commit:
            words.append("--no-commit")
        with overlooked_edits.keeping_overlooked_edits(repo):
            # Conflict markers show the argument as it is given: `git merge` overwrites GITHEAD_<id>.
            label = given_name if not is_fast_forward and _is_branch(repo, given_name) else theirs
            repo.run(*words, "--end-of-options", label, codes=(0, 1))
            code, stderr = repo.exit_status, repo.stderr
            if label != theirs and repo.find_commit(label) != theirs:
                raise Failure(f"'{name}' was moved by someone else meanwhile, so nothing was done. Try again.")
            if code:
                return conflicts.conflict_reply(repo, stderr, conflicts.advice(repo))
        without_commit = events.reply_data(*events.MERGE_WITHOUT_COMMIT)
        if squash:
            return Reply(f"The changes of '{name}' are staged. Use git_commit.", data=without_commit)
        if unfinished.has_file(repo, "MERGE_HEAD"):
            prepared = text(Path(repo.layout.git_dir, "MERGE_MSG").read_bytes())
            return Reply(f"Merged '{name}'.", data=events.reply_data(*events.MERGE, message=prepared))
        now = repo.commit("HEAD")
        if now == theirs:
            return Reply(f"Fast-forwarded to '{name}' ({now})", data=without_commit)
        return Reply(f"Merged '{name}' with hash {now}", data=events.reply_data(*events.MERGE))

    return effect


def git_merge(repo: Repository, arguments: a.Merge, *, commit: bool = True) -> Reply | Effect:
    if arguments.squash and arguments.message:
        raise Failure("A squash makes no commit. Leave `message` out, and give it to git_commit afterwards.")
    return merge(
        repo, arguments.branch, arguments.message, ff_only=arguments.ff_only, squash=arguments.squash, commit=commit
    )


def start_merge(repo: Repository, arguments: a.Merge) -> Reply | Effect:
    """Merge, but stop before the merge commit, so that commit-msg can run first."""
    return git_merge(repo, arguments, commit=False)


def _pick(repo: Repository, command: str, revision: str) -> Effect:
    unfinished.require_none_under_way(repo)
    commit = repo.commit(revision)
    head = repo.commit("HEAD")
    require_can_sign(repo)
    incoming = Incoming(commit, with_history=False) if command == "cherry-pick" else None
    hidden = guard.hidden_among_changes(repo, [commit])
    repo.intent = Intent(f"a {command} of '{revision}'", [commit, head], hidden, incoming)
    if staged := differences(repo, "--cached", "--"):
        raise Failure(f"Changes are staged: {conflicts.list_visible(repo, staged)}. First use git_commit or git_stash.")
    is_merge = bool(repo.find_commit(f"{commit}^2"))

    def effect() -> Reply:
        with overlooked_edits.keeping_overlooked_edits(repo):
            repo.run(command, "--no-edit", *(["--mainline=1"] if is_merge else []), commit, codes=(0, 1))
            stderr = repo.stderr
            if repo.exit_status and differences(repo, "--cached", "--"):
                return conflicts.conflict_reply(repo, stderr, conflicts.advice(repo))
            if (now := repo.commit("HEAD")) == head:
                repo.run("reset", "-q", "--soft")  # git would wait to be told about the empty commit
                return Reply(f"Nothing was committed: a {command} of {commit} changes nothing here.")
        notice = "It is a merge, so it was compared with its first parent." if is_merge else ""
        return Reply(f"Committed a {command} of {commit} with hash {now}", notice, data=events.reply_data(*events.PICK))

    return effect


def git_cherry_pick(repo: Repository, arguments: a.OneCommit) -> Effect:
    return _pick(repo, "cherry-pick", arguments.revision)


def git_revert(repo: Repository, arguments: a.OneCommit) -> Effect:
    return _pick(repo, "revert", arguments.revision)
