"""JSON-RPC, one message a line, with a sandboxed process that is not trusted. All that it sends is bounded."""

import asyncio
import itertools
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from stockade.calls.text import printable, size
from stockade.calls.tool import Failure
from stockade_policy.model import MB
from stockade_sandbox import pipes
from stockade_sandbox.diagnose import explain
from stockade_sandbox.launch import Sandbox

MAX_LINE_BYTES = 16 * MB
MAX_UNPROMPTED_BYTES = 64 * MB  # bytes that the process may send unprompted; each line counts as a kilobyte more
MAX_OPEN_REQUESTS = 256  # unanswered requests from the process at one time
INTERNAL_ERROR = -32603

Handler = Callable[[str, msgspec.Raw], Awaitable[object]]


class _Error(msgspec.Struct):
    code: Any = None
    message: Any = ""
    data: Any = None


class _Message(msgspec.Struct):
    id: int | str | None = None
    method: str = ""
    params: msgspec.Raw = msgspec.Raw(b"{}")
    result: msgspec.Raw = msgspec.Raw(b"{}")
    error: _Error | None = None


_decode = msgspec.json.Decoder(_Message).decode
_ESCAPE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\.", re.IGNORECASE)


def _parse(line: bytes) -> _Message:
    try:
        return _decode(line)
    except msgspec.DecodeError:  # JavaScript writes a lone surrogate where it has cut a string
        return _decode(_ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], line))


class Gone(Failure):
    """The process ended before it replied."""


class Rejected(Failure):
    """The process replied with a JSON-RPC error."""

    def __init__(self, error: _Error) -> None:
        super().__init__(str(error.message))
        self.code: int = error.code if type(error.code) is int and abs(error.code) < 1 << 31 else INTERNAL_ERROR
        self.data = error.data


class Peer:
    def __init__(
        self, start: Callable[..., Sandbox], handle: Handler, notified: Callable[[str, msgspec.Raw], None]
    ) -> None:
        """`start` is given `stdin`, `stdout` and `stderr`."""
        self._handle = handle
        self._notified = notified
        with ExitStack() as ours, ExitStack() as theirs:
            stdin, self._in = os.pipe()
            self._out, stdout = os.pipe()
            self._err, stderr = os.pipe()
            self._input = ours.enter_context(open(self._in, "wb", buffering=0))  # can be closed before the others
            ours.callback(os.close, self._out)
            ours.callback(os.close, self._err)
            for mine, other in ((self._in, stdin), (self._out, stdout), (self._err, stderr)):
                theirs.callback(os.close, other)
                os.set_blocking(mine, False)
            self.sandbox = start(stdin=stdin, stdout=stdout, stderr=stderr)
            self._descriptors = ours.pop_all()
        self._ids = itertools.count(1)
        self._unprompted_bytes = 0  # bytes received since the last real exchange
        self._stderr_tail = b""
        self._writing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._open_requests = 0
        self.was_killed = False  # whether the process was still running when we stopped its sandbox
        self.pending: dict[object, asyncio.Future[_Message]] = {}
        self.ending: asyncio.Future[str] = asyncio.Future()  # its result says why the connection ended
        self._supervisor = asyncio.create_task(self._supervise())

    def _end(self, why: str) -> None:
        if not self.ending.done():
            self.ending.set_result(why)

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _supervise(self) -> None:
        """Read from the process until the connection ends. Then stop its sandbox, and fail the pending requests."""
        for work in (self.sandbox.connect(), self._read(), self._read_errors()):
            self._spawn(work)
        try:
            await asyncio.shield(self.ending)
        finally:
            self._end("it was stopped")
            tasks = list(self._tasks)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            with self._descriptors:
                self.was_killed = self.sandbox.running
                await self.sandbox.stop()
                with suppress(BlockingIOError):
                    self._stderr_tail += os.read(self._err, 1 << 16)
            stderr_tail = self._stderr_tail[-1000:].decode(errors="replace").strip()
            why = self.ending.result()
            if self.sandbox.ran_out_of_memory:
                why += ", after its processes together ran out of memory"
            if stderr_tail.startswith("bwrap: ") and not self.sandbox.executed:
                why = str(explain(stderr_tail))
            elif stderr_tail:
                why += f". Its last words:\n{printable(stderr_tail)}"
            for waiter in self.pending.values():
                if not waiter.done():
                    waiter.set_exception(Gone(why))

    async def _read_errors(self) -> None:
        while data := await pipes.read(self._err):
            self._stderr_tail = self._stderr_tail[-1000:] + data
            await asyncio.sleep(len(data) / (8 * MB))  # a flood slows only its sender

    async def _read(self) -> None:
        reader = pipes.Reader(self._out)
        line = bytearray()
        try:
            while data := await reader.read():
                *line_ends, rest = data.split(b"\n")
                self._unprompted_bytes += len(data) + 1024 * len(line_ends)
                for end in line_ends:
                    # Many servers print other text on stdout, so a line that is no message is skipped.
                    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                        self._route(_parse(bytes(line + end)))
                    line.clear()
                line += rest
                if (
                    len(line) > MAX_LINE_BYTES
                    or self._unprompted_bytes > MAX_UNPROMPTED_BYTES
                    or self._open_requests > MAX_OPEN_REQUESTS
                ):
                    return self._end(f"it was stopped for sending too much (a message may have {size(MAX_LINE_BYTES)})")
            with suppress(TimeoutError):
                await asyncio.wait_for(self.sandbox.wait(), 1)
            self._end("it ended")
        finally:
            reader.release()

    def _route(self, message: _Message) -> None:
        if not message.method:
            if (waiter := self.pending.get(message.id)) and not waiter.done():
                waiter.set_result(message)
                self._unprompted_bytes = 0
        elif message.id is None:
            self._notified(message.method, message.params)
        else:
            self._open_requests += 1
            self._spawn(self._serve_request(message))

    async def _serve_request(self, message: _Message) -> None:
        try:
            reply = {"result": await self._handle(message.method, message.params)}
        except (Failure, msgspec.DecodeError, RecursionError) as error:
            reply = {"error": {"code": -1, "message": str(error)}}
        if "result" in reply and message.method != "ping":
            self._unprompted_bytes = 0
        await self._write({"id": message.id, **reply})
        self._open_requests -= 1

    async def _write(self, message: dict[str, object]) -> None:
        async with self._writing:
            if self._input.closed:
                return
            with suppress(ConnectionError):
                await pipes.write(self._in, msgspec.json.encode({"jsonrpc": "2.0", **message}) + b"\n")

    def send(self, message: dict[str, object]) -> None:
        """Send from a task of its own, so that no cancellation cuts a line in half."""
        self._unprompted_bytes = 0
        if not self.ending.done():
            self._spawn(self._write(message))

    async def request(self, method: str, params: object) -> msgspec.Raw:
        if self.ending.done():
            raise Gone(self.ending.result())
        number = next(self._ids)
        waiter = self.pending[number] = asyncio.Future()
        try:
            self.send({"id": number, "method": method, "params": params})
            message = await waiter
        except asyncio.CancelledError:
            self.send({"method": "notifications/cancelled", "params": {"requestId": number}})
            raise
        finally:
            del self.pending[number]
        if message.error:
            raise Rejected(message.error)
        return message.result

    def close_input(self) -> None:
        """Close the process's stdin, after what has been sent so far. That is how an MCP server is asked to end."""

        async def close() -> None:
            async with self._writing:
                self._input.close()

        if not self.ending.done():
            self._spawn(close())

    async def stop(self) -> None:
        self._end("it was stopped")
        await asyncio.shield(self._supervisor)
