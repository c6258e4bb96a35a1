"""Writing an undo of one repository into a private copy of its git directory. The copy then lands like any git call."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from stockade.git.job import NEW_OBJECTS, Job, LayerUse, Layout
from stockade.git.worker.layer import git_files, new_objects
from stockade.git.worker.layer.copy import Copy
from stockade.git.worker.layer.outcome import COPIED_GIT_DIRECTORY
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import linked, reflogs, restoring, stash_list, state, unreachable
from stockade.git.worker.saved.state import GitChange, Values
from stockade.history.undo.worker.git_objects import KeptObjects
from stockade.history.worker.entries import Entry, grouped
from stockade.history.worker.git_steps import GitFiles
from stockade.history.worker.landing import Landing
from stockade_policy.paths import join

PRUNED = "git has pruned the earlier version"

# Unlike in a git call, a work tree's configuration does land, since it comes back with that work tree's git directory.
_NEVER_LANDS = re.compile(r"objects|.*\.lock")


class Draft:
    def __init__(self, objects: KeptObjects, scratch: str, started: int) -> None:
        """Start a draft that may land only on files that have not changed since `started`."""
        self._objects = objects
        self._scratch = scratch
        self._started = started
        self._common_dir = objects.repo.layout.common_dir
        self._copy = Copy(scratch, objects.repo.layout, only_state=True)
        self._store = join(scratch, NEW_OBJECTS)
        self._logs_written: set[str] = set()
        self._deletes_a_ref = False
        self._entries: list[Entry] = []
        self.packs: list[str] = []

    def _open_copy(self, change: GitChange, git_dir: str) -> Repository:
        real = self._objects.repo
        prefix = self._copy.prefix
        layout = Layout(change.top, prefix + git_dir, prefix + self._common_dir, real.layout.alternates)
        job = Job(layer=LayerUse(self._scratch, has_work_tree=False, is_copy=True))
        config = replace(real.config, settings=change.settings)
        repo = Repository(real.setup, job, layout, change.top, config, real.files)
        repo.copy_prefix = prefix
        repo.forced_settings.append(
            ("sparse.expectFilesOutsideOfPatterns", "true")
        )  # the files are not yet as they will be
        return repo

    def write(self, plan: GitChange, git_dir: str) -> tuple[GitChange, dict[str, str]]:
        """Give the work tree the plan's values and reflogs.

        Return what was done, and the reason for each key that failed.
        """
        with self._open_copy(plan, git_dir) as repo:
            before = state.read(repo)
            logs = {key: log for key, log in plan.reflogs.items() if key not in self._logs_written}
            self._logs_written.update(logs)
            wanted = {key: value for key, value in plan.after.items() if value != before.get(key, "") or key in logs}
            removed_work_trees = [key for key, value in wanted.items() if key.startswith(state.WORK_TREE) and not value]
            git_dirs = {key: linked.snapshot(repo, key.removeprefix(state.WORK_TREE)) for key in removed_work_trees}
            earlier_logs = {}  # the reflogs that this write replaces or deletes, so that it can be undone in turn
            for key, value in wanted.items():
                if before.get(key) and (key == state.STASH or key in logs or key in state.deleted({key: value})):
                    earlier_logs[key] = reflogs.read(repo, reflogs.STASH if key == state.STASH else key)

            missing = self._supply(repo, wanted, before, logs, plan.git_dirs)
            failed = {key: PRUNED for key in wanted if missing.intersection(_objects_needed(key, wanted[key], before))}
            possible = {key: value for key, value in wanted.items() if key not in failed}
            entries = {key: reflogs.entries_without(missing, log) for key, log in logs.items()}
            failed |= restoring.write(repo, possible, plan.git_dirs, entries)

            after = state.read(repo)
            _, changed = state.differing(before, after)
            for key in {*wanted, *changed} - failed.keys():
                if not _is_as_wanted(key, after.get(key, ""), wanted.get(key, before.get(key, ""))):
                    failed[key] = "git could not put it back"
            done = replace(state.change_between(plan.top, plan.settings, before, after), git_dirs=git_dirs)
            for key in earlier_logs.keys() - failed.keys():
                done.reflogs[key] = earlier_logs[key]
                done.before[key] = before[key]
                done.after[key] = after.get(key, "")
            self._deletes_a_ref |= state.deletes_a_ref(done.after)
            if repo.setup.history.settings:
                pack = join(self._scratch, f"{len(self.packs)}.pack")
                done = unreachable.pack_unreachable(repo, done, before, after, pack)
                if os.path.exists(pack):
                    self.packs.append(pack)
            return done, failed

    def _supply(
        self,
        repo: Repository,
        wanted: Values,
        before: Values,
        logs: Mapping[str, str],
        git_dirs: Mapping[str, linked.Snapshot],
    ) -> set[str]:
        """Bring in the objects that only the history has. Return the ids that cannot be restored."""
        ids = {name for key, value in wanted.items() for name in _objects_needed(key, value, before)}
        for key in wanted:
            if key in logs and key != state.STASH:
                ids |= reflogs.ids(logs[key])
            if key in git_dirs and wanted[key]:
                # Called to open the history's packs if needed: git cannot read a work tree without its HEAD.
                self._objects.missing(state.objects_in(key, wanted[key]))
                ids |= unreachable.of_work_tree(
                    self._objects.repo, state.work_tree(key, wanted[key]).top, git_dirs[key]
                )
        missing = self._objects.missing(ids)
        if shallow := self._objects.supply(ids - missing, self._store):
            commits = sorted(shallow.union(unreachable.shallow_commits(repo)))
            Path(repo.layout.common_dir, "shallow").write_text("".join(f"{commit}\n" for commit in commits))
        return missing

    def finish(self) -> str:
        """Find the files that differ from the real git directory. Return why they cannot land, or ""."""
        removed = self._copy.keep_only_changes(None)
        upper = join(self._scratch, COPIED_GIT_DIRECTORY)
        self._entries = git_files.changes(self._common_dir, upper, removed, self._started, _NEVER_LANDS)
        for lock in filter(os.path.lexists, git_files.locks(self._common_dir, self._entries)):
            return lock_message(lock)
        folders = {os.path.dirname(entry.path) for entry, _ in grouped(self._entries)}
        if os.path.isdir(join(self._store, "pack")) and os.listdir(join(self._store, "pack")):
            folders.add(join(self._common_dir, "objects/pack"))
        for folder in sorted(filter(os.path.isdir, folders)):
            if not os.access(folder, os.W_OK):
                return f"{folder} cannot be written"
        return ""

    def bring(self, landing: Landing, grants: tuple[str, ...]) -> GitFiles:
        folder = self._common_dir
        objects = new_objects.bring(landing, self._store, join(folder, "objects"), grants)
        mirrors = landing.bring(join(self._scratch, COPIED_GIT_DIRECTORY), folder, self._entries)
        holder = mirrors[folder]
        entries = git_files.pin_packed_refs(folder, self._entries, holder, self._started, deletes=self._deletes_a_ref)
        return GitFiles(folder, mirrors, entries, git_files.locks(folder, entries), objects)


def lock_message(lock: str) -> str:
    return f"{lock} exists. If no git is running, remove it and undo again"


def _objects_needed(key: str, value: str, before: Values) -> list[str]:
    if key == state.STASH:
        return [stash_list.commit_of(line) for line in stash_list.only_in(value, before.get(key, ""))]
    return state.objects_in(key, value)


def _is_as_wanted(key: str, value: str, wanted: str) -> bool:
    """For a work tree's key, compare only whether it exists, since its value follows its HEAD and its branch."""
    return bool(value) == bool(wanted) if key.startswith(state.WORK_TREE) else value == wanted
