"""The tools that change the work tree. Each first puts the paths that it would change to the guard."""

from stockade.calls.text import one_line
from stockade.calls.tool import Effect, Failure, Reply
from stockade.git import arguments as a
from stockade.git.worker import disk, submodules
from stockade.git.worker.guard import check_changes, check_filters, differences, merge_changes
from stockade.git.worker.repository import Repository, listed, literal, nul_list
from stockade.git.worker.staging import require_signing
from stockade.git.worker.status import bounded, entries


def _from_head(repo: Repository, commit: str) -> set[str]:
    return set(differences(repo, repo.find_commit("HEAD") or repo.empty_tree(), commit, "--"))


def git_checkout(repo: Repository, arguments: a.Checkout) -> Effect:
    name = arguments.branch_name
    if name == "HEAD":
        name = repo.branch() or name
    if not name.startswith("-") and repo.has_ref(f"refs/heads/{name}"):
        commit = repo.commit(f"refs/heads/{name}")
        how = ["--no-guess", "--end-of-options", name]
    elif not repo.find_commit(name) and len(tracked := _on_remotes(repo, name)) == 1:
        commit = tracked[0]
        how = ["--no-track", f"--create={name}", commit]
    else:
        commit = repo.commit(name)
        how = ["--detach", commit]
    check_changes(repo, f"a checkout of '{name}'", _from_head(repo, commit), [commit])

    def effect() -> Reply:
        repo.run("switch", "-q", *how)
        return Reply(
            f"HEAD is now detached at {commit[:7]}" if how[0] == "--detach" else f"Switched to branch '{name}'"
        )

    return effect


def _on_remotes(repo: Repository, name: str) -> list[str]:
    rows = (row.split() for row in repo.line("for-each-ref", "refs/remotes").splitlines())
    return [commit for commit, _, ref in rows if ref.split("/", 3)[3:] == [name]]


def _conflicts(repo: Repository, advice: str) -> Reply:
    """They stay, for the model to resolve. After any other failure, what git has done is taken back."""
    said = repo.said
    unmerged = {path for letters, path in entries(repo, "-uno") if "U" in letters or letters in ("AA", "DD")}
    if not unmerged:
        raise Failure(said)
    shown = listed(path for path in unmerged if not repo.hidden(path)) or "hidden files"
    return Reply(f"There are conflicts in: {shown}. {advice}", failed=True)


def _merge(repo: Repository, name: str, message: str, *, ff_only: bool) -> Reply | Effect:
    theirs = repo.commit(name)
    ours = repo.find_commit("HEAD")
    name = one_line(name.removeprefix("refs/remotes/"))
    bases = repo.line("merge-base", "--all", ours, theirs, codes=(0, 1)).split() if ours else []
    if theirs in bases:
        return Reply("Already up to date.")
    forward = not ours or ours in bases
    if not forward and ff_only:
        raise Failure(f"The branch and '{name}' have diverged, so nothing was changed. Use git_merge without ff_only.")
    if not forward or (not ff_only and dict(repo.config.settings).get("merge.ff") == "false"):
        require_signing(repo)
    paths = _from_head(repo, theirs) if forward else merge_changes(repo, bases, theirs)
    check_changes(repo, f"a merge of '{name}'", paths, [theirs, ours])
    if not forward:  # after a merge that cannot start, git resets the work tree and puts back what it knows of
        disk.require_nothing_lost(repo, differences(repo, "--diff-filter=DT"), [""])

    def effect() -> Reply:
        title = message or f"Merge branch '{name}'"
        words = ["merge", "-q", "--no-stat", "--no-edit", f"--message={title}"]
        if ff_only:
            words.append("--ff-only")
        with disk.keeping_overlooked_edits(repo):
            repo.run(*words, theirs, codes=(0, 1))
            if repo.code:
                return _conflicts(repo, "Edit them, then use git_add and git_commit.")
        now = repo.commit("HEAD")
        return Reply(f"Fast-forwarded to '{name}' ({now})" if now == theirs else f"Merged '{name}' with hash {now}")

    return effect


def git_merge(repo: Repository, arguments: a.Merge) -> Reply | Effect:
    return _merge(repo, arguments.branch, arguments.message, ff_only=arguments.ff_only)


def fast_forward(repo: Repository, arguments: a.Fetch) -> Reply | Effect:
    """The second half of a pull."""
    assert repo.job.remote
    remote = repo.job.remote.name
    branch = repo.branch()
    settings = dict(repo.config.settings)
    if not branch:
        raise Failure(f"Fetched {remote}, but HEAD is detached, so there is no branch to move. Use git_checkout.")
    if settings.get(f"branch.{branch}.remote") == remote:
        branch = settings.get(f"branch.{branch}.merge", branch).removeprefix("refs/heads/")
    if not repo.has_ref(ref := f"refs/remotes/{remote}/{branch}"):
        raise Failure(f"Fetched {remote}, but it has no branch '{branch}' to pull.")
    return _merge(repo, ref, "", ff_only=True)


def git_stash(repo: Repository, arguments: a.Stash) -> Reply | Effect:
    if arguments.action == "list":
        said, cut = repo.head("stash", "list")
        return bounded(repo, said or "There are no stashes.", cut, "These are the latest.")
    return _stash_away(repo, arguments.message) if arguments.action == "push" else _unstash(repo, arguments)


def _stash_away(repo: Repository, message: str) -> Effect:
    paths = [path for _, path in entries(repo, "-uno", "--ignore-submodules=all")]
    if not paths:
        raise Failure("No tracked file has changed, so nothing was stashed. To stash a new file, git_add it first.")
    check_filters(repo, paths, staging=True)
    check_changes(repo, "stashing the changes", paths, [repo.commit("HEAD")])

    def effect() -> Reply:
        options = [f"--message={message}"] if message else []
        with disk.keeping_overlooked_edits(repo):
            return Reply(repo.line("stash", "push", *options))

    return effect


def _unstash(repo: Repository, arguments: a.Stash) -> Effect:
    name = f"stash@{{{arguments.index}}}"
    if not (stash := repo.find_commit(name)):
        raise Failure(f"There is no {name}. The action `list` shows what there is.")
    paths = merge_changes(repo, [f"{stash}^1"], stash)
    if untracked := repo.find_commit(f"{stash}^3"):
        paths.update(repo.names("ls-tree", "-r", "-z", "--name-only", untracked))
    check_changes(repo, f"applying {name}", paths, [stash, untracked])

    def effect() -> Reply:
        repo.run("stash", "apply", "-q", stash, codes=(0, 1))
        if repo.code:
            return _conflicts(repo, "Edit them, then use git_add. The stash is kept.")
        if arguments.action == "pop" and repo.find_commit(name) == stash:
            repo.run("stash", "drop", "-q", name)
            return Reply(f"Applied and dropped {name} ({stash})")
        return Reply(f"Applied {name}")

    return effect


def git_restore(repo: Repository, arguments: a.Restore) -> Reply | Effect:
    named = [repo.relative(path) for path in arguments.paths]
    if "" in named and not arguments.staged:
        raise Failure(
            "Name the files or folders to restore, not the whole repository. git_stash sets everything aside."
        )
    submodules.disable_filters(repo)
    source = repo.commit(arguments.source or "HEAD") if arguments.source or arguments.staged else ""
    sides = ["--cached"] if arguments.staged else []
    if source:
        sides.append(source)
    paths = differences(repo, *sides, "--", *literal(named))
    if not paths:
        return Reply("Nothing was restored: no tracked file there differs from the source.")
    check_changes(repo, "restoring files", paths, [source], on_disk=not arguments.staged)

    def effect() -> Reply:
        _restore(repo, paths, source, staged=arguments.staged)
        return Reply(f"Restored {listed(path for path in paths if not repo.hidden(path)) or 'hidden files'}")

    return effect


def _restore(repo: Repository, paths: dict[str, str], source: str, *, staged: bool) -> None:
    """Exactly the paths that were judged. `git restore` takes a time that grows with the square of their number."""
    if staged:
        nothing = "0" * len(source)
        in_source = (entry.partition("\t") for entry in repo.names("ls-tree", "-r", "-z", source))
        records = [f"0 {nothing}\t{path}" for path in paths]
        records += [f"{about}\t{path}" for about, _, path in in_source if path in paths]
        repo.run("update-index", "--replace", "-z", "--index-info", stdin=nul_list(records))
        return
    if not source:
        if unmerged := [path for path in repo.names("diff", "--name-only", "-z", "--diff-filter=U") if path in paths]:
            raise Failure(f"These have conflicts: {listed(unmerged)}. Name a `source`, such as HEAD.")
        repo.run("checkout-index", "--force", "--index", "-z", "--stdin", stdin=nul_list(paths))
        return
    for path in sorted((path for path, how in paths.items() if how == "A"), reverse=True):  # the source lacks these
        disk.remove_with_empty_folders(repo, path)
    with repo.scratch_index():
        repo.run("read-tree", "--reset", source)
        present = [path for path, how in paths.items() if how != "A"]
        repo.run("checkout-index", "--force", "-z", "--stdin", stdin=nul_list(present))
