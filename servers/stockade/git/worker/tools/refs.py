"""The tools that make and delete branches and tags."""

import re

from stockade.calls.text import lines_of, one_line
from stockade.calls.tool import Denied, Effect, Failure, Reply
from stockade.git import arguments as a
from stockade.git.worker import published
from stockade.git.worker.intent import Intent
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import linked
from stockade.git.worker.tools.replies import bounded
from stockade.guards import git_config
from stockade_policy.decision import deny

# Names that git would read as an option, a refspec, another ref or an id.
_AMBIGUOUS_NAME = re.compile(r"[-+].*|(refs|heads|tags|remotes)/.*|@|[A-Z_]*HEAD|stash|[0-9a-fA-F]{40,}")


def git_create_branch(repo: Repository, arguments: a.CreateBranch) -> Effect:
    name = arguments.branch_name
    base = arguments.base_branch or repo.branch() or "HEAD"
    branch_ref(repo, name)  # raises if the name is not allowed
    commit = repo.commit(arguments.base_branch or "HEAD")
    repo.intent = Intent(f"a branch at '{base}'", [commit])

    def effect() -> Reply:
        repo.run("branch", "--no-track", "--end-of-options", name, commit)
        return Reply(f"Created branch '{name}' from '{one_line(base)}'")

    return effect


def git_delete_branch(repo: Repository, arguments: a.OneBranch) -> Effect:
    name = arguments.branch_name
    ref = branch_ref(repo, name)
    if rule := published.protecting_rule(repo, name):
        raise Denied(deny(rule, f"'{name}' is a protected branch", "The user can delete it with their own git."))
    if not repo.has_ref(ref):
        raise Failure(f"There is no local branch '{one_line(name)}'. git_branch lists them.")
    if ref in linked.branches_in_use(repo):
        why = "is checked out, or a rebase or bisection needs it, here or in another work tree"
        raise Failure(f"'{one_line(name)}' {why}. Use git_checkout first.")
    commit = repo.commit(ref)
    repo.intent = Intent(loses_reflog=ref)

    def effect() -> Reply:
        repo.run("update-ref", "--no-deref", "-d", ref)
        lost = repo.run_text("rev-list", "--count", commit, "--not", "--branches", "--remotes", "--tags", "--")
        notes = []
        if lost != "0":
            notes.append(
                f"Commits that were on no other branch: {lost}. git_create_branch at that id brings them back."
            )
        if git_config.get_all(repo.config.settings, f"branch.{name}.merge"):
            notes.append("Its upstream stays in the configuration, so a new branch of this name would pull from there.")
        return Reply(f"Deleted branch '{one_line(name)}' (was {commit})", lines_of(*notes))

    return effect


def git_tag(repo: Repository, arguments: a.Tag) -> Reply | Effect:
    name = arguments.name
    if arguments.action == "list":
        output, cut = repo.run_bounded("tag", "--list", "--sort=-version:refname", "--end-of-options", name or "*")
        return bounded(repo, output or "There are no such tags.", cut, "Narrow the list with a glob as `name`.")
    repo.run("check-ref-format", f"refs/tags/{name}", codes=(0, 1))
    if repo.exit_status or _AMBIGUOUS_NAME.fullmatch(name):
        raise Failure(f"'{one_line(name)}' is not a valid tag name. Give a plain `name`, such as v1.2.0.")
    return _create_tag(repo, arguments) if arguments.action == "create" else _delete_tag(repo, name)


def _require_no_shadow(repo: Repository, name: str) -> None:
    """Refuse a tag that would shadow a branch or a commit. Git prefers the tag, in the user's own commands too."""
    if repo.has_ref(f"refs/tags/{name}"):
        raise Failure(f"The tag '{one_line(name)}' exists already.")
    first, _, rest = name.partition("/")
    is_remote = repo.has_remote(first)
    if is_remote or repo.find_commit(name) or any(published.protecting_rule(repo, each) for each in (name, rest)):
        reason = f"a tag '{name}' would stand in for a branch or a commit of that name"
        raise Denied(deny("git.tags", reason, "Choose another name, such as v1.2.0."))


def _create_tag(repo: Repository, arguments: a.Tag) -> Effect:
    name = arguments.name
    _require_no_shadow(repo, name)
    commit = repo.commit(arguments.revision or "HEAD")
    repo.intent = Intent(f"a tag at '{arguments.revision or 'HEAD'}'", [commit])
    # A message implies --annotate. Passing that option explicitly would override tag.forceSignAnnotated.
    options = ["--cleanup=whitespace", "--file=-"] if arguments.message else ["--no-sign"]

    def effect() -> Reply:
        repo.run("tag", *options, "--end-of-options", name, commit, stdin=arguments.message.encode())
        return Reply(f"Created tag '{one_line(name)}' at {commit}")

    return effect


def _delete_tag(repo: Repository, name: str) -> Effect:
    ref = f"refs/tags/{name}"
    if not repo.has_ref(ref):
        raise Failure(f"There is no tag '{one_line(name)}'. The action `list` shows what there is.")
    commit = repo.find_commit(ref)
    repo.intent = Intent(loses_reflog=ref)

    def effect() -> Reply:
        repo.run("update-ref", "--no-deref", "-d", ref)
        return Reply(f"Deleted tag '{one_line(name)}'" + (f" (was {commit})" if commit else ""))

    return effect


def branch_ref(repo: Repository, name: str) -> str:
    """Return the ref for a branch's name. Raises if the name is invalid, or would shadow a remote's branch."""
    repo.run("check-ref-format", f"refs/heads/{name}", codes=(0, 1))
    if repo.exit_status or name.startswith(("-", "+", "refs/", "heads/")) or name in ("HEAD", "@"):
        raise Failure(f"'{one_line(name)}' is not a valid branch name. Give a plain one, such as agent/fix-tax.")
    if _names_a_remote_branch(repo, name) and not repo.has_ref(f"refs/heads/{name}"):
        reason = f"a local branch '{name}' would stand in for the remote's branch of that name"
        raise Denied(deny("git.branches", reason, "Give a name without the remote's, such as agent/fix-tax."))
    return f"refs/heads/{name}"


def _names_a_remote_branch(repo: Repository, name: str) -> bool:
    remote, _, branch = name.partition("/")
    if not repo.has_remote(remote):
        return False
    return bool(published.protecting_rule(repo, branch)) or repo.has_ref(f"refs/remotes/{name}")
