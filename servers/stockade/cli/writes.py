"""The writes to databases, for `stockade changes`, `undo` and `forget`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stockade.calls.tool import Approval, Denied, Failure
from stockade.history.notes import Note
from stockade.history.steps import call_of
from stockade.history.undo.steps import Change
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.postgres.history import records, store
from stockade.postgres.history.records import Outcome, StoredWrite, Undo
from stockade.postgres.history.store import Entry, Store
from stockade_policy.policy import Policy

if TYPE_CHECKING:
    from stockade.postgres.plan import Postgres

MAX_SHOWN = 10  # rows of one write, in a list of changes


@dataclass
class Writes:
    entries: dict[int, Entry] = field(default_factory=dict)  # by number, oldest first
    undone_by: dict[int, int] = field(default_factory=dict)
    users: set[str] = field(default_factory=set)  # all that have any, here or not
    problems: list[str] = field(default_factory=list)
    gap: float = 0

    def change(self, number: int, *, whole: bool) -> Change:
        entry = self.entries[number]
        note, summary = entry.head.note, entry.head.summary
        change = Change(note.id, note.time, note.tool, note.label, number, not_undoable=summary.irreversible)
        change.database = entry.head.database
        change.statement, change.parameters = summary.statement, summary.parameters
        change.tables, change.staying = summary.counts, summary.staying
        kept = entry.store.rows(number)
        rows = [row for row in kept.rows if row.before or row.after]
        change.rows = [records.described(kept.layouts[row.table], row) for row in rows[: None if whole else MAX_SHOWN]]
        change.more_rows = len(rows) - len(change.rows)
        if undone := self.entries.get(entry.undoes):
            change.undoes = [call_of(undone.head.note.id)]
        if undo := self.entries.get(self.undone_by.get(number, 0)):
            change.undone_by = call_of(undo.head.note.id)
        return change

    def can_undo(self, change: Change) -> bool:
        return change.number in self.entries and not change.not_undoable

    def by_store(self, changes: list[Change]) -> dict[Store, list[Entry]]:
        found: dict[Store, list[Entry]] = {}
        for change in changes:
            if entry := self.entries.get(change.number):
                found.setdefault(entry.store, []).append(entry)
        return found

    async def take_back(
        self, entries: list[Entry], policy_of: Callable[[str | None], Policy], approval: Approval, *, act: bool
    ) -> Outcome:
        """Of one database, newest first. If it cannot be reached, they are all left."""
        kept, head, _ = entries[0]
        try:
            policy = policy_of(head.note.policy)
            server = _server(policy)
            try:
                with kept.locked():
                    outcome = await server.take_back(head.address, _question(entries, act), approval)
                    kept.remove(outcome.never_committed, leaves_gap=False)
                    return outcome
            finally:
                await server.close()
        except (Failure, Denied) as failure:
            return Outcome(left={f"the rows in the database {head.database}": " ".join(str(failure).split())})


def _server(policy: Policy) -> "Postgres":
    from stockade.postgres.plan import Postgres  # most histories have no write to a database

    return Postgres(policy, Launcher(policy))


def _question(entries: list[Entry], act: bool) -> Undo:
    """The store is read anew, since another undo may have run while the person was asked."""
    kept = entries[0].store
    numbers = [entry.head.note.number for entry in entries]
    undoes = {entry.head.note.number: entry.undoes for entry in kept.entries() if entry.undoes}
    later = [StoredWrite(number, kept.rows(number), undoes[number]) for number in undoes if number > min(numbers)]
    return Undo([StoredWrite(number, kept.rows(number)) for number in numbers], later, list(undoes.items()), act)


def read(policy: Policy, is_wanted: Callable[[Note], bool]) -> Writes:
    writes = Writes()
    stores = store.stores(policy)
    if not stores:
        return writes
    own = {store.for_database(policy, address).path for address in _server(policy).writers()}
    for kept in stores:
        try:
            every = kept.entries()
            entries = [entry for entry in every if is_wanted(entry.head.note)]
            writes.users.update(filter(None, (entry.head.note.user for entry in every)))
            writes.gap = max(writes.gap, kept.gap() if entries or kept.path in own else 0)
        except Failure as failure:
            writes.problems.append(str(failure))
            continue
        writes.entries |= {entry.head.note.number: entry for entry in entries}
        for entry in reversed(entries):  # an undo that was itself undone does not count
            if entry.undoes and entry.head.note.number not in writes.undone_by:
                writes.undone_by[entry.undoes] = entry.head.note.number
    return writes
