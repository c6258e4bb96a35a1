"""Recording the blobs of keys and logins that the agent wrote, and that its own git call was the first to store.

Equal content is not enough, since the agent may have guessed what the person has committed. The records lie in the git
directory, which every git worker can read and the model cannot write.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from stockade.git.worker.repository import Repository
from stockade.guards.worker.examining import blobs_if_marked
from stockade_policy.paths import join

_FOLDER = "stockade-own-blobs-1"  # an empty file for each id; the number is the format's version


def _folder(repo: Repository) -> str:
    return join(repo.real_path(repo.layout.common_dir), _FOLDER)


def is_own(repo: Repository, blob: str) -> bool:
    return os.path.lexists(join(_folder(repo), blob))


def about_to_arrive(repo: Repository, paths: Iterable[str], new_objects: str) -> set[str]:
    """Return the blobs of the agent's own files that the call put in `new_objects` and that the repository lacks."""
    ids = {blob for path in paths for blob in blobs_if_marked(path)}
    if not (written := {blob for blob in ids if os.path.exists(f"{new_objects}/{blob[:2]}/{blob[2:]}")}):
        return set()
    with repo:
        return repo.missing_objects(written)


def remember(repo: Repository, blobs: Iterable[str]) -> None:
    for blob in blobs:
        with suppress(OSError):  # the blob then stays hidden
            os.makedirs(_folder(repo), exist_ok=True)
            folder = os.open(_folder(repo), os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                os.close(os.open(blob, os.O_CREAT | os.O_EXCL, 0o444, dir_fd=folder))
            finally:
                os.close(folder)
