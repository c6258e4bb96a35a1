"""Before git changes the work tree: which paths would change, and whether they may."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator

from stockade.calls.text import one_line
from stockade.calls.tool import Denied, Failure, require
from stockade.git.worker import submodules
from stockade.git.worker.repository import Repository, literal
from stockade_policy.decision import deny
from stockade_policy.paths import join

MAX_LISTED = 30
_BATCH = 500


def listed(paths: Iterable[str]) -> str:
    names = sorted(paths)
    more = f" and {len(names) - MAX_LISTED} more" * (len(names) > MAX_LISTED)
    return ", ".join(one_line(name[:200]) for name in names[:MAX_LISTED]) + more


def differences(repo: Repository, *sides: str) -> dict[str, str]:
    """Each path that differs, with git's letter for how."""
    fields = repo.names("diff", "--name-status", "-z", "--no-renames", "--ignore-submodules=dirty", *sides)
    return dict(zip(fields[1::2], fields[0::2], strict=True))


def merge_changes(repo: Repository, bases: Iterable[str], theirs: str) -> set[str]:
    """No fewer paths than a merge into the index would change."""
    paths: set[str] = set()
    for base in bases:
        incoming, ours = differences(repo, base, theirs, "--"), differences(repo, "--cached", base, "--")
        paths |= incoming.keys()
        if any(ours.get(path) == "D" for path in incoming):  # a rename would carry their edit to a new name
            paths |= {path for path, how in ours.items() if how == "A"}
    return paths


def check_filters(repo: Repository, paths: Collection[str], *, staging: bool) -> None:
    """Without its filter, git would commit plaintext or a whole large file, or write out ciphertext."""
    config = repo.job.config
    if not paths or not repo.checked or not (staging or config.unlisted_filters):
        return
    fields = repo.names("check-attr", "-z", "--stdin", "filter", stdin=nul_list(paths))
    for path, name in zip(fields[0::3], fields[2::3], strict=True):
        needed = name not in ("unspecified", "unset", "set") if staging else name in config.unlisted_filters
        if needed and name not in config.filters:
            instead = (
                f"The user can add `filters: [{one_line(name)}]` under `git` in the policy. "
                "Except for lfs and git-crypt, it must also be defined in their global git configuration."
            )
            raise Denied(deny("git.filters", f"{path} is under the filter '{name}', which may not run", instead))


def nul_list(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def _in_the_way(repo: Repository, paths: Iterable[str]) -> Iterator[str]:
    """What is on the disk where one of `paths`, or a folder above it, must go."""
    for path in paths:
        names = path.split("/")
        for count in range(1, len(names) + 1):
            full = join(repo.top, step := "/".join(names[:count]))
            if count == len(names) or os.path.islink(full) or not os.path.isdir(full):
                if os.path.lexists(full):
                    yield step
                break


def _check_untracked(repo: Repository, paths: Collection[str]) -> None:
    """Git overwrites ignored files without a word, and removes an ignored folder with all that is in it."""
    tracked = set(repo.names("ls-files", "-z"))
    found = sorted(set(_in_the_way(repo, (path for path in paths if path not in tracked))) - tracked)
    for start in range(0, len(found), _BATCH):
        if lost := repo.names("ls-files", "-z", "--others", "--", *literal(found[start : start + _BATCH])):
            shown = listed(path for path in lost if not repo.hidden(path)) or "hidden ones"
            raise Failure(f"This would overwrite untracked or ignored files: {shown}. Move them first.")


def check_changes(repo: Repository, doing: str, paths: Collection[str], *, state: str, on_disk: bool = True) -> None:
    """`state` names what the paths would change to, so that the person's answer holds for that alone."""
    submodules.disable_filters(repo)
    if not repo.checked:
        return
    guarded: dict[str, str] = {}
    for path in paths:
        full = join(repo.top, path)
        # It may arrive as a link, which can stand for a folder that a pattern names or passes through.
        found = repo.files.denial_for(full, "write", is_dir=True)
        grant = repo.files.grant_for(full)
        if not grant or not grant.write or (found and (found[0].kind == "never writable" or ".git" in path.split("/"))):
            require(repo.decide(path, "write", is_dir=True))
        if found:
            guarded[path] = found[1]
        elif waypoint := repo.files.waypoints.entry(full, is_dir=True):
            guarded[path] = f"files.protect[{waypoint.text}]"
    if on_disk:
        check_filters(repo, paths, staging=False)
        _check_untracked(repo, paths)
    if guarded:
        mark = hashlib.sha256(os.fsencode(repr((state, sorted(guarded))))).hexdigest()[:32]
        question = f"Allow {one_line(doing)} in {one_line(repo.top)}?\nIt changes hidden or protected files: "
        repo.confirmed(guarded[min(guarded)], f"{question}{listed(guarded)}\n(state {mark})")
