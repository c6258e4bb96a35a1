"""`stockade changes`: what the agent changed."""

import asyncio
import json
import sys
from datetime import UTC, datetime

import click
import msgspec

from stockade.calls.text import one_line, some_of
from stockade.cli.common import as_user_errors, say
from stockade.cli.histories import Source, heading, histories, show, shown
from stockade.history.undo.steps import PATCH, Change

MOST = 30  # unless a time is given

_COLOURS = (
    ("+++", "bright_white"),
    ("---", "bright_white"),
    ("diff", "bright_white"),
    ("@@", "cyan"),
    ("+", "green"),
    ("-", "red"),
)


def _print_patch(text: bytes) -> None:
    """A pipe gets its very bytes. A terminal gets colours, and none of the file's own escape codes."""
    if not sys.stdout.isatty():
        sys.stdout.flush()
        sys.stdout.buffer.write(text)
        sys.stdout.buffer.flush()
        return
    for line in text.decode(errors="replace").split("\n")[:-1]:
        colour = next((colour for start, colour in _COLOURS if line.startswith(start)), None)
        click.secho(one_line(line.expandtabs()), fg=colour)


async def _print_diff(changes: list[tuple[Change, Source | None]], sources: list[Source]) -> None:
    """One patch for each history, with what all its chosen changes come to."""
    for change, _ in changes:
        say(f"# {heading(change)}", "yellow")
        for line in change.rows:
            say(one_line(f"#   {line}"), "magenta")
    for source in sources:
        if own := [change for change, origin in changes if origin is source]:
            patch = await source.pool.step(PATCH, [change.number for change in own])
            if patch.left_out:
                say(f"# Too large or no longer kept: {some_of(shown(path, own[0].root) for path in patch.left_out)}")
            _print_patch(patch.text)


async def _as_json(change: Change, source: Source | None, diff: bool) -> dict[str, object]:
    record = msgspec.to_builtins(change) | {"time": datetime.fromtimestamp(change.time, UTC).isoformat()}
    del record["number"]
    if diff and source:
        patch = await source.pool.step(PATCH, [change.number])
        record["diff"] = patch.text.decode(errors="surrogateescape")
    return dict(record)


async def _changes(
    change_id: str | None, since: datetime | None, diff: bool, as_json: bool, policy_file: str | None, user: str | None
) -> None:
    async with histories(policy_file, user) as found:
        ids = [] if change_id is None else [change_id]
        most = -1 if since or ids else MOST
        changes = await found.changes(ids, since, most, with_all_rows=diff)
        if as_json:
            click.echo(json.dumps([await _as_json(change, source, diff) for change, source in changes], indent=1))
        elif not changes:
            found.say_that_there_are_none()
        elif diff:
            await _print_diff(changes, found.sources)
        else:
            for change, _ in changes:
                show(change, whole=bool(ids))
        if len(changes) == most:
            click.echo(f"These are the newest {most}. --since shows more.", err=True)
        if found.dropped:
            click.echo(f"The history was full, and no longer keeps {found.dropped} older changes.", err=True)


def changes(
    change_id: str | None, since: datetime | None, diff: bool, as_json: bool, user: str | None, policy_file: str | None
) -> None:
    with as_user_errors():
        asyncio.run(_changes(change_id, since, diff, as_json, policy_file, user))
