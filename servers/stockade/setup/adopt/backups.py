"""Changing a client's file so that it can be taken back."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from stockade.calls.tool import Failure
from stockade.history.identity import identity_of
from stockade.setup.adopt import documents, files, out_of_git, records, shared_lines
from stockade.setup.adopt.documents import GONE, Keys
from stockade.setup.adopt.entry import is_ours, launch_of
from stockade.setup.adopt.records import Record, digest, folder_for, is_exclude, run_of


def _change(backup: Path, content: bytes, change: Callable[[], None]) -> Path:
    backup.parent.mkdir(0o700, parents=True, exist_ok=True)
    backup.write_bytes(content)
    try:
        change()
    except BaseException:
        backup.unlink()
        raise
    return backup


def write(path: Path, old: str, new: str, run: int) -> Path:
    return _change(folder_for(path) / f"{run}-{digest(new)}", old.encode(), lambda: files.replace(path, old, new))


def write_exclusive(path: Path, old: str | None, new: str, run: int, project: Path) -> None:
    record = Record(2, old, new, str(path), str(project), not path.parent.exists(), identity_of(str(project)))
    if is_exclude(path):
        record.git_folder_identity = identity_of(str(path.parents[1]))
    _change(
        folder_for(path) / f"{run}.json",
        msgspec.json.encode(record),
        lambda: files.create(path, new) if old is None else files.replace(path, old, new),
    )


def last(paths: list[Path], project: Path) -> dict[Path, list[Path]]:
    """For each file, the backups of the last run that wrote it, newest first. A run with `--exclusive` goes alone."""
    paths, of_other_projects = list(paths), set()
    for backup, record in records.every():
        if record.project == str(project):
            paths.append(Path(record.path))
        elif record.project and (is_exclude(Path(record.path)) or not Path(record.path).is_relative_to(project)):
            of_other_projects.add(backup)
    found = {}
    for path in paths:
        backups = sorted(set(folder_for(path).glob("[0-9]*")) - of_other_projects, reverse=True)
        found[path] = [backup for backup in backups if run_of(backup) == run_of(backups[0])]
    every = [backup for backups in found.values() for backup in backups]
    exclusive = max((run_of(backup) for backup in every if backup.suffix == ".json"), default="")
    if not exclusive:
        return found
    newest = max(map(run_of, every))
    return {path: [backup for backup in backups if run_of(backup) == newest] for path, backups in found.items()}


def undo(path: Path, backup: Path) -> None:
    """What the client or the person has changed since then stays."""
    if backup.suffix == ".json":
        _undo_exclusive(path, backup)
    else:
        current, old = files.read(path), files.read(backup)
        untouched = backup.name.endswith(digest(current))
        files.replace(path, current, old if untouched else _with_old_entries(current, old, files.is_toml(path)))
    backup.unlink()


def _with_old_entries(current: str, old: str, toml: bool) -> str:
    earlier = dict(documents.entries(documents.read(old, toml)))
    for keys, settings in documents.entries(documents.read(current, toml)):
        if keys in earlier and is_ours(settings) and not is_ours(earlier[keys]):
            where, program, now = launch_of(keys, settings)
            _, old_program, then = launch_of(keys, earlier[keys])
            wanted = {program: then.get(old_program, ""), "args": then.get("args", []), "env": then.get("env", {})}
            for key, value in wanted.items():
                if key in now and now[key] != value:
                    current = documents.put(current, toml, (*where, key), value)
    return current


def _undo_exclusive(path: Path, backup: Path) -> None:
    try:
        record = msgspec.json.decode(backup.read_bytes(), type=Record)
    except msgspec.DecodeError:
        raise Failure(f"{backup} is damaged, or from a later Stockade") from None
    if not path.exists():
        return
    current = files.read(path)
    kept = shared_lines.hand_over(path, record, current) if is_exclude(path) else set()
    if is_exclude(path) and (kept or current != record.after):
        added = out_of_git.lines_added(record.before or "", record.after)
        files.replace(path, current, out_of_git.without_lines(current, added - kept))
    elif current != record.after:
        toml = files.is_toml(path)
        before, after = (documents.read(text, toml) for text in (record.before or "", record.after))
        files.replace(path, current, _taken_back(current, toml, (), before, after))
    elif record.before is None:
        path.unlink()
        if record.made_folder and not any(path.parent.iterdir()):
            path.parent.rmdir()
    else:
        files.replace(path, current, record.before)


def _taken_back(text: str, toml: bool, keys: Keys, before: Any, after: Any) -> str:
    """Without what was added at `keys` between `before` and `after`."""
    now = documents.value_at(documents.read(text, toml), keys)
    if now is None or before == after:
        return text
    is_our_server = isinstance(now, dict) and is_ours(now)
    if keys and (now == after or is_our_server) and (before is None or not isinstance(now, dict)):
        return documents.put(text, toml, keys, GONE if before is None else before)
    if isinstance(now, list) and isinstance(after, list):
        return documents.put(text, toml, keys, [item for item in now if item in (before or ()) or item not in after])
    if isinstance(after, dict):
        for key, value in after.items():
            text = _taken_back(text, toml, (*keys, key), documents.value_at(before, (key,)), value)
    return text
