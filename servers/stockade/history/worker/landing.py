"""Landing a change whole.

New files wait in a holder: a hidden name in the grant. The change is recorded, and its steps go into the journal.
Each step then swaps a path with its place in the holder, and what was displaced goes to the history.
A landing that fails is rolled back. One that is cut off is left to recovery.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, Self

from msgspec.structs import replace

from stockade.calls.text import lines_of, one_line, some_of
from stockade.calls.tool import Approval, Changed, Failure
from stockade.history.worker import arriving, attributes, digests, disk, git_steps, refill
from stockade.history.worker import stage as stages
from stockade.history.worker.arriving import MAX_MERGED, Arrivals, with_attributes
from stockade.history.worker.contents import ROW_BYTES, New, Waiting
from stockade.history.worker.database import Damaged
from stockade.history.worker.displaced import are_small, why_not_removable
from stockade.history.worker.entries import Entry, Item, State, for_log, grouped, in_order, is_folder, summary
from stockade.history.worker.git_steps import GitPart
from stockade.history.worker.recording import Recording
from stockade.history.worker.stage import ChangedMeanwhile, Stage, is_covered, journal_of
from stockade.history.worker.step import Step, fingerprint
from stockade.history.worker.store import History, Record
from stockade.worker.loop import have_renamed
from stockade_policy.builtin import TRANSIT
from stockade_policy.paths import below, join, upwards

PlaceOf = Callable[[str], str]


class Landed(NamedTuple):
    items: list[Item]
    skipped: dict[str, str]  # paths that stay as they were, and why
    lacking: list[str]  # paths that did not get all the attributes that were asked for
    changed: Changed
    notice: str


def places(mirrors: Mapping[str, str]) -> PlaceOf:
    """`mirrors` has paths, and the folder that stands for each."""

    def place_of(path: str) -> str:
        top = next(above for above in upwards(path) if above in mirrors)
        return join(mirrors[top], below(path, top))

    return place_of


class Landing:
    def __init__(self, history: History, approval: Approval, *, lenient: bool = False) -> None:
        """A lenient one skips a path that has changed meanwhile, and opens a closed folder for as long as it takes."""
        self._history = history
        self._approval = approval
        self._lenient = lenient
        self._journal = journal_of(history)
        self._stage = Stage(stages.FORMAT, approval.change, history.packed_roots, is_lenient=lenient)
        self._is_prepared = False
        self._refilled: set[str] = set()
        self._spare_inodes: dict[str, str] = {}
        self._borrowed: set[int] = set()  # inodes
        self._skipped: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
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
            self._journal.close()

    @cached_property
    def _recording(self) -> Recording | None:
        return Recording(self._history, self._approval) if self._history.settings else None

    def reserve(self, folder: str) -> str:
        """A holder's path. Nothing is there yet."""
        self._stage.holders.append(join(folder, TRANSIT + os.urandom(8).hex()))
        self._journal.write(self._stage)
        return self._stage.holders[-1]

    def empty_holder(self, folder: str) -> str:
        disk.make(holder := self.reserve(folder), State("folder", 0o700))
        return holder

    def bring(self, source: str, root: str, entries: list[Entry], folder: str = "") -> str:
        """A holder that mirrors `root`, from a folder in the history that does. It lies in `folder`, or in `root`."""
        holder = self.reserve(folder or root)
        new = {below(entry.path, root): entry.after for entry in entries if entry.after and entry.path != root}
        is_copied = are_small([state for state in new.values() if state.kind == "file"])
        if is_copied:
            found = {name: with_attributes(join(source, name)) for name in new}
            new = {name: replace(new[name], attributes=state.attributes) for name, state in found.items() if state}
            is_copied = not any(attributes.foreign_lists(state.attributes) or state.links > 1 for state in new.values())
        if not is_copied and have_renamed(source, holder):
            return holder
        disk.make(holder, State("folder", 0o700))
        for name, state in new.items():
            if disk.state_of(staged := join(source, name)):
                disk.make_folders(os.path.dirname(join(holder, name)))
                disk.make(join(holder, name), replace(state, attributes=state.attributes or None), staged)
        return holder

    def borrow(self, holder: str, waiting: list[Waiting]) -> None:
        """Before files leave the history for that holder. Those that then do not land go back."""
        with self._history.transaction():
            self._history.contents.expect(holder, self._history.packed_roots, waiting)
        self._stage.expected.append(holder)
        self._journal.write(self._stage, durable=True)
        self._borrowed.update(each.inode for each in waiting)

    def use_inode(self, path: str, slot: str) -> None:
        """Once the new file at `path` has landed, its content moves into the file that waits at `slot`."""
        self._spare_inodes[path] = slot

    def prepare(self, entries: list[Entry], new_at: PlaceOf, git: GitPart | None = None) -> list[Entry]:
        """All that can refuse the change, or ask the person. Gives the entries that can land.

        `land` does it, unless a caller had to know before it brought anything.
        """
        self._is_prepared = True
        git = git or GitPart()
        if not entries and not git.record:
            return entries
        if any(entry.before and entry.before.is_foreign for entry in entries):
            entries = self._removable(entries)

        def keeps_its_inode(entry: Entry) -> bool:
            new = entry.before and attributes.needs_its_inode(entry.before) and with_attributes(new_at(entry.path))
            if not new or entry.path in self._spare_inodes:
                return False
            is_original = new.inode in self._borrowed and attributes.needs_its_inode(new)
            if not is_original and refill.is_needed(entry, new) and refill.is_possible(entry):
                self._refilled.add(entry.path)
            return entry.path in self._refilled

        if not self._recording:
            for entry in entries:
                if entry.before and entry.after and (now := with_attributes(entry.path)):
                    entry.before = replace(entry.before, attributes=now.attributes)
                    keeps_its_inode(entry)
            return entries
        for path in self._recording.examine(entries, keeps_its_inode):
            if not self._lenient:  # otherwise its step finds the same
                raise ChangedMeanwhile(path)
        self._recording.make_room(entries, git.record, git.packs)
        return entries

    def _removable(self, entries: list[Entry]) -> list[Entry]:
        """A folder can be renamed whoever owns what is in it. But then it could never be removed from the history."""
        for top, inner in grouped(in_order(entry for entry in entries if not entry.moved_to)):
            going = (each for each in (top, *inner) if is_folder(each.before) and not is_folder(each.after))
            for folder in (each.path for each in going if each.before and each.before.is_foreign):
                with suppress(FileNotFoundError, NotADirectoryError):  # its step finds that
                    if why := why_not_removable(folder):
                        self._skipped[top.path] = f"{one_line(folder)} cannot be emptied, since {why}"
        if self._skipped and not self._lenient:
            mend = "The user can remove it with that user's rights. Work on the other entries one by one."
            raise Failure(f"Permission denied, so nothing was done: {some_of(self._skipped.values(), 3)}. {mend}")
        staying = set(self._skipped)
        return [entry for entry in entries if not is_covered(entry.path, staying)]

    def land(
        self, entries: list[Entry], mirrors: Mapping[str, str], *, undoes: str = "", git: GitPart | None = None
    ) -> Landed:
        """`mirrors` has paths, and the holder that stands for each. What is moved holds no entry but other moves."""
        slot_of = places(mirrors)
        git = git or GitPart()
        entries = in_order(entries if self._is_prepared else self.prepare(entries, slot_of, git))
        moves = [entry for entry in entries if entry.moved_to]
        others = [entry for entry in entries if not entry.moved_to]
        swapped = [entry for entry in others if not (is_folder(entry.before) and is_folder(entry.after))]
        self._stage.folders = [(each.path, each.after) for each in others[::-1] if each.after and _is_set_last(each)]
        arrivals = Arrivals(swapped, slot_of, hashes=bool(self._history.settings))
        steps = [_step(entry, inner, slot_of(entry.path), arrivals) for entry, inner in grouped(swapped)]
        lacking = self._complete(swapped, steps, arrivals)
        if moves:
            steps = self._with_moves(steps, moves, mirrors)
        files = [slot_of(path) for path, state in arrivals.states.items() if self._is_new_file(state)]
        for directory in git.directories:
            steps = git_steps.around(steps, directory)
            files += git_steps.new_files(directory)
        synced = arriving.start_sync(files, self._stage.holders, displaces=any(step.before for step in steps))
        items = summary(entries)
        if (entries or git.record) and self._recording:
            if not self._stage.holders:  # otherwise the journal names the change already
                self._journal.write(self._stage)
            record = Record(self._approval, entries, items, undoes, git.record)
            self._recording.write(self._stage, record, arrivals.contents.values(), slot_of)
        synced.result()
        return self._carry_out(steps, items, lacking)

    def _is_new_file(self, state: State | None) -> bool:
        return bool(state and state.kind == "file" and state.inode not in self._borrowed)

    def _complete(self, entries: list[Entry], steps: list[Step], arrivals: Arrivals) -> list[str]:
        """Each `after` becomes what will really be there. Gives the paths at which that is less than was asked for."""
        lacking = []
        slots = {step.path: step.slot for step in steps if step.path in self._refilled} | self._spare_inodes
        for entry in entries:
            if not entry.after or not (new := arrivals.states[entry.path]):
                continue
            if entry.path in slots:
                inode = with_attributes(slots[entry.path]) if entry.path in self._spare_inodes else entry.before
                step = Step(entry.path, slots[entry.path], inode, new)
                new = refill.wanted_state(step, entry.after)
                self._stage.refills.append(refill.Refill(step, new))
            if entry.after.attributes is not None and not _is_set_last(entry) and _lacks(new, entry.after):
                lacking.append(entry.path)
            entry.after = replace(new, mode=entry.after.mode) if is_folder(new) else new
            entry.new = new.digest
        return lacking

    def _with_moves(self, steps: list[Step], moves: list[Entry], mirrors: Mapping[str, str]) -> list[Step]:
        """A move whose way is not yet clear goes through a holder: out before the other steps, and in after them."""
        replaced = {step.path for step in steps} | {entry.path for entry in moves}
        ends = {end for entry in moves for end in (entry.path, entry.moved_to)}
        are_nested = any(is_covered(os.path.dirname(end), ends) for end in ends)
        first = []
        last: list[Step] = []
        parking: dict[str, str] = {}
        for entry in reversed(moves):  # from the inside out
            source, target = entry.path, entry.moved_to
            if not mirrors or not (are_nested or is_covered(target, replaced) or disk.state_of(target)):
                first.append(Step(target, source, None, entry.before, role="move"))
                continue
            top = next(above for above in upwards(os.path.dirname(source)) if above in mirrors)
            if top not in parking:
                parking[top] = self.empty_holder(top)
            slot = join(parking[top], str(len(last)))
            first.append(Step(source, slot, entry.before, None, role="move"))
            last.append(Step(target, slot, None, entry.before, role="move"))
        return [*first, *steps, *sorted(last, key=lambda step: step.path)]

    def _carry_out(self, steps: list[Step], items: list[Item], lacking: list[str]) -> Landed:
        stage = self._stage
        if stages.needs_journal(steps, stage):
            self._journal.write(replace(stage, steps=steps), durable=True)
        stage.steps = steps
        folders = stage.folders
        _, not_taken, error = stages.take_all(steps, lenient=self._lenient)
        said = stages.close(self._history, self._journal, stage, not_taken)
        finished = stages.finish(self._history, self._journal, stage)
        if error:
            raise error
        for step in not_taken:
            self._skipped[step.path] = "it was changed just now, is open for writing, or may not be changed"
        for path, wanted in folders:
            found = with_attributes(path) if wanted.attributes is not None else None
            if found and _lacks(found, wanted):
                lacking.append(path)
        skipped = {step.path for step in not_taken}
        items = [item for item in items if not is_covered(item.path, skipped)]
        return self._landed(items, [*lacking, *finished.not_refilled], [*said, *finished.said])

    def _landed(self, items: list[Item], lacking: list[str], said: Iterable[str]) -> Landed:
        if self._stage.number and self._recording:
            said = [*said, self._recording.notice, self._recording.trim()]
        changed = for_log(self._approval.change if self._history.settings else "", items)
        return Landed(items, self._skipped, lacking, changed, lines_of(*said))

    def move(self, source: str, state: State, target: str) -> Landed:
        return self.land([Entry(source, state, None, moved_to=target)], {})

    def append(self, fd: int, path: str, before: State, data: bytes) -> Landed:
        """In place, so that a program that holds the file open goes on writing to it."""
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
        stage.steps = []
        return self._landed(items, [], stages.finish(self._history, self._journal, stage).said)

    def _record_append(self, recording: Recording, entry: Entry, data: bytes, items: list[Item]) -> None:
        """A small file is kept whole, for merges and diffs. Of a large one, only what is added."""
        assert entry.before and entry.after
        old = disk.read(entry.path, entry.before.size) if entry.after.size <= MAX_MERGED else None
        if old is not None and not recording.examine([entry], lambda _: True):
            data = old + data
            entry.after = replace(entry.after, digest=digests.of_bytes(data), attributes=entry.before.attributes)
        else:
            entry.appended = True
        entry.new = digests.of_bytes(data)
        recording.make_room([entry])
        new = New(entry.new, ROW_BYTES + len(data), data)
        recording.write(self._stage, Record(self._approval, [entry], items), [new], str)


def lacking_notice(paths: list[str]) -> str:
    names = some_of(map(one_line, paths))
    return f"The group or the attributes of {names} could not be carried over." if paths else ""


def _lacks(found: State, wanted: State) -> bool:
    return found.mode != wanted.mode or found.attributes not in (None, wanted.attributes)


def _is_set_last(entry: Entry) -> bool:
    """A new folder has waited with all rights for its owner, and one that stays has no step."""
    assert entry.after
    return is_folder(entry.after) and (is_folder(entry.before) or entry.after.mode & 0o700 != 0o700)


def _step(entry: Entry, inner: list[Entry], slot: str, arrivals: Arrivals) -> Step:
    new = arrivals.states.get(entry.path)
    if entry.after and not new:
        raise ChangedMeanwhile(entry.path)
    if not entry.after:
        disk.make_folders(os.path.dirname(slot))
    old_tree = new_tree = ""
    if is_folder(entry.before):
        old_tree = fingerprint(entry.path, ((each.path, each.before) for each in inner if each.before))
    if is_folder(new):
        arriving_inside = ((each.path, arrivals.states.get(each.path)) for each in inner)
        new_tree = fingerprint(entry.path, ((path, state) for path, state in arriving_inside if state))
    return Step(entry.path, slot, entry.before, new, old_tree, new_tree)
