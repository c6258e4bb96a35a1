"""Writing a client's configuration: atomically, and with a backup that the model cannot reach."""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from stockade.adopt import documents
from stockade.adopt.convert import is_ours, words_of
from stockade.calls.tool import Failure
from stockade.changes.rights import keep_access
from stockade_policy.loading.load import config_folder

MAX_BYTES = 64 << 20


def read(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise Failure("it is larger than 64 MB")
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError:
        raise Failure("it is not UTF-8 text. Save it as UTF-8") from None


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _backups(path: Path) -> Path:
    return Path(config_folder(), "backups", f"{path.name.lstrip('.')}-{_digest(str(path.resolve()))}")


def _replace(path: Path, old: str, new: str) -> None:
    real = path.resolve()  # a link into a dotfiles repository stays a link
    with tempfile.TemporaryDirectory(dir=real.parent) as folder, open(Path(folder, "new"), "wb") as file:
        file.write(new.encode())
        file.flush()
        os.fsync(file.fileno())
        keep_access(file.fileno(), real.stat())
        if os.fstat(file.fileno()).st_uid != real.stat().st_uid:
            raise Failure("it belongs to another user. Run this as its owner")
        if read(real) != old:
            raise Failure("it changed meanwhile. Close the client, and run this again")
        os.rename(file.name, real)


def write(path: Path, old: str, new: str) -> Path:
    """The backup's name tells what replaced it."""
    _backups(path).mkdir(0o700, parents=True, exist_ok=True)
    (backup := _backups(path) / f"{time.time_ns()}-{_digest(new)}").write_bytes(old.encode())
    try:
        _replace(path, old, new)
    except BaseException:
        backup.unlink()
        raise
    return backup


def _ours(entry: dict[str, Any]) -> bool:
    with suppress(Failure):
        return is_ours(words_of(entry))
    return False


def undo(path: Path) -> bool:
    """Take back the last write. What the client or the user has changed since then stays."""
    if not (backup := max(_backups(path).glob("*"), default=None)):
        return False
    current, restored, toml = read(path), read(backup), path.suffix == ".toml"
    if not backup.name.endswith(_digest(current)):
        earlier, restored = dict(documents.entries(documents.read(restored, toml))), current
        for keys, entry in documents.entries(documents.read(current, toml)):
            if keys in earlier and _ours(entry) and not _ours(earlier[keys]):
                for key, nothing in (("command", ""), ("args", []), ("env", {})):
                    if entry.get(key) != earlier[keys].get(key):
                        restored = documents.put(restored, toml, (*keys, key), earlier[keys].get(key, nothing))
    _replace(path, current, restored)
    backup.unlink()
    return True
