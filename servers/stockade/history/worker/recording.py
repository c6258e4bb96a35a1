"""Putting a change into the history before it lands, with all that it will displace."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from stockade.calls.text import one_line
from stockade.calls.tool import Approval, Failure
from stockade.history.steps import RECOVERY, UNDO
from stockade.history.worker import digests, retention
from stockade.history.worker.contents import ROW_BYTES, AwaitedFile, NewContent
from stockade.history.worker.database import Damaged
from stockade.history.worker.displaced import SMALL_BYTES, Examiner, OldContent
from stockade.history.worker.entries import Entry
from stockade.history.worker.stage import ChangedMeanwhile, Stage
from stockade.history.worker.store import History, Numbered, Record, row_bytes
from stockade_policy.paths import below, upwards

MAX_JOURNALLED_BYTES = 128 * 1024

_DAMAGE_NOTICE = "The history was damaged, so earlier changes can no longer be undone. `stockade doctor` says more."


class Recording:
    def __init__(self, history: History, approval: Approval) -> None:
        self._history = history
        self._approval = approval
        self._old_contents: list[OldContent] = []
        self._packs: list[bytes] = []
        self._eviction = retention.Eviction()
        self.notice = ""
        history.database.check_for_outside_changes()
        if not history.database.was_found_damaged:
            with suppress(Damaged):
                self._total = retention.expire(history)
                return
        history.database.set_aside()
        self._total = 0
        self.notice = _DAMAGE_NOTICE

    def examine(self, entries: list[Entry], keeps_its_inode: Callable[[Entry], bool]) -> list[str]:
        """Read what the entries displace.

        Return the paths that someone else has changed since their entries were made.
        """
        assert self._history.settings
        budget = math.inf if self._approval.tool in (UNDO, RECOVERY) else self._history.settings.max_bytes
        examiner = Examiner(self._history, keeps_its_inode, budget)
        examiner.examine(entries)
        self._old_contents = list(examiner.old_contents.values())
        return examiner.changed

    def make_room(self, entries: list[Entry], git: bytes = b"", packs: Sequence[str] = ()) -> None:
        """Decide what the history gives up for this change.

        Raise `Denied` with a question if the person must agree first.
        """
        for pack in packs:
            self._add_pack(pack)
        need = retention.RoomRequest(self._approval, entries, self._old_contents, row_bytes(entries, git))
        self._eviction = retention.make_room(self._history, need, self._total)
        given_up = {each.key for each in self._eviction.own}
        self._old_contents = [each for each in self._old_contents if each.key not in given_up]

    def _add_pack(self, path: str) -> None:
        key = digests.of_file(path)
        size = os.path.getsize(path)
        data = Path(path).read_bytes() if size <= SMALL_BYTES else None
        is_held = self._history.contents.holds(key)
        self._packs.append(key)
        self._old_contents.append(
            OldContent(
                key, ROW_BYTES + size, path, is_held=is_held, data=data, must_be_copied=data is None, is_pack=True
            )
        )

    def _contents(self, new: Iterable[NewContent]) -> list[NewContent]:
        old = (NewContent(each.key, each.weight, each.data) for each in self._old_contents if not each.is_held)
        return [*old, *new]

    def for_journal(self, record: Record, new: Iterable[NewContent]) -> Numbered | None:
        """Return the record with all its contents, if it may wait in the journal. Otherwise `write` it.

        It may if it is small, if the history gives up nothing for it, and if the database is sure to take it.
        """
        history = self._history
        assert history.settings
        contents = self._contents(new)
        weight = row_bytes(record.entries) + sum(each.weight for each in contents)
        if weight > MAX_JOURNALLED_BYTES or any(each.data is None for each in contents):
            return None
        if self._eviction.own or self._eviction.changes or self._total + weight > history.settings.max_bytes:
            return None
        return history.numbered(record, contents) if history.database.is_known_writable else None

    def write(self, stage: Stage, record: Record, new: Iterable[NewContent], slot_of: Callable[[str], str]) -> None:
        """Record the change, and note in `stage` its number and the holders whose files the history awaits."""
        history = self._history
        missing = [each for each in self._old_contents if not each.is_held]
        waiting: dict[str, list[AwaitedFile]] = {}
        holders = set(stage.holders)
        for each in missing:
            if each.data is not None or each.must_be_copied:
                continue
            for path, inode in each.inodes.items():
                slot = slot_of(path)
                holder = next(above for above in upwards(slot) if above in holders)
                waiting.setdefault(holder, []).append(AwaitedFile(each.key, os.fsencode(below(slot, holder)), inode))
        gives_up = any(each.is_persons for each in self._eviction.own)
        copied = [each for each in missing if each.must_be_copied]
        try:
            for each in copied:
                self._copy(each)
            change = history.numbered(record._replace(packs=self._packs, gives_up=gives_up), self._contents(new))
            stage.number = change.number  # set first, since SIGTERM can arrive just after the commit
            history.store(change, history.packed_roots, waiting)
        except BaseException as error:
            if isinstance(error, Exception):  # nothing was committed
                stage.number = 0
            for each in copied:
                Path(history.contents.path_of(each.key)).unlink(missing_ok=True)
            raise
        stage.expected = list(dict.fromkeys([*stage.expected, *waiting]))

    def _copy(self, content: OldContent) -> None:
        contents = self._history.contents
        try:
            contents.copy_in(content.key, content.path)
        except OSError as error:
            what = "git's objects" if content.is_pack else one_line(content.path)
            fix = f"The user can free space in {self._history.folder}, as `stockade forget` does."
            raise Failure(f"Nothing was done, since the history cannot take {what}: {error.strerror}. {fix}") from None
        if digests.of_file(contents.path_of(content.key)) != content.key:
            raise ChangedMeanwhile(content.path)

    def trim(self) -> str:
        """Bring the history within its bounds once the change has landed, and return a notice.

        If that fails, the next change does it.
        """
        try:
            return retention.trim(self._history, self._eviction, {each.key for each in self._old_contents})
        except Failure as failure:
            return str(failure)
