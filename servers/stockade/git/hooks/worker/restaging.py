"""Staging in the real index what a hook staged in its stand-in, as far as git_add could have done the same."""

import filecmp
import os
from pathlib import Path

from stockade.calls.frames import unpack
from stockade.calls.text import lines_of
from stockade.calls.tool import Effect, Reply
from stockade.git.hooks.steps import Stage
from stockade.git.hooks.worker import index
from stockade.git.hooks.worker.index import Entry, Staged
from stockade.git.worker.formats import listed, nul_list
from stockade.git.worker.guard import NO_FILTER, check_filters, filters_of, protecting_rule
from stockade.git.worker.repository import Repository
from stockade_policy.paths import join


def stage(repo: Repository, arguments: Stage) -> Effect:
    scratch = os.fsdecode(arguments.scratch)
    contents = join(scratch, index.CONTENTS)
    requested = unpack(Path(scratch, index.STAGED).read_bytes(), list[Staged])
    current = index.entries(repo)
    genuine = _verified_ids(repo, contents)
    dropped = {change.path: why for change in requested if (why := _reason_to_drop(repo, change, current, genuine))}
    requested = [change for change in requested if change.path not in dropped]

    # Protected files and files under a filter are staged from the disk, as git_add does. The stand-in had no filters.
    filtered = _filtered(repo, [change.path for change in requested if change.after])
    from_disk = []
    entries: dict[str, Entry | None] = {}
    for change in requested:
        rule = _write_denying_rule(repo, change.path) or ("git.filters" if change.path in filtered else "")
        if rule and not _is_on_disk(repo, change, contents):
            dropped[change.path] = f"{rule}: it is not what is on the disk"
        elif rule and change.after:
            from_disk.append(change.path)
        else:
            entries[change.path] = change.after
    staying = current.keys() - {path for path, entry in entries.items() if not entry}
    for path in _displacing([*from_disk, *(path for path, entry in entries.items() if entry)], staying):
        dropped[path] = "it would replace other entries"
    from_disk = [path for path in from_disk if path not in dropped]
    entries = {path: entry for path, entry in entries.items() if path not in dropped}
    check_filters(repo, from_disk, staging=True)

    def effect() -> Reply:
        if blobs := [entry.id for entry in entries.values() if entry]:
            _hash(repo, contents, blobs, "-w")
        index.put(repo, entries)
        if from_disk:
            repo.run("update-index", "--add", "-z", "--stdin", stdin=nul_list(from_disk))
        lines = []
        if done := listed([*entries, *from_disk]):
            lines.append(f"It staged {done}.")
        if left_out := listed(f"{path} ({why})" for path, why in dropped.items()):
            lines.append(f"Its staging of these was dropped: {left_out}.")
        return Reply(notice=lines_of(*lines))

    return effect


def _hash(repo: Repository, contents: str, names: list[str], *options: str) -> list[str]:
    paths = b"".join(os.fsencode(join(contents, name)) + b"\n" for name in names)
    return repo.run("hash-object", *options, "--no-filters", "--stdin-paths", stdin=paths).decode().split()


def _verified_ids(repo: Repository, contents: str) -> set[str]:
    """Return the ids that match the content saved under them.

    By staging any other id, a hook could give a hidden blob a visible name.
    """
    names = os.listdir(contents)
    return {name for name, real in zip(names, _hash(repo, contents, names), strict=True) if name == real}


def _reason_to_drop(repo: Repository, change: Staged, current: dict[str, Entry], genuine: set[str]) -> str:
    """Return why a change that the hook staged must be dropped, or "" if it may be staged."""
    if any(name in ("", ".", "..", ".git") for name in change.path.lower().split("/")):
        return "it is no path of the work tree"
    if repo.hidden(change.path):
        return repo.decide(change.path).rule
    if current.get(change.path) != change.before:
        return "someone else has staged it meanwhile"
    if not change.before and (rule := protecting_rule(repo, change.path)):
        return f"{rule}: it is not tracked yet"
    if any(entry and entry.mode not in index.BLOB_MODES for entry in (change.before, change.after)):
        return "it is a submodule, or has a conflict"
    if change.after and change.after.id not in genuine:
        return "the hook did not have that content"
    return ""


def _filtered(repo: Repository, paths: list[str]) -> set[str]:
    return {path for path, name in filters_of(repo, paths).items() if name not in NO_FILTER}


def _write_denying_rule(repo: Repository, path: str) -> str:
    """Return the rule that forbids writing the path, or "". It is judged as a folder too, since a link can be one."""
    for is_dir in (False, True):
        if (decision := repo.decide(path, "write", is_dir=is_dir)).denied:
            return decision.rule
    return repo.files.waypoint_at(join(repo.top, path)) or ""


def _is_on_disk(repo: Repository, change: Staged, contents: str) -> bool:
    path = join(repo.top, change.path)
    if not change.after:
        return not os.path.lexists(path)
    if os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):  # a link could lead to a hidden file
        return False
    content = join(contents, change.after.id)
    if os.path.islink(path):
        return change.after.mode == index.LINK and os.fsencode(os.readlink(path)) == Path(content).read_bytes()
    return change.after.mode != index.LINK and os.path.isfile(path) and filecmp.cmp(path, content, shallow=False)


def _displacing(paths: list[str], staying: set[str]) -> list[str]:
    """Return the paths that would turn a tracked folder into a file, or the reverse.

    Git would drop the entries that are in the way, and their removal has not been judged.
    """
    folders = {folder for path in staying for folder in _folders_of(path)}
    return [path for path in paths if path in folders or not staying.isdisjoint(_folders_of(path))]


def _folders_of(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:count]) for count in range(1, len(names))]
