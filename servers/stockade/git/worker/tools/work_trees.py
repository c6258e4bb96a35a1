"""`git_worktree`."""

import os
import re
from collections.abc import Iterable
from itertools import count

from stockade.calls.text import lines_of, one_line
from stockade.calls.tool import Denied, Effect, Failure, Reply, require
from stockade.git import arguments as a
from stockade.git.worker import conflicts, discovery, guard, stored_secrets, unfinished
from stockade.git.worker.formats import nul_list
from stockade.git.worker.intent import Intent, OtherTree, with_twin
from stockade.git.worker.path_arguments import absolute_path
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import linked
from stockade.git.worker.saved.linked import WorkTree
from stockade.git.worker.tools.checkout import remote_branch_commits
from stockade.git.worker.tools.refs import branch_ref
from stockade.git.worker.tools.status import status_entries
from stockade.guards.facts import GIT_DIRECTORY
from stockade.guards.git_directories import exists, is_git_directory, would_complete
from stockade.history.worker import disk
from stockade.history.worker.entries import State, is_folder
from stockade_policy.decision import deny
from stockade_policy.files import decide_path
from stockade_policy.paths import below, join, upwards, within


def git_worktree(repo: Repository, arguments: a.WorkTree) -> Reply | Effect:
    if arguments.action == "list":
        return Reply("\n".join(_describe(repo, each) for each in linked.work_trees(repo)))
    if not arguments.path:
        raise Failure(f"The action `{arguments.action}` needs a `path`.")
    top = _writable_top(repo, arguments.path)
    return _add(repo, top, arguments.branch) if arguments.action == "add" else _remove(repo, top)


def _describe(repo: Repository, work_tree: WorkTree) -> str:
    is_readable = not decide_path(repo.files, work_tree.top, "read", is_dir=True).denied
    place = one_line(work_tree.top) if is_readable else "(outside the allowed directories)"
    branch = one_line(work_tree.branch.removeprefix("refs/heads/"))
    return f"{place}  {work_tree.commit[:12]}  {f'[{branch}]' if branch else '(detached HEAD)'}"


def _writable_top(repo: Repository, asked: str) -> str:
    if not asked.isprintable():
        raise Failure("The path of a work tree cannot hold control characters.")
    named = absolute_path(repo, asked)
    top = os.path.realpath(named)
    for path in (named, top):
        require(decide_path(repo.files, path, "write", is_dir=True))
    return top


def _require_free(repo: Repository, top: str) -> None:
    """Refuse a folder that is in use, lies in a git directory, or leads to a hidden or protected path.

    The branch's files are written below it, and could otherwise take a guarded name.
    """
    if rule := repo.files.waypoint_at(top):
        raise Denied(deny(rule, f"a hidden or protected path lies in {top}", "Choose another folder."))
    for path in upwards(top):
        folder, name = os.path.split(path)
        if is_git_directory(path) or would_complete(folder, [name]):
            raise Denied(deny(GIT_DIRECTORY, f"{top} would lie in a git directory", "Choose another folder."))
    if exists(top) and (not os.path.isdir(top) or os.listdir(top)):
        raise Failure(f"{one_line(top)} exists, and is not an empty folder. Choose another `path`.")
    if top in linked.tops(repo).values():
        raise Failure(f"{one_line(top)} is still listed as a work tree. Use the action `remove` first.")


def _free_name(repo: Repository, top: str) -> str:
    base = re.sub(r"[^A-Za-z0-9_]+", "-", os.path.basename(top)).strip("-") or "tree"
    names = (f"{base}{number or ''}" for number in count())
    return next(name for name in names if not exists(linked.git_dir(repo, name)))


def _exempt(repo: Repository, inner: Repository, paths: Iterable[str], commit: str) -> set[str]:
    """Return the guarded paths of another work tree that need no question.

    Those are the files that are the team's, or that equal the current HEAD's and fall under the same rule here.
    """
    changed = guard.paths_differing_from_head(repo, commit)
    tracked = set(repo.run_fields("ls-tree", "-r", "-z", "--name-only", commit))

    def is_copy(path: str) -> bool:
        there = inner.decide(path, "write", is_dir=True)
        same_rule = there.denied and there.rule == repo.decide(path, "write", is_dir=True).rule
        return same_rule and path not in changed

    suspects = tracked.intersection(guard.possibly_guarded(inner, paths))
    return {".git", *filter(is_copy, suspects), *guard.team_versions(inner, commit, suspects, or_older=True)}


def _add(repo: Repository, top: str, branch: str) -> Effect:
    _require_free(repo, top)
    branch = branch or os.path.basename(top)
    ref = branch_ref(repo, branch)
    if ref in linked.branches_in_use(repo):
        raise Failure(f"'{one_line(branch)}' is checked out already. Name another `branch`.")
    is_new = not repo.has_ref(ref)
    tracked = remote_branch_commits(repo, branch) if is_new else []
    commit = tracked[0] if len(tracked) == 1 else repo.commit("HEAD" if is_new else ref)
    work_tree = WorkTree(_free_name(repo, top), top, ref, commit)
    files = with_twin(repo.files, repo.top, top)
    with linked.open_work_tree(repo, None, top, files) as inner:
        rows = (row.partition("\t") for row in repo.run_fields("ls-tree", "-r", "-z", commit))
        tree = {path: about.split()[2] for about, _, path in rows}
        secrets = stored_secrets.among(repo, (stored_secrets.Blob(*entry) for entry in tree.items()))
        # Other calls learn of a new work tree only a moment later, so secrets are not checked out at all.
        hidden = [path for path, blob in tree.items() if inner.hidden(path) or (path, blob) in secrets]
        paths = set(tree).difference(hidden)
        guard.check_filters(repo, paths, staging=False)
        other = OtherTree(work_tree.name, top, _exempt(repo, inner, paths, commit))
    repo.intent = Intent(f"a work tree of '{branch}'", [commit], other_tree=other)

    def effect() -> Reply:
        if is_new:
            repo.run("branch", "--no-track", "--end-of-options", branch, commit)
        place = repo.copy_prefix + top
        os.makedirs(place, exist_ok=True)
        linked.register(repo, work_tree)
        with open(join(place, ".git"), "xb") as pointer:
            pointer.write(os.fsencode(f"gitdir: {repo.real_path(linked.git_dir(repo, work_tree.name))}\n"))
        with linked.open_work_tree(repo, work_tree.name, top, files) as inner:
            inner.use_work_tree(place)
            inner.will_check_out = commit, paths
            linked.mark_skip_worktree(inner, hidden)
            # Before git 2.36, `--all` would also check out files marked skip-worktree.
            inner.run("checkout-index", "--index", "-z", "--stdin", stdin=nul_list(sorted(paths)))
        notice = f"Hidden files were not checked out there: {len(hidden)}." if hidden else ""
        if repo.is_sparse():  # a sparse checkout would need configuration, which is never written
            notice = lines_of(notice, "It is a full checkout. The user can run `git sparse-checkout set` there.")
        return Reply(
            f"Added the work tree {one_line(top)}, on {'the new' if is_new else 'the'} branch '{branch}'", notice
        )

    return effect


def _require_disposable(repo: Repository, name: str, top: str) -> None:
    """Refuse to remove a work tree with uncommitted work. As in git, ignored and deleted files do not count."""
    if exists(top):
        discovery.require_own_work_tree(repo.setup.guards.git, discovery.read_layout(top))
    with linked.open_work_tree(repo, name, top) as inner:
        if not exists(top):
            if staged := inner.run_fields("diff", "--cached", "--name-only", "-z", "--no-renames"):
                raise Failure(
                    f"Its folder has gone, but it has staged changes: {conflicts.list_visible(inner, staged)}. "
                    "If it was moved, the user can run `git worktree repair` there, and otherwise `git worktree prune`."
                )
        elif changed := [
            path for code, path in status_entries(inner, "-unormal", "--ignore-submodules=none") if code != " D"
        ]:
            raise Failure(
                f"It has uncommitted changes: {conflicts.list_visible(inner, changed)}. Commit or discard them first."
            )
        if kind := unfinished.under_way(inner):
            raise Failure(f"A {kind} is under way there. End it first.")
        flagged = [entry[2:] for entry in inner.run_fields("ls-files", "-z", "-v") if entry[0] != "H"]
        if present := [path for path in flagged if exists(join(top, path))]:
            raise Failure(f"Git is told to overlook edits to {conflicts.list_visible(inner, present)}, so it is kept.")


def _remove(repo: Repository, top: str) -> Effect:
    name = next((name for name, other in linked.tops(repo).items() if other == top), "")
    if not name:
        raise Failure(f"{one_line(top)} is not a linked work tree of this repository. The action `list` shows them.")
    if within(repo.top, top) or any(within(root, top) for root in repo.files.roots):
        raise Failure("That work tree holds `repo_path` or an allowed directory, so it is kept.")
    if exists(join(linked.git_dir(repo, name), "locked")) or exists(join(linked.git_dir(repo, name), "modules")):
        raise Failure("That work tree is locked or has submodules, so it is kept. The user can remove it.")
    found = dict(disk.walk(top)) if exists(top) else {}
    _require_disposable(repo, name, top)
    work_tree = linked.work_tree(repo, name, top)
    other = OtherTree(name, top, _exempt_on_removal(repo, name, top, found) if exists(top) else (), removes=True)
    repo.intent = Intent("removing the work tree", [work_tree.commit], other_tree=other)
    notice = "" if exists(top) else "Its folder had gone. If the user has moved it, `stockade undo` lists it again."

    def effect() -> Reply:
        linked.unregister(repo, name)  # its folder goes when the change lands
        return Reply(f"Removed the work tree {one_line(top)}. {_what_stays_notice(repo, work_tree)}", notice)

    return effect


def _what_stays_notice(repo: Repository, work_tree: WorkTree) -> str:
    if work_tree.branch:
        return "Its branch stays."
    sentence = f"It was detached at {work_tree.commit}."
    lost = repo.run_text("rev-list", "--count", work_tree.commit, "--not", "--branches", "--remotes", "--tags", "--")
    if lost != "0":
        sentence += f" Commits that are on no branch: {lost}. git_create_branch at that id keeps them."
    return sentence


def _exempt_on_removal(repo: Repository, name: str, top: str, found: dict[str, State]) -> set[str]:
    paths = {below(path, top) for path, state in found.items() if not is_folder(state)} - {".git"}
    if any(os.path.basename(path) == ".git" for path in found if path != join(top, ".git")):
        raise Failure("That work tree holds another repository, so it is kept.")
    with linked.open_work_tree(repo, name, top) as inner:
        return _exempt(repo, inner, paths, inner.commit("HEAD"))
