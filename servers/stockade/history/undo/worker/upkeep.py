"""What `stockade doctor` and `stockade forget` do in a history."""

import os
import stat
from contextlib import suppress

from stockade.calls.text import one_line, some_of
from stockade.history.steps import DAMAGED, INCOMING
from stockade.history.undo.steps import Forget, Health
from stockade.history.worker import disk, format_1, retention
from stockade.history.worker.contents import ROW_BYTES
from stockade.history.worker.database import Damaged
from stockade.history.worker.store import History
from stockade_policy.paths import join


def _paths_in(history: History, name: str) -> list[str]:
    with suppress(FileNotFoundError):
        return [join(history.folder, f"{name}/{each}") for each in sorted(os.listdir(join(history.folder, name)))]
    return []


def _permission_faults(history: History) -> list[str]:
    """Report the history's files that a server could not write.

    This worker, unlike a server's, can write them whatever their modes.
    """
    faults = []
    for path in (history.folder, *(join(history.folder, name) for name in os.listdir(history.folder))):
        status = os.lstat(path)
        needed = 0o700 if stat.S_ISDIR(status.st_mode) else 0o600
        if status.st_uid != os.geteuid() or status.st_mode & needed != needed:
            faults.append(f"{one_line(path)} cannot be written. Make it yours, and give it the mode {needed:o}.")
    return faults


def check(history: History) -> Health:
    if (verdict := history.run("PRAGMA quick_check(1)")[0][0]) != "ok":
        raise Damaged(history.folder, one_line(verdict)[:200], fix="`stockade forget` removes it.")
    with history.transaction():
        history.run("UPDATE totals SET bytes = bytes + 1")  # tests that the database can be written
        history.run("UPDATE totals SET bytes = bytes - 1")
    faults = [
        f"Earlier versions wait in {one_line(holder)}, since the history cannot take them: {why}. Free space for it."
        for holder, why in history.take_in_holders().items()
    ]
    faults += _permission_faults(history)
    keys = [key for (key,) in history.run("SELECT key FROM contents WHERE data IS NULL")]
    if not faults and (missing := [key for key in keys if not history.contents.holds(key)]):
        sql = "SELECT path FROM entries WHERE old = ? LIMIT 1"
        names = some_of(one_line(os.fsdecode(path)) for key in missing for (path,) in history.run(sql, key))
        fix = "Put them back from a backup, or let `stockade forget` remove those changes."
        faults.append(f"Files are missing from {history.contents.folder}, with earlier versions of {names}. {fix}")
    faults += format_1.faults(history)
    warnings = [
        f"A damaged history was set aside in {path}. Its files are your earlier versions. `stockade forget` removes it."
        for path in _paths_in(history, DAMAGED)
    ]
    if not faults:
        warnings += [f"{path} could not be removed. Remove it as root." for path in _paths_in(history, INCOMING)]
    return Health(history.run("SELECT count(*) FROM changes")[0][0], retention.total_bytes(history), faults, warnings)


def forget(history: History, request: Forget) -> int:
    """Remove the chosen changes, unless this is a dry run. Return how many bytes that frees."""
    damaged = [path for path in _paths_in(history, DAMAGED) if os.lstat(path).st_mtime < request.before]
    freed = sum(state.used for path in damaged for _, state in disk.walk(path))
    chosen = set(request.numbers)
    weights = history.run("SELECT number, weight FROM changes")
    freed += sum(weight for number, weight in weights if number in chosen)
    sql = "SELECT old, change FROM entries UNION SELECT new, change FROM entries UNION SELECT key, change FROM packs"
    staying = {key for key, number in history.run(sql) if number not in chosen}
    going = {key: weight for key, weight in history.run("SELECT key, weight FROM contents") if key not in staying}
    freed += sum(max(0, weight - ROW_BYTES) for weight in going.values())
    if request.act:
        # Files first: on a full disk, changing the database needs that space.
        for path in (*damaged, *map(history.contents.path_of, going)):
            disk.remove(path)
        if len(chosen) == len(weights) and not history.contents.expected():
            history.database.start_afresh()
        else:
            history.forget(request.numbers)
            history.database.shrink()
    return freed
