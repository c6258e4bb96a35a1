"""Joins the two workers of an export: one has the database and no files, the other files and no network."""

import asyncio
from collections.abc import Callable, Coroutine

from msgspec.structs import replace

from stockade.calls.requests import GiveRows, TakeRows
from stockade.calls.text import lines_of
from stockade.calls.tool import Reply, StepFailed
from stockade.monitor.sandboxes.pool import AllowedRequests

Side = Callable[[AllowedRequests], Coroutine[None, None, Reply]]


async def export(read: Side, save: Side) -> Reply:
    """Run an export. The query starts only once the path is allowed, and the file lands only once it is complete."""
    pieces: asyncio.Queue[bytes] = asyncio.Queue(2)
    reading: asyncio.Task[Reply] | None = None

    async def put(request: GiveRows) -> None:
        if request.piece:
            await pieces.put(request.piece)

    async def take(_: TakeRows) -> bytes:
        nonlocal reading
        reading = reading or asyncio.create_task(read({GiveRows: put}))
        if pieces.empty():
            piece = asyncio.create_task(pieces.get())
            try:
                await asyncio.wait([piece, reading], return_when=asyncio.FIRST_COMPLETED)
            finally:
                piece.cancel()
            if piece.done():
                return piece.result()
        if not pieces.empty():
            return pieces.get_nowait()
        if reading.result().failed:
            raise StepFailed(reading.result())
        return b""

    try:
        saved = await save({TakeRows: take})
    finally:
        if reading:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
    if saved.is_unfinished or not reading:
        return saved
    rows = reading.result()
    return replace(saved, text=f"Saved {saved.text} with {rows.text}", notice=lines_of(rows.notice, saved.notice))
