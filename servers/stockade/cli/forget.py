"""`stockade forget`: free the room that the history takes."""

import asyncio
import math
import sys
from datetime import datetime

from stockade.calls.text import one_line, size
from stockade.calls.tool import StepFailed
from stockade.cli.common import as_user_errors, confirm_with_person, say
from stockade.cli.histories import Histories, Source, heading, histories
from stockade.history.recovery import turn_for_changes
from stockade.history.undo.steps import FORGET, LIST, Change, Forget, Query

MAX_SHOWN = 10


async def _chosen(found: Histories, source: Source, before: float) -> list[Change]:
    """Newest first. Once one change is from after `before`, so are all later ones."""
    query = Query(found.folders, with_work_trees=found.with_work_trees, with_expired=True)
    async with turn_for_changes(source.launcher):
        changes = (await source.pool.step(LIST, query)).changes
    first_staying = min((change.number for change in changes if change.time >= before), default=math.inf)
    return [change for change in changes if change.number < first_staying]


async def _freed(source: Source, changes: list[Change], before: float, *, act: bool) -> int:
    async with turn_for_changes(source.launcher):
        return await source.pool.step(FORGET, Forget(tuple(change.number for change in changes), before, act))


async def _forget(found: Histories, moment: datetime | None, yes: bool) -> int:
    before = moment.timestamp() if moment else sys.float_info.max
    chosen = []
    unusable = []
    freed = 0
    for source in found.sources:
        await source.launcher.history.remove_copies()  # the next program makes them again, so nothing is asked
        try:
            changes = await _chosen(found, source, before)
            freed += await _freed(source, changes, before, act=False)
            chosen.append((source, changes))
        except StepFailed as failure:
            if moment:
                raise
            say(one_line(str(failure)), "red")
            say("All of that history will be removed.")
            unusable.append(source)
    writes = [change for change in found.database_writes() if change.time < before]
    by_store = found.writes.by_store(writes)
    freed += sum(kept.size_of(entry.head.note.number) for kept, entries in by_store.items() for entry in entries)
    changes = sorted((*writes, *(change for _, own in chosen for change in own)), key=lambda change: -change.number)
    if not changes and not freed and not unusable:
        say("There is nothing to forget.")
        found.name_other_users()
        return 0
    for change in changes[:MAX_SHOWN]:
        say(heading(change), "yellow")
    if len(changes) > MAX_SHOWN:
        say(f"and {len(changes) - MAX_SHOWN} older changes")
    if changes or freed:
        count = "this change" if len(changes) == 1 else f"these {len(changes)} changes"
        say(f"Forgetting {count} frees {size(freed)}. What they replaced or deleted can then not be brought back.")
    if not yes and not confirm_with_person():
        say("Nothing was done.")
        return 1
    for source, own in chosen:
        await _freed(source, own, before, act=True)
    for kept, entries in by_store.items():
        kept.remove([entry.head.note.number for entry in entries], leaves_gap=True)
    for source in unusable:
        async with source.launcher.locks.hold(source.launcher.change_turn):
            await source.launcher.history.remove_records()
    say("Done.", "green")
    return 0


def forget(before: datetime | None, yes: bool, user: str | None, policy_file: str | None) -> None:

    async def main() -> int:
        async with histories(policy_file, user) as found:
            return await _forget(found, before, yes)

    with as_user_errors():
        sys.exit(asyncio.run(main()))
