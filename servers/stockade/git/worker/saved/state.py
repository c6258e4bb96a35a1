"""A repository's HEAD, refs, index, stash, work trees and unfinished operations, as keys and values to restore.

Remote-tracking branches are left out: they say what is on the remote.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stockade.git.worker import unfinished
from stockade.git.worker.index import INTENDED
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import linked, stash_list
from stockade.guards.git_config import Settings
from stockade_policy.paths import join

HEAD = "HEAD"
STASH = "stash"
REF = "refs/"
INDEX = "index:"
FILE = "file:"
PSEUDO_REF = "pseudo:"
WORK_TREE = "worktree:"

STEP_FOLDERS = (unfinished.REBASE, unfinished.SEQUENCER)

_MERGE_FILES = ("MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "SQUASH_MSG")
_PSEUDO_REFS = ("CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "MERGE_AUTOSTASH")
UNFINISHED = {
    f"{FILE}MERGE_HEAD": "merge",
    f"{FILE}{unfinished.REBASE}/orig-head": "rebase",
    f"{PSEUDO_REF}CHERRY_PICK_HEAD": "cherry-pick",
    f"{PSEUDO_REF}REVERT_HEAD": "revert",
}
_SUBMODULE = "160000"
_REWRITTEN = "refs/rewritten/"  # the labels of a rebase, which go when it ends
_REFS_THAT_CALLS_CHANGE = ("refs/heads", "refs/tags", "refs/stash", _REWRITTEN)
_FILES_WITH_COMMITS = ("MERGE_HEAD", "orig-head", "onto", "autostash", "amend", "stopped-sha", "head", "abort-safety")
_LISTS_OF_STEPS = ("git-rebase-todo", "todo")
_ID = re.compile(r"^([0-9a-f]{7,64})$", re.MULTILINE)
_ID_IN_STEP = re.compile(
    r"^(?:pick|reword|edit|squash|fixup|revert|[presf]) (?:-[cC] )?([0-9a-f]{4,64})\b", re.MULTILINE
)
_SETTINGS_WITH_PATHS = ("core.excludesfile", "core.attributesfile")

Values = dict[str, str]  # a missing key and a value of "" both mean that the thing does not exist


class GitChange(Struct, frozen=True):
    top: str
    settings: Settings
    before: Values  # only the keys that differ
    after: Values
    head: str = ""  # HEAD's value after the change
    tip: str = ""  # the commit of HEAD's branch after the change
    git_dirs: dict[str, linked.Snapshot] = {}  # by key, for work trees that the change removed or brought back
    reflogs: dict[str, str] = {}  # by key, the reflogs that the change deleted or rewrote, as they were before
    earlier_tip: str | None = None  # the commit of the branch that was checked out before; None in older records
    applied_stash: str = ""  # the commit of the stash that the change applied to the work tree
    shallow: tuple[str, ...] = ()  # where a shallow clone's history ended, if the change made objects unreachable


def differing(before: Mapping[str, str], after: Mapping[str, str]) -> tuple[Values, Values]:
    keys = sorted(key for key in before.keys() | after.keys() if before.get(key, "") != after.get(key, ""))
    return {key: before.get(key, "") for key in keys}, {key: after.get(key, "") for key in keys}


def change_between(top: str, settings: Settings, before: Values, after: Values) -> GitChange:
    head = after[HEAD]
    earlier_tip = before.get(before[HEAD], "")
    return GitChange(top, settings, *differing(before, after), head, after.get(head, ""), earlier_tip=earlier_tip)


def deleted(after: Values) -> list[str]:
    """Return the refs that a change removes."""
    return [key for key, value in after.items() if key.startswith(REF) and not value]


def deletes_a_ref(after: Values) -> bool:
    """Return whether a change removes a ref. Dropping the last stash removes `refs/stash`."""
    return bool(deleted(after)) or after.get(STASH) == ""


def relocated(change: GitChange, new_name: Callable[[str], str]) -> GitChange:
    """Return the record with each absolute path in it passed through `new_name`."""

    def moved(values: Values) -> Values:
        found = dict(values)
        for key, value in values.items():
            if value and key.startswith(WORK_TREE):
                top, separator, rest = value.partition("\0")
                found[key] = new_name(top) + separator + rest
        return found

    return replace(
        change,
        top=new_name(change.top),
        settings=tuple(
            (key, new_name(value) if key in _SETTINGS_WITH_PATHS else value) for key, value in change.settings
        ),
        before=moved(change.before),
        after=moved(change.after),
        git_dirs={key: linked.relocated(saved, new_name) for key, saved in change.git_dirs.items()},
    )


def read(repo: Repository) -> Values:
    without_index = start_reading(repo)
    index = {INDEX + path: value for path, value in repo.index().values().items()}
    return without_index() | index


def start_reading(repo: Repository) -> Callable[[], Values]:
    """Start to read all but the index. Returns a function that finishes it."""
    refs = repo.start("for-each-ref", "--format=%(HEAD)%(refname) %(objectname) %(symref)", *_REFS_THAT_CALLS_CHANGE)
    return lambda: _without_index(repo, refs())


def _without_index(repo: Repository, listed: bytes) -> Values:
    values = {}
    for line in os.fsdecode(listed).split("\n")[:-1]:
        ref, commit, target = line[1:].split(" ")
        if ref == "refs/stash":
            values[STASH] = stash_list.read(repo, commit)
        else:
            values[ref] = target or commit
        if line[0] == "*":
            values[HEAD] = ref
    if HEAD not in values:  # it is detached, or its branch has no commits
        values[HEAD] = repo.name("symbolic-ref", "-q", HEAD, codes=(0, 1)) or repo.commit(HEAD)
    for name in _progress_files(repo):
        if os.path.isfile(path := join(repo.layout.git_dir, name)):
            values[FILE + name] = f"={os.fsdecode(Path(path).read_bytes())}"  # "=" tells an empty file from none
    values |= {PSEUDO_REF + name: commit for name in _PSEUDO_REFS if (commit := unfinished.pseudo_ref(repo, name))}
    for name, top in linked.tops(repo).items():
        each = linked.work_tree(repo, name, top)
        values[WORK_TREE + name] = "\0".join((top, each.branch, each.commit))
    return values


def own_values(values: Values) -> Values:
    """Return the values that belong to one work tree alone."""
    return {key: value for key, value in values.items() if value and not is_shared(key)}


def when_registered(repo: Repository, tree: linked.WorkTree, saved: linked.Snapshot | None) -> Values:
    """Return the `own_values` that a work tree has right after it is added or brought back."""
    if saved:
        with linked.previewed(repo, tree.top, saved) as inner:
            return own_values(read(inner))
    values = {HEAD: tree.branch or tree.commit}
    for entry in repo.run_fields("ls-tree", "-r", "-z", tree.commit):
        about, _, path = entry.partition("\t")
        mode, _, blob = about.split(" ")
        values[INDEX + path] = f"H {mode} {blob} 0\n"
    return values


def staged(values: Values) -> Values:
    """Return the index's values without their leading marks."""
    return {key: value[1:] for key, value in values.items() if value and key.startswith(INDEX)}


def tip(values: Values) -> str:
    """Return the commit of HEAD, or "" if its branch has no commits."""
    value = values[HEAD]
    while value.startswith(REF):
        value = values.get(value, "")
    return value


def _progress_files(repo: Repository) -> Iterator[str]:
    yield from _MERGE_FILES
    for folder in STEP_FOLDERS:
        with suppress(FileNotFoundError):
            names = os.listdir(join(repo.layout.git_dir, folder))
            yield from (f"{folder}/{name}" for name in names if name != "patch")  # git never reads `patch` back


def work_tree(key: str, value: str) -> linked.WorkTree:
    return linked.WorkTree(key.removeprefix(WORK_TREE), *value.split("\0"))


def is_shared(key: str) -> bool:
    """Return whether all work trees of a repository share this key."""
    return key == STASH or (key.startswith((REF, WORK_TREE)) and not key.startswith(_REWRITTEN))


def without_others_work_trees(now: Values, before: Values, written: Collection[str]) -> Values:
    """Return `now` as if no one else had added or removed a work tree. The call's own have their tops in `written`."""
    values = dict(now)
    for key in now.keys() ^ before.keys():
        if key.startswith(WORK_TREE) and work_tree(key, now.get(key) or before[key]).top not in written:
            values[key] = before.get(key, "")
    return values


def objects_in(key: str, value: str) -> list[str]:
    """Return the object ids that a value names. Those from a list of steps may be abbreviated."""
    if not value or value.startswith(REF):
        return []
    if key.startswith(INDEX):
        entries = (about.split(" ") for about in value.split("\n")[:-1])
        return [blob for mark, mode, blob, _ in entries if mode != _SUBMODULE and mark != INTENDED]
    if key.startswith(WORK_TREE):
        return [commit] if (commit := work_tree(key, value).commit) else []
    if key.startswith(FILE):
        name = os.path.basename(key.removeprefix(FILE))
        if name in _LISTS_OF_STEPS:
            return _ID_IN_STEP.findall(value[1:])
        return [each for each in _ID.findall(value[1:]) if each.strip("0")] if name in _FILES_WITH_COMMITS else []
    return stash_list.commits(value) if key == STASH else [value]


def anchors(values: Values) -> set[str]:
    """Return the ids that branches, tags and each HEAD keep from `git gc`. A stash does not count: it can expire."""
    keys = (key for key in values if key == HEAD or (key != STASH and is_shared(key)))
    return {name for key in keys for name in objects_in(key, values[key])}


def describe(change: GitChange) -> Iterator[str]:
    def name(value: str) -> str:
        return value.split("/", 2)[-1] if value.startswith(REF) else value[:10] or "nothing"

    for key, after in change.after.items():
        if key.startswith(_REWRITTEN):
            continue
        if key.startswith(REF) and after == change.before[key]:
            yield f"the reflog of {name(key)}"
        elif key == HEAD or key.startswith(REF):
            what = key if key == HEAD else f"{'tag' if key.startswith('refs/tags/') else 'branch'} {name(key)}"
            yield f"{what}: {name(change.before[key])} -> {name(after)}"
        elif key == STASH:
            yield f"stashes: {len(stash_list.lines(change.before[key]))} -> {len(stash_list.lines(after))}"
        elif key in UNFINISHED:
            yield f"a {UNFINISHED[key]} was {'begun' if after else 'ended'}"
        elif key.startswith(WORK_TREE) and not (after and change.before[key]):
            yield f"work tree {work_tree(key, after or change.before[key]).top} was {'added' if after else 'removed'}"
    if count := sum(key.startswith(INDEX) for key in change.after):
        yield f"index: {count} {'entry' if count == 1 else 'entries'}"
