"""Fetch and push. The monitor has judged the URL and the branch; what depends on the remote's state is judged here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from stockade.calls.text import one_line
from stockade.calls.tool import Changed, Denied, Effect, Failure, Reply
from stockade.git import arguments as a
from stockade.git.job import RemoteTarget
from stockade.git.worker.history import commit_lines
from stockade.git.worker.repository import Repository, listed
from stockade.git.worker.staging import branch_ref
from stockade_policy.decision import deny

_HINTS = {
    "could not read Username": "The remote wants a login. The user can set up a git credential helper, or token_env.",
    "Host key verification failed": "The user must check the host's key, by connecting once with ssh.",
    "Permission denied (": "The user can add their key to the agent with ssh-add, or name one with ssh_key.",
    "returned error: 30": "Redirects are not followed. The user can give the remote its final URL.",
}
_FETCH = ("fetch", "--no-recurse-submodules", "--no-write-fetch-head", "--no-prune")


@contextmanager
def _reaching(repo: Repository) -> Iterator[RemoteTarget]:
    remote = repo.job.remote
    assert remote
    repo.forced += [(f"remote.{remote.name}.url", remote.url), ("core.commitGraph", "false")]
    try:
        yield remote
    except Failure as failure:
        hint = next((f"\n{hint}" for words, hint in _HINTS.items() if words in str(failure)), "")
        raise Failure(f"{failure}{hint}") from None


def git_fetch(repo: Repository, arguments: a.Fetch) -> Effect:
    def effect() -> Reply:
        with _reaching(repo) as remote:
            own = [value for key, value in repo.config.settings if key == f"remote.{remote.name}.fetch"]
            home = f"refs/remotes/{remote.name}/"
            refspecs = [spec for spec in own if spec.partition(":")[2].startswith(home)] or [f"+refs/heads/*:{home}*"]
            repo.run(*_FETCH, "--refmap=", "--end-of-options", remote.name, *refspecs)
            return Reply(f"Fetched {remote.name}\n{repo.said or 'Nothing is new.'}")

    return effect


def git_push(repo: Repository, arguments: a.Push) -> Effect:
    ref = branch_ref(repo, arguments.branch)
    if not repo.has_ref(ref):
        raise Failure(f"There is no local branch '{arguments.branch}'. git_branch lists them.")
    commit = repo.commit(ref)

    def effect() -> Reply:
        with _reaching(repo) as remote:
            rows = [row.split("\t") for row in repo.line("ls-remote", "--symref", remote.name).splitlines()]
            refs = {name: value for value, name in rows if not value.startswith("ref:")}
            aliases = [name for value, name in rows if value.startswith("ref:")]
            if refs.get(ref) == commit and ref not in aliases:
                return Reply(f"'{arguments.branch}' is already up to date on {remote.name}")
            lease = judge_push(repo, remote, arguments, commit, refs, aliases)
            words = ("push", "--porcelain", "--no-follow-tags", "--recurse-submodules=no", "--no-verify", "--no-signed")
            said = repo.line(*words, *remote.options, *lease, remote.name, f"{commit}:{ref}", codes=(0, 1))
            if repo.code:
                why = " ".join(row.split("\t")[-1] for row in said.splitlines() if row.startswith("!"))
                raise Failure(f"The push failed: {one_line(why)}\n{repo.said}")
            told = "\n".join(line for line in repo.said.splitlines() if line.startswith("remote:"))
            return Reply(
                f"Pushed '{arguments.branch}' to {remote.name} ({commit})", told, changed=Changed(commits=(commit,))
            )

    return effect


def judge_push(
    repo: Repository, remote: RemoteTarget, arguments: a.Push, commit: str, refs: dict[str, str], aliases: list[str]
) -> list[str]:
    """Refuse, ask the person, or return the options that the push needs. `refs` are the remote's."""
    os.environ["SSL_CERT_DIR"] = "/"  # pygit2 will not load without one, though it makes no connection here
    from stockade.git.worker.objects import Objects  # pygit2 takes longer to import than most calls take

    branch = arguments.branch
    ref = f"refs/heads/{branch}"
    if ref in aliases:
        raise Denied(deny(remote.rule, f"on the remote, '{branch}' is another name for another branch"))
    objects = Objects(repo)
    old = refs.get(ref, "")
    drops = bool(old) and not (repo.find_commit(old) and objects.descends(commit, old))
    if drops and not (remote.may_force and arguments.force):
        how = (
            "With force: true, the person is asked."
            if remote.may_force
            else "Only a rule with `force: confirm` allows it."
        )
        reason = f"the push would drop commits from '{branch}' on the remote"
        raise Denied(deny(f"{remote.rule}.force", reason, f"Use git_fetch and git_merge, or push a new branch. {how}"))
    known = list(refs.values())
    if remote.tracked:  # the remote may have moved on to commits that are not here
        known += repo.line("for-each-ref", "--format=%(objectname)", f"refs/remotes/{remote.name}/").split()
    outgoing = objects.outgoing(commit, known)
    if pointer := objects.lfs_pointer(outgoing):
        reason = f"the push holds a new LFS pointer ({pointer}), and LFS objects cannot be uploaded from the sandbox"
        raise Denied(deny("git.lfs", reason, "The user can push this branch with their own git."))
    hidden = objects.hidden_paths(outgoing)
    warning = f"\nIt sends hidden files that the remote lacks: {listed(hidden)}" if hidden else ""
    where = f"'{branch}' to {remote.name} ({remote.url})"
    if drops:
        if not repo.find_commit(old):  # to show what would be lost, without moving a ref
            repo.run(*_FETCH, "--no-tags", "--refmap=", remote.name, ref)
        lost = commit_lines(repo, f"{commit}..{repo.commit(old)}")
        question = (
            f"Force-push {where}?{warning}\nIt moves from {old} to {commit}.\nThese commits would be lost:\n{lost}"
        )
        repo.confirmed(f"{remote.rule}.force", question)
        return [f"--force-with-lease={ref}:{old}"]
    if rule := repo.decide(min(hidden)).rule if hidden else repo.job.approval.wanted:
        sent = commit_lines(repo, "--ignore-missing", commit, *(f"^{other}" for other in known[:2000]))
        repo.confirmed(rule, f"Push {where}, at {commit}?{warning}\nThe commits that are new there:\n{sent}")
    return []
