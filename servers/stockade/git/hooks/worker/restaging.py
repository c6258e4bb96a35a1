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
from stockade.git.worker.guard import check_filters, protecting_rule
from stockade.git.worker.repository import Repository, listed, nul_list
from stockade_policy.paths import join

_NO_FILTER = ("unspecified", "unset", "set")


def stage(repo: Repository, arguments: Stage) -> Effect:
    scratch = os.fsdecode(arguments.scratch)
    contents = join(scratch, index.CONTENTS)
    wishes = unpack(Path(scratch, index.STAGED).read_bytes(), list[Staged])
    now = index.entries(repo)
    genuine = _genuine(repo, contents)
    dropped = {each.path: why for each in wishes if (why := _objection(repo, each, now, genuine))}
    wishes = [each for each in wishes if each.path not in dropped]

    # These are staged from the disk, as git_add does it. The stand-in had no filters.
    filtered = _filtered(repo, [each.path for each in wishes if each.after])
    from_disk = []
    entries: dict[str, Entry | None] = {}
    for each in wishes:
        rule = _protecting(repo, each.path) or ("git.filters" if each.path in filtered else "")
        if rule and not _is_on_disk(repo, each, contents):
            dropped[each.path] = f"{rule}: it is not what is on the disk"
        elif rule and each.after:
            from_disk.append(each.path)
        else:
            entries[each.path] = each.after
    staying = now.keys() - {path for path, entry in entries.items() if not entry}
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
        done = listed([*entries, *from_disk])
        left_out = listed(f"{path} ({why})" for path, why in dropped.items())
        said = (done and f"It staged {done}.", left_out and f"Its staging of these was dropped: {left_out}.")
        return Reply(notice=lines_of(*said))

    return effect


def _hash(repo: Repository, contents: str, names: list[str], *options: str) -> list[str]:
    paths = b"".join(os.fsencode(join(contents, name)) + b"\n" for name in names)
    return repo.run("hash-object", *options, "--no-filters", "--stdin-paths", stdin=paths).decode().split()


def _genuine(repo: Repository, contents: str) -> set[str]:
    """The ids whose content the hook really had. With any other, it could give a hidden blob an ordinary name."""
    names = os.listdir(contents)
    return {name for name, real in zip(names, _hash(repo, contents, names), strict=True) if name == real}


def _objection(repo: Repository, wish: Staged, now: dict[str, Entry], genuine: set[str]) -> str:
    if any(name in ("", ".", "..", ".git") for name in wish.path.lower().split("/")):
        return "it is no path of the work tree"
    if repo.hidden(wish.path):
        return repo.decide(wish.path).rule
    if now.get(wish.path) != wish.before:
        return "someone else has staged it meanwhile"
    if not wish.before and (rule := protecting_rule(repo, wish.path)):
        return f"{rule}: it is not tracked yet"
    if any(entry and entry.mode not in index.BLOB_MODES for entry in (wish.before, wish.after)):
        return "it is a submodule, or has a conflict"
    if wish.after and wish.after.id not in genuine:
        return "the hook did not have that content"
    return ""


def _filtered(repo: Repository, paths: list[str]) -> set[str]:
    fields = repo.names("check-attr", "-z", "--stdin", "filter", stdin=nul_list(paths))
    return {path for path, name in zip(fields[0::3], fields[2::3], strict=True) if name not in _NO_FILTER}


def _protecting(repo: Repository, path: str) -> str:
    """The rule, if there is one. It may be staged as a link, which can stand for a folder."""
    for is_dir in (False, True):
        if (decision := repo.decide(path, "write", is_dir)).denied:
            return decision.rule
    return repo.files.waypoint_at(join(repo.top, path)) or ""


def _is_on_disk(repo: Repository, wish: Staged, contents: str) -> bool:
    path = join(repo.top, wish.path)
    if not wish.after:
        return not os.path.lexists(path)
    if os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):  # a link could lead to a hidden file
        return False
    content = join(contents, wish.after.id)
    if os.path.islink(path):
        return wish.after.mode == index.LINK and os.fsencode(os.readlink(path)) == Path(content).read_bytes()
    return wish.after.mode != index.LINK and os.path.isfile(path) and filecmp.cmp(path, content, shallow=False)


def _displacing(paths: list[str], staying: set[str]) -> list[str]:
    """Git drops the entries of a folder that becomes a file, and the reverse. Those have not been judged."""
    folders = {folder for path in staying for folder in _folders_of(path)}
    return [path for path in paths if path in folders or not staying.isdisjoint(_folders_of(path))]


def _folders_of(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:count]) for count in range(1, len(names))]
