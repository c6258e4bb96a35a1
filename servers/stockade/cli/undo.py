"""`stockade undo`: take changes back."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import groupby

import click
from msgspec.structs import replace

from stockade.calls.text import accent_forms, encodable, one_line, some_of
from stockade.calls.tool import Approval
from stockade.cli.common import UserError, as_user_errors, confirm_with_person, say
from stockade.cli.histories import (
    Histories,
    Source,
    heading,
    histories,
    show_git,
    show_paths,
    show_rows,
    shown,
)
from stockade.history import steps
from stockade.history.recovery import take_back, turn_for_changes
from stockade.history.undo.steps import Change, Outcome, Undo
from stockade.monitor.locks.turns import Turn
from stockade.postgres.history.records import Outcome as RowsOutcome
from stockade_policy.paths import overlaps

MAX_SHOWN = 50

Chosen = list[tuple[Change, Source | None]]


async def _choose(found: Histories, ids: tuple[str, ...], since: datetime | None, only: tuple[str, ...]) -> Chosen:
    if ids or since:
        return [pair for pair in await found.changes(ids, since) if not (only and pair[0].database)]
    if only:
        found.folders = only
        found.with_work_trees = False
        found.by_path = True
    newest = await found.changes(most=1000)
    recorded = next((number for number, pair in enumerate(newest) if pair[1] or found.writes.can_undo(pair[0])), None)
    if recorded is None:
        return [] if only else newest[:1]
    call = steps.call_of(newest[recorded][0].id)
    earlier_parts = [pair for pair in newest[recorded + 1 :] if steps.call_of(pair[0].id) == call]
    return newest[: recorded + 1] + earlier_parts


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A terminal gets one line, which is written over and then removed. Anything else gets a line each time."""
    clear = "\r\x1b[K" if sys.stderr.isatty() else ""
    try:
        yield lambda text: click.echo(clear + one_line(text), nl=not clear, err=True)
    finally:
        click.echo(clear, nl=False, err=True)


async def _take_back(found: Histories, run: Chosen, question: Undo) -> Outcome:
    source = run[0][1]
    assert source
    if question.act:
        await found.follow(source)
    launcher = source.launcher
    question = replace(question, numbers=tuple(change.number for change, _ in run))
    no_programs = Turn("program", launcher.change_turn.folders, exclusive=False)
    async with launcher.locks.hold(no_programs), turn_for_changes(launcher):
        with _progress() as show:
            return await take_back(source.pool, question, show)


def _show_left(left: dict[str, str], root: str) -> None:
    for path, why in sorted(left.items())[:MAX_SHOWN]:
        say(f"    leave    {shown(path, root)}: {one_line(encodable(why))}", "yellow")
    if len(left) > MAX_SHOWN:
        say(f"    and {len(left) - MAX_SHOWN} more", "yellow")


async def _take_back_rows(found: Histories, writes: list[Change], approval: Approval, *, act: bool) -> RowsOutcome:
    """One transaction for each database."""
    total = RowsOutcome()
    for entries in found.writes.by_store(writes).values():
        outcome = await found.writes.take_back(entries, found.policy_for_write, approval, act=act)
        total.restored += outcome.restored
        total.left |= outcome.left
        total.is_final |= outcome.is_final
        total.staying += outcome.staying
    return total


def _show_rows(rows: RowsOutcome, staying: list[str]) -> None:
    show_rows("row", rows.restored[:MAX_SHOWN])
    if len(rows.restored) > MAX_SHOWN:
        say(f"    and {len(rows.restored) - MAX_SHOWN} more")
    _show_left(rows.left, "")
    show_rows("stays", dict.fromkeys([*staying, *rows.staying]), "yellow")


async def _undo(found: Histories, chosen: Chosen, only: tuple[str, ...], yes: bool) -> int:
    for change, _ in chosen[:MAX_SHOWN]:
        say(heading(change), "yellow")
        if change.not_undoable:
            say(one_line(f"    not undoable: {change.not_undoable}"), "red")
    if len(chosen) > MAX_SHOWN:
        say(f"and {len(chosen) - MAX_SHOWN} older changes")
    recorded: Chosen = [(change, source) for change, source in chosen if source]
    approval = Approval(change=os.urandom(4).hex(), tool=steps.UNDO, label=some_of(only))
    writes = [change for change, _ in chosen if found.writes.can_undo(change)]
    is_partial = len(recorded) + len(writes) < len(chosen)
    # Servers with different grants have a history each. Their changes are taken back in turn.
    runs = [list(run) for _, run in groupby(recorded, key=lambda pair: id(pair[1]))]
    previews: list[Outcome] = []
    if runs or writes:
        say("Taking that back will:")
    for run in runs:
        outcome = await _take_back(found, run, Undo((), only, approval, act=False))
        show_paths(outcome.paths, run[0][0].root, MAX_SHOWN)
        show_git(outcome.git)
        if not previews:
            _show_left(outcome.left, run[0][0].root)
        elif outcome.left:  # it may only seem changed, until the newer changes are undone
            say(f"    try      {some_of(shown(path, run[0][0].root) for path in outcome.left)}")
        previews.append(outcome)
    rows = await _take_back_rows(found, writes, approval, act=False)
    _show_rows(rows, [line for change in writes for line in change.staying])
    if not rows.restored and not any(outcome.paths or outcome.git for outcome in previews):
        say("    change nothing" if runs or writes else "Nothing of that can be undone.")
        return 1 if is_partial or rows.left or any(outcome.left for outcome in previews) else 0
    if not yes and not confirm_with_person():
        say("Nothing was done.")
        return 1
    rows = await _take_back_rows(found, writes, approval, act=True)
    has_changed = bool(rows.restored)
    left: dict[str, str] = {}
    for run in runs:
        part = steps.part_of(approval) if len(runs) > 1 or writes else approval
        outcome = await _take_back(found, run, Undo((), only, part, act=True, left=left))
        left = outcome.left
        has_changed = has_changed or bool(outcome.paths or outcome.git)
        if outcome.notice:
            say(outcome.notice, "yellow")
    if has_changed:
        recorded_too = not rows.is_final and all(source.launcher.policy.history for _, source in recorded if source)
        say(f"Done. `stockade undo {approval.change}` takes this back." if recorded_too else "Done.", "green")
    left |= rows.left
    if left:
        say("These were left as they are:", "yellow")
        _show_left(left, runs[0][0][0].root if runs else "")
    if is_partial:
        say("What is listed above as not undoable stays.", "yellow")
    return 1 if left or is_partial else 0


def _real(path: str) -> str:
    """Its last name may be a link that is to be restored itself."""
    absolute = os.path.abspath(os.path.expanduser(path))
    return os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(absolute)), os.path.basename(absolute)))


def undo(
    ids: tuple[str, ...],
    since: datetime | None,
    paths: tuple[str, ...],
    yes: bool,
    user: str | None,
    policy_file: str | None,
) -> None:
    if ids and since:
        raise UserError("Give ids or --since, not both.")
    only = tuple(dict.fromkeys(spelling for path in paths for spelling in accent_forms(_real(path))))

    async def main() -> int:
        async with histories(policy_file, user, will_undo=True) as found:
            for path in only:
                if not any(overlaps(spelling, found.folders) for spelling in accent_forms(path)):
                    raise UserError(one_line(f"{path} is outside {', '.join(found.folders)}."))
            chosen = await _choose(found, ids, since, only)
            if has_gap := bool(since and since.timestamp() <= found.gap):
                until = f"{datetime.fromtimestamp(found.gap):%Y-%m-%d %H:%M:%S}"
                say(f"The history no longer keeps some changes up to {until}, or was off, so those stay.", "yellow")
            if not chosen:
                found.say_that_there_are_none()
                return 1
            return await _undo(found, chosen, only, yes) or int(has_gap)

    with as_user_errors():
        sys.exit(asyncio.run(main()))
