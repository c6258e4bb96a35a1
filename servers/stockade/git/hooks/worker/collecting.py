"""Reading what a hook left in its stand-in. Any of it may be forged, so git is never pointed at that folder.

Only regular files that are named like an index or an object are used. They are moved to a new repository, whose
configuration Stockade writes.
"""

import filecmp
import os
import re
from collections.abc import Callable
from pathlib import Path

from stockade.calls.frames import pack
from stockade.calls.tool import Failure
from stockade.git.hooks.steps import MESSAGE_FILE, HookChanges, StandIn
from stockade.git.hooks.worker import index
from stockade.git.hooks.worker.building import message_file_content
from stockade.git.worker.repository import Repository
from stockade.history.worker import disk
from stockade_policy.paths import below, join

MAX_ADDED_BYTES = 400_000  # how much a hook may add to a commit's message
CHUNK_BYTES = 1 << 20

_INDEX_OR_OBJECT = re.compile(r"index|sharedindex\.\w+|objects/([0-9a-f]{2}/[0-9a-f]+|pack/pack-\w+\.(pack|idx))")
_UNREADABLE = "The {} hook left its repository unreadable, so nothing was done and its changes were discarded."

Opener = Callable[[str, str], Repository]  # opens a repository, given its git directory and its index file


def collect(stand_in: StandIn, open_repository: Opener) -> HookChanges:
    """Move the stand-in out of the layer, so that none of it can land, and return what the hook changed in it."""
    moved = join(stand_in.scratch, "taken")
    try:
        with disk.parent_of(stand_in.place) as folder:
            os.rename(".git", moved, src_dir_fd=folder)
        return HookChanges(
            _edited_message(stand_in, moved),
            _save_staged(stand_in.scratch, moved, open_repository, stand_in.most_bytes),
        )
    except (OSError, Failure, ValueError):
        raise Failure(_UNREADABLE.format(stand_in.event)) from None


def _regular_file_size(path: str) -> int:
    """Return a file's size. Raises ValueError unless it is a regular file."""
    state = disk.state_of(path)
    if not state or state.kind != "file":
        raise ValueError(path)
    return state.size


def _edited_message(stand_in: StandIn, git_dir: str) -> str | None:
    """Return the commit's message if the hook changed it, and otherwise None."""
    if stand_in.message is None:
        return None
    path = join(git_dir, MESSAGE_FILE)
    original = message_file_content(stand_in.message)
    size = _regular_file_size(path)
    if size > len(original) + MAX_ADDED_BYTES or (data := disk.read(path, size)) is None:
        raise ValueError(path)
    return None if data == original else data.decode(errors="replace")


def _save_staged(scratch: str, git_dir: str, open_repository: Opener, max_bytes: int) -> bool:
    """Save the entries that the hook staged, and their content, in `scratch`. Returns whether there are any."""
    first_index = join(scratch, index.FIRST_INDEX)
    _regular_file_size(join(git_dir, "index"))  # raises if the hook replaced the index with a link or a pipe
    if filecmp.cmp(first_index, join(git_dir, "index"), shallow=False):
        return False
    clean = _clean_repository(git_dir, join(scratch, "clean"))
    with open_repository(clean, first_index) as repo:
        before = index.entries(repo)
    with open_repository(clean, join(clean, "index")) as repo:
        after = index.entries(repo)
        paths = sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path))
        staged = [index.Staged(path, before.get(path), after.get(path)) for path in paths]
        blobs = {each.after.id for each in staged if each.after and each.after.mode in index.BLOB_MODES}
        _save_blobs(repo, blobs, Path(scratch, index.CONTENTS), max_bytes)
    Path(scratch, index.STAGED).write_bytes(pack(staged))
    return bool(staged)


def _clean_repository(git_dir: str, clean: str) -> str:
    for name in ("objects", "refs"):
        os.makedirs(join(clean, name))
    Path(clean, "HEAD").write_text("ref: refs/heads/main\n")
    for path, state in list(disk.walk(git_dir)):
        if state.kind == "file" and _INDEX_OR_OBJECT.fullmatch(name := below(path, git_dir)):
            os.makedirs(os.path.dirname(join(clean, name)), exist_ok=True)
            os.rename(path, join(clean, name))
    return clean


def _save_blobs(repo: Repository, blobs: set[str], folder: Path, bytes_left: int) -> None:
    """Write each of these blobs that the stand-in has to a file in `folder`, up to `bytes_left` in all."""
    folder.mkdir()
    with repo.stream("cat-file", "--batch", stdin="".join(f"{name}\n" for name in blobs).encode()) as out:
        for name in blobs:
            _, kind, *size = out.readline().split()
            if not size:  # it is missing
                continue
            unread = int(size[0])
            bytes_left -= unread
            if kind != b"blob" or bytes_left < 0:
                raise ValueError(name)
            with open(folder / name, "wb") as file:
                while unread and (chunk := out.read(min(unread, CHUNK_BYTES))):
                    unread -= file.write(chunk)
            out.readline()
