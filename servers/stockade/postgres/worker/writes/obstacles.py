"""Why a write cannot be taken back."""

from collections.abc import Iterator

from stockade.postgres.history.records import VERSION, Layout, Row
from stockade.postgres.worker.session import Session
from stockade.postgres.worker.writes import undo
from stockade.postgres.worker.writes.capture import Capture, kind_of
from stockade.postgres.worker.writes.counts import Effect
from stockade.postgres.worker.writes.shapes import Shape

_UNDONE_BY = {"inserted": "DELETE", "updated": "UPDATE", "deleted": "INSERT"}
_DONE_BY = {"inserted": "INSERT", "updated": "UPDATE", "deleted": "DELETE"}


def first(session: Session, effect: Effect, capture: Capture, assigned: frozenset[str]) -> str:
    """Return the first reason why the write cannot be undone, or an empty string.

    `assigned` are the columns that the statement itself sets in existing rows.
    """
    return next(_all(session, effect, capture, assigned), "")


def _all(session: Session, effect: Effect, capture: Capture, assigned: frozenset[str]) -> Iterator[str]:
    for table in effect.uncounted:
        yield f"a trigger empties or alters {table}, or it is on another server"
    if effect.changes_large_objects:
        yield "a trigger changes large objects"
    by_shape = list(capture.by_shape())
    for shape, layout, rows in by_shape:
        yield from _in_table(session, shape, layout, rows)
    for table in capture.incomplete():
        yield f"it changes rows of {table} by a trigger, through a parent, or that the writer cannot read"
    inserted_into = {table.oid for table, count in capture.by_triggers().items() if count}
    if capture.has_repeats or any(_needs_trial(session, shape, rows, inserted_into) for shape, _, rows in by_shape):
        yield from undo.rehearse(session, capture.rows, assigned)


def _in_table(session: Session, shape: Shape, layout: Layout, rows: list[Row]) -> Iterator[str]:
    kinds = set(map(kind_of, rows))
    remedy = f", until the user runs {session.login.repair_command}" if session.login.is_ours else ""
    catalog = session.login.catalog
    if not shape.is_table or shape.has_rules:
        yield f"{layout} is no plain table, or has a rule"
    if layout.lacks_before:
        yield f"it updates {layout}, and no key stays the same by which to find the old rows"
    if "deleted" in kinds and not shape.is_whole:
        yield f"it deletes rows of {layout}, whose hidden columns cannot be kept"
    if "inserted" in kinds and not shape.is_whole and VERSION not in layout.columns:
        yield f"the writer cannot read the xmin of {layout}, to tell whether hidden columns change later{remedy}"
    elif "inserted" in kinds and not layout.key and VERSION not in layout.columns:
        yield f"{layout} has no key, so its new rows cannot be told from equal ones"
    if "updated" in kinds and catalog and shape.table.oid in catalog.derived.overwritten:
        yield f"a trigger may overwrite a hidden column of {layout}, which cannot be kept"
    for row in rows:
        if not row.before or not row.after:
            continue
        for column in shape.always_numbered:
            if layout.values(row.before)[column] != layout.values(row.after)[column]:
                yield f"{layout}.{column} is always generated, so it cannot be set back"
    for right in sorted({_UNDONE_BY[kind] for kind in kinds} - shape.rights):
        yield f"the writer has no right to {right} in {layout}{remedy}"


def _needs_trial(session: Session, shape: Shape, rows: list[Row], inserted_into: set[int]) -> bool:
    """Return whether only a trial undo can show that the write can be undone.

    A trial leaves gaps in the numbers of a trigger's log, so it is skipped where nothing could be in the way.
    """
    if shape.may_refuse or inserted_into & shape.referring_tables:
        return True
    kinds = set(map(kind_of, rows))
    done, undoing = {_DONE_BY[kind] for kind in kinds}, {_UNDONE_BY[kind] for kind in kinds}
    for trigger in shape.triggers:
        may_overwrite = trigger.is_before and not (session.login.may_silence_triggers and kinds == {"updated"})
        # A trigger that has just run did no more than insert. It may act otherwise on the opposite event, unless it
        # only logs.
        is_known = trigger.events & done and (inserted_into or kinds == {"updated"})
        if trigger.events & undoing and (trigger.may_refuse or may_overwrite or not is_known):
            return True
    return False
