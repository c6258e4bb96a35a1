"""The stashes, commits and index entries that an undo would remove, and whether the edits in them come back."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from stockade.calls.tool import Failure
from stockade.git.worker.saved import state
from stockade.history.undo.worker.files import FilesPlan
from stockade.history.undo.worker.git_objects import KeptObjects
from stockade.history.worker.in_use import is_open_for_writing
from stockade_policy.paths import join, upwards

NOT_BACK = "it may hold edits that did not come back"

# These tools take content from the work tree, which can be the person's. A merge, pick or rebase needs a clean index,
# and so adds nothing of the person's.
_STAGING_TOOLS = ("git_add", "git_commit")
_COMMITTING_TOOLS = ("git_commit", "git_sequence", "undo")
_REF_CREATING_TOOLS = ("git_create_branch", "git_tag", "git_checkout", "git_worktree")


class Removal(NamedTuple):
    """A value in a repository that is removed when one change is taken back."""

    number: int  # of the change
    top: str
    key: str
    restored: str
    removed: str
    paths: Sequence[str] = ()  # for a stash: the files that it was taken from
    entries: Sequence[str] = ()  # for a stash: the keys of the index entries that it was taken from


class Edits:
    """Collects removals. Changes must be noted from the newest to the oldest."""

    def __init__(self, files: FilesPlan) -> None:
        self._files = files
        self._newest_change: dict[str, int] = {}  # the number of the newest change to each path
        self._staying: set[str] = set()  # the files of changes that are not taken back
        self.removals: list[Removal] = []  # the removals that may hold edits
        # Refs that a change made, which the person may have come to rely on by deleting another ref.
        self.new_refs: list[Removal] = []
        self.commits_taken_back: set[str] = set()

    def note_files(self, number: int, paths: Iterable[str]) -> None:
        for path in paths:
            self._newest_change.setdefault(path, number)

    def note_staying(self, paths: Iterable[str]) -> None:
        self._staying.update(paths)

    def note(self, removal: Removal) -> None:
        self.removals.append(removal)

    def note_key(self, removal: Removal, tool: str) -> None:
        key = removal.key
        if not (ids := state.objects_in(key, removal.removed)):
            return
        if key.startswith(state.INDEX):
            if tool in _STAGING_TOOLS:
                self.note(removal)
        elif key.startswith(state.REF) and not removal.restored and tool in _REF_CREATING_TOOLS:
            self.new_refs.append(removal)
        elif key == state.HEAD or key.startswith(state.REF):
            self.commits_taken_back.update(ids)
            if tool in _COMMITTING_TOOLS and not removal.restored.startswith(state.REF):
                self.note(removal)

    @cached_property
    def _not_restored(self) -> set[str]:
        """The paths that the undo will not restore. Read this only after the files have been planned.

        A file that a program is writing counts too, since the landing skips it.
        """
        return {*self._files.left, *self._staying, *filter(is_open_for_writing, self._newest_change)}

    def are_restored(self, removal: Removal, objects: KeptObjects) -> bool:
        """Return whether the edits that the removed value may hold are back in the files.

        They are not if the removal's change, or a newer one, replaced such a file and the undo does not restore it.
        """
        if not self._not_restored:
            return True
        if removal.key == state.STASH:
            paths = removal.paths
        elif removal.key.startswith(state.INDEX):
            paths = [join(removal.top, removal.key.removeprefix(state.INDEX))]
        else:
            try:
                paths = [join(removal.top, path) for path in objects.paths_changed(removal.restored, removal.removed)]
            except Failure:  # a commit that git has pruned holds no edits to lose
                return bool(objects.missing([removal.removed]))
        stuck = (above for path in paths for above in upwards(path) if above in self._not_restored)
        return all(self._newest_change.get(path, removal.number) < removal.number for path in stuck)
