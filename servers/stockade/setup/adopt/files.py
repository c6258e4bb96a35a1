"""Reading a client's configuration, and writing it atomically."""

import os
import tempfile
from pathlib import Path
from typing import Any

from stockade.calls.tool import Failure
from stockade.history.rights import take_over_owner
from stockade.setup.adopt import documents

MAX_BYTES = 64 << 20


def is_toml(path: Path) -> bool:
    return path.suffix == ".toml"


def read(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise Failure("it is larger than 64 MB")
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError:
        raise Failure("it is not UTF-8 text. Save it as UTF-8") from None


def document(path: Path) -> Any:
    """Empty if there is no such file."""
    try:
        return documents.read(read(path), is_toml(path)) if os.path.isfile(path) else {}
    except (Failure, OSError) as error:
        raise Failure(f"{path} cannot be read: {error}") from None


def create(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    with open(path, "xb") as file:
        file.write(text.encode())


def replace(path: Path, old: str, new: str) -> None:
    real = path.resolve()  # a link into a dotfiles repository stays a link
    with tempfile.TemporaryDirectory(dir=real.parent) as folder, open(Path(folder, "new"), "wb") as file:
        file.write(new.encode())
        file.flush()
        os.fsync(file.fileno())
        os.fchmod(file.fileno(), take_over_owner(file.fileno(), real.stat()))
        if os.fstat(file.fileno()).st_uid != real.stat().st_uid:
            raise Failure("it belongs to another user. Run this as its owner")
        if read(real) != old:
            raise Failure("it changed meanwhile. Close the client, and run this again")
        os.rename(file.name, real)
