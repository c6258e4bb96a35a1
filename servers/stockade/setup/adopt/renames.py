"""Backups are filed by path, so they must follow a project or a repository that has been renamed."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from stockade.guards.git_directories import top_of
from stockade.history.identity import find_renames
from stockade.setup.adopt import records
from stockade.setup.init.repository import common_dir


def _known_folders(project: Path) -> list[str]:
    """The project, its git directory, and the work trees which share that."""
    if not (top := top_of(str(project))):
        return [str(project)]
    git_folder = common_dir(top)
    folders = [str(project), git_folder]
    for link in Path(git_folder).glob("worktrees/*/gitdir"):
        with suppress(OSError):
            folders.append(os.path.normpath(link.parent / os.fsdecode(link.read_bytes()).rstrip("\n") / ".."))
    return folders


def _moved(path: Path, old: Path, new: Path) -> Path:
    return new / path.relative_to(old) if path.is_relative_to(old) else path


def follow(project: Path) -> None:
    """Files the backups of this project, and of those around it, under the names that their folders have now."""
    folders = _known_folders(project)

    @cache
    def now(folder: Path, identity: str) -> Path:
        for old, new in find_renames({identity: str(folder)}, folders).items() if identity else ():
            return _moved(folder, Path(old), Path(new))
        return folder

    for backup, record in records.every():
        old_path, old_project = Path(record.path), Path(record.project)
        new_project = now(old_project, record.project_identity)
        path = _moved(old_path, old_project, new_project)
        if record.git_folder_identity:
            path = now(old_path.parents[1], record.git_folder_identity) / "info/exclude"
        if (path, new_project) == (old_path, old_project):
            continue
        target = records.folder_for(path)
        records.save(target / backup.name, replace(record, path=str(path), project=str(new_project)))
        if target != backup.parent:
            for other in backup.parent.glob("[0-9]*-*"):  # of entries that were converted
                if not old_path.exists() or records.run_of(other) <= records.run_of(backup):
                    other.rename(target / other.name)
            backup.unlink()
