"""Judging what git wrote into its layer, and landing it whole or not at all. This worker has the real grants."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stockade.calls.frames import pack, unpack
from stockade.calls.text import one_line
from stockade.calls.tool import Denied, Failure, Reply
from stockade.git.details import Details
from stockade.git.job import NEW_OBJECTS, SCRATCH, GitLanding, Job, Setup
from stockade.git.worker import conflicts, guard, own_blobs
from stockade.git.worker.intent import with_twin
from stockade.git.worker.layer import git_files, new_objects, refreshing
from stockade.git.worker.layer.outcome import (
    COPIED_GIT_DIRECTORY,
    COPIED_WORK_TREE,
    OUTCOME,
    TRACKED,
    UNREACHABLE,
    Outcome,
)
from stockade.git.worker.layer.own_secrets import OwnSecrets
from stockade.git.worker.listing import Listing
from stockade.git.worker.repository import Repository
from stockade.git.worker.rules import Rules
from stockade.git.worker.saved import state
from stockade.guards.worker import links
from stockade.history.steps import Layer
from stockade.history.worker import disk
from stockade.history.worker import layer as layers
from stockade.history.worker.authorship import Authorship
from stockade.history.worker.entries import Entry, State, in_order, is_folder
from stockade.history.worker.git_steps import GitFiles, GitPart
from stockade.history.worker.judge import Judge, planned_links
from stockade.history.worker.landing import Landing
from stockade.history.worker.stage import ChangedMeanwhile
from stockade.history.worker.store import History
from stockade_policy.decision import deny
from stockade_policy.files import Files
from stockade_policy.paths import below, join, within

_QUESTION_KEY = "question-key"


class Lander:
    def __init__(self, setup: Setup, rules: Rules) -> None:
        self._rules = rules
        self._setup = setup
        self._history = History(setup.history)

    def prepare(self, layer: Layer) -> str:
        """Create the layer's folders. Returns why that failed, or ""."""
        try:
            os.mkdir(join(layer.folder, SCRATCH), 0o700)
            layers.prepare(layer)
        except OSError as error:
            return f"its folder cannot be prepared: {error.strerror}"
        return ""

    def discard(self, layer: Layer) -> None:
        layers.remove(layer)

    def land(self, request: GitLanding) -> Reply:
        """Judge and land a layer."""
        outcome_file = Path(request.layer.folder, SCRATCH, OUTCOME)
        try:
            if not outcome_file.exists():
                return Reply()
            files = self._rules.with_facts(request.located.facts)
            return _Change(
                self._setup, self._history, files, request, unpack(outcome_file.read_bytes(), Outcome)
            ).land()
        except ChangedMeanwhile as error:
            layout = request.located.layout
            is_index = error.path == join(layout.git_dir, "index")
            repeat = is_index or git_files.may_be_packing(layout.common_dir, error.path)
            message = str(error)
            if within(error.path, layout.common_dir) and error.path.endswith(".lock") and disk.state_of(error.path):
                advice = "If no git is running, the user can remove it."
                message = f"Git's lock {one_line(error.path)} exists, so nothing was done. {advice}"
            return Reply(message, failed=True, data=Details(repeat="as it was" if repeat else "").packed())
        except OSError as error:
            raise Failure(f"Git's changes could not be written, so nothing was done: {error.strerror}.") from None


class _Change:
    def __init__(self, setup: Setup, history: History, files: Files, request: GitLanding, outcome: Outcome) -> None:
        self._history = history
        self._own_secrets = OwnSecrets(history.folder)
        self._request = request
        self._layer = request.layer
        self._is_copy = not request.layer.grants  # it has no overlays
        self._outcome = outcome
        tracked = Path(request.layer.folder, SCRATCH, TRACKED)
        self._tracked = Listing(tracked.read_bytes() if tracked.exists() else b"\0")
        self._rewritten: list[str] = []  # files that git wrote with the content that they have
        located = request.located
        self._common_dir = located.layout.common_dir
        if outcome.top != located.layout.top and outcome.written_root:
            files = with_twin(files, located.layout.top, outcome.top)
        layout = replace(located.layout, top=outcome.top, git_dir=outcome.git_dir)
        # No filter may run here, where all the grants can be written.
        config = replace(located.config, settings=outcome.change.settings, promisors=())
        self._repo = Repository(setup, Job(approval=request.approval), layout, outcome.top, config, files)

    def _upper(self, root: str, name_in_copy: str) -> str:
        upper = f"{self._layer.folder}/{SCRATCH}/{name_in_copy}" if self._is_copy else layers.uppers(self._layer)[root]
        if not is_folder(disk.state_of(upper)):
            raise Failure("Git's layer has been damaged, so nothing was done.")
        return upper

    def land(self) -> Reply:
        outcome = self._outcome
        entries = self._work_tree_entries()
        self._require_allowed(entries)
        upper = self._upper(self._common_dir, COPIED_GIT_DIRECTORY)
        removed = [path for path in outcome.removed if within(path, self._common_dir)]
        git_entries = git_files.changes(self._common_dir, upper, removed, self._layer.started, git_files.NEVER_LANDS)
        if self._request.dry_run or not (entries or git_entries or state.deletes_a_ref(outcome.change.after)):
            return Reply()
        change = outcome.change
        unreachable = join(self._layer.folder, f"{SCRATCH}/{UNREACHABLE}")
        packs = [unreachable] if disk.state_of(unreachable) else []
        taken_by_git = [join(change.top, key.removeprefix(state.INDEX)) for key in state.staged(change.after)]
        taken_by_git += (entry.path for entry in entries if _is_file(entry.before))
        self._own_secrets.remember(taken_by_git)
        first_stored = own_blobs.about_to_arrive(
            self._repo, taken_by_git, f"{self._layer.folder}/{SCRATCH}/{NEW_OBJECTS}"
        )
        authorship = Authorship(self._repo.files, self._own_secrets.knows) if self._own_secrets.knows_any() else None
        with Landing(self._history, self._request.approval, authorship=authorship) as landing:
            mirrors = self._bring(landing, entries)
            record = pack([change]) if change.after or (entries and change.applied_stash) else b""
            git = GitPart([self._bring_git_files(landing, upper, git_entries)], record, packs)
            landed = landing.land(entries, mirrors, git=git)
        own_blobs.remember(self._repo, first_stored)
        is_stale = outcome.written_root and not self._refresh_index(entries)
        details = Details(stale_index=self._repo.layout if is_stale else None).packed()
        if not entries and not change.after:
            return Reply(data=details)
        moved = (value for key, value in change.after.items() if key == state.HEAD or key.startswith(state.REF))
        commits = tuple(value for value in moved if value and not value.startswith(state.REF))
        return Reply(notice=landed.notice, changed=replace(landed.changed, commits=commits), data=details)

    def _work_tree_entries(self) -> list[Entry]:
        """Return the entries for what git changed in the work tree. Raises if any of them cannot land."""
        outcome = self._outcome
        # The person can allow what the rules deny, so the judge gets only the grants. `_require_allowed` applies the
        # rules.
        judge = Judge(lambda: Files(self._repo.files.grants), self._layer, by_content=True)
        if outcome.written_root:
            judge.judge(outcome.written_root, self._upper(outcome.written_root, COPIED_WORK_TREE))
        self._rewritten = judge.rewritten
        if judge.in_use:
            shown = self._shown(judge.in_use[0])
            advice = "Try again when that has ended."
            raise Failure(f"Another process has {shown} open for writing, so nothing was done. {advice}")
        exposing = links.exposing(self._repo.files, planned_links(judge.entries)) if _has_link(judge.entries) else ()
        if refused := judge.dropped | dict.fromkeys(exposing, links.RULE):
            path, why = min(refused.items())
            reason = f"git would change {self._shown(path)}, which cannot land ({why})"
            rule = why if "[" in why else "git.changes"  # `why` is either a rule with its pattern, or plain words
            raise Denied(deny(rule, reason, "The user can do this with their own git."))
        if judge.conflicts:
            raise ChangedMeanwhile(self._shown(judge.conflicts[0]))
        # A folder that git has removed and made again keeps the mode that it had.
        entries = [entry for entry in judge.entries if not (is_folder(entry.before) and is_folder(entry.after))]
        for path in outcome.removed:
            if not within(path, self._common_dir):
                entries += git_files.removal_entries(path, self._layer.started)
        return in_order(entries)

    def _shown(self, path: str) -> str:
        top = self._outcome.top
        return "a hidden file" if within(path, top) and self._repo.hidden(below(path, top)) else one_line(path)

    def _require_allowed(self, entries: list[Entry]) -> None:
        """Refuse a change that would lose work or leave the work tree, and ask the person about guarded paths."""
        repo = self._repo
        outcome = self._outcome
        written = []
        replaced = set()
        for entry in entries:
            if not within(entry.path, outcome.top):
                if entry.before or not within(outcome.top, entry.path):  # a new work tree may need new folders
                    raise Failure(f"Git wrote {one_line(entry.path)}, outside the work tree, so nothing was done.")
            elif _is_file(entry.before) or _is_file(entry.after):
                path = below(entry.path, outcome.top)
                written.append(path)
                if _is_file(entry.before):
                    replaced.add(path)
        exempt = set(outcome.exempt)
        guarded = guard.guarded(repo, [path for path in written if path not in exempt]) | outcome.guarded
        vouched_for = {join(outcome.top, path) for path in (*guarded, *exempt)}  # unless the person declines below
        for entry in entries:
            entry.is_vouched_for = entry.path in vouched_for
        if written and outcome.written_root and repo.config.unlisted_filters and outcome.top == outcome.change.top:
            with repo:
                guard.check_filters(repo, written, staging=False)
        if outcome.written_root:
            # An untracked hidden file counts as replaced even if it is unchanged. Otherwise the reply would reveal
            # whether it equals the incoming file.
            newly_tracked = (path for path in guarded if outcome.change.after.get(state.INDEX + path))
            replaced.update(path for path in newly_tracked if self._is_hidden_file(path))
        require_nothing_lost(repo, replaced, self._tracked, outcome)
        guarded = {each.path: each.rule for each in outcome.secrets} | guarded
        if guarded:
            guard.require_confirmed(repo, outcome.doing, guarded, outcome.question_ids, self._question_key())

    def _question_key(self) -> bytes:
        """Return the secret key for questions. It is stored, so that `stockade approve` works after a restart."""
        path = Path(self._history.folder, _QUESTION_KEY)
        if not path.exists():
            with tempfile.NamedTemporaryFile(dir=self._history.folder, buffering=0) as fresh:
                fresh.write(os.urandom(32))
                with suppress(FileExistsError):  # another server was quicker
                    os.link(fresh.name, path)
        return path.read_bytes()

    def _is_hidden_file(self, path: str) -> bool:
        return bool(self._repo.hidden(path)) and _is_file(disk.state_of(join(self._outcome.top, path)))

    def _bring(self, landing: Landing, entries: list[Entry]) -> dict[str, str]:
        root = self._outcome.written_root or os.path.dirname(self._outcome.top)
        upper = self._upper(root, COPIED_WORK_TREE) if self._outcome.written_root else ""
        return landing.bring_all(upper, root, entries)

    def _bring_git_files(self, landing: Landing, upper: str, entries: list[Entry]) -> GitFiles:
        common_dir = self._common_dir
        grants = tuple(self._history.roots)
        private = f"{self._layer.folder}/{SCRATCH}/{NEW_OBJECTS}"
        objects = new_objects.bring(landing, private, join(common_dir, "objects"), grants)
        objects += new_objects.bring(landing, join(upper, "lfs"), join(common_dir, "lfs"), grants)
        mirrors = landing.bring(upper, common_dir, entries)
        holder = mirrors[common_dir]
        deletes = state.deletes_a_ref(self._outcome.change.after)
        entries = git_files.pin_packed_refs(common_dir, entries, holder, self._layer.started, deletes=deletes)
        return GitFiles(common_dir, mirrors, entries, git_files.locks(common_dir, entries), objects)

    def _refresh_index(self, entries: list[Entry]) -> bool:
        """Refresh the index, since landing gives each file a new change time.

        Returns False if the index stays stale for files that can only be compared through a filter.
        """
        repo = self._repo
        written = [below(path, repo.top) for path in self._rewritten]
        written += (below(entry.path, repo.top) for entry in entries if _is_file(entry.after))
        stale = None if self._is_copy else self._still_tracked(written)  # in a copy, every file has other times
        if stale == []:
            return True
        with suppress(Failure, OSError), repo:  # the change has landed, and `git status` refreshes the index too
            refreshing.land_refreshed_index(repo, self._history, stale)
            if repo.config.filters:
                paths = stale or [*written, *self._tracked.paths()]
                return set(guard.filters_of(repo, paths).values()).isdisjoint(repo.config.filters)
        return True

    def _still_tracked(self, paths: list[str]) -> list[str]:
        changed = self._outcome.change.after
        return [path for path in paths if changed.get(state.INDEX + path, self._tracked.value(path))]


def _has_link(entries: list[Entry]) -> bool:
    return any(entry.after and entry.after.kind == "link" for entry in entries)


def _is_file(found: State | None) -> bool:
    """Return whether something exists that is not a folder. A link counts as a file."""
    return found is not None and not is_folder(found)


def require_nothing_lost(repo: Repository, replaced: set[str], tracked: Listing, outcome: Outcome) -> None:
    """Refuse a change that destroys untracked files or overlooked edits.

    Git overwrites an ignored file, and removes a folder that is in its way with everything in it.
    """
    if not outcome.removes_work_tree and (lost := [path for path in replaced if not tracked.value(path)]):
        shown = conflicts.list_visible(repo, lost)
        raise Failure(f"This would overwrite untracked or ignored files: {shown}. Move them first.")
    if edits := replaced.intersection(outcome.overlooked):
        raise Failure(
            f"This would overwrite edits to files that git is told to overlook: {conflicts.list_visible(repo, edits)}. "
            "The user can clear their assume-unchanged or skip-worktree flag."
        )
