"""The tools that change the index and make commits, but not the work tree."""

import os
import re

from stockade.calls.text import lines_of, one_line, some_of
from stockade.calls.tool import Effect, Failure, Reply, StepFailed
from stockade.git import arguments as a
from stockade.git.details import Details
from stockade.git.hooks import events
from stockade.git.worker import conflicts, guard, published, stored_secrets, submodules, unfinished
from stockade.git.worker.formats import MAX_LISTED, listed, literal, nul_list
from stockade.git.worker.intent import Intent
from stockade.git.worker.path_arguments import relative_path
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import linked
from stockade.git.worker.tools.status import status_entries
from stockade_policy.paths import below, join, within

MAX_IGNORED_SHOWN = 5

_CACHE = re.compile(r"(?:cache_*/|\.py[co])$")


def _pathspec(repo: Repository, path: str) -> str:
    """Return the pathspec for a path or a glob. A glob is safe, because each name that it matches is judged."""
    if os.path.lexists(join(repo.top, path)):
        return literal([path])[0]
    spec = f":(top){path}" if re.search(r"[*?\[]", path) else literal([path])[0]
    if not repo.run("ls-files", "-z", "--cached", "--others", "--", spec):
        raise Failure(f"'{one_line(path)}' matches no file, so nothing was staged.")
    return spec


def _ignored_notice(ignored: list[str], named: list[str]) -> str:
    """Return a notice of the ignored paths that the call named, and a few others. Caches are only counted."""
    asked_for = {path for path in ignored if path.rstrip("/") in named}
    others = [path for path in ignored if path not in asked_for and not _CACHE.search(path)]
    others.sort(key=lambda path: (path.rstrip("/").count("/"), path))
    shown = [*sorted(asked_for)[:MAX_LISTED], *others[:MAX_IGNORED_SHOWN]]
    if not shown:
        return f"Left out, because git ignores them: caches ({len(ignored)})."
    more = f" and {len(ignored) - len(shown)} more" if len(ignored) > len(shown) else ""
    return f"Left out, because git ignores them: {some_of(map(one_line, shown), len(shown))}{more}."


def git_add(repo: Repository, arguments: a.Add) -> Effect:
    named = [relative_path(repo, path) for path in arguments.files]
    spec = ["--", *(_pathspec(repo, path) for path in named)]
    repo.index().start_listing()
    staged = []
    ignored = []
    protected = []
    notes = []
    rules = set()
    work_trees = {f"{below(top, repo.top)}/" for top in linked.tops(repo).values() if within(top, repo.top)}
    for letters, path in status_entries(repo, "-uall", "--ignored=matching", "--ignore-submodules=dirty", *spec):
        if letters[1] == " ":  # the work tree does not differ from the index
            continue
        if repo.hidden(path):
            rules.add(repo.decide(path).rule)
        elif path in work_trees and letters == "??":
            notes.append(f"Left out, because it is another work tree: {one_line(path)}.")
        elif letters == "!!":
            ignored.append(path)
        elif letters == "??" and guard.protecting_rule(repo, path.rstrip("/")):
            protected.append(path.rstrip("/"))
        else:
            staged.append(path.rstrip("/"))
    # Once a protected file is tracked, a checkout could remove it. So it is staged only if the call names it, and the
    # person is asked.
    asked_for = set(protected).intersection(named)
    staged += asked_for
    repo.intent = Intent("staging files", concerns=asked_for)
    if left_out := set(protected) - asked_for:
        advice = "Name such a file to have the user asked."
        notes.append(f"Left out, because they are protected and not tracked yet: {listed(left_out)}. {advice}")
    guard.check_filters(repo, staged, staging=True)
    if ignored:
        notes.append(_ignored_notice(ignored, named))
    if rules:
        notes.append(f"Left out: hidden files ({listed(rules)}).")
    notice = "\n".join(notes)

    def effect() -> Reply:
        if not staged:
            return Reply("No changes were staged: these paths hold nothing new that may be added.", notice)
        if repo.is_sparse():  # this dry run makes git refuse paths outside the sparse checkout
            repo.run(
                "add", "--dry-run", "--pathspec-from-file=-", "--pathspec-file-nul", stdin=nul_list(literal(staged))
            )
        # Unlike `git add`, this stages exactly the names that were judged, even if .gitignore changes meanwhile.
        repo.run("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=nul_list(staged))
        marker_notice = conflicts.start_marker_search(repo, set(staged))
        repo.index().start_listing()
        return Reply("Files staged successfully", lines_of(notice, marker_notice()))

    return effect


def refresh_index(repo: Repository, arguments: a.InRepo) -> Effect:
    def effect() -> Reply:
        linked.refresh_index(repo)
        return Reply()

    return effect


def require_can_sign(repo: Repository) -> None:
    """Raise if commits must be signed but cannot be."""
    if why := repo.config.cannot_sign:
        raise Failure(f"commit.gpgsign is on, but {why}. Nothing was committed.")


def _message_options(repo: Repository, arguments: a.Commit) -> list[str]:
    edited = ["--file=-"] if repo.job.edited_message else []
    if arguments.message.strip():
        return ["--cleanup=whitespace", "--file=-"]
    if arguments.amend:
        return ["--no-edit", *edited]
    if unfinished.has_file(repo, "MERGE_MSG") or unfinished.has_file(repo, "SQUASH_MSG"):
        return ["--no-edit", "--cleanup=strip", *edited]
    raise Failure("The commit needs a `message`, so nothing was committed.")


def _left_out_of_merge(repo: Repository, heads: list[str]) -> set[str]:
    """Return the paths whose changes on the other side are missing from the staged merge.

    Such a merge would revert those changes on the other side, once that side takes it in.
    """
    staged = guard.differences(repo, "--cached", "--") if heads else {}
    left_out: set[str] = set()
    for theirs in heads:
        bases = repo.run_text("merge-base", "--all", "HEAD", repo.commit(theirs), codes=(0, 1)).split()
        unlike_theirs = guard.differences(repo, "--cached", theirs, "--").keys() - staged.keys()
        for base in bases or [repo.empty_tree()]:
            left_out |= unlike_theirs.intersection(guard.differences(repo, base, theirs, "--"))
    return left_out


def git_commit(repo: Repository, arguments: a.Commit) -> Effect:
    submodules.disable_filters(repo)
    repo.index().start_listing()
    marker_notice = conflicts.start_marker_search(repo)
    staged = stored_secrets.staged_blobs(repo)
    conflicts.require_resolved(repo)
    if arguments.amend:
        published.require_unpublished(repo, f"{repo.commit('HEAD')}^!")
    elif not staged:  # a deletion or a submodule may still be staged
        repo.run("diff", "--cached", "--quiet", "--no-ext-diff", "--ignore-submodules=none", codes=(0, 1))
        if repo.exit_status == 0 and not unfinished.has_file(repo, "MERGE_HEAD"):
            raise Failure("No changes are staged, so nothing was committed. Use git_add first.")
    options = _message_options(repo, arguments)
    stash = unfinished.pseudo_ref(repo, "MERGE_AUTOSTASH")  # git puts those changes back after the commit
    if stash and repo.job.layer and not repo.job.layer.has_work_tree:
        raise StepFailed(Reply(failed=True, data=Details(repeat="with the work tree").packed()))
    heads = unfinished.read_file(repo, "MERGE_HEAD").split()
    left_out = _left_out_of_merge(repo, heads)
    doing = "a merge commit that leaves out changes of the other side" if left_out else "a commit"
    if stash:
        doing += ", and putting back the changes that were stashed for the merge"
    repo.intent = Intent(doing, [*heads, stash], left_out | guard.hidden_among_changes(repo, [stash]))
    stored_secrets.note_staged_keys(repo, staged)
    require_can_sign(repo)
    notice = marker_notice()

    def effect() -> Reply:
        amend = ["--amend"] if arguments.amend else []
        message = repo.job.edited_message or arguments.message
        repo.run("commit", "-q", *amend, *options, stdin=message.encode())
        hooks = events.reply_data(*(events.AMEND if amend else events.COMMIT))
        return Reply(f"Changes committed successfully with hash {repo.commit('HEAD')}", notice, data=hooks)

    return effect
