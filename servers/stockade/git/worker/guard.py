"""Which of the paths that a git call changes are guarded, and asking the person about them."""

import hmac
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from stockade.calls.text import one_line
from stockade.calls.tool import Denied, require
from stockade.git.worker import published, stored_secrets
from stockade.git.worker.formats import all_listed, literal, nul_list
from stockade.git.worker.repository import Repository
from stockade.guards.facts import GIT_DIRECTORY
from stockade.guards.secret_rules import PRIVATE_KEY
from stockade_policy.decision import deny
from stockade_policy.paths import below, join, upwards, within, within_any
from stockade_policy.scalars import escape

NO_FILTER = ("unspecified", "unset", "set")  # values of the `filter` attribute that name no filter

_SUBMODULE = "160000 "
_HOLDS_GIT_DIRECTORY = "files.protect[a git directory]"  # as `Files.waypoint_at` names it

Differences = dict[str, str]  # each path that differs, with git's status letter


def differences(repo: Repository, *sides: str) -> Differences:
    fields = repo.run_fields("diff", "--name-status", "-z", "--no-renames", "--ignore-submodules=dirty", *sides)
    return dict(zip(fields[1::2], fields[0::2], strict=True))


def paths_differing_from_head(repo: Repository, commit: str) -> set[str]:
    return set(differences(repo, repo.find_commit("HEAD") or repo.empty_tree(), commit, "--"))


def hidden_among_changes(repo: Repository, commits: Iterable[str], onto: str = "HEAD") -> set[str]:
    """Return the hidden files that these commits change. A merge could follow a rename and so reveal them.

    An item of `commits` may have a second id, which is then used as its parent. This also notes the secrets that the
    commits change, and those that `onto` or the index has at a path that the commits could rename.
    """
    changes = stored_secrets.changed_by(repo, commits)
    stored_secrets.note_moved(repo, (blob for change in changes for blob in stored_secrets.blobs_in(*change)))
    stored_secrets.note_renamable(repo, {path for record, path in changes if record.endswith(("A", "D"))}, onto)
    return {path for _, path in changes if repo.hidden(path)}


def filters_of(repo: Repository, paths: Iterable[str]) -> dict[str, str]:
    """Return each path's `filter` attribute."""
    fields = repo.run_fields("check-attr", "-z", "--stdin", "filter", stdin=nul_list(paths))
    return dict(zip(fields[0::3], fields[2::3], strict=True))


def check_filters(repo: Repository, paths: Collection[str], *, staging: bool) -> None:
    """Refuse paths that need a filter which may not run.

    Without its filter, git would commit plaintext or a whole large file, or write out ciphertext.
    """
    config = repo.config
    if not paths or not (staging or config.unlisted_filters):
        return
    for path, name in filters_of(repo, paths).items():
        needed = name not in NO_FILTER if staging else name in config.unlisted_filters
        if needed and name not in config.filters:
            spelt = name if re.fullmatch(r"[\w.-]+", name) else json.dumps(escape(name))
            instead = (
                f"The user can add `filters: [{spelt}]` under `git` in the policy. "
                "Except for lfs and git-crypt, it must also be defined in their global git configuration."
            )
            raise Denied(deny("git.filters", f"{path} is under the filter '{name}', which may not run", instead))


def _needing_own_decision(repo: Repository, paths: Iterable[str]) -> Iterator[str]:
    """Yield the paths that cannot be cleared just because their folder is writable."""
    roots = repo.files.roots
    is_writable = cache(lambda folder: not repo.decide(folder, "write", is_dir=True).denied)
    for path in paths:
        folder, _, name = path.rpartition("/")
        if not is_writable(folder) or repo.files.needs_own_decision(name) or join(repo.top, path) in roots:
            yield path


def possibly_guarded(repo: Repository, paths: Iterable[str]) -> Iterator[str]:
    """Yield the paths that may not be changed without asking."""
    for path in _needing_own_decision(repo, paths):
        if repo.decide(path, "write", is_dir=True).denied or repo.files.waypoint_at(join(repo.top, path)):
            yield path


def guarded(repo: Repository, paths: Iterable[str]) -> dict[str, str]:
    """Return the paths that need the person's approval, each with its rule. Raises if one may never be written."""
    rules: dict[str, str] = {}
    own_git_dirs = (repo.real_path(repo.layout.git_dir), repo.real_path(repo.layout.common_dir))
    for path in _needing_own_decision(repo, paths):
        full = join(repo.top, path)
        # The path is judged as a folder, since it may arrive as a link to one that a pattern names or passes through.
        denial, rule = repo.files.denial_for(full, "write", is_dir=True) or (None, None)
        grant = repo.files.grant_for(full)
        is_never_writable = denial is not None and (
            denial.kind == "never writable" or ".git" in path.split("/") or within_any(full, own_git_dirs)
        )
        if is_never_writable or not grant or not grant.write:
            require(repo.decide(path, "write", is_dir=True))
        if denial is None:
            rule = repo.files.waypoint_at(full)
        if rule:
            rules[path] = rule
    return rules


def require_git_directory_apart(repo: Repository, commits: Iterable[str]) -> None:
    """Refuse a change that would write over a git directory which lies in the work tree under another name.

    Call this before git runs. Git protects only the name `.git`, and would write a commit's files into its own
    directory.
    """
    git_dir = repo.real_path(repo.layout.common_dir)
    if not within(git_dir, repo.top) or (inner := below(git_dir, repo.top)) == ".git":
        return
    above = [below(path, repo.top) for path in upwards(os.path.dirname(git_dir)) if within(path, repo.top)][:-1]
    if not any(within(path, inner) for path in repo.index().paths()):
        listings = (
            repo.run_fields("ls-tree", "-t", "-z", commit, "--", *literal([inner, *above])) for commit in commits
        )
        entries = (entry.partition("\t") for listing in listings for entry in listing)
        if not any(path == inner or (path in above and " blob " in about) for about, _, path in entries):
            return
    reason = f"git would put files in the place of the git directory {one_line(git_dir)}"
    raise Denied(deny(GIT_DIRECTORY, reason, "The user can do this with their own git."))


def protecting_rule(repo: Repository, path: str) -> str:
    """Return the rule that protects a file, or "" if the file is not protected or is also hidden."""
    found = repo.files.denial_for(join(repo.top, path), "write", is_dir=True)
    if not found:
        return ""
    denial, rule = found
    return rule if denial.kind == "protected" and not repo.decide(path, is_dir=True).denied else ""


def team_versions(repo: Repository, commit: str, paths: Iterable[str], *, or_older: bool) -> set[str]:
    """Return the paths that are protected but not hidden, and whose version in `commit` is the team's."""
    protected = [path for path in paths if protecting_rule(repo, path)]
    return published.team_versions(repo, commit, protected, or_older=or_older) if protected else set()


def only_submodules(repo: Repository, guarded: Mapping[str, str], sources: Sequence[str]) -> set[str]:
    """Return the paths that are guarded only because they hold a `.git`, and are submodules wherever they appear.

    Git leaves a submodule's `.git` alone, so these need no question.
    """
    by_patterns = replace(repo.files, waypoints=repo.setup.guards.files.waypoints)
    holders = (path for path, rule in guarded.items() if rule == _HOLDS_GIT_DIRECTORY)
    paths = {path for path in holders if not by_patterns.waypoint_at(join(repo.top, path))}
    found = set()
    for source in dict.fromkeys(("", *sources)):
        if not paths:
            break
        listing = ("ls-tree", "-z", source) if source else ("ls-files", "-z", "--stage")
        for entry in repo.run_fields(*listing, "--", *literal(paths)):
            about, _, path = entry.partition("\t")
            if about.startswith(_SUBMODULE):
                found.add(path)
            else:
                paths.discard(path)
    return paths & found


def require_confirmed(repo: Repository, doing: str, guarded: Mapping[str, str], ids: Sequence[str], key: bytes) -> None:
    """Ask the person about the guarded paths. The answer holds only for these paths and these commit and blob ids.

    The question carries a keyed hash of those. A reply can quote the question, so without the secret `key` the model
    could test guesses of a hidden file's content against the hash.
    """
    if guarded:
        mark = hmac.new(key, os.fsencode(repr((repo.top, doing, ids, sorted(guarded)))), "sha256").hexdigest()[:32]
        question = f"Allow {one_line(doing)} in {one_line(repo.top)}?\nIt changes hidden or protected files: "
        question += all_listed(guarded)
        if PRIVATE_KEY in guarded.values():
            question += "\nA private key is among them. Once one is in a commit on a branch, the agent can read it."
        repo.require_confirmation(guarded[min(guarded)], f"{question}\n(state {mark})")
