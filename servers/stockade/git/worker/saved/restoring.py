"""Writing the values that `state` reads back into a repository. This works in a copy, so a failure does no harm."""

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from stockade.calls.tool import Failure
from stockade.git.worker.formats import literal, nul_list
from stockade.git.worker.index import INTENDED
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import linked, reflogs, stash_list, state
from stockade.git.worker.saved.state import FILE, HEAD, INDEX, PSEUDO_REF, REF, STASH, WORK_TREE, Values

_LINK = "120000"
_MESSAGE = "stockade undo"

Logs = Mapping[str, Sequence[reflogs.Entry]]  # by key


def write(repo: Repository, wanted: Values, git_dirs: Mapping[str, linked.Snapshot], logs: Logs) -> dict[str, str]:
    """Write as many of the values as possible. Returns each key that could not be written, with the cause."""
    failed: dict[str, str] = {}

    def attempt(keys: list[str], step: Callable[[], None]) -> None:
        try:
            step()
        except Failure as error:
            failed.update(dict.fromkeys(keys, str(error)))
        except OSError as error:
            failed.update(dict.fromkeys(keys, str(error.strerror)))

    def rank(key: str) -> int:
        """Order the writes. Deletions come before other refs, since `feature/x` must go to make room for `feature`.

        HEAD comes last if its branch is being written, and otherwise first, so that it never points at a deleted
        branch.
        """
        if key == HEAD:
            return 3 if wanted.get(wanted[HEAD]) else 0
        return 2 if wanted[key] else 1

    if entries := {key.removeprefix(INDEX): value for key, value in wanted.items() if key.startswith(INDEX)}:
        attempt([INDEX + path for path in entries], partial(_write_index, repo, entries))
    for key in sorted((key for key in wanted if not key.startswith(INDEX)), key=rank):
        attempt([key], partial(_write_key, repo, key, wanted[key], git_dirs.get(key), logs.get(key, ())))
    if any(key.startswith(FILE) for key in wanted):
        _remove_finished_folders(repo)
    return failed


def _write_key(
    repo: Repository, key: str, value: str, git_dir: linked.Snapshot | None, log: Sequence[reflogs.Entry]
) -> None:
    if key == STASH:
        stash_list.write(repo, value, log)
    elif key.startswith(FILE):
        _write_file(repo, key.removeprefix(FILE), value)
    elif key.startswith(WORK_TREE):
        name = key.removeprefix(WORK_TREE)
        if not value:
            linked.unregister(repo, name)
        elif name not in linked.tops(repo):
            linked.restore(repo, state.work_tree(key, value), git_dir)
    elif not value:
        repo.run("update-ref", "--no-deref", "-d", key.removeprefix(PSEUDO_REF))
    elif value.startswith(REF):
        repo.run("symbolic-ref", "-m", _MESSAGE, key, value)
    else:
        if log:
            reflogs.write(repo, key, log)
        repo.run("update-ref", "--no-deref", "-m", _MESSAGE, key.removeprefix(PSEUDO_REF), value)


def _write_file(repo: Repository, name: str, value: str) -> None:
    path = Path(repo.layout.git_dir, name)
    path.unlink(missing_ok=True)
    if value:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(os.fsencode(value[1:]))  # without the "=" that `state.read` puts first


def _remove_finished_folders(repo: Repository) -> None:
    for folder in (Path(repo.layout.git_dir, name) for name in state.STEP_FOLDERS):
        if folder.is_dir() and set(os.listdir(folder)) <= {"patch"}:
            shutil.rmtree(folder)


def _write_index(repo: Repository, entries: Values) -> None:
    null_id = "0" * len(repo.empty_tree())
    records = [f"0 {null_id}\t{path}" for path in entries]
    intended = {path: value.split(" ")[1] for path, value in entries.items() if value.startswith(INTENDED)}
    for path, value in entries.items():
        if path not in intended:
            records += [f"{about[2:]}\t{path}" for about in value.split("\n")[:-1]]
    repo.run("update-index", "--replace", "-z", "--index-info", stdin=nul_list(records))
    for option, marks in (("--assume-unchanged", ("h", "s")), ("--skip-worktree", ("S", "s"))):
        if paths := [path for path, value in entries.items() if value.startswith(marks)]:
            repo.run("update-index", option, "-z", "--stdin", stdin=nul_list(paths))
    if intended:
        _intend_to_add(repo, intended)


def _intend_to_add(repo: Repository, modes: dict[str, str]) -> None:
    """Create intent-to-add entries. Only `git add` can. It gets empty files, since the real ones may be gone."""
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
