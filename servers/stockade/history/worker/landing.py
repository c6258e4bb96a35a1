"""Landing a change whole.

New files wait in a holder: a hidden name in the grant. The change is recorded, and its steps go into the journal.
Each step then swaps a path with its place in the holder, and what was displaced goes to the history.
A landing that fails is rolled back. One that is cut off is left to recovery.
"""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import cache, cached_property
from typing import NamedTuple, Self

from msgspec.structs import replace

from stockade.calls.requests import Rename
from stockade.calls.text import lines_of, one_line, some_of
from stockade.calls.tool import Approval, Changed, Failure
from stockade.history.worker import arriving, attributes, digests, disk, entry_steps, git_steps, image, settling
from stockade.history.worker import stage as stages
from stockade.history.worker.arriving import MAX_MERGE_BYTES, Arrivals, state_with_attributes
from stockade.history.worker.authorship import Authorship
from stockade.history.worker.contents import ROW_BYTES, AwaitedFile, NewContent
from stockade.history.worker.database import Damaged
from stockade.history.worker.displaced import are_small, unremovable_folders
from stockade.history.worker.entries import Entry, Item, State, for_log, grouped, in_order, is_folder, summary
from stockade.history.worker.git_steps import GitPart
from stockade.history.worker.places import Mirrors, PlaceOf, place_finder, top_of
from stockade.history.worker.recording import Recording
from stockade.history.worker.refill import Refills
from stockade.history.worker.stage import ChangedMeanwhile, Stage, is_at_or_below, journal_of
from stockade.history.worker.step import Step
from stockade.history.worker.store import History, Record
from stockade.history.worker.tops import Tops
from stockade.worker.loop import ask_monitor
from stockade_policy.builtin import TRANSIT
from stockade_policy.paths import below, join

_SKIP_REASON = "it was changed just now, is open for writing, or may not be changed"


class Landed(NamedTuple):
    items: list[Item]
    skipped: dict[str, str]  # paths that stay as they were, and why
    lacking: list[str]  # paths that did not get all the attributes that were asked for
    changed: Changed
    notice: str


class Landing:
    def __init__(
        self,
        history: History,
        approval: Approval,
        *,
        lenient: bool = False,
        by_program: bool = False,
        authorship: Authorship | None = None,
        may_settle_later: bool = False,
    ) -> None:
        """A `lenient` landing skips a path that has changed meanwhile, and opens a closed folder for as long as it
        takes.

        Pass `authorship` if the agent wrote the content, or may have, as in a git call. Pass `may_settle_later` only
        if the call does nothing more with the history once this has landed.
        """
        self._authorship = authorship
        self._history = history
        self._approval = approval
        self._lenient = lenient
        self._by_program = by_program
        self._may_settle_later = may_settle_later
        self._open = ExitStack()
        self._journal = self._open.enter_context(closing(journal_of(history)))
        self._stage = Stage(stages.FORMAT, approval.change, history.packed_roots, is_lenient=lenient)
        self._is_prepared = False
        self._skipped: dict[str, str] = {}
        self.refills = Refills()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """If no step was begun, remove the holders and the change's record."""
        stage = self._stage
        try:
            if isinstance(error, Damaged) and stage.steps is None and not stage.expected:
                self._history.database.set_aside()
                stage.number = 0
            if stage.steps is None and (stage.holders or stage.number):
                if stage.number:
                    self._history.forget([stage.number], leaves_gap=False)
                stages.finish(self._history, self._journal, stage)
        finally:
            self._open.close()

    @cached_property
    def _recording(self) -> Recording | None:
        return Recording(self._history, self._approval) if self._history.settings else None

    def reserve(self, folder: str) -> str:
        """Return a new path for a holder in the folder, and note it in the journal. Nothing is created yet."""
        self._stage.holders.append(join(folder, TRANSIT + os.urandom(8).hex()))
        self._journal.write(self._stage)
        return self._stage.holders[-1]

    def empty_holder(self, folder: str) -> str:
        holder = self.reserve(folder)
        disk.make(holder, State("folder", 0o700))
        return holder

    def bring(self, source: str, root: str, entries: list[Entry], folder: str = "") -> Mirrors:
        """Move or copy `source`, a folder in the history that mirrors `root`, to a new holder.

        The holder lies in `folder`, or by default in `root`. It stands for `root` among the mirrors that are returned.
        """
        holder = self.reserve(folder or root)
        new = {entry.path: entry.after for entry in entries if entry.after and entry.path != root}
        staged_at = place_finder({root: source})
        staged_state = cache(lambda path: state_with_attributes(staged_at(path)))

        def can_be_copied(path: str) -> bool:
            staged = staged_state(path)
            return not staged or not (attributes.foreign_acls(staged.attributes) or new[path].links > 1)

        is_copied = are_small([state for state in new.values() if state.kind == "file"]) and all(
            map(can_be_copied, new)
        )
        if not is_copied and ask_monitor(Rename(source, holder)):
            return {root: holder}
        disk.make(holder, State("folder", 0o700))
        # Each entry waits directly in the holder, which spares making and removing the folders above it.
        swapped = in_order(entry for entry in entries if not (is_folder(entry.before) and is_folder(entry.after)))
        tops = [top.path for top, _ in grouped(swapped) if "/" in below(top.path, root)]
        mirrors = {root: holder} | {path: join(holder, f"{TRANSIT}entry-{number}") for number, path in enumerate(tops)}
        slot_of = place_finder(mirrors)
        for entry in swapped:
            if entry.path in new and (staged := staged_state(entry.path)):
                state = replace(new[entry.path], attributes=staged.attributes or None)
                disk.make(slot_of(entry.path), state, staged_at(entry.path))
        return mirrors

    def bring_all(self, source: str, root: str, entries: list[Entry]) -> dict[str, str]:
        """Like `bring`, but with a holder on each mount that the entries need. Return the holders by the folders that
        they mirror.

        Without a `source`, all the entries must be removals.
        """
        if not entries:
            return {}
        by_top: dict[str, list[Entry]] = {}
        mount_points = disk.mount_points()
        tops = Tops(entries, mount_points | {root})
        grants = Tops(entries, mount_points.union(self._history.roots))
        for entry in entries:
            above = root if entry.path == root else os.path.dirname(entry.path)
            by_top.setdefault(tops.of_folder(above), []).append(entry)
        mirrors: dict[str, str] = {}
        for top in sorted(by_top, key=len, reverse=True):
            # Only a holder at the top of a grant can be renamed to and from the history.
            folder = grants.of_folder(top) if grants.of_folder(top) in self._history.roots else top
            if source:
                mirrors |= self.bring(join(source, below(top, root)), top, by_top[top], folder)
            else:
                mirrors[top] = self.empty_holder(folder)
        return mirrors

    def borrow(self, holder: str, waiting: list[AwaitedFile]) -> None:
        """Record that files are about to leave the history for this holder, so that any that do not land go back."""
        with self._history.transaction():
            self._history.contents.expect(holder, self._history.packed_roots, waiting)
        self._stage.expected.append(holder)
        self._journal.write(self._stage, durable=True)
        self.refills.originals.update(each.inode for each in waiting)

    def prepare(self, entries: list[Entry], new_at: PlaceOf, git: GitPart | None = None) -> list[Entry]:
        """Do everything that can refuse the change or ask the person. Return the entries that can land.

        `land` calls this, unless the caller has done so to learn the outcome before bringing any files.
        """
        self._is_prepared = True
        git = git or GitPart()
        if not entries and not git.record:
            return entries
        image.settle_inodes(entries)
        if obstacles := unremovable_folders(entries):
            if not self._lenient:
                fix = "The user can remove it with that user's rights. Work on the other entries one by one."
                raise Failure(f"Permission denied, so nothing was done: {some_of(obstacles.values(), 3)}. {fix}")
            entries = self._skip(entries, obstacles)
        if not self._recording:
            for entry in entries:
                if entry.before and entry.after and (now := state_with_attributes(entry.path)):
                    entry.before = replace(entry.before, attributes=now.attributes)
                    self.refills.decide(entry, new_at)
            return entries
        if changed := self._recording.examine(entries, lambda entry: self.refills.decide(entry, new_at)):
            if not self._lenient:
                raise ChangedMeanwhile(changed[0])
            return self.prepare(self._skip(entries, dict.fromkeys(changed, _SKIP_REASON)), new_at, git)
        self._recording.make_room(entries, git.record, git.packs)
        return entries

    def _skip(self, entries: list[Entry], reasons: dict[str, str]) -> list[Entry]:
        """Return the entries without the paths in `reasons`, and without any folder that was to be added or deleted
        with them.
        """
        for top, inner in grouped(in_order(entry for entry in entries if not entry.moved_to)):
            for each in (top, *inner):
                if each.path in reasons:
                    self._skipped[top.path] = reasons[each.path]
        staying = set(self._skipped)
        return [entry for entry in entries if entry.moved_to or not is_at_or_below(entry.path, staying)]

    def land(self, entries: list[Entry], mirrors: Mirrors, *, undoes: str = "", git: GitPart | None = None) -> Landed:
        """Record the entries and put them in place. `mirrors` maps paths to the holders that stand for them.

        No entry may lie inside a folder that is moved, except another move.
        """
        slot_of = place_finder(mirrors)
        git = git or GitPart()
        entries = in_order(entries if self._is_prepared else self.prepare(entries, slot_of, git))
        moves = [entry for entry in entries if entry.moved_to]
        others = [entry for entry in entries if not entry.moved_to]
        swapped = [entry for entry in others if not (is_folder(entry.before) and is_folder(entry.after))]
        self._stage.folders = [  # from the inside out, since a folder's mode can shut us out
            (each.path, each.after) for each in reversed(others) if each.after and _gets_mode_last(each)
        ]
        if self._authorship:
            self._authorship.mark_arrivals(swapped, slot_of)
        arrivals = Arrivals(swapped, slot_of, hashes=bool(self._history.settings))
        groups = grouped(swapped)
        steps = [entry_steps.for_entry(entry, inner, slot_of(entry.path), arrivals.states) for entry, inner in groups]
        lacking = self._fill_in_new_states(swapped, slot_of, arrivals)
        if moves and mirrors:
            holder_for_moves = cache(self.empty_holder)
            steps = entry_steps.with_moves(
                steps, moves, lambda path: holder_for_moves(top_of(os.path.dirname(path), mirrors))
            )
        else:
            steps += map(entry_steps.direct_move, moves)
        files = [slot_of(path) for path, state in arrivals.states.items() if self._is_new_file(state)]
        for directory in git.directories:
            steps = git_steps.with_git_steps(steps, directory)
            files += git_steps.new_files(directory)
        items = summary(entries)
        record = Record(self._approval, entries, items, undoes, git.record, is_by_program=self._by_program)
        if self._recording and self._may_settle_later and settling.can_wait(self._stage, entries, steps, arrivals):
            self._stage.unsettled = self._recording.for_journal(record, arrivals.contents.values())
            if self._stage.unsettled:
                settling.land(self._history, self._journal, self._stage, steps[0], self._open)
                return self._result(items, lacking, [self._recording.notice])
        synced = arriving.start_sync(files, self._stage.holders)
        if (entries or git.record) and self._recording:
            if not self._stage.holders:  # otherwise the journal names the change already
                self._journal.write(self._stage)
            self._recording.write(self._stage, record, arrivals.contents.values(), slot_of)
        synced.result()
        return self._carry_out(steps, items, lacking)

    def _is_new_file(self, state: State | None) -> bool:
        return bool(state and state.kind == "file" and state.inode not in self.refills.originals)

    def _fill_in_new_states(self, entries: list[Entry], slot_of: PlaceOf, arrivals: Arrivals) -> list[str]:
        """Set each entry's `after` to what will really be there.

        Return the paths that lack a mode or attribute that was asked for.
        """
        lacking = []
        for entry in entries:
            if not entry.after or not (new := arrivals.states[entry.path]):
                continue
            if refill := self.refills.for_entry(entry, slot_of, new):
                self._stage.refills.append(refill)
                new = refill.wanted
            if entry.after.attributes is not None and not _gets_mode_last(entry) and _lacks_rights(new, entry.after):
                lacking.append(entry.path)
            entry.after = replace(new, mode=entry.after.mode) if is_folder(new) else new
            entry.new = new.digest
        return lacking

    def _carry_out(self, steps: list[Step], items: list[Item], lacking: list[str]) -> Landed:
        stage = self._stage
        if stages.needs_journal(steps, stage):
            self._journal.write(replace(stage, steps=steps), durable=True)
        stage.steps = steps
        folders = stage.folders
        _taken, not_taken, error = stages.take_all(steps, lenient=self._lenient)
        notices = stages.close(self._history, self._journal, stage, not_taken)
        finished = stages.finish(self._history, self._journal, stage)
        if error:
            raise error
        for step in not_taken:
            self._skipped[step.path] = _SKIP_REASON
        for path, wanted in folders:
            found = state_with_attributes(path) if wanted.attributes is not None else None
            if found and _lacks_rights(found, wanted):
                lacking.append(path)
                if stage.number:
                    self._history.correct_after(stage.number, path, found)
        skipped = {step.path for step in not_taken}
        items = [item for item in items if not is_at_or_below(item.path, skipped)]
        return self._result(items, [*lacking, *finished.not_refilled], [*notices, *finished.said])

    def _result(self, items: list[Item], lacking: list[str], notices: Iterable[str]) -> Landed:
        if self._authorship:
            notices = [*notices, self._authorship.notice]
        if self._stage.number and self._recording:
            notices = [*notices, self._recording.notice, self._recording.trim()]
        changed = for_log(self._approval.change if self._history.settings else "", items)
        return Landed(items, self._skipped, lacking, changed, lines_of(*notices))

    def move(self, source: str, state: State, target: str) -> Landed:
        return self.land([Entry(source, state, None, moved_to=target)], {})

    def append(self, fd: int, path: str, before: State, data: bytes) -> Landed:
        """Append in place, so that a program that holds the file open goes on writing to the same file."""
        entry = Entry(path, before, replace(before, size=before.size + len(data), mtime=0, ctime=0))
        items = summary([entry])
        stage = self._stage
        stage.appended = path
        if self._recording:
            self._journal.write(stage)
            self._record_append(self._recording, entry, data, items)
        written = 0
        try:
            while written < len(data):
                written += os.write(fd, data[written:])
        except OSError:
            if os.fstat(fd).st_size == before.size + written:
                os.ftruncate(fd, before.size)
            raise
        if self._authorship:
            self._authorship.mark(path, path)
        stage.steps = []
        return self._result(items, [], stages.finish(self._history, self._journal, stage).said)

    def _record_append(self, recording: Recording, entry: Entry, data: bytes, items: list[Item]) -> None:
        """Record an append. Keep a small file whole, for merges and diffs.

        Of a large file, keep only the added bytes.
        """
        assert entry.before and entry.after
        old = disk.read(entry.path, entry.before.size) if entry.after.size <= MAX_MERGE_BYTES else None
        if old is not None and not recording.examine([entry], keeps_its_inode=lambda _: True):
            data = old + data
            entry.after = replace(entry.after, digest=digests.of_bytes(data), attributes=entry.before.attributes)
        else:
            entry.appended = True
        entry.new = digests.of_bytes(data)
        recording.make_room([entry])
        new = NewContent(entry.new, ROW_BYTES + len(data), data)
        recording.write(self._stage, Record(self._approval, [entry], items), [new], slot_of=lambda path: path)


def lacking_notice(paths: list[str]) -> str:
    names = some_of(map(one_line, paths))
    return f"The group or the attributes of {names} could not be carried over." if paths else ""


def _lacks_rights(found: State, wanted: State) -> bool:
    return found.mode != wanted.mode or found.attributes not in (None, wanted.attributes)


def _gets_mode_last(entry: Entry) -> bool:
    """Return whether the entry is a folder whose mode and attributes are set after all steps.

    A new folder waits with full access for its owner, and a folder that stays has no step of its own.
    """
    assert entry.after
    return is_folder(entry.after) and (is_folder(entry.before) or entry.after.mode & 0o700 != 0o700)
