"""Working out how to take changes to repositories back."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

from msgspec.structs import replace

from stockade.calls.frames import pack
from stockade.calls.tool import Denied, Failure
from stockade.git import job
from stockade.git.territory import Territory
from stockade.git.worker import discovery
from stockade.git.worker.layer import refreshing
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import linked, stash_list, state
from stockade.git.worker.saved.state import GitChange, Values
from stockade.guards.git_config import Settings
from stockade.history.steps import Setup
from stockade.history.undo.worker import git_obstacles as obstacles
from stockade.history.undo.worker.files import FilesPlan
from stockade.history.undo.worker.git_draft import PRUNED, Draft, locked
from stockade.history.undo.worker.git_edits import NOT_BACK, Edits, Removal
from stockade.history.undo.worker.git_objects import KeptObjects
from stockade.history.worker.git_steps import GitPart
from stockade.history.worker.landing import Landing
from stockade.history.worker.stage import ChangedMeanwhile
from stockade.history.worker.store import History
from stockade_policy.model import Limits
from stockade_policy.paths import join

_MAKE_COMMITS = ("git_commit", "git_merge", "git_pull", "git_cherry_pick", "git_revert", "undo")
_USED_ELSEWHERE = "another work tree has it checked out"


class Returning(NamedTuple):
    """A work tree that an undo brings back, as it was when it was removed."""

    value: str
    git_dir: linked.Snapshot | None
    own_values: Values


class GitPlan:
    """Give it changes from the newest to the oldest, also those that touch no repository.

    A repository is known by the git directory that its work trees share, and a work tree by its top.
    """

    def __init__(self, setup: Setup, history: History, files: FilesPlan, *, only_paths: bool) -> None:
        self._setup = setup
        self._history = history
        self._files = files
        self._only_paths = only_paths
        self._stack = ExitStack()
        self._edits = Edits(files)
        self._oldest = 0  # the number of the oldest change so far
        self._started = 0  # when the first repository was read, by the file system's clock
        self._now: dict[str, Values] = {}  # by work tree, as it is on the disk
        self._planned: dict[str, Values] = {}  # by work tree, also one that is still to come back
        self._settings: dict[str, Settings] = {}
        self._git_dirs: dict[str, str] = {}
        self._repositories: dict[str, str] = {}
        self._objects: dict[str, KeptObjects] = {}  # by repository
        self._blocked: dict[str, str] = {}  # the work trees in which nothing can be written, and why
        self._going: set[str] = set()  # work trees that go, though an earlier one may come back in their place
        self._returning: dict[tuple[str, str], Returning] = {}  # by repository and key
        self._reflogs: dict[tuple[str, str], str] = {}  # that come back, by repository and key
        self._needed: set[str] = set()  # the repositories without whose part the files must not be taken back
        self._drafts: list[Draft] = []
        self._stale_indexes: list[str] = []  # of work trees, once the undo has landed
        self.unreadable: set[str] = set()
        self.left: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """If the undo has landed, each index that it changed is refreshed."""
        self._stack.close()
        if kind:
            return
        for top in self._stale_indexes:
            # If this fails, the next `git status` does the same.
            with suppress(Failure, Denied, OSError), self._repository(top, self._settings[top], job.Job()) as repo:
                refreshing.land_refreshed_index(repo, self._history)

    def _repository(self, top: str, settings: Settings, use: job.Job) -> Repository:
        setup = self._setup
        files = setup.guards.files
        layout = discovery.inspect(setup.guards.git, Territory(files, setup.external_git_dirs), top, "write")
        git_setup = job.Setup(setup.guards, setup.history, Limits(), (), setup.external_git_dirs, b"")
        return Repository(git_setup, use, layout, top, job.Config(settings), files)

    def _new_folder(self) -> str:
        return tempfile.mkdtemp(prefix="git-", dir=self._files.scratch)

    def _read(self, top: str, settings: Settings) -> None:
        if top in self._going:
            raise Failure("its work tree is removed")
        scratch = self._new_folder()
        self._started = self._started or os.lstat(scratch).st_ctime_ns
        use = job.Job(layer=job.LayerUse(scratch, has_work_tree=False, is_copy=True))
        repo = self._stack.enter_context(self._repository(top, settings, use))
        self._now[top] = state.read(repo)
        layout = repo.layout
        self._planned[top] = dict(self._now[top])
        self._settings[top] = settings
        self._git_dirs[top] = layout.git_dir
        self._repositories[top] = layout.common_dir
        if layout.common_dir not in self._objects:
            anchors = state.anchors(self._now[top])
            self._objects[layout.common_dir] = KeptObjects(repo, anchors, lambda: self._history.packs(self._oldest))
        for folder in obstacles.closed_folders(layout):
            self._blocked[top] = f"{folder} cannot be written"
        for lock in obstacles.lock_files(layout):
            self._blocked[top] = locked(lock)
        for other in self._others(top)[:1]:
            self._share(other)

    def _objects_of(self, top: str) -> KeptObjects:
        return self._objects[self._repositories[top]]

    def take_back(self, number: int, changes: list[GitChange], tool: str, paths: Sequence[str]) -> bool:
        """All that one call did, or nothing. False if its files, which are at `paths`, must stay too."""
        self._oldest = number
        self._edits.note_files(number, paths)
        if self._only_paths and not any(map(self._files.wants, paths)):
            changes = [change for change in changes if any(self._wants(change, key) for key in change.after)]
        for change in changes:
            if change.top not in self._planned and change.top not in self.unreadable:
                try:
                    self._read(change.top, change.settings)
                except (Failure, Denied, OSError) as error:
                    if len(changes) < 2:  # otherwise a later part of the call may bring it back
                        self._name_unreadable(change.top, error)
        earlier = self._checkpoint() if len(changes) > 1 else None
        if all(self._take_back(number, change, tool, paths) for change in reversed(changes)):
            return True
        if earlier:
            self._planned, self._going, self._returning, self._reflogs = earlier
        self._edits.note_staying(paths)
        return False

    def _checkpoint(
        self,
    ) -> tuple[dict[str, Values], set[str], dict[tuple[str, str], Returning], dict[tuple[str, str], str]]:
        planned = {top: dict(values) for top, values in self._planned.items()}
        return planned, set(self._going), dict(self._returning), dict(self._reflogs)

    def _name_unreadable(self, top: str, error: Exception) -> None:
        self.left[join(top, ".git")] = str(error)
        self.unreadable.add(top)

    def _wants(self, change: GitChange, key: str) -> bool:
        if not self._only_paths:
            return True
        if key.startswith(state.WORK_TREE) and not (change.before[key] and change.after[key]):
            return self._files.wants(state.work_tree(key, change.before[key] or change.after[key]).top)
        return key.startswith(state.INDEX) and self._files.wants(join(change.top, key.removeprefix(state.INDEX)))

    def _take_back(self, number: int, change: GitChange, tool: str, paths: Sequence[str]) -> bool:
        top = change.top
        if top not in self._planned and top not in self.unreadable:
            try:
                self._read(top, change.settings)
            except (Failure, Denied, OSError) as error:
                self._name_unreadable(top, error)
        if top not in self._planned:
            return not _unstashed(change)  # the files may be all that is left of a stash
        if top not in self._now:
            self._settings[top] = change.settings
        self._objects_of(top).add_shallow(change.shallow)
        try:
            why = self._obstacle(change, paths)
        except Failure as error:
            why = str(error)
        if why:
            self.left[f"{tool} in {top}"] = why
            return False
        if _unstashed(change) and paths:
            self._needed.add(self._repositories[top])
        for key in sorted(change.after, key=lambda key: (key != state.HEAD, bool(change.before[key]), key)):
            if key == state.STASH:
                self._stashes(number, change, paths)
            elif self._wants(change, key):
                earlier = self._planned[top].get(key, "")
                self._key(number, change, key, tool)
                if key.startswith(state.WORK_TREE):
                    self._follow_work_tree(change, key, earlier)
        self._share(top)
        return True

    def _obstacle(self, change: GitChange, paths: Sequence[str]) -> str:
        """Why the whole change stays."""
        planned = self._planned[change.top]
        if why := self._blocked.get(change.top) or obstacles.has_moved_on(change, planned):
            return why
        has_edits = paths or any(key.startswith(state.INDEX) for key in change.after)
        if has_edits and (why := self._lacks_stash(change)):
            return why
        moves_head = not self._only_paths and change.before.get(state.HEAD) not in (None, planned[state.HEAD])
        if moves_head and (why := obstacles.has_lost_its_branch(change, planned) or self._cannot_check_out(change)):
            return why
        return self._has_staged_work(change)

    def _lacks_stash(self, change: GitChange) -> str:
        """After a pop, the files and the index may be all that is left of a stash."""
        dropped = _dropped_stashes(change)
        if self._objects_of(change.top).missing(dropped):
            return "git has pruned the stash, so its edits would be lost"
        listed = stash_list.commits(self._planned[change.top].get(state.STASH, ""))
        if change.applied_stash and change.applied_stash not in (*dropped, *listed):
            return "the stash has been dropped since, so its edits would be lost"
        return ""

    def _cannot_check_out(self, change: GitChange) -> str:
        head = change.before[state.HEAD]
        if self._objects_of(change.top).missing(state.objects_in(state.HEAD, head)):
            return "git has pruned the commit that was checked out before"
        for key, value in self._planned[change.top].items():
            if value and key.startswith(state.WORK_TREE) and key not in change.after:
                tree = state.work_tree(key, value)
                if tree.top not in self._planned and tree.branch == head:
                    return f"another work tree has {head} checked out"
        return ""

    def _has_staged_work(self, change: GitChange) -> str:
        """In a work tree that the change added. Its files need not show that."""
        repo = self._objects_of(change.top).repo
        for key in obstacles.added_work_trees(change):
            if not self._planned[change.top].get(key):
                continue
            tree = state.work_tree(key, change.after[key])
            if tree.top in self._planned:
                values = self._planned[tree.top]
            else:
                with linked.opened(repo, tree.name, tree.top) as inner:
                    values = state.read(inner)
            if state.staged(values) != state.staged(self._when_registered(change, key, change.after[key])):
                return "its work tree has been used since"
        return ""

    def _when_registered(self, change: GitChange, key: str, value: str) -> Values:
        objects = self._objects_of(change.top)
        if objects.missing(state.objects_in(key, value)):
            raise Failure(PRUNED)
        return state.when_registered(objects.repo, state.work_tree(key, value), change.git_dirs.get(key))

    def _follow_work_tree(self, change: GitChange, key: str, earlier: str) -> None:
        """Older changes in a work tree that comes back are taken back from how it was when it was removed."""
        repository = self._repositories[change.top]
        value = self._planned[change.top].get(key, "")
        if earlier and not value:
            top = state.work_tree(key, earlier).top
            self._going.add(top)
            self._planned.pop(top, None)
            self._returning.pop((repository, key), None)
        elif value and not earlier:
            tree = state.work_tree(key, value)
            try:
                own_values = self._when_registered(change, key, value)
            except Failure as error:
                self.left[_name(change.top, key)] = str(error)
                self._planned[change.top][key] = ""
                return
            self._returning[repository, key] = Returning(value, change.git_dirs.get(key), own_values)
            self._planned[tree.top] = dict(own_values)
            self._repositories[tree.top] = repository
            self._settings.setdefault(tree.top, change.settings)

    def _others(self, top: str) -> list[str]:
        return [
            other for other in self._planned if other != top and self._repositories[other] == self._repositories[top]
        ]

    def _share(self, top: str) -> None:
        """What is planned for a branch holds in each work tree of its repository."""
        if others := self._others(top):
            shared = {key: value for key, value in self._planned[top].items() if state.is_shared(key)}
            for other in others:
                self._planned[other].update(shared)

    def _stashes(self, number: int, change: GitChange, paths: Sequence[str]) -> None:
        """When only some paths are taken back, a popped stash returns with them, and none on the disk is removed."""
        top = change.top
        planned = self._planned[top]
        before = change.before[state.STASH]
        after = change.after[state.STASH]
        on_disk = self._stashes_on_disk(top) if self._only_paths else ""
        current = planned.get(state.STASH, "")
        planned[state.STASH] = stash_list.taken_back(before, after, current, keeping=stash_list.commits(on_disk))
        if log := change.reflogs.get(state.STASH):
            place = self._repositories[top], state.STASH
            self._reflogs[place] = log + self._reflogs.get(place, "")
        if stash_list.only_in(current, planned[state.STASH]):
            entries = [key for key in change.after if key.startswith(state.INDEX)]
            self._edits.note(Removal(number, top, state.STASH, planned[state.STASH], current, paths, entries))

    def _stashes_on_disk(self, top: str) -> str:
        present = next(other for other in self._now if self._repositories[other] == self._repositories[top])
        return self._now[present].get(state.STASH, "")

    def _key(self, number: int, change: GitChange, key: str, tool: str) -> None:
        planned = self._planned[change.top]
        current = planned.get(key, "")
        before = change.before[key]
        if current != change.after[key]:
            if current != before and not key.startswith(state.WORK_TREE):  # that one only follows its own HEAD
                self.left[_name(change.top, key)] = "it has been changed since"
        elif key.startswith(state.REF) and (why := self._ref_must_stay(change, key, tool)):
            self.left[_name(change.top, key)] = why
        else:
            planned[key] = before
            self._edits.note_key(Removal(number, change.top, key, before, current), tool)
            place = self._repositories[change.top], key
            if not before:
                self._reflogs.pop(place, None)
            elif key in change.reflogs:
                self._reflogs[place] = change.reflogs[key]

    def _ref_must_stay(self, change: GitChange, ref: str, tool: str) -> str:
        planned = self._planned[change.top]
        is_checked_out = planned[state.HEAD] == ref
        if not change.before[ref] and is_checked_out and tool not in _MAKE_COMMITS:
            return "it is checked out"
        if not change.after[ref] and (other := obstacles.in_the_way_of_ref(ref, planned)):
            return f"{other} is in its way"
        if tool == "git_commit" and not is_checked_out:
            others = state.anchors({key: value for key, value in planned.items() if key != ref})
            if not self._objects_of(change.top).is_reached(change.after[ref], others):
                return "it is no longer checked out, so the edits in its commit would be lost"
        return ""

    def changes(self) -> list[GitChange]:
        """Call it once, when the files have been planned. It makes each repository's new state in a copy."""
        for top in self._planned.keys() & self._now.keys():
            for key, other in obstacles.clashing_entries(self._now[top], self._planned[top]).items():
                self._leave(top, key, "", f"{other.removeprefix(state.INDEX)} is in its way")
        self._keep_what_holds_edits()
        self._keep_last_names()
        found = []
        for repository in self._objects:
            tops = [top for top in self._now if self._repositories[top] == repository and top not in self._going]
            for top in self._planned:
                if not tops and self._repositories[top] == repository:
                    advice = "Undo one change at a time."
                    raise Failure(f"Nothing was done, since only {top} would be left to work in. {advice}")
            if tops:
                found += self._changes_in(repository, tops)
        return found

    def _leave(self, top: str, key: str, value: str, why: str) -> None:
        self.left[_name(top, key)] = why
        self._planned[top][key] = value
        if state.is_shared(key):
            for other in self._others(top):
                self._planned[other][key] = value

    def _keep_what_holds_edits(self) -> None:
        """From the oldest removal to the newest, so that a branch ends at the newest commit that must stay."""
        for removal in reversed(self._edits.removals):
            tops = [removal.top, *self._others(removal.top)] if state.is_shared(removal.key) else [removal.top]
            top = next((each for each in tops if each in self._planned), None)
            if not top:
                continue
            entries_left = any(_name(removal.top, key) in self.left for key in removal.entries)
            if not entries_left and self._edits.came_back(removal, self._objects_of(top)):
                continue
            if removal.key != state.STASH:
                self._leave(top, removal.key, removal.removed, NOT_BACK)
                continue
            for line in stash_list.only_in(removal.removed, removal.restored):
                self.left[_stash_name(top, line)] = NOT_BACK
            planned = self._planned[top]
            kept = stash_list.commits(planned[state.STASH])
            planned[state.STASH] = stash_list.taken_back(removal.removed, removal.restored, planned[state.STASH], kept)
            self._share(top)

    def _keep_last_names(self) -> None:
        """A branch or a tag that a change made stays if the person has since deleted all others with its commits."""
        for removal in self._edits.new_refs:
            planned = self._planned.get(removal.top)
            if planned and not planned[removal.key]:
                ends = state.anchors(planned).union(stash_list.commits(planned.get(state.STASH, "")))
                ends |= self._edits.commits_taken_back
                if removal.removed not in ends and not self._objects_of(removal.top).is_reached(removal.removed, ends):
                    self._leave(removal.top, removal.key, removal.removed, "its commits are on no other branch")

    def _changes_in(self, repository: str, tops: list[str]) -> list[GitChange]:
        """`tops` are its work trees that are on the disk and stay."""
        self._leave_out_pruned_stashes(tops[0])
        self._leave_branches_in_use(tops[0])
        plans = [(plan, git_dir) for plan, git_dir in self._plans(repository, tops) if plan.after]
        if not plans:
            return []
        changes = []
        try:
            draft = Draft(self._objects[repository], self._new_folder(), self._started)
            for plan, git_dir in plans:
                change, failed = draft.write(plan, git_dir)
                if state.STASH in failed and repository in self._needed:
                    raise Failure(failed[state.STASH])
                self.left |= {_name(plan.top, key): why for key, why in failed.items()}
                changes.append(replace(change, git_dirs=plan.git_dirs | change.git_dirs))
            why = draft.finish()
        except ChangedMeanwhile:  # the plan for the files is out of date too
            raise
        except (Failure, OSError) as error:
            why = str(error)
        if why and repository in self._needed:
            raise Failure(f"Nothing was done, since a popped stash cannot be put back in {repository}: {why}")
        if why:
            self.left[repository] = why
            return []
        self._drafts.append(draft)
        return [change for change in changes if change.after]

    def _leave_out_pruned_stashes(self, top: str) -> None:
        planned = self._planned[top].get(state.STASH, "")
        returning = stash_list.only_in(planned, self._now[top].get(state.STASH, ""))
        missing = self._objects_of(top).missing(map(stash_list.commit_of, returning))
        if pruned := [line for line in returning if stash_list.commit_of(line) in missing]:
            self.left |= {_stash_name(top, line): PRUNED for line in pruned}
            self._planned[top][state.STASH] = "\n".join(
                line for line in stash_list.lines(planned) if line not in pruned
            )
            self._share(top)

    def _leave_branches_in_use(self, top: str) -> None:
        """Those of the work trees that stay, and whose files this undo does not move along."""
        now = self._now[top]
        moving = [
            key for key, value in self._planned[top].items() if key.startswith(state.REF) and value != now.get(key, "")
        ]
        if not moving:
            return
        repo = self._objects_of(top).repo
        planned = [each for each in linked.work_trees(repo) if each.top in self._planned or each.top in self._going]
        spared = (linked.git_dir(repo, each.name) for each in planned)
        for ref in linked.branches_in_use(repo, but=(self._git_dirs[top], *spared)).intersection(moving):
            if now.get(ref):
                self._leave(top, ref, now[ref], _USED_ELSEWHERE)

    def _plans(self, repository: str, tops: list[str]) -> Iterator[tuple[GitChange, str]]:
        """What to write, in order, each with the git directory of its work tree."""
        host = tops[0]
        returning = {key: each for (owner, key), each in self._returning.items() if owner == repository}
        for top in tops:
            plan = self._plan(top, self._now[top], self._planned[top] | dict.fromkeys(returning, ""))
            for (owner, key), log in self._reflogs.items():
                value = self._planned[top].get(key)
                if top == host and owner == repository and value and (key != state.STASH or key in plan.after):
                    plan.after[key] = value
                    plan.reflogs[key] = log
            yield plan, self._git_dirs[top]
        for key, each in returning.items():
            # First its git directory, as it was removed. Then what is taken back in it.
            registering = self._plan(host, {}, {key: each.value})
            yield replace(registering, git_dirs={key: each.git_dir} if each.git_dir else {}), self._git_dirs[host]
            tree = state.work_tree(key, each.value)
            plan = self._plan(tree.top, each.own_values, state.own_values(self._planned[tree.top]))
            if plan.after and not self._files.comes_back(join(tree.top, ".git")):
                self.left[f"the index and HEAD of {tree.top}"] = "its folder does not come back"
            else:
                yield plan, join(repository, f"worktrees/{tree.name}")

    def _plan(self, top: str, before: Values, after: Values) -> GitChange:
        return GitChange(top, self._settings[top], *state.differing(before, after))

    def bring(self, landing: Landing, changes: list[GitChange]) -> GitPart:
        """`changes` are those that `changes` gave."""
        tops = [change.top for change in changes if any(key.startswith(state.INDEX) for key in change.after)]
        tops += (state.work_tree(key, each.value).top for (_, key), each in self._returning.items())
        self._stale_indexes = list(dict.fromkeys(tops))
        directories = [draft.bring(landing, tuple(self._history.roots)) for draft in self._drafts]
        packs = [path for draft in self._drafts for path in draft.packs]
        return GitPart(directories, pack(changes) if changes else b"", packs)


def _name(top: str, key: str) -> str:
    if key.startswith(state.INDEX):
        return f"{join(top, key.removeprefix(state.INDEX))} in the index"
    return f"{key.removeprefix(state.FILE)} in {top}"


def _stash_name(top: str, line: str) -> str:
    commit, _, message = line.partition(" ")
    return f"stash {commit[:10]} ({message}) in {top}"


def _dropped_stashes(change: GitChange) -> list[str]:
    dropped = stash_list.only_in(change.before.get(state.STASH, ""), change.after.get(state.STASH, ""))
    return [stash_list.commit_of(line) for line in dropped]


def _unstashed(change: GitChange) -> bool:
    return bool(change.applied_stash or _dropped_stashes(change))


def new_folders(changes: list[GitChange]) -> set[str]:
    """Of the work trees that one call added, unless they took the place of another."""
    added: set[str] = set()
    removed: set[str] = set()
    for change in changes:
        added.update(state.work_tree(key, change.after[key]).top for key in obstacles.added_work_trees(change))
        removed.update(state.work_tree(key, change.before[key]).top for key in obstacles.removed_work_trees(change))
    return added - removed
