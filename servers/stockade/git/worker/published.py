"""What the remotes' protected branches hold, as this repository last saw them."""

from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec.structs import replace

from stockade.calls.text import one_line
from stockade.calls.tool import Denied
from stockade.git.worker.lfs_pointers import new_blobs
from stockade.git.worker.repository import Repository, literal
from stockade.guards import git_config
from stockade_policy.decision import deny, first_match
from stockade_policy.paths import join

_REMOTES = "refs/remotes/"


class Published(NamedTuple):
    remote: str
    branch: str
    commit: str
    rule: str


def protecting_rule(repo: Repository, branch: str) -> str:
    glob = first_match((name.lower() for name in repo.setup.protected_branches), branch.lower())
    return f"git.protected_branches[{glob}]" if glob else ""


def _refspecs(repo: Repository) -> Iterator[tuple[str, str, str]]:
    """Each remote, with a source and the place where it is kept."""
    for remote, refspec in git_config.by_subsection(repo.config.settings, "remote", "fetch"):
        source, _, place = refspec.removeprefix("+").partition(":")
        yield remote, source, place


def _branches(repo: Repository) -> Iterator[Published]:
    longest_first = sorted({remote for remote, _, _ in _refspecs(repo)}, key=len, reverse=True)
    for row in repo.line("for-each-ref", "--format=%(objectname) %(refname)", _REMOTES).split("\n"):
        commit, _, name = row.partition(f" {_REMOTES}")
        remote = next((each for each in longest_first if name.startswith(f"{each}/")), name.partition("/")[0])
        branch = name[len(remote) + 1 :]
        if branch and (rule := protecting_rule(repo, branch)):
            yield Published(remote, branch, commit, rule)


def require_unpublished(repo: Repository, *span: str) -> None:
    """Before the commits of `span` are rewritten, or dropped from their branch."""
    count = repo.line("rev-list", "--count", *span, "--")
    for each in _branches(repo) if count != "0" else ():
        if repo.line("rev-list", "--count", *span, f"^{each.commit}", "--") != count:
            reason = f"this would rewrite or drop commits that {one_line(f'{each.remote}/{each.branch}')} has"
            instead = "Add a new commit, use git_revert, or start a branch elsewhere with git_create_branch."
            raise Denied(deny(each.rule, reason, instead))


def _is_only_fetched_by_name(repo: Repository, published: Published) -> bool:
    """A refspec could file another branch, such as one that the model has pushed, under this name."""
    home = f"{_REMOTES}{published.remote}/"
    for remote, source, place in _refspecs(repo):
        is_by_name = remote == published.remote and place == home + source.removeprefix("refs/heads/")
        if fnmatchcase(home + published.branch, place) and not is_by_name:
            return False
    return "/" not in published.remote


def _differing(repo: Repository, one: str, other: str) -> set[str]:
    return set(repo.names("diff-tree", "-r", "-z", "--name-only", "--no-renames", one, other))


def _teams_branches(repo: Repository) -> list[Published]:
    branches = _branches(repo) if repo.job.trusted_remotes else ()
    return [
        each for each in branches if each.remote in repo.job.trusted_remotes and _is_only_fetched_by_name(repo, each)
    ]


def never_the_teams(repo: Repository, versions: Mapping[str, str]) -> set[str]:
    """The paths whose version, a mode and an id, the team's branches have never had. Those are the person's own."""
    unseen = {path: version.partition(" ")[2] for path, version in versions.items()}
    tips = [each.commit for each in _teams_branches(repo)] if unseen else []
    if tips:
        options = ("--root", "--diff-merges=first-parent", "--format=")
        for blob, path in new_blobs(repo, "log", *options, *tips, "--", *literal(unseen)):
            if unseen.get(path) == blob:
                del unseen[path]
            if not unseen:
                break
    return set(unseen)


def teams_own(repo: Repository, commit: str, paths: Collection[str], *, or_older: bool) -> set[str]:
    """Those of the protected paths that are, in `commit`, as the team has them.

    With `or_older`, the policy's own patterns also admit the version at which `commit` left the team's branch. Files
    that run by themselves do not, since the model could choose any moment of their past.
    """
    others = tuple(denial for denial in repo.files.denials if denial.rule != "files.protect")
    built_in = replace(repo.files, denials=others)
    only_by_policy = {path for path in paths if not built_in.denial_for(join(repo.top, path), "write", True)}
    found: set[str] = set()
    for each in _teams_branches(repo):
        found |= set(paths) - _differing(repo, each.commit, commit)
        if not or_older:
            continue
        later = repo.line("rev-list", "--first-parent", "--parents", each.commit, f"^{commit}", "--")
        for fork in later.rpartition("\n")[2].split()[1:2]:
            found |= only_by_policy - _differing(repo, fork, commit)
    return found
