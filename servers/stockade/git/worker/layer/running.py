"""Runs a change in a layer, and leaves an outcome for the worker that lands it. The repository is not written."""

import os
from pathlib import Path

from msgspec.structs import replace

from stockade.calls.frames import pack
from stockade.calls.text import lines_of
from stockade.calls.tool import Effect, Reply
from stockade.git.job import Job, Located, Setup
from stockade.git.worker import conflicts, disk, guard, submodules
from stockade.git.worker.layer.copy import Copy
from stockade.git.worker.layer.outcome import OUTCOME, UNREACHABLE, Outcome
from stockade.git.worker.layer.review import Review
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import linked, reflogs, state, unreachable
from stockade_policy.files import Files
from stockade_policy.paths import join, upwards


class LayeredRepository(Repository):
    def __init__(self, setup: Setup, job: Job, located: Located, files: Files) -> None:
        assert job.layer
        super().__init__(setup, job, located.layout, located.folder, located.config, files)
        self._layer = job.layer
        self._copy: Copy | None = None

    def copy_git_directory(self) -> None:
        """Where the layer is a copy. Call it before git runs."""
        if self._layer.is_copy:
            self._copy = Copy(self._layer.scratch, self.layout)
            self.layout = self._copy.layout
            self.copy_prefix = self._copy.prefix

    def carry_out(self, effect: Effect) -> Reply:
        """If the effect raises, no outcome is left, and the layer is thrown away."""
        other = self.intent.other_tree
        writes = self._layer.has_work_tree
        if writes:
            submodules.disable_filters(self)
        before = state.read(self)
        marks = state.marks(before)
        if writes:
            guard.require_git_directory_apart(self, filter(None, self.intent.sources), marks)
        overlooked = disk.overlooked_edits(self, marks) if writes else set()
        review = Review(self, before, writes_work_tree=writes)
        git_dirs = {}
        if other and other.removes:
            git_dirs[state.WORK_TREE + other.name] = linked.snapshot(self, other.name)
        logs = {}
        if ref := self.intent.loses_reflog:
            logs[state.STASH if ref == reflogs.STASH else ref] = reflogs.read(self, ref)
        if self._copy and writes:
            self.use_work_tree(self._copy.add_work_tree(marks))
            linked.refresh_index(self)

        reply = effect()

        after = state.without_others_work_trees(state.read(self), before, [other.top] if other else [])
        settings = tuple((key, value) for key, value in self.config.settings if not key.startswith("filter."))
        verdict = review.finish(after)
        change = replace(
            state.change_between(self.top, settings, before, after),
            git_dirs=git_dirs,
            reflogs=logs,
            applied_stash=self.intent.applied_stash,
        )
        if self.setup.history.settings and not self.job.dry_run:
            change = unreachable.keep(self, change, before, after, join(self._layer.scratch, UNREACHABLE))
        root = self.top if writes else None
        if other and not other.removes:
            root = next(filter(os.path.isdir, upwards(other.top)))
        removed = self._copy.keep_only_changes(root) if self._copy else []
        outcome = Outcome(
            change=change,
            doing=self.intent.doing,
            question_ids=verdict.question_ids,
            top=other.top if other else self.top,
            git_dir=self.real(linked.git_dir(self, other.name) if other else self.layout.git_dir),
            written_root=root,
            guarded=verdict.guarded,
            secrets=sorted(self.moved_secrets),
            exempt=list(other.exempt if other else verdict.exempt),
            tracked=list(marks if writes else ()),
            removes_work_tree=bool(other and other.removes),
            overlooked=list(overlooked),
            removed=[*removed, other.top] if other and other.removes else removed,
        )
        Path(self._layer.scratch, OUTCOME).write_bytes(pack(outcome))
        return replace(reply, notice=lines_of(reply.notice, self._left_behind()))

    def _left_behind(self) -> str:
        """Git only warns of a path that it cannot remove from the work tree."""
        by_cause: dict[str, list[str]] = {}
        for path, cause in self.not_removed.items():
            if not os.path.isabs(path):  # those are in the git directory
                by_cause.setdefault(cause, []).append(path)
        return "\n".join(
            f"Git could not remove these ({cause}): {conflicts.shown(self, paths)}."
            for cause, paths in by_cause.items()
        )
