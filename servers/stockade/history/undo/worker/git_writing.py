"""Turning the planned state of repositories into files that can land, without losing anyone's edits or commits."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from stockade.calls.frames import pack
from stockade.calls.tool import Denied, Failure
from stockade.git import job
from stockade.git.worker.layer import refreshing
from stockade.git.worker.saved import linked, stash_list, state
from stockade.git.worker.saved.state import GitChange, Values
from stockade.history.undo.worker import git_obstacles as obstacles
from stockade.history.undo.worker.files import FilesPlan
from stockade.history.undo.worker.git_draft import PRUNED, Draft
from stockade.history.undo.worker.git_edits import NOT_BACK, Edits
from stockade.history.undo.worker.git_work_trees import WorkTrees, describe_key
from stockade.history.worker.git_steps import GitPart
from stockade.history.worker.landing import Landing
from stockade.history.worker.stage import ChangedMeanwhile
from stockade.history.worker.store import History
from stockade_policy.paths import join

_USED_ELSEWHERE = "another work tree has it checked out"


class GitWriter:
    def __init__(self, trees: WorkTrees, edits: Edits, files: FilesPlan, history: History) -> None:
        self._trees = trees
        self._edits = edits
        self._files = files
        self._history = history
        self._drafts: list[Draft] = []
        self._stale_indexes: list[str] = []  # the work trees whose index needs a refresh once the undo has landed

    def changes(self) -> list[GitChange]:
        """Write each repository's new state into a private copy, and return what that changes.

        Call this once, after the files have been planned.
        """
        for top in self._trees.planned.keys() & self._trees.on_disk.keys():
            for key, other in obstacles.clashing_entries(self._trees.on_disk[top], self._trees.planned[top]).items():
                self._trees.keep_value(top, key, "", f"{other.removeprefix(state.INDEX)} is in its way")
        self._keep_what_holds_edits()
        self._keep_last_refs_to_commits()
        found = []
        for repository in self._trees.objects:
            tops = [
                top
                for top in self._trees.on_disk
                if self._trees.repository_of[top] == repository and top not in self._trees.removed
            ]
            if tops:
                found += self._changes_in(repository, tops)
                continue
            for top in self._trees.planned:
                if self._trees.repository_of[top] == repository:
                    advice = "Undo one change at a time."
                    raise Failure(f"Nothing was done, since only {top} would be left to work in. {advice}")
        return found

    def _keep_what_holds_edits(self) -> None:
        """Keep each stash, commit or index entry that may hold edits which do not come back in the files.

        Removals are visited from the oldest to the newest, so that a branch ends at the newest commit that must stay.
        """
        for removal in reversed(self._edits.removals):
            tops = [removal.top, *self._trees.siblings(removal.top)] if state.is_shared(removal.key) else [removal.top]
            top = next((each for each in tops if each in self._trees.planned), None)
            if not top:
                continue
            entries_left = any(describe_key(removal.top, key) in self._trees.left for key in removal.entries)
            if not entries_left and self._edits.are_restored(removal, self._trees.objects_of(top)):
                continue
            if removal.key != state.STASH:
                self._trees.keep_value(top, removal.key, removal.removed, NOT_BACK)
                continue
            for line in stash_list.only_in(removal.removed, removal.restored):
                self._trees.left[_stash_name(top, line)] = NOT_BACK
            planned = self._trees.planned[top]
            kept = stash_list.commits(planned[state.STASH])
            planned[state.STASH] = stash_list.with_change_undone(
                removal.removed, removal.restored, planned[state.STASH], kept
            )
            self._trees.share_with_siblings(top)

    def _keep_last_refs_to_commits(self) -> None:
        """Keep a branch or tag that a change made, if the person has since deleted every other ref to its commits."""
        for removal in self._edits.new_refs:
            planned = self._trees.planned.get(removal.top)
            if planned and not planned[removal.key]:
                ends = state.anchors(planned).union(stash_list.commits(planned.get(state.STASH, "")))
                ends |= self._edits.commits_taken_back
                if removal.removed not in ends and not self._trees.objects_of(removal.top).is_reachable(
                    removal.removed, ends
                ):
                    self._trees.keep_value(
                        removal.top, removal.key, removal.removed, "its commits are on no other branch"
                    )

    def _changes_in(self, repository: str, tops: list[str]) -> list[GitChange]:
        """Write the draft of one repository. `tops` are its work trees that are on the disk and that the undo keeps."""
        self._leave_out_pruned_stashes(tops[0])
        self._leave_branches_in_use(tops[0])
        plans = [(plan, git_dir) for plan, git_dir in self._plans(repository, tops) if plan.after]
        if not plans:
            return []
        changes = []
        try:
            draft = Draft(self._trees.objects[repository], self._trees.new_scratch_folder(), self._trees.started)
            for plan, git_dir in plans:
                change, failed = draft.write(plan, git_dir)
                if state.STASH in failed and repository in self._trees.with_popped_stash:
                    raise Failure(failed[state.STASH])
                self._trees.left |= {describe_key(plan.top, key): why for key, why in failed.items()}
                changes.append(replace(change, git_dirs=plan.git_dirs | change.git_dirs))
            why = draft.finish()
        except ChangedMeanwhile:  # the plan for the files is out of date too
            raise
        except (Failure, OSError) as error:
            why = str(error)
        if why and repository in self._trees.with_popped_stash:
            raise Failure(f"Nothing was done, since a popped stash cannot be put back in {repository}: {why}")
        if why:
            self._trees.left[repository] = why
            return []
        self._drafts.append(draft)
        return [change for change in changes if change.after]

    def _leave_out_pruned_stashes(self, top: str) -> None:
        planned = self._trees.planned[top].get(state.STASH, "")
        returning = stash_list.only_in(planned, self._trees.on_disk[top].get(state.STASH, ""))
        missing = self._trees.objects_of(top).missing(map(stash_list.commit_of, returning))
        if pruned := [line for line in returning if stash_list.commit_of(line) in missing]:
            self._trees.left |= {_stash_name(top, line): PRUNED for line in pruned}
            self._trees.planned[top][state.STASH] = "\n".join(
                line for line in stash_list.lines(planned) if line not in pruned
            )
            self._trees.share_with_siblings(top)

    def _leave_branches_in_use(self, top: str) -> None:
        """Do not move a branch that is in use in a work tree whose files this undo does not change."""
        now = self._trees.on_disk[top]
        moving = [
            key
            for key, value in self._trees.planned[top].items()
            if key.startswith(state.REF) and value != now.get(key, "")
        ]
        if not moving:
            return
        repo = self._trees.objects_of(top).repo
        planned = [
            each
            for each in linked.work_trees(repo)
            if each.top in self._trees.planned or each.top in self._trees.removed
        ]
        spared = (linked.git_dir(repo, each.name) for each in planned)
        for ref in linked.branches_in_use(repo, but=(self._trees.git_dirs[top], *spared)).intersection(moving):
            if now.get(ref):
                self._trees.keep_value(top, ref, now[ref], _USED_ELSEWHERE)

    def _plans(self, repository: str, tops: list[str]) -> Iterator[tuple[GitChange, str]]:
        """Yield the changes to write, in order, each with the git directory of its work tree."""
        first_top = tops[0]
        returning = {key: each for (owner, key), each in self._trees.returning.items() if owner == repository}
        for top in tops:
            plan = self._plan(top, self._trees.on_disk[top], self._trees.planned[top] | dict.fromkeys(returning, ""))
            for (owner, key), log in self._trees.reflogs.items():
                value = self._trees.planned[top].get(key)
                if top == first_top and owner == repository and value and (key != state.STASH or key in plan.after):
                    plan.after[key] = value
                    plan.reflogs[key] = log
            yield plan, self._trees.git_dirs[top]
        for key, each in returning.items():
            # First restore the git directory as it was when removed. Then take back the older changes in it.
            registering = self._plan(first_top, {}, {key: each.value})
            yield (
                replace(registering, git_dirs={key: each.git_dir} if each.git_dir else {}),
                self._trees.git_dirs[first_top],
            )
            tree = state.work_tree(key, each.value)
            plan = self._plan(tree.top, each.own_values, state.own_values(self._trees.planned[tree.top]))
            if plan.after and not self._files.will_exist(join(tree.top, ".git")):
                self._trees.left[f"the index and HEAD of {tree.top}"] = "its folder does not come back"
            else:
                yield plan, join(repository, f"worktrees/{tree.name}")

    def _plan(self, top: str, before: Values, after: Values) -> GitChange:
        return GitChange(top, self._trees.settings[top], *state.differing(before, after))

    def bring(self, landing: Landing, changes: list[GitChange]) -> GitPart:
        """Put the drafts into holders of the landing. `changes` is what the method `changes` returned."""
        tops = [change.top for change in changes if any(key.startswith(state.INDEX) for key in change.after)]
        tops += (state.work_tree(key, each.value).top for (_, key), each in self._trees.returning.items())
        self._stale_indexes = list(dict.fromkeys(tops))
        directories = [draft.bring(landing, tuple(self._history.roots)) for draft in self._drafts]
        packs = [path for draft in self._drafts for path in draft.packs]
        return GitPart(directories, pack(changes) if changes else b"", packs)

    def refresh_indexes(self) -> None:
        trees = self._trees
        for top in self._stale_indexes:
            # A failure is harmless, since the next `git status` refreshes the index too.
            with suppress(Failure, Denied, OSError), trees.open(top, trees.settings[top], job.Job()) as repo:
                refreshing.land_refreshed_index(repo, self._history)


def _stash_name(top: str, line: str) -> str:
    commit, _, message = line.partition(" ")
    return f"stash {commit[:10]} ({message}) in {top}"
