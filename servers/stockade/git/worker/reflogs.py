"""Keeping the reflog of a ref that is deleted, and putting it back. A repository with a reftable has no such files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from stockade.git.worker.repository import Repository
from stockade.history.worker import disk
from stockade_policy.paths import join

_ANY_BYTES = "latin-1"  # a message need not be UTF-8


def read(common_dir: str, refs: Iterable[str]) -> dict[str, str]:
    """Of those that have one."""
    found = {}
    for ref in refs:
        path = join(common_dir, f"logs/{ref}")
        if (state := disk.state_of(path)) and state.kind == "file" and (data := disk.read(path, state.size)):
            found[ref] = data.decode(_ANY_BYTES)
    return found


def _ids(line: str) -> list[str]:
    """What the ref was before and after, unless that is nothing."""
    return [name for name in line.split(" ")[:2] if name.strip("0")]


def _without(missing: set[str], lines: list[str]) -> Iterator[str]:
    """An entry that led to a missing commit goes. One that led away from it follows the last that stays."""
    previous = ""
    for line in lines:
        old, _, rest = line.partition(" ")
        new = rest.partition(" ")[0]
        if new in missing:
            continue
        if old in missing:
            old = previous or "0" * len(old)
        yield f"{old} {rest}"
        previous = new


def restore(repo: Repository, ref: str, commit: str, saved: str) -> None:
    """For a ref that has just been set to `commit`. No entry may name a pruned commit, for `git fsck`."""
    lines = [line for line in saved.split("\n") if line]
    missing = repo.missing_objects(name for line in lines for name in _ids(line))
    lines = list(_without(missing, lines))
    if not lines:
        return
    log = "".join(f"{line}\n" for line in lines)
    if _ids(lines[-1])[-1:] != [commit]:
        log += read(repo.layout.common_dir, [ref]).get(ref, "")
    path = Path(repo.layout.common_dir, "logs", ref)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(log.encode(_ANY_BYTES))
