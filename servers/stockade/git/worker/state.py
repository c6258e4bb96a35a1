"""A repository's HEAD, refs, index, stash, work trees and unfinished business, as keys and values that can be put back.

Remote-tracking branches are left out: they say what is on the remote.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stockade.git.job import Settings
from stockade.git.worker import linked, progress, reflogs
from stockade.git.worker.repository import Repository, literal, nul_list
from stockade.guards.git_directories import read_small
from stockade_policy.paths import join

HEAD = "HEAD"
STASH = "stash"
REF = "refs/"
INDEX = "index:"
FILE = "file:"
PSEUDO_REF = "pseudo:"
WORK_TREE = "worktree:"

_MERGE_FILES = ("MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "SQUASH_MSG")
_STEP_FOLDERS = (progress.REBASE, progress.SEQUENCER)
_PSEUDO_REFS = ("CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "MERGE_AUTOSTASH")
_UNFINISHED = {
    f"{FILE}MERGE_HEAD": "merge",
    f"{FILE}{progress.REBASE}/orig-head": "rebase",
    f"{PSEUDO_REF}CHERRY_PICK_HEAD": "cherry-pick",
    f"{PSEUDO_REF}REVERT_HEAD": "revert",
}
_SUBMODULE = "160000"
_LINK = "120000"
_INTENDED = "I"  # our mark for an entry of `git add -N`, which `ls-files` shows as an empty file
_EMPTY_BLOBS = {hashlib.new(kind, b"blob 0\0", usedforsecurity=False).hexdigest() for kind in ("sha1", "sha256")}
_MAX_PATHSPECS = 100
_MESSAGE = "stockade undo"

Values = dict[str, str]  # a key that is missing, or has "", stands for nothing


class GitChange(Struct, frozen=True):
    top: str
    settings: Settings
    before: Values  # only the keys that differ
    after: Values
    head: str = ""  # as the change left it
    tip: str = ""  # of that branch
    git_dirs: dict[str, linked.Snapshot] = {}  # of the work trees that it removed or brought back, by key
    reflogs: dict[str, str] = {}  # of the refs that it deleted or brought back


def differing(before: Mapping[str, str], after: Mapping[str, str]) -> tuple[Values, Values]:
    keys = sorted(key for key in before.keys() | after.keys() if before.get(key, "") != after.get(key, ""))
    return {key: before.get(key, "") for key in keys}, {key: after.get(key, "") for key in keys}


def deleted(after: Values) -> list[str]:
    """The refs that a change removes."""
    return [key for key, value in after.items() if key.startswith(REF) and not value]


def deletes_a_ref(after: Values) -> bool:
    """The last stash takes `refs/stash` with it."""
    return bool(deleted(after)) or after.get(STASH) == ""


def _lines(repo: Repository, *words: str) -> list[str]:
    return os.fsdecode(repo.run(*words)).split("\n")[:-1]


def read(repo: Repository) -> Values:
    values = {}
    kinds = ("refs/heads", "refs/tags", "refs/stash")
    for line in _lines(repo, "for-each-ref", "--format=%(HEAD)%(refname) %(objectname) %(symref)", *kinds):
        ref, commit, target = line[1:].split(" ")
        if ref == "refs/stash":
            values[STASH] = "\n".join(_lines(repo, "stash", "list", "--format=%H %gs"))
        else:
            values[ref] = target or commit
        if line[0] == "*":
            values[HEAD] = ref
    if HEAD not in values:  # it is detached, or its branch has no commits
        values[HEAD] = repo.line("symbolic-ref", "-q", HEAD, codes=(0, 1)) or repo.commit(HEAD)
    values |= _read_index(repo)
    for name in _progress_files(repo):
        if os.path.isfile(path := join(repo.layout.git_dir, name)):
            values[FILE + name] = f"={os.fsdecode(read_small(path))}"  # it can be empty
    values |= {PSEUDO_REF + name: commit for name in _PSEUDO_REFS if (commit := progress.pseudo_ref(repo, name))}
    for each in linked.work_trees(repo)[1:] if linked.tops(repo) else ():
        values[WORK_TREE + each.name] = "\0".join((each.top, each.branch, each.commit))
    return values


def _read_index(repo: Repository) -> Values:
    values: Values = {}
    empty = []
    for entry in repo.names("ls-files", "-z", "--stage", "-v"):
        about, _, path = entry.partition("\t")
        values[INDEX + path] = values.get(INDEX + path, "") + f"{about}\n"
        mark, _, blob, _ = about.split(" ")
        if mark == "H" and blob in _EMPTY_BLOBS:
            empty.append(path)
    if empty:
        paths = literal(empty) if len(empty) <= _MAX_PATHSPECS else []
        options = ("--cached", "--ita-invisible-in-index", "--name-only", "-z")
        staged = repo.names("diff-index", *options, repo.empty_tree(), "--", *paths)
        for path in set(empty).difference(staged):
            values[INDEX + path] = _INTENDED + values[INDEX + path][1:]
    return values


def own_values(values: Values) -> Values:
    return {key: value for key, value in values.items() if value and not is_shared(key)}


def when_registered(repo: Repository, tree: linked.WorkTree, saved: linked.Snapshot | None) -> Values:
    """The own values of a work tree that has just been added or brought back."""
    if saved:
        with linked.previewed(repo, tree.top, saved) as inner:
            return own_values(read(inner))
    values = {HEAD: tree.branch or tree.commit}
    for entry in repo.names("ls-tree", "-r", "-z", tree.commit):
        about, _, path = entry.partition("\t")
        mode, _, blob = about.split(" ")
        values[INDEX + path] = f"H {mode} {blob} 0\n"
    return values


def staged(values: Values) -> Values:
    """The index, less its marks."""
    return {key: value[1:] for key, value in values.items() if value and key.startswith(INDEX)}


def marks(values: Values) -> dict[str, str]:
    """Each tracked path, with its mark as `ls-files -v` shows it."""
    return {key.removeprefix(INDEX): value[0] for key, value in values.items() if value and key.startswith(INDEX)}


def version(values: Values, path: str) -> str:
    """The mode and the id that the index has for a path, or nothing. A conflict gives each of its sides."""
    return values.get(INDEX + path, "")[2:].removesuffix(" 0\n")


def restaged(before: Values, after: Values) -> set[str]:
    """The paths that differ in the index, other than by their marks."""
    return {key.removeprefix(INDEX) for key, _ in staged(before).items() ^ staged(after).items()}


def tip(values: Values) -> str:
    """The commit of HEAD, or nothing."""
    value = values[HEAD]
    while value.startswith(REF):
        value = values.get(value, "")
    return value


def _progress_files(repo: Repository) -> Iterator[str]:
    yield from _MERGE_FILES
    for folder in _STEP_FOLDERS:
        with suppress(FileNotFoundError):
            names = os.listdir(join(repo.layout.git_dir, folder))
            yield from (f"{folder}/{name}" for name in names if name != "patch")  # that one is only to be looked at


def work_tree(key: str, value: str) -> linked.WorkTree:
    return linked.WorkTree(key.removeprefix(WORK_TREE), *value.split("\0"))


def is_shared(key: str) -> bool:
    """By all work trees of a repository."""
    return key == STASH or key.startswith((REF, WORK_TREE))


def without_others_work_trees(now: Values, before: Values, written: Collection[str]) -> Values:
    """A work tree that came or went is a call's own doing only if the call wrote its folder."""
    values = dict(now)
    for key in now.keys() ^ before.keys():
        if key.startswith(WORK_TREE) and work_tree(key, now.get(key) or before[key]).top not in written:
            values[key] = before.get(key, "")
    return values


def _write_file(repo: Repository, name: str, value: str) -> None:
    path = Path(repo.layout.git_dir, name)
    path.unlink(missing_ok=True)
    if value:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(os.fsencode(value[1:]))


def _remove_finished_folders(repo: Repository) -> None:
    for folder in (Path(repo.layout.git_dir, name) for name in _STEP_FOLDERS):
        if folder.is_dir() and set(os.listdir(folder)) <= {"patch"}:
            shutil.rmtree(folder)


def write(repo: Repository, wanted: Values, git_dirs: Mapping[str, linked.Snapshot], logs: Mapping[str, str]) -> None:
    if entries := {key.removeprefix(INDEX): value for key, value in wanted.items() if key.startswith(INDEX)}:
        _write_index(repo, entries)
    for key, value in wanted.items():
        if key.startswith(REF) and value.startswith(REF):
            repo.run("symbolic-ref", "-m", _MESSAGE, key, value)
        elif key.startswith(REF) and value:
            repo.run("update-ref", "--no-deref", "-m", _MESSAGE, key, value)
            if key in logs:
                reflogs.restore(repo, key, value, logs[key])
        elif key.startswith(PSEUDO_REF):
            name = key.removeprefix(PSEUDO_REF)
            repo.run("update-ref", "--no-deref", *([name, value] if value else ["-d", name]))
        elif key.startswith(FILE):
            _write_file(repo, key.removeprefix(FILE), value)
    if any(key.startswith(FILE) for key in wanted):
        _remove_finished_folders(repo)
    if head := wanted.get(HEAD):
        if head.startswith(REF):
            repo.run("symbolic-ref", "-m", _MESSAGE, HEAD, head)
        else:
            repo.run("update-ref", "--no-deref", "-m", _MESSAGE, HEAD, head)
    for key, value in wanted.items():
        if key.startswith(REF) and not value:
            repo.run("update-ref", "--no-deref", "-d", key)
        elif key.startswith(WORK_TREE) and not value:
            linked.unregister(repo, key.removeprefix(WORK_TREE))
        elif key.startswith(WORK_TREE) and key.removeprefix(WORK_TREE) not in linked.tops(repo):
            linked.restore(repo, work_tree(key, value), git_dirs.get(key))
    if STASH in wanted:
        _write_stashes(repo, wanted[STASH].split("\n") if wanted[STASH] else [])


def _write_stashes(repo: Repository, lines: list[str]) -> None:
    """One that is listed keeps its date. One that comes back gets its commit's, as `git stash` gave it."""
    dates = {}
    for line in _lines(repo, "stash", "list", "--date=raw", "--format=%H %gd"):
        commit, _, selector = line.partition(" ")
        dates[commit] = selector.partition("{")[2].removesuffix("}")
    stashes = [line.partition(" ") for line in reversed(lines)]
    for commit, _, _ in stashes:
        if commit not in dates:
            dates[commit] = repo.line("log", "-1", "--date=raw", "--format=%cd", "--end-of-options", commit, "--")
    repo.run("stash", "clear")
    for commit, _, message in stashes:
        with repo.dated(dates[commit]):
            repo.run("update-ref", "--create-reflog", "-m", message or _MESSAGE, "refs/stash", commit)


def _write_index(repo: Repository, entries: Values) -> None:
    nothing = "0" * len(repo.empty_tree())
    records = [f"0 {nothing}\t{path}" for path in entries]
    intended = {path: value.split(" ")[1] for path, value in entries.items() if value.startswith(_INTENDED)}
    for path, value in entries.items():
        if path not in intended:
            records += [f"{about[2:]}\t{path}" for about in value.splitlines()]
    repo.run("update-index", "--replace", "-z", "--index-info", stdin=nul_list(records))
    for option, marks in (("--assume-unchanged", ("h", "s")), ("--skip-worktree", ("S", "s"))):
        if paths := [path for path, value in entries.items() if value.startswith(marks)]:
            repo.run("update-index", option, "-z", "--stdin", stdin=nul_list(paths))
    if intended:
        _intend_to_add(repo, intended)
    linked.refresh_index(repo)


def _intend_to_add(repo: Repository, modes: dict[str, str]) -> None:
    """Only `git add` makes such entries. It gets stand-ins, since the files may have gone."""
    with tempfile.TemporaryDirectory(prefix="stockade-git-") as folder:
        for name, mode in modes.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if mode == _LINK:
                path.symlink_to("nothing")
            else:
                path.touch(int(mode[-3:], 8))
        place = ("-C", folder, f"--work-tree={folder}", "-c", "core.sparseCheckout=false")
        options = ("--intent-to-add", "--force", "--pathspec-from-file=-", "--pathspec-file-nul")
        repo.run(*place, "add", *options, stdin=nul_list(literal(modes)))


def without_objects(repo: Repository, values: Values) -> list[str]:
    """The keys that name a commit or a blob that git has since pruned."""
    named: dict[str, list[str]] = {}
    for key, value in values.items():
        if key.startswith(INDEX):
            entries = (about.split() for about in value.splitlines())
            named[key] = [name for mark, mode, name, _ in entries if mode != _SUBMODULE and mark != _INTENDED]
        elif key.startswith(WORK_TREE):
            named[key] = [work_tree(key, value).commit] if value else []
        elif not key.startswith(FILE) and not value.startswith(REF):
            named[key] = [line.split()[0] for line in value.splitlines()]
    missing = repo.missing_objects(name for names in named.values() for name in names)
    return [key for key, names in named.items() if missing.intersection(names)]


def lock_files(repo: Repository) -> Iterator[str]:
    """Those that a git that is killed can leave."""
    for folder in {repo.layout.git_dir, repo.layout.common_dir}:
        with suppress(OSError):
            yield from (join(folder, name) for name in os.listdir(folder) if name.endswith(".lock"))
        for current, _, names in os.walk(join(folder, "refs")):
            yield from (join(current, name) for name in names if name.endswith(".lock"))


def describe(change: GitChange) -> Iterator[str]:
    def name(value: str) -> str:
        return value.split("/", 2)[2] if value.startswith(REF) else value[:10] or "nothing"

    for key, after in change.after.items():
        if key == HEAD or key.startswith(REF):
            what = key if key == HEAD else f"{'tag' if key.startswith('refs/tags/') else 'branch'} {name(key)}"
            yield f"{what}: {name(change.before[key])} -> {name(after)}"
        elif key == STASH:
            yield f"stashes: {len(change.before[key].splitlines())} -> {len(after.splitlines())}"
        elif key in _UNFINISHED:
            yield f"a {_UNFINISHED[key]} was {'begun' if after else 'ended'}"
        elif key.startswith(WORK_TREE) and not (after and change.before[key]):
            yield f"work tree {work_tree(key, after or change.before[key]).top} was {'added' if after else 'removed'}"
    if count := sum(key.startswith(INDEX) for key in change.after):
        yield f"index: {count} {'entry' if count == 1 else 'entries'}"
