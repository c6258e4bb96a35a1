"""Fetch and push. The front has judged the URL and the branch; what depends on the remote's state is judged here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from stockade.calls.text import one_line
from stockade.calls.tool import Denied, Effect, Failure, Reply
from stockade.git import arguments as a
from stockade.git.job import RemoteTarget
from stockade.git.worker.history import commit_lines
from stockade.git.worker.repository import Repository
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
    link = repo.job.link
    assert link
    repo.forced += [(f"remote.{link.name}.url", link.url), ("core.commitGraph", "false")]
    try:
        yield link
    except Failure as failure:
        hint = next((f"\n{hint}" for words, hint in _HINTS.items() if words in str(failure)), "")
        raise Failure(f"{failure}{hint}") from None


def git_fetch(repo: Repository, arguments: a.Fetch) -> Effect:
    def effect() -> Reply:
        with _reaching(repo) as link:
            own = [value for key, value in repo.job.config.settings if key == f"remote.{link.name}.fetch"]
            home = f"refs/remotes/{link.name}/"
            refspecs = [spec for spec in own if spec.partition(":")[2].startswith(home)] or [f"+refs/heads/*:{home}*"]
            repo.run(*_FETCH, "--refmap=", "--end-of-options", link.name, *refspecs)
            return Reply(f"Fetched {link.name}\n{repo.said or 'Nothing is new.'}")

    return effect


def git_push(repo: Repository, arguments: a.Push) -> Effect:
    ref = branch_ref(repo, arguments.branch)
    if not repo.has_ref(ref):
        raise Failure(f"There is no local branch '{arguments.branch}'. git_branch lists them.")
    commit = repo.commit(ref)

    def effect() -> Reply:
        with _reaching(repo) as link:
            rows = [row.split("\t") for row in repo.line("ls-remote", "--symref", link.name).splitlines()]
            if repo.checked and any(name == ref and value.startswith("ref:") for value, name in rows):
                raise Denied(deny(link.rule, f"on the remote, '{arguments.branch}' is another name for another branch"))
            remote = {name: value for value, name in rows if not value.startswith("ref:")}
            if remote.get(ref) == commit:
                return Reply(f"'{arguments.branch}' is already up to date on {link.name}")
            lease = _judge(repo, link, arguments, commit, remote) if repo.checked else ["--force"] * arguments.force
            words = ("push", "--porcelain", "--no-follow-tags", "--recurse-submodules=no", "--no-verify", "--no-signed")
            said = repo.line(*words, *link.options, *lease, link.name, f"{commit}:{ref}", codes=(0, 1))
            if repo.code:
                why = " ".join(row.split("\t")[-1] for row in said.splitlines() if row.startswith("!"))
                raise Failure(f"The push failed: {one_line(why)}\n{repo.said}")
            told = "\n".join(line for line in repo.said.splitlines() if line.startswith("remote:"))
            return Reply(f"Pushed '{arguments.branch}' to {link.name} ({commit})", told)

    return effect


def _judge(repo: Repository, link: RemoteTarget, arguments: a.Push, commit: str, remote: dict[str, str]) -> list[str]:
    """Refuse, ask the person, or return the options that the push needs."""
    os.environ["SSL_CERT_DIR"] = "/"  # pygit2 will not load without one, though it makes no connection here
    from stockade.git.worker.objects import Objects  # pygit2 takes longer to import than most calls take

    branch, ref = arguments.branch, f"refs/heads/{arguments.branch}"
    old, objects = remote.get(ref), Objects(repo)
    drops = old is not None and not (repo.find_commit(old) and objects.descends(commit, old))
    if drops and not (link.may_force and arguments.force):
        instead = "Use git_fetch and git_merge, or push a new branch. " + (
            "With force: true, the person is asked."
            if link.may_force
            else "Only a rule with `force: confirm` allows it."
        )
        raise Denied(deny(f"{link.rule}.force", f"the push would drop commits from '{branch}' on the remote", instead))
    if pointer := objects.new_lfs_pointer(commit, remote.values()):
        reason = f"the push holds a new LFS pointer ({pointer}), and LFS objects cannot be uploaded from the sandbox"
        raise Denied(deny("git.lfs", reason, "The user can push this branch with their own git."))
    where = f"'{branch}' to {link.name} ({link.url})"
    if drops and old:
        if not repo.find_commit(old):  # to show what would be lost, without moving a ref
            repo.run(*_FETCH, "--no-tags", "--refmap=", link.name, ref)
        lost = commit_lines(repo, f"{commit}..{repo.commit(old)}")
        question = f"Force-push {where}?\nIt moves from {old} to {commit}.\nThese commits would be lost:\n{lost}"
        repo.confirmed(f"{link.rule}.force", question)
        return [f"--force-with-lease={ref}:{old}"]
    if wanted := repo.job.approval.wanted:
        sent = commit_lines(repo, "--ignore-missing", commit, *(f"^{known}" for known in list(remote.values())[:2000]))
        repo.confirmed(wanted, f"Push {where}, at {commit}?\nThe commits that are new there:\n{sent}")
    return []
