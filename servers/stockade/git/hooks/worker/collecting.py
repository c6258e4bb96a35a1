"""Reading what a hook left in its stand-in. Any of it may be forged, so git is never pointed at that folder.

Plain files with the names of an index or of objects are moved to a new repository. Its configuration is ours.
"""

import filecmp
import os
import re
from collections.abc import Callable
from pathlib import Path

from stockade.calls.frames import pack
from stockade.calls.tool import Failure
from stockade.git.hooks.steps import MESSAGE_FILE, Left, StandIn
from stockade.git.hooks.worker import index
from stockade.git.hooks.worker.building import as_in_file
from stockade.git.worker.repository import Repository
from stockade.history.worker import disk
from stockade_policy.paths import below, join

MAX_ADDED = 400_000  # bytes, to a message
CHUNK = 1 << 20

_DATA = re.compile(r"index|sharedindex\.\w+|objects/([0-9a-f]{2}/[0-9a-f]+|pack/pack-\w+\.(pack|idx))")
_UNREADABLE = "The {} hook left its repository unreadable, so nothing was done and its changes were discarded."

Opener = Callable[[str, str], Repository]  # from a git directory and an index


def collect(stand_in: StandIn, opened: Opener) -> Left:
    """The stand-in leaves the layer, so none of it can land."""
    taken = join(stand_in.scratch, "taken")
    try:
        with disk.parent_of(stand_in.place) as folder:
            os.rename(".git", taken, src_dir_fd=folder)
        return Left(_message(stand_in, taken), _save_staged(stand_in.scratch, taken, opened, stand_in.most_bytes))
    except (OSError, Failure, ValueError):
        raise Failure(_UNREADABLE.format(stand_in.event)) from None


def _size(path: str) -> int:
    state = disk.state_of(path)
    if not state or state.kind != "file":
        raise ValueError(path)
    return state.size


def _message(stand_in: StandIn, taken: str) -> str | None:
    if stand_in.message is None:
        return None
    path = join(taken, MESSAGE_FILE)
    given = as_in_file(stand_in.message)
    size = _size(path)
    if size > len(given) + MAX_ADDED or (data := disk.read(path, size)) is None:
        raise ValueError(path)
    return None if data == given else data.decode(errors="replace")


def _save_staged(scratch: str, taken: str, opened: Opener, most_bytes: int) -> bool:
    first = join(scratch, index.FIRST_INDEX)
    _size(join(taken, "index"))
    if filecmp.cmp(first, join(taken, "index"), shallow=False):
        return False
    clean = _clean_repository(taken, join(scratch, "clean"))
    with opened(clean, first) as repo:
        before = index.entries(repo)
    with opened(clean, join(clean, "index")) as repo:
        after = index.entries(repo)
        paths = sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path))
        staged = [index.Staged(path, before.get(path), after.get(path)) for path in paths]
        blobs = {each.after.id for each in staged if each.after and each.after.mode in index.BLOB_MODES}
        _save_blobs(repo, blobs, Path(scratch, index.CONTENTS), most_bytes)
    Path(scratch, index.STAGED).write_bytes(pack(staged))
    return bool(staged)


def _clean_repository(taken: str, clean: str) -> str:
    for name in ("objects", "refs"):
        os.makedirs(join(clean, name))
    Path(clean, "HEAD").write_text("ref: refs/heads/main\n")
    for path, state in list(disk.below_folder(taken)):
        if state.kind == "file" and _DATA.fullmatch(name := below(path, taken)):
            os.makedirs(os.path.dirname(join(clean, name)), exist_ok=True)
            os.rename(path, join(clean, name))
    return clean


def _save_blobs(repo: Repository, blobs: set[str], folder: Path, room: int) -> None:
    """Those that the stand-in has."""
    folder.mkdir()
    with repo.stream("cat-file", "--batch", stdin="".join(f"{name}\n" for name in blobs).encode()) as out:
        for name in blobs:
            _, kind, *size = out.readline().split()
            if not size:  # it is missing
                continue
            left = int(size[0])
            room -= left
            if kind != b"blob" or room < 0:
                raise ValueError(name)
            with open(folder / name, "wb") as file:
                while left and (chunk := out.read(min(left, CHUNK))):
                    left -= file.write(chunk)
            out.readline()
