"""Fetch and push. The monitor has judged the URL and the branch; what depends on the remote's state is judged here."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from stockade.calls.text import lines_of, one_line
from stockade.calls.tool import Changed, Denied, Effect, Failure, Reply
from stockade.git import arguments as a
from stockade.git.details import Details, Update
from stockade.git.job import PASS_AGENT_ADVICE, RemoteTarget
from stockade.git.remotes.worker.objects import descends, hidden_paths, outgoing_objects
from stockade.git.worker import lfs_pointers
from stockade.git.worker.formats import all_listed
from stockade.git.worker.lfs_pointers import MAX_POINTER_BYTES, Pointer
from stockade.git.worker.repository import Repository
from stockade.git.worker.tools.history import commit_lines
from stockade.git.worker.tools.refs import branch_ref
from stockade.guards import git_config
from stockade_policy.decision import deny

_HINTS = {
    "could not read Username": "The remote wants a login. The user can set up a git credential helper, or token_env.",
    "Host key verification failed": "The user must check the host's key, by connecting once with ssh.",
    "returned error: 30": "Redirects are not followed. The user can give the remote its final URL.",
}
_ADD_KEY = "The user can add their key to the agent with ssh-add, or name one with ssh_key."
_NO_AGENT = f"Stockade was given no SSH agent. The user can {PASS_AGENT_ADVICE}, or name a key with ssh_key."
_PRUNE = "A fetch does not prune. If a branch that the remote has deleted is in the way, the user can run `{}`."
_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_FETCH = ("fetch", "--no-recurse-submodules", "--no-write-fetch-head", "--no-prune")
_MAX_EXCLUDED_COMMITS = 2000  # on one command line


@contextmanager
def _reaching(repo: Repository) -> Iterator[RemoteTarget]:
    """Point git at the remote's checked URL, and add advice to any failure."""
    remote = repo.job.remote
    assert remote
    repo.forced_settings += [(f"remote.{remote.name}.url", remote.url), ("core.commitGraph", "false")]
    try:
        yield remote
    except Failure as failure:
        hints = _HINTS | {"Permission denied (": _ADD_KEY if remote.has_agent else _NO_AGENT}
        hints["some local refs could not be updated"] = _PRUNE.format(f"git remote prune {remote.name}")
        hint = next((f"\n{hint}" for words, hint in hints.items() if words in str(failure)), "")
        raise Failure(f"{failure}{hint}") from None


def git_fetch(repo: Repository, arguments: a.Fetch) -> Effect:
    def effect() -> Reply:
        with _reaching(repo) as remote:
            configured = git_config.get_all(repo.config.settings, f"remote.{remote.name}.fetch")
            prefix = f"refs/remotes/{remote.name}/"
            # A refspec that writes elsewhere could move a local branch.
            refspecs = [spec for spec in configured if spec.partition(":")[2].startswith(prefix)]
            if not refspecs:
                refspecs = [f"+refs/heads/*:{prefix}*"]
            repo.run(*_FETCH, "--refmap=", "--end-of-options", remote.name, *refspecs)
            return Reply(f"Fetched {remote.name}\n{repo.stderr or 'Nothing is new.'}")

    return effect


def git_pull(repo: Repository, arguments: a.Fetch) -> Effect:
    """Do the first half of a pull: fetch, and download the LFS objects that the second half will check out."""
    fetch = git_fetch(repo, arguments)

    def effect() -> Reply:
        reply = fetch()
        assert repo.job.remote
        try:
            if "lfs" in repo.config.filters:
                _download_lfs(repo, repo.job.remote)
        except (Denied, Failure, OSError) as error:
            return replace(reply, notice=f"Some LFS files stay pointers, until the user runs `git lfs pull`. {error}")
        return reply

    return effect


def _download_lfs(repo: Repository, remote: RemoteTarget) -> None:
    branch = repo.pulled_from(remote.name, repo.branch())
    if not branch:
        return
    theirs = repo.find_commit(f"refs/remotes/{remote.name}/{branch}")
    if not theirs:
        return
    ours = repo.find_commit("HEAD") or repo.empty_tree()
    changed = dict(lfs_pointers.new_blobs(repo, "diff-tree", "-r", ours, theirs))
    if repo.config.promisors and changed:  # a partial clone may lack the pointers, which the checkout needs anyway
        _fetch_by_id(repo, remote, list(changed))
    if pointers := lfs_pointers.pointers_among(repo, changed):
        from stockade.git.remotes.worker import lfs_transfer

        lfs_transfer.download(repo, remote, pointers, theirs, f"refs/heads/{branch}")


def _fetch_by_id(repo: Repository, remote: RemoteTarget, ids: list[str]) -> None:
    if wanted := set(ids).difference(repo.present(ids)):
        words = ("-c", "fetch.negotiationAlgorithm=noop", *_FETCH, "--no-tags", "--refmap=", "--filter=blob:none")
        repo.run(*words, "--stdin", "--end-of-options", remote.name, stdin="\n".join(wanted).encode() + b"\n")


def fetch_objects(repo: Repository, ids: tuple[str, ...]) -> Reply:
    """Fetch objects by id, as git does when a partial clone lacks them. No ref moves."""
    if not all(map(_ID.fullmatch, ids)):
        raise Failure("Objects are fetched only by their ids.")
    with _reaching(repo) as remote:
        _fetch_by_id(repo, remote, list(ids))
    return Reply()


def _branch_to_push(repo: Repository, arguments: a.Push) -> tuple[str, str]:
    """Return the ref and the commit of the branch to push."""
    ref = branch_ref(repo, arguments.branch)
    if not repo.has_ref(ref):
        raise Failure(f"There is no local branch '{arguments.branch}'. git_branch lists them.")
    commit = repo.commit(ref)
    if repo.job.checked_commit not in ("", commit):
        raise Failure(f"'{arguments.branch}' moved while the pre-push hook ran, so nothing was pushed. Push again.")
    return ref, commit


def _remote_refs(repo: Repository, remote: RemoteTarget) -> tuple[dict[str, str], list[str]]:
    """Return the remote's refs with their commits, and the names of the refs that are symbolic."""
    rows = [row.split("\t") for row in repo.run_text("ls-remote", "--symref", remote.name).splitlines()]
    refs = {name: value for value, name in rows if not value.startswith("ref:")}
    aliases = [name for value, name in rows if value.startswith("ref:")]
    return refs, aliases


def check_push(repo: Repository, arguments: a.Push) -> Reply:
    """Judge a push before its pre-push hook runs, and report what the push would do."""
    ref, commit = _branch_to_push(repo, arguments)
    with _reaching(repo) as remote:
        refs, aliases = _remote_refs(repo, remote)
        if refs.get(ref) != commit or ref in aliases:
            judge_push(repo, remote, arguments, commit, refs, aliases)
    return Reply(data=Details(update=Update(ref, commit, refs.get(ref, "0" * len(commit)))).packed())


def git_push(repo: Repository, arguments: a.Push) -> Effect:
    ref, commit = _branch_to_push(repo, arguments)

    def effect() -> Reply:
        with _reaching(repo) as remote:
            refs, aliases = _remote_refs(repo, remote)
            if refs.get(ref) == commit and ref not in aliases:
                return Reply(f"'{arguments.branch}' is already up to date on {remote.name}")
            lease, pointers = judge_push(repo, remote, arguments, commit, refs, aliases)
            uploaded = ""
            if pointers:  # first, so that the remote never holds a pointer without its object
                from stockade.git.remotes.worker import lfs_transfer

                uploaded = f"LFS objects uploaded: {lfs_transfer.upload(repo, remote, pointers, commit, ref)}."
            words = ("push", "--porcelain", "--no-follow-tags", "--recurse-submodules=no", "--no-verify", "--no-signed")
            output = repo.run_text(*words, *remote.options, *lease, remote.name, f"{commit}:{ref}", codes=(0, 1))
            if repo.exit_status:
                why = " ".join(row.split("\t")[-1] for row in output.splitlines() if row.startswith("!"))
                raise Failure(f"The push failed: {one_line(why)}\n{repo.stderr}")
            remote_messages = "\n".join(line for line in repo.stderr.splitlines() if line.startswith("remote:"))
            pushed = f"Pushed '{arguments.branch}' to {remote.name} ({commit})"
            return Reply(pushed, lines_of(uploaded, remote_messages), changed=Changed(commits=(commit,)))

    return effect


def judge_push(
    repo: Repository, remote: RemoteTarget, arguments: a.Push, commit: str, refs: dict[str, str], aliases: list[str]
) -> tuple[list[str], list[Pointer]]:
    """Refuse the push, ask the person, or return its extra options and LFS objects. `refs` are the remote's."""
    branch = arguments.branch
    ref = f"refs/heads/{branch}"
    if ref in aliases:
        raise Denied(deny(remote.rule, f"on the remote, '{branch}' is another name for another branch"))
    old = refs.get(ref, "")
    drops_commits = bool(old) and not (repo.find_commit(old) and descends(repo, commit, old))
    if drops_commits and not (remote.may_force and arguments.force):
        how = (
            "With force: true, the person is asked."
            if remote.may_force
            else "Only a rule with `force: confirm` allows it."
        )
        reason = f"the push would drop commits from '{branch}' on the remote"
        raise Denied(deny(f"{remote.rule}.force", reason, f"Use git_fetch and git_merge, or push a new branch. {how}"))
    known = list(refs.values())
    if remote.tracked:  # the remote may have moved on to commits that are not here
        known += repo.run_text("for-each-ref", "--format=%(objectname)", f"refs/remotes/{remote.name}/").split()
    outgoing = outgoing_objects(repo, commit, known)
    hidden = hidden_paths(repo, outgoing)
    small = {sent.id: sent.path for sent in outgoing if sent.kind == "blob" and sent.size <= MAX_POINTER_BYTES}
    if pointers := lfs_pointers.pointers_among(repo, small):
        owners = lfs_pointers.hidden_objects(repo)
        hidden |= {owners[pointer.oid] for pointer in pointers if pointer.oid in owners}
    warning = f"\nIt sends hidden files that the remote lacks: {all_listed(hidden)}" if hidden else ""
    where = f"'{branch}' to {remote.name} ({remote.url})"
    if drops_commits:
        if not repo.find_commit(old):  # to show what would be lost, without moving a ref
            repo.run(*_FETCH, "--no-tags", "--refmap=", remote.name, ref)
        lost = commit_lines(repo, f"{commit}..{repo.commit(old)}")
        question = (
            f"Force-push {where}?{warning}\nIt moves from {old} to {commit}.\nThese commits would be lost:\n{lost}"
        )
        repo.require_confirmation(f"{remote.rule}.force", question)
        return [f"--force-with-lease={ref}:{old}"], pointers
    rule = repo.decide(min(hidden)).rule if hidden else repo.job.approval.wanted
    if rule:
        excluded = (f"^{other}" for other in known[:_MAX_EXCLUDED_COMMITS])
        sent = commit_lines(repo, "--ignore-missing", commit, *excluded)
        repo.require_confirmation(rule, f"Push {where}, at {commit}?{warning}\nThe commits that are new there:\n{sent}")
    return [], pointers
