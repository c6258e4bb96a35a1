"""The work trees that an undo touches: the git state of each as it is on the disk, and as it is planned."""

import os
import tempfile
from contextlib import ExitStack
from typing import NamedTuple

from stockade.calls.tool import Failure
from stockade.git import job
from stockade.git.territory import Territory
from stockade.git.worker import discovery
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import linked, state
from stockade.git.worker.saved.state import GitChange, Values
from stockade.guards.git_config import Settings
from stockade.history.steps import Setup
from stockade.history.undo.worker import git_obstacles as obstacles
from stockade.history.undo.worker.git_draft import PRUNED, lock_message
from stockade.history.undo.worker.git_objects import KeptObjects
from stockade.history.worker.store import History
from stockade_policy.model import Limits
from stockade_policy.paths import join


class Returning(NamedTuple):
    """A work tree that an undo brings back, as it was when it was removed."""

    value: str
    git_dir: linked.Snapshot | None
    own_values: Values


class Checkpoint(NamedTuple):
    """A copy of the planned state, for a call that turns out to be only partly undoable."""

    planned: dict[str, Values]
    removed: set[str]
    returning: dict[tuple[str, str], Returning]
    reflogs: dict[tuple[str, str], str]


class WorkTrees:
    """A repository is known by the git directory that its work trees share, and a work tree by its top folder."""

    def __init__(self, setup: Setup, history: History, scratch: str) -> None:
        self._setup = setup
        self._history = history
        self._scratch = scratch
        self._stack = ExitStack()
        self.oldest_change = 0  # the number of the oldest change that has been planned so far
        self.started = 0  # when the first repository was read, by the file system's clock
        self.left: dict[str, str] = {}  # what the undo leaves as it is, and why
        # By work tree:
        self.on_disk: dict[str, Values] = {}
        self.planned: dict[str, Values] = {}  # includes work trees that the undo is going to bring back
        self.settings: dict[str, Settings] = {}
        self.git_dirs: dict[str, str] = {}
        self.repository_of: dict[str, str] = {}
        self.blocked: dict[str, str] = {}  # why nothing can be written there
        self.removed: set[str] = set()  # by the undo, though an earlier work tree may come back at the same path
        # By repository:
        self.objects: dict[str, KeptObjects] = {}
        self.with_popped_stash: set[str] = set()  # the files must not be taken back unless the stash returns
        # By repository and key, the work trees and reflogs that the undo brings back:
        self.returning: dict[tuple[str, str], Returning] = {}
        self.reflogs: dict[tuple[str, str], str] = {}

    def close(self) -> None:
        self._stack.close()

    def open(self, top: str, settings: Settings, git_job: job.Job) -> Repository:
        """Open the repository of a work tree, after checking that the policy allows writing to it."""
        setup = self._setup
        files = setup.guards.files
        layout = discovery.checked_layout(setup.guards.git, Territory(files, setup.external_git_dirs), top, "write")
        git_setup = job.Setup(setup.guards, setup.history, Limits(), (), setup.external_git_dirs, b"")
        return Repository(git_setup, git_job, layout, top, job.Config(settings), files)

    def new_scratch_folder(self) -> str:
        return tempfile.mkdtemp(prefix="git-", dir=self._scratch)

    def read(self, top: str, settings: Settings) -> None:
        """Read a work tree's state from the disk, and start its plan from that state."""
        if top in self.removed:
            raise Failure("its work tree is removed")
        scratch = self.new_scratch_folder()
        self.started = self.started or os.lstat(scratch).st_ctime_ns
        git_job = job.Job(layer=job.LayerUse(scratch, has_work_tree=False, is_copy=True))
        repo = self._stack.enter_context(self.open(top, settings, git_job))
        self.on_disk[top] = state.read(repo)
        layout = repo.layout
        self.planned[top] = dict(self.on_disk[top])
        self.settings[top] = settings
        self.git_dirs[top] = layout.git_dir
        self.repository_of[top] = layout.common_dir
        if layout.common_dir not in self.objects:
            anchors = state.anchors(self.on_disk[top])
            self.objects[layout.common_dir] = KeptObjects(
                repo, anchors, lambda: self._history.packs(self.oldest_change)
            )
        for folder in obstacles.unwritable_folders(layout):
            self.blocked[top] = f"{folder} cannot be written"
        for lock in obstacles.lock_files(layout):
            self.blocked[top] = lock_message(lock)
        if siblings := self.siblings(top):  # take over what has been planned for the repository so far
            self.share_with_siblings(siblings[0])

    def objects_of(self, top: str) -> KeptObjects:
        return self.objects[self.repository_of[top]]

    def siblings(self, top: str) -> list[str]:
        """Return the other planned work trees of the same repository."""
        return [
            other for other in self.planned if other != top and self.repository_of[other] == self.repository_of[top]
        ]

    def share_with_siblings(self, top: str) -> None:
        """Copy the planned values that a whole repository shares, such as its branches, to the other work trees."""
        if others := self.siblings(top):
            shared = {key: value for key, value in self.planned[top].items() if state.is_shared(key)}
            for other in others:
                self.planned[other].update(shared)

    def keep_value(self, top: str, key: str, value: str, why: str) -> None:
        """Plan `value` for a key that cannot be taken back, and record why."""
        self.left[describe_key(top, key)] = why
        self.planned[top][key] = value
        if state.is_shared(key):
            for other in self.siblings(top):
                self.planned[other][key] = value

    def values_when_registered(self, change: GitChange, key: str, value: str) -> Values:
        """Return the state of a linked work tree at the time when the change added or removed it."""
        objects = self.objects_of(change.top)
        if objects.missing(state.objects_in(key, value)):
            raise Failure(PRUNED)
        return state.when_registered(objects.repo, state.work_tree(key, value), change.git_dirs.get(key))

    def checkpoint(self) -> Checkpoint:
        planned = {top: dict(values) for top, values in self.planned.items()}
        return Checkpoint(planned, set(self.removed), dict(self.returning), dict(self.reflogs))

    def roll_back(self, checkpoint: Checkpoint) -> None:
        self.planned, self.removed, self.returning, self.reflogs = checkpoint


def describe_key(top: str, key: str) -> str:
    if key.startswith(state.INDEX):
        return f"{join(top, key.removeprefix(state.INDEX))} in the index"
    return f"{key.removeprefix(state.FILE)} in {top}"
