"""`git_rebase`, and the second half of `git_pull`."""

from stockade.calls.text import one_line
from stockade.calls.tool import Effect, Failure, Reply
from stockade.git import arguments as a
from stockade.git.hooks import events
from stockade.git.worker import conflicts, guard, overlooked_edits, published, unfinished
from stockade.git.worker.intent import Incoming, Intent
from stockade.git.worker.repository import Repository
from stockade.git.worker.tools import merging
from stockade.git.worker.tools.staging import require_can_sign
from stockade.git.worker.tools.status import status_entries

MAX_COMMITS = 2000


def _rebase(repo: Repository, name: str, upstream: str = "") -> Reply | Effect:
    """Replay the commits after `upstream` onto `name`. By default, `upstream` is `name` itself."""
    unfinished.require_none_under_way(repo)
    onto = repo.commit(name)
    head = repo.commit("HEAD")
    name = one_line(name.removeprefix("refs/remotes/"))
    span = (head, f"^{upstream or onto}")
    rows = [row.split() for row in repo.run_text("rev-list", "--parents", *span, "--").splitlines()]
    non_merges = [row for row in rows if len(row) <= 2]
    is_linear_on_top = bool(rows) and non_merges == rows and rows[-1][1:] == [onto]
    if head == onto or is_linear_on_top:
        return Reply("Already up to date.")
    if len(non_merges) > MAX_COMMITS:
        raise Failure(f"This would replay over {MAX_COMMITS} commits. Check `onto`, or use git_merge.")
    published.require_unpublished(repo, *span)
    if non_merges:
        require_can_sign(repo)
    repo.will_read.append(["--no-renames", *span, "--"])
    replayed = [row[0] for row in non_merges]
    hidden = guard.hidden_among_changes(repo, replayed, onto)
    repo.intent = Intent(f"a rebase onto '{name}'", [onto, *replayed], hidden, Incoming(onto))

    def effect() -> Reply:
        with overlooked_edits.keeping_overlooked_edits(repo):
            repo.run("rebase", "-q", "--merge", "--no-fork-point", f"--onto={onto}", upstream or onto, codes=(0, 1))
            if repo.exit_status:
                if not unfinished.has_file(repo, unfinished.REBASE):
                    raise _why_not_started(repo)
                return stopped(repo)
        now = repo.commit("HEAD")
        replayed_hooks = () if now == onto else (*events.PICK, *events.REBASE_END)
        hooks = events.reply_data(*events.REBASE_START, *replayed_hooks)
        return Reply(f"Rebased onto '{name}'. HEAD is now at {now}. It was at {head}.", data=hooks)

    return effect


def _why_not_started(repo: Repository) -> Failure:
    """Git refuses to rebase with uncommitted changes. Looking for them only now spares a walk of the work tree."""
    stderr = repo.stderr
    if edited := [path for _, path in status_entries(repo, "-uno", "--ignore-submodules=all")]:
        return Failure(
            f"These have uncommitted changes: {conflicts.list_visible(repo, edited)}. Use git_commit or git_stash."
        )
    return Failure(stderr)


def stopped(repo: Repository) -> Reply:
    stderr = repo.stderr
    commit = unfinished.pseudo_ref(repo, "REBASE_HEAD")
    where = f"The rebase has stopped at {commit[:12]}. " if commit else ""
    return conflicts.conflict_reply(repo, stderr, where + conflicts.advice(repo))


def git_rebase(repo: Repository, arguments: a.Rebase) -> Reply | Effect:
    return _rebase(repo, arguments.onto)


def finish_pull(repo: Repository, arguments: a.Pull) -> Reply | Effect:
    """Do the second half of a pull: fast-forward to the fetched branch, or rebase onto it."""
    assert repo.job.remote
    remote = repo.job.remote.name
    branch = repo.branch()
    if not branch:
        raise Failure(f"Fetched {remote}, but HEAD is detached, so there is no branch to move. Use git_checkout.")
    branch = repo.pulled_from(remote, branch)
    if not repo.has_ref(ref := f"refs/remotes/{remote}/{branch}"):
        raise Failure(f"Fetched {remote}, but it has no branch '{branch}' to pull.")
    if not arguments.rebase or not repo.find_commit("HEAD"):
        return merging.merge(repo, ref, ff_only=True)
    # As in git, commits that the remote once had and has since rewritten are not replayed.
    return _rebase(repo, ref, repo.run_text("merge-base", "--fork-point", ref, "HEAD", codes=(0, 1)))
