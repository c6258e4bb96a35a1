"""Remembering the marks of the agent's own keys and logins, since git does not keep extended attributes.

When git stages or replaces such a file, its mark is recorded in the history's folder.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from stockade.guards.worker.examining import MARK

_FOLDER = "own-secrets"  # an empty file for each mark


class OwnSecrets:
    def __init__(self, history_folder: str) -> None:
        self._folder = Path(history_folder, _FOLDER)

    def _record(self, mark: bytes) -> Path:
        return self._folder / hashlib.sha256(mark).hexdigest()

    def remember(self, paths: Iterable[str]) -> None:
        for path in paths:
            try:
                mark = os.getxattr(path, MARK, follow_symlinks=False)
            except OSError:
                continue
            self._folder.mkdir(0o700, exist_ok=True)
            self._record(mark).touch()

    def knows_any(self) -> bool:
        return self._folder.exists()

    def knows(self, mark: bytes) -> bool:
        return bool(mark) and self._record(mark).exists()
