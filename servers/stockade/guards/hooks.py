"""The folders that `core.hooksPath` names. The host runs what is in them, so they are protected."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache

from msgspec.structs import replace

from stockade.calls.tool import Failure
from stockade_policy.files import Denial, Files
from stockade_policy.paths import join
from stockade_policy.patterns import Patterns, literal
from stockade_sandbox.bwrap import SYSTEM_PATH


def with_hook_folders(files: Files, folders: Iterable[str]) -> Files:
    patterns = tuple(literal(folder, "core.hooksPath") for folder in dict.fromkeys(folders))
    if not patterns:
        return files
    denial = Denial("builtin.protect", "protected", Patterns(patterns), liftable=True)
    return replace(files, denials=(*files.denials, denial))


def hook_folders(path: str, home: str, default: str = "") -> Iterator[str]:
    """Those of each repository at or above `path`. `default` is the user's own setting."""
    while True:
        if os.path.lexists(dot_git := join(path, ".git")):
            setting = _setting(("--git-dir", dot_git), _stamp(dot_git), home) or default
            if setting:
                folder = os.path.normpath(os.path.join(path, setting))
                yield from (name for name in (folder, os.path.realpath(folder)) if name != path)
        if path == "/":
            return
        path = os.path.dirname(path)


def user_setting() -> str:
    return _setting((), int(time.monotonic() / 10), None)  # asked again every ten seconds


def _stamp(dot_git: str) -> tuple[int, int]:
    config = join(dot_git, "config")
    found = os.lstat(config if os.path.lexists(config) else dot_git)
    return found.st_ino, found.st_ctime_ns


@lru_cache(maxsize=256)
def _setting(where: tuple[str, ...], stamp: object, home: str | None) -> str:
    git = shutil.which("git", path=SYSTEM_PATH)
    if not git:
        return ""
    argv = [git, *where, "config", "--type=path", "--get", "core.hooksPath"]
    try:
        env = {"HOME": home} if home else None
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env=env, cwd="/", timeout=5)
    except subprocess.TimeoutExpired:
        raise Failure(f"Git hangs on its configuration {' '.join(where[1:])}. Mend that file.") from None
    return os.fsdecode(done.stdout).removesuffix("\n")
