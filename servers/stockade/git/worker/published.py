"""What the remotes' protected branches hold, as this repository last saw them."""

from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec.structs import replace

from stockade.calls.text import one_line
from stockade.calls.tool import Denied
from stockade.git.worker.formats import literal
from stockade.git.worker.lfs_pointers import new_blobs
from stockade.git.worker.repository import Repository
from stockade.guards import git_config
from stockade_policy.decision import deny, first_match
from stockade_policy.paths import join

_REMOTES = "refs/remotes/"


class ProtectedBranch(NamedTuple):
    remote: str
    branch: str
    commit: str
    rule: str


def protecting_rule(repo: Repository, branch: str) -> str:
    glob = first_match((name.lower() for name in repo.setup.protected_branches), branch.lower())
    return f"git.protected_branches[{glob}]" if glob else ""


def _refspecs(repo: Repository) -> Iterator[tuple[str, str, str]]:
    """Yield the remote, the source and the destination of each fetch refspec."""
    for remote, refspec in git_config.by_subsection(repo.config.settings, "remote", "fetch"):
        source, _, destination = refspec.removeprefix("+").partition(":")
        yield remote, source, destination


def _protected_branches(repo: Repository) -> Iterator[ProtectedBranch]:
    """Yield the remote-tracking branches that are protected."""
    longest_first = sorted({remote for remote, _, _ in _refspecs(repo)}, key=len, reverse=True)
    for row in repo.run_text("for-each-ref", "--format=%(objectname) %(refname)", _REMOTES).split("\n"):
        commit, _, name = row.partition(f" {_REMOTES}")
        remote = next((each for each in longest_first if name.startswith(f"{each}/")), name.partition("/")[0])
        branch = name[len(remote) + 1 :]
        if branch and (rule := protecting_rule(repo, branch)):
            yield ProtectedBranch(remote, branch, commit, rule)


def require_unpublished(repo: Repository, *span: str) -> None:
    """Refuse to rewrite or drop the commits of `span` if a remote's protected branch has any of them."""
    count = repo.run_text("rev-list", "--count", *span, "--")
    if count == "0":
        return
    for each in _protected_branches(repo):
        if repo.run_text("rev-list", "--count", *span, f"^{each.commit}", "--") != count:
            reason = f"this would rewrite or drop commits that {one_line(f'{each.remote}/{each.branch}')} has"
            instead = "Add a new commit, use git_revert, or start a branch elsewhere with git_create_branch."
            raise Denied(deny(each.rule, reason, instead))


def _is_only_fetched_by_name(repo: Repository, published: ProtectedBranch) -> bool:
    """Return whether only the remote's branch of the same name can be fetched into this remote-tracking branch.

    Another refspec could store a different branch there, such as one that the model has pushed.
    """
    prefix = f"{_REMOTES}{published.remote}/"
    for remote, source, destination in _refspecs(repo):
        is_by_name = remote == published.remote and destination == prefix + source.removeprefix("refs/heads/")
        if fnmatchcase(prefix + published.branch, destination) and not is_by_name:
            return False
    return "/" not in published.remote


def _differing(repo: Repository, one: str, other: str) -> set[str]:
    return set(repo.run_fields("diff-tree", "-r", "-z", "--name-only", "--no-renames", one, other))


def _team_branches(repo: Repository) -> list[ProtectedBranch]:
    trusted = repo.job.trusted_remotes
    if not trusted:
        return []
    return [
        each for each in _protected_branches(repo) if each.remote in trusted and _is_only_fetched_by_name(repo, each)
    ]


def unknown_to_team(repo: Repository, versions: Mapping[str, str]) -> set[str]:
    """Return the paths whose version (a mode and an id) the team's branches never had, so it is the person's own."""
    unseen = {path: version.partition(" ")[2] for path, version in versions.items()}
    tips = [each.commit for each in _team_branches(repo)] if unseen else []
    if tips:
        options = ("--root", "--diff-merges=first-parent", "--format=")
        for blob, path in new_blobs(repo, "log", *options, *tips, "--", *literal(unseen)):
            if unseen.get(path) == blob:
                del unseen[path]
            if not unseen:
                break
    return set(unseen)


def team_versions(repo: Repository, commit: str, paths: Collection[str], *, or_older: bool) -> set[str]:
    """Return the protected paths whose version in `commit` is the one on a branch of the team's.

    With `or_older`, a path that only `files.protect` covers may also have the version at which `commit` forked from
    that branch. Files that run by themselves may not, since the model could pick any version from their past.
    """
    others = tuple(denial for denial in repo.files.denials if denial.rule != "files.protect")
    built_in = replace(repo.files, denials=others)
    only_by_policy = {path for path in paths if not built_in.denial_for(join(repo.top, path), "write", is_dir=True)}
    found: set[str] = set()
    for each in _team_branches(repo):
        found |= set(paths) - _differing(repo, each.commit, commit)
        if not or_older:
            continue
        later = repo.run_text("rev-list", "--first-parent", "--parents", each.commit, f"^{commit}", "--")
        oldest_with_parents = later.rpartition("\n")[2].split()
        if len(oldest_with_parents) > 1:
            fork = oldest_with_parents[1]
            found |= only_by_policy - _differing(repo, fork, commit)
    return found
