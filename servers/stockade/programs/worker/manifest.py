"""What a copy held when it was last filled. It lies beside the copy, where no program can reach it."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from stockade.calls.frames import pack, unpack
from stockade.history.steps import Copy
from stockade.programs.worker.fingerprints import SyncedVersion

Manifest = dict[str, dict[str, SyncedVersion]]  # by folder, and then by name

_NAME = "manifest.v1"


def load(copy: Copy) -> Manifest:
    """Return the copy's manifest.

    If it is missing or damaged, return an empty one, so that everything is copied again.
    """
    with suppress(FileNotFoundError, ValueError):
        return _unpacked(Path(copy.folder, _NAME).read_bytes())
    return {}


@lru_cache(maxsize=1)
def _unpacked(data: bytes) -> Manifest:
    """The same manifest is read after one program and before the next. No caller changes the result."""
    return unpack(data, Manifest)


def save(copy: Copy, manifest: Manifest) -> None:
    Path(copy.folder, _NAME).write_bytes(pack(manifest))
