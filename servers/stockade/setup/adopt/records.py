"""Where the backups of a client's files are kept. The model cannot reach them.

Each is named after the time of its run. `TIME-DIGEST` has the file's text before the change.
`TIME.json` has its text before and after `--exclusive`, and since version 2 says which project that was for.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from stockade_policy.loading.load import config_folder


class Record(msgspec.Struct):
    version: Literal[1, 2]
    before: str | None  # None: there was no file
    after: str
    path: str = ""
    project: str = ""
    made_folder: bool = False
    # By these, a folder is known again under a new name.
    project_identity: str = ""
    git_folder_identity: str = ""  # of an `info/exclude`


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def folder_for(path: Path) -> Path:
    return Path(config_folder(), "backups", f"{path.name.lstrip('.')}-{digest(str(path.resolve()))}")


def run_of(backup: Path) -> str:
    return backup.stem.partition("-")[0]


def is_exclude(path: Path) -> bool:
    return path.name == "exclude"


def every() -> Iterator[tuple[Path, Record]]:
    """Of all projects, oldest first. A damaged one is reported when it is undone."""
    for backup in sorted(Path(config_folder(), "backups").glob("*/[0-9]*.json"), key=run_of):
        with suppress(msgspec.DecodeError):
            yield backup, msgspec.json.decode(backup.read_bytes(), type=Record)


def save(backup: Path, record: Record) -> None:
    backup.parent.mkdir(0o700, parents=True, exist_ok=True)
    unfinished = backup.with_name(f"new-{backup.name}")
    unfinished.write_bytes(msgspec.json.encode(record))
    unfinished.replace(backup)
