"""Runs a change in a layer, and leaves an outcome for the worker that lands it. The repository is not written."""

import os
from pathlib import Path

from msgspec.structs import replace

from stockade.calls.frames import pack
from stockade.calls.text import lines_of
from stockade.calls.tool import Effect, Reply
from stockade.git.job import Config, Job, Layout, Located, Setup
from stockade.git.worker import conflicts, guard, overlooked_edits, submodules
from stockade.git.worker.layer.copy import Copy
from stockade.git.worker.layer.outcome import OUTCOME, TRACKED, UNREACHABLE, Outcome
from stockade.git.worker.layer.review import Review
from stockade.git.worker.repository import Repository
from stockade.git.worker.rules import Rules
from stockade.git.worker.runner import GitRunner
from stockade.git.worker.saved import linked, reflogs, state, unreachable
from stockade.guards.facts import Facts
from stockade_policy.files import Files
from stockade_policy.paths import join, upwards


def warm_up(setup: Setup, rules: Rules, facts: Facts) -> None:
    """Pay a new process's costs of first use while it waits as a spare.

    This must not look at the repository: an overlay misses later changes to a name that it has looked up.
    """
    rules.compile(facts)
    with GitRunner(setup, Job(), Layout(os.devnull, os.devnull, os.devnull), Config()) as git:
        git.run("version")


class LayeredRepository(Repository):
    def __init__(self, setup: Setup, job: Job, located: Located, files: Files) -> None:
        assert job.layer
        super().__init__(setup, job, located.layout, located.folder, located.config, files)
        self._layer = job.layer
        self._copy: Copy | None = None

    def begin(self) -> None:
        """Start to read the state before the change, in a copy if the layer is one. Call this before git runs."""
        if self._layer.is_copy:
            self._copy = Copy(self._layer.scratch, self.layout)
            self.layout = self._copy.layout
            self.copy_prefix = self._copy.prefix
        self.only_reads = True
        self._state_before = state.start_reading(self)
        if self._layer.has_work_tree:
            self.index().start_listing()

    def run_effect(self, effect: Effect) -> Reply:
        """Run the effect and write its outcome. If the effect raises, there is no outcome, and nothing lands."""
        other_tree = self.intent.other_tree
        writes_work_tree = self._layer.has_work_tree
        if writes_work_tree:
            submodules.disable_filters(self)
        before, index_before = self._state_before(), self.index()
        if writes_work_tree:
            Path(self._layer.scratch, TRACKED).write_bytes(index_before.text)
            guard.require_git_directory_apart(self, filter(None, self.intent.sources))
        overlooked = overlooked_edits.overlooked_edits(self) if writes_work_tree else set()
        review = Review(self, before, index_before, writes_work_tree=writes_work_tree)
        git_dirs = {}
        if other_tree and other_tree.removes:
            git_dirs[state.WORK_TREE + other_tree.name] = linked.snapshot(self, other_tree.name)
        logs = {}
        if ref := self.intent.loses_reflog:
            logs[state.STASH if ref == reflogs.STASH else ref] = reflogs.read(self, ref)
        self.only_reads = False
        if self._copy and writes_work_tree:
            self.use_work_tree(self._copy.add_work_tree(index_before.paths()))
            linked.refresh_index(self)

        reply = effect()

        state_after, index_after = state.start_reading(self), self.index()
        if index_after.content != index_before.content:
            index_before.start_listing()
            index_after.start_listing()
        after = state.without_others_work_trees(state_after(), before, [other_tree.top] if other_tree else [])
        verdict = review.finish(after, index_after)
        changed_in_index = index_after.paths_changed_since(index_before)
        before |= {state.INDEX + path: index_before.value(path) for path in changed_in_index}
        after |= {state.INDEX + path: index_after.value(path) for path in changed_in_index}
        settings = tuple((key, value) for key, value in self.config.settings if not key.startswith("filter."))
        change = replace(
            state.change_between(self.top, settings, before, after),
            git_dirs=git_dirs,
            reflogs=logs,
            applied_stash=self.intent.applied_stash,
        )
        if self.setup.history.settings and not self.job.dry_run:
            change = unreachable.pack_unreachable(self, change, before, after, join(self._layer.scratch, UNREACHABLE))
        root = self.top if writes_work_tree else None
        if other_tree and not other_tree.removes:
            root = next(filter(os.path.isdir, upwards(other_tree.top)))
        removed = self._copy.keep_only_changes(root) if self._copy else []
        outcome = Outcome(
            change=change,
            doing=self.intent.doing,
            question_ids=verdict.question_ids,
            top=other_tree.top if other_tree else self.top,
            git_dir=self.real_path(linked.git_dir(self, other_tree.name) if other_tree else self.layout.git_dir),
            written_root=root,
            guarded=verdict.guarded,
            secrets=sorted(self.moved_secrets),
            exempt=list(other_tree.exempt if other_tree else verdict.exempt),
            removes_work_tree=bool(other_tree and other_tree.removes),
            overlooked=list(overlooked),
            removed=[*removed, other_tree.top] if other_tree and other_tree.removes else removed,
        )
        draft = Path(self._layer.scratch, f"{OUTCOME}.new")  # a full disk must not leave half an outcome
        draft.write_bytes(pack(outcome))
        draft.rename(draft.with_name(OUTCOME))
        return replace(reply, notice=lines_of(reply.notice, self._left_behind()))

    def _left_behind(self) -> str:
        """Return a notice of the paths that git could not remove from the work tree. Git itself only warns."""
        by_cause: dict[str, list[str]] = {}
        for path, cause in self.not_removed.items():
            if not os.path.isabs(path):  # absolute paths are in the git directory
                by_cause.setdefault(cause, []).append(path)
        return "\n".join(
            f"Git could not remove these ({cause}): {conflicts.list_visible(self, paths)}."
            for cause, paths in by_cause.items()
        )
