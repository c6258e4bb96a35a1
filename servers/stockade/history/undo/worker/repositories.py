"""Working out how to take back changes to repositories."""

from collections.abc import Sequence
from typing import Self

from stockade.calls.tool import Denied, Failure
from stockade.git.worker.saved import linked, stash_list, state
from stockade.git.worker.saved.state import GitChange
from stockade.history.steps import Setup
from stockade.history.undo.worker import git_obstacles as obstacles
from stockade.history.undo.worker.files import FilesPlan
from stockade.history.undo.worker.git_edits import Edits, Removal
from stockade.history.undo.worker.git_work_trees import Returning, WorkTrees, describe_key
from stockade.history.undo.worker.git_writing import GitWriter
from stockade.history.worker.store import History
from stockade_policy.paths import join

_COMMITTING_TOOLS = ("git_commit", "git_merge", "git_pull", "git_cherry_pick", "git_revert", "undo")


class GitPlan:
    """Call `take_back` for each change from the newest to the oldest, including those that touch no repository.

    That plans the state of each work tree. `writer` then turns the plan into files.
    """

    def __init__(self, setup: Setup, history: History, files: FilesPlan, *, only_paths: bool) -> None:
        self._files = files
        self._only_paths = only_paths
        self._edits = Edits(files)
        self._trees = WorkTrees(setup, history, files.scratch)
        self.writer = GitWriter(self._trees, self._edits, files, history)
        self.unreadable: set[str] = set()  # the work trees whose git state could not be read

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """If the undo has landed, refresh each index that it changed."""
        self._trees.close()
        if not error_type:
            self.writer.refresh_indexes()

    @property
    def left(self) -> dict[str, str]:
        """What the undo leaves as it is, and why."""
        return self._trees.left

    def take_back(self, number: int, changes: list[GitChange], tool: str, paths: Sequence[str]) -> bool:
        """Plan to take back all that one call did in repositories, or none of it.

        Return False if the call stays, in which case its files at `paths` must stay too.
        """
        self._trees.oldest_change = number
        self._edits.note_files(number, paths)
        if self._only_paths and not any(map(self._files.wants, paths)):
            changes = [change for change in changes if any(self._wants(change, key) for key in change.after)]
        for change in changes:
            if change.top not in self._trees.planned and change.top not in self.unreadable:
                try:
                    self._trees.read(change.top, change.settings)
                except (Failure, Denied, OSError) as error:
                    if len(changes) < 2:  # with several parts, taking back another part may bring the work tree back
                        self._report_unreadable(change.top, error)
        checkpoint = self._trees.checkpoint() if len(changes) > 1 else None
        if all(self._take_back_in_work_tree(number, change, tool, paths) for change in reversed(changes)):
            return True
        if checkpoint:
            self._trees.roll_back(checkpoint)
        self._edits.note_staying(paths)
        return False

    def _report_unreadable(self, top: str, error: Exception) -> None:
        self._trees.left[join(top, ".git")] = str(error)
        self.unreadable.add(top)

    def _wants(self, change: GitChange, key: str) -> bool:
        if not self._only_paths:
            return True
        if key.startswith(state.WORK_TREE) and not (change.before[key] and change.after[key]):
            return self._files.wants(state.work_tree(key, change.before[key] or change.after[key]).top)
        return key.startswith(state.INDEX) and self._files.wants(join(change.top, key.removeprefix(state.INDEX)))

    def _take_back_in_work_tree(self, number: int, change: GitChange, tool: str, paths: Sequence[str]) -> bool:
        """Plan to take back what a call did in one work tree. Return False if the whole call must stay."""
        top = change.top
        if top not in self._trees.planned and top not in self.unreadable:
            try:
                self._trees.read(top, change.settings)
            except (Failure, Denied, OSError) as error:
                self._report_unreadable(top, error)
        if top not in self._trees.planned:
            return not _has_used_a_stash(change)  # the files may be all that is left of a stash
        if top not in self._trees.on_disk:
            self._trees.settings[top] = change.settings
        self._trees.objects_of(top).add_shallow(change.shallow)
        try:
            why = self._why_change_stays(change, paths)
        except Failure as error:
            why = str(error)
        if why:
            self._trees.left[f"{tool} in {top}"] = why
            return False
        if _has_used_a_stash(change) and paths:
            self._trees.with_popped_stash.add(self._trees.repository_of[top])
        # HEAD comes first. Then keys that the change added are removed, since they can be in the way of the others.
        for key in sorted(change.after, key=lambda key: (key != state.HEAD, bool(change.before[key]), key)):
            if key == state.STASH:
                self._take_back_stashes(number, change, paths)
            elif self._wants(change, key):
                earlier = self._trees.planned[top].get(key, "")
                self._take_back_key(number, change, key, tool)
                if key.startswith(state.WORK_TREE):
                    self._follow_work_tree(change, key, earlier)
        self._trees.share_with_siblings(top)
        return True

    def _why_change_stays(self, change: GitChange, paths: Sequence[str]) -> str:
        """Return why the whole change must stay, or ""."""
        planned = self._trees.planned[change.top]
        if why := self._trees.blocked.get(change.top) or obstacles.why_checkout_differs(change, planned):
            return why
        has_edits = paths or any(key.startswith(state.INDEX) for key in change.after)
        if has_edits and (why := self._why_stash_is_lost(change)):
            return why
        moves_head = not self._only_paths and change.before.get(state.HEAD) not in (None, planned[state.HEAD])
        if moves_head and (
            why := obstacles.why_earlier_branch_is_lost(change, planned) or self._why_head_cannot_return(change)
        ):
            return why
        return self._why_added_work_tree_stays(change)

    def _why_stash_is_lost(self, change: GitChange) -> str:
        """Return why the stash that the change applied or dropped cannot be had, or "".

        After a pop, the files and the index may be all that is left of the stash's edits.
        """
        dropped = _dropped_stashes(change)
        if self._trees.objects_of(change.top).missing(dropped):
            return "git has pruned the stash, so its edits would be lost"
        listed = stash_list.commits(self._trees.planned[change.top].get(state.STASH, ""))
        if change.applied_stash and change.applied_stash not in (*dropped, *listed):
            return "the stash has been dropped since, so its edits would be lost"
        return ""

    def _why_head_cannot_return(self, change: GitChange) -> str:
        head = change.before[state.HEAD]
        if self._trees.objects_of(change.top).missing(state.objects_in(state.HEAD, head)):
            return "git has pruned the commit that was checked out before"
        for key, value in self._trees.planned[change.top].items():
            if value and key.startswith(state.WORK_TREE) and key not in change.after:
                tree = state.work_tree(key, value)
                if tree.top not in self._trees.planned and tree.branch == head:
                    return f"another work tree has {head} checked out"
        return ""

    def _why_added_work_tree_stays(self, change: GitChange) -> str:
        """Return a reason if work has been staged in a work tree that the change added.

        Its files need not show that.
        """
        repo = self._trees.objects_of(change.top).repo
        for key in obstacles.added_work_trees(change):
            if not self._trees.planned[change.top].get(key):
                continue
            tree = state.work_tree(key, change.after[key])
            if tree.top in self._trees.planned:
                values = self._trees.planned[tree.top]
            else:
                with linked.open_work_tree(repo, tree.name, tree.top) as inner:
                    values = state.read(inner)
            if state.staged(values) != state.staged(self._trees.values_when_registered(change, key, change.after[key])):
                return "its work tree has been used since"
        return ""

    def _follow_work_tree(self, change: GitChange, key: str, earlier: str) -> None:
        """Update the plan after a work tree's key has been taken back, which can remove the work tree or bring it back.

        In a work tree that comes back, older changes are taken back starting from its state when it was removed.
        """
        repository = self._trees.repository_of[change.top]
        value = self._trees.planned[change.top].get(key, "")
        if earlier and not value:
            top = state.work_tree(key, earlier).top
            self._trees.removed.add(top)
            self._trees.planned.pop(top, None)
            self._trees.returning.pop((repository, key), None)
        elif value and not earlier:
            tree = state.work_tree(key, value)
            try:
                own_values = self._trees.values_when_registered(change, key, value)
            except Failure as error:
                self._trees.left[describe_key(change.top, key)] = str(error)
                self._trees.planned[change.top][key] = ""
                return
            self._trees.returning[repository, key] = Returning(value, change.git_dirs.get(key), own_values)
            self._trees.planned[tree.top] = dict(own_values)
            self._trees.repository_of[tree.top] = repository
            self._trees.settings.setdefault(tree.top, change.settings)

    def _take_back_stashes(self, number: int, change: GitChange, paths: Sequence[str]) -> None:
        """Plan the list of stashes.

        If only some paths are taken back, a popped stash returns with them, and no stash on the disk is removed.
        """
        top = change.top
        planned = self._trees.planned[top]
        before = change.before[state.STASH]
        after = change.after[state.STASH]
        on_disk = self._stashes_on_disk(top) if self._only_paths else ""
        current = planned.get(state.STASH, "")
        planned[state.STASH] = stash_list.with_change_undone(
            before, after, current, keeping=stash_list.commits(on_disk)
        )
        if log := change.reflogs.get(state.STASH):
            place = self._trees.repository_of[top], state.STASH
            self._trees.reflogs[place] = log + self._trees.reflogs.get(place, "")
        if stash_list.only_in(current, planned[state.STASH]):
            entries = [key for key in change.after if key.startswith(state.INDEX)]
            self._edits.note(Removal(number, top, state.STASH, planned[state.STASH], current, paths, entries))

    def _stashes_on_disk(self, top: str) -> str:
        present = next(
            other for other in self._trees.on_disk if self._trees.repository_of[other] == self._trees.repository_of[top]
        )
        return self._trees.on_disk[present].get(state.STASH, "")

    def _take_back_key(self, number: int, change: GitChange, key: str, tool: str) -> None:
        planned = self._trees.planned[change.top]
        current = planned.get(key, "")
        before = change.before[key]
        if current != change.after[key]:
            if current != before and not key.startswith(state.WORK_TREE):  # a work tree's value only follows its HEAD
                self._trees.left[describe_key(change.top, key)] = "it has been changed since"
        elif key.startswith(state.REF) and (why := self._why_ref_stays(change, key, tool)):
            self._trees.left[describe_key(change.top, key)] = why
        else:
            planned[key] = before
            self._edits.note_key(Removal(number, change.top, key, before, current), tool)
            place = self._trees.repository_of[change.top], key
            if not before:
                self._trees.reflogs.pop(place, None)
            elif key in change.reflogs:
                self._trees.reflogs[place] = change.reflogs[key]

    def _why_ref_stays(self, change: GitChange, ref: str, tool: str) -> str:
        planned = self._trees.planned[change.top]
        is_checked_out = planned[state.HEAD] == ref
        if not change.before[ref] and is_checked_out and tool not in _COMMITTING_TOOLS:
            return "it is checked out"
        if not change.after[ref] and (other := obstacles.conflicting_ref(ref, planned)):
            return f"{other} is in its way"
        if tool == "git_commit" and not is_checked_out:
            others = state.anchors({key: value for key, value in planned.items() if key != ref})
            if not self._trees.objects_of(change.top).is_reachable(change.after[ref], others):
                return "it is no longer checked out, so the edits in its commit would be lost"
        return ""


def _dropped_stashes(change: GitChange) -> list[str]:
    dropped = stash_list.only_in(change.before.get(state.STASH, ""), change.after.get(state.STASH, ""))
    return [stash_list.commit_of(line) for line in dropped]


def _has_used_a_stash(change: GitChange) -> bool:
    """Return whether the change applied or dropped a stash."""
    return bool(change.applied_stash or _dropped_stashes(change))


def added_work_tree_folders(changes: list[GitChange]) -> set[str]:
    """Return the folders of the work trees that one call added, except where it also removed a work tree."""
    added: set[str] = set()
    removed: set[str] = set()
    for change in changes:
        added.update(state.work_tree(key, change.after[key]).top for key in obstacles.added_work_trees(change))
        removed.update(state.work_tree(key, change.before[key]).top for key in obstacles.removed_work_trees(change))
    return added - removed
