"""Shared files bypass the layer, so that a program can use them together with the person's own processes."""

import os

from stockade.calls.text import one_line
from stockade.calls.tool import Denied, require
from stockade.history.worker import disk
from stockade.history.worker.in_use import database_kind, with_companions
from stockade.programs.steps import Shared
from stockade_policy.decision import deny
from stockade_policy.files import Files, decide_path


def _is_file(files: Files, path: str, rule: str) -> bool:
    """Return whether the file exists, and refuse one that may not be shared. A missing one is made in the layer."""
    if not os.path.lexists(path):
        return False
    state = disk.state_of(path)
    if not state or state.kind != "file":
        reason = f"{one_line(path)} is not a file, or a link leads to it"
        raise Denied(deny(rule, reason, "The user can name the file itself."))
    require(decide_path(files, path, "write"))
    return True


def share(files: Files, paths: tuple[str, ...], rule: str) -> Shared:
    bound: list[str] = []
    databases = []
    for path in paths:
        if not _is_file(files, path, rule):
            continue
        if database_kind(path) == "log":
            databases.append(path)
            for ending in ("-wal", "-shm"):  # create them now: made in the layer, they would not be shared
                require(decide_path(files, path + ending, "write"))
                with disk.Opened(
                    path + ending, os.O_RDONLY | os.O_NONBLOCK | os.O_CREAT, os.stat(path).st_mode & 0o666
                ):
                    pass
        bound += [each for each in with_companions(path) if _is_file(files, each, rule)]
    return Shared(tuple(dict.fromkeys(bound)), tuple(databases))
