"""Running one sandbox to its end, with its output bounded."""

import asyncio
import codecs
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from stockade.calls.text import size
from stockade_policy.model import MB
from stockade_sandbox import pipes
from stockade_sandbox.descriptors import memory_file, seal
from stockade_sandbox.diagnose import explain
from stockade_sandbox.launch import Sandbox
from stockade_sandbox.network_access import PortConnector
from stockade_sandbox.spec import SandboxSpec

KEPT_BYTES = MB  # of the start, and again of the end, of each stream
MAX_OUTPUT = 256 * MB
MEASURING_SECONDS = 0.25  # between two measurements, unless one takes over a tenth of that

Echo = Callable[[bytes], None]


class Stream:
    """The start and the end of what a program printed."""

    def __init__(self, kept: int = KEPT_BYTES, echo: Echo | None = None) -> None:
        self._kept = kept
        self._echo = echo
        self._start = bytearray()
        self._end = bytearray()
        self.length = 0

    def add(self, data: bytes) -> None:
        if self._echo:
            self._echo(data)
        self.length += len(data)
        if len(self._start) < self._kept:
            self._start += data
        else:
            self._end += data
            del self._end[: -self._kept]

    async def fill(self, fd: int, flooded: asyncio.Future[None]) -> None:
        while self.length <= MAX_OUTPUT and (data := await pipes.read(fd)):
            self.add(data)
            await asyncio.sleep(0)  # a flood must not keep other calls waiting
        if self.length > MAX_OUTPUT and not flooded.done():
            flooded.set_result(None)

    @property
    def lost(self) -> int:
        """How many bytes were dropped between the start and the end."""
        return self.length - len(self._start) - len(self._end)

    def _joined(self) -> bytearray:
        gap = f"\n[... {size(self.lost)} left out ...]\n".encode() if self.lost else b""
        return self._start + gap + self._end

    @property
    def text(self) -> str:
        return self._joined().decode(errors="replace")

    def take(self, *, final: bool) -> str:
        """Return the text so far, and forget it. Unless `final`, an incomplete last character is kept for next time."""
        data = self._joined()
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._start = data[used:]
        self._end.clear()
        self.length = len(self._start)
        return text


class Control:
    """How a caller follows a run, and ends it early."""

    def __init__(self) -> None:
        self.echo: tuple[Echo, Echo] | None = None  # these get stdout and stderr as they come
        self.stdin: int | None = None  # a descriptor to use as stdin, in place of the call's text
        self.shared_ports: PortConnector | None = None
        self.started = asyncio.Future[Sandbox]()
        self.stopping = asyncio.Future[str]()
        self.discards = False

    def stop(self, why: str, *, discard: bool = False) -> None:
        """End the run. With `discard`, the program is killed at once, and what has not yet landed is thrown away."""
        self.discards |= discard
        if not self.stopping.done():
            self.stopping.set_result(why)


class MeasurableLayer(Protocol):
    """A layer, whose size can be measured."""

    async def is_too_large(self) -> bool: ...


async def _until_too_large(layers: Sequence[MeasurableLayer]) -> None:
    pause = MEASURING_SECONDS
    while True:
        await asyncio.sleep(pause)
        began = time.monotonic()
        for layer in layers:
            # Cancelling a measurement would kill its worker, and could leave a folder open.
            measuring = asyncio.create_task(layer.is_too_large())
            try:
                if await asyncio.shield(measuring):
                    return
            finally:
                await asyncio.wait([measuring])
        pause = max(MEASURING_SECONDS, 10 * (time.monotonic() - began))


@dataclass
class RunResult:
    code: int | None  # None if we stopped it
    stdout: Stream
    stderr: Stream
    flooded: bool
    outgrew: bool  # whether one of its layers became too large
    relay_trouble: list[str]
    stopped: str = ""  # why its caller stopped it
    out_of_memory: bool = False  # whether its processes together ran out of memory


class StartedSandbox:
    """A sandbox that has been started, with its pipes. Without `argv`, its exec shim waits for `begin`."""

    def __init__(self, spec: SandboxSpec, argv: Sequence[str], stdin: int | str | None, *, confined: bool) -> None:
        """`stdin` is a descriptor or a text. With None, `begin` gives the text."""
        with ExitStack() as ours, ExitStack() as theirs:
            self._input = memory_file()
            ours.callback(os.close, self._input)
            if isinstance(stdin, str):
                self._give_input(stdin)
            ends = [os.pipe(), os.pipe()]
            for reading, writing in ends:
                ours.callback(os.close, reading)
                theirs.callback(os.close, writing)
                os.set_blocking(reading, False)
            self.outputs = [reading for reading, _ in ends]
            source = stdin if isinstance(stdin, int) else self._input
            self.sandbox = Sandbox(spec, argv, stdin=source, stdout=ends[0][1], stderr=ends[1][1], confined=confined)
            self._descriptors = ours.pop_all()
        self._teardown: ExitStack | None = None

    def _give_input(self, text: str) -> None:
        """Write the program's stdin, and seal that file so that the program cannot grow it."""
        os.pwrite(self._input, text.encode(), 0)
        seal(self._input)

    async def begin(self, argv: Sequence[str], directory: str, stdin: str) -> None:
        """Start the command. The mounts outlast its end until `aclose`, so that a reply need not wait for them."""
        self._give_input(stdin)
        self._teardown = self.sandbox.put_off_teardown()
        await self.sandbox.begin(argv, directory)

    async def aclose(self) -> None:
        try:
            with self._descriptors:
                await self.sandbox.stop(gently=False)
        finally:
            if self._teardown:  # this frees all that the program left in /tmp, which can take long
                await asyncio.shield(asyncio.to_thread(self._teardown.close))


async def run(spec: SandboxSpec, argv: Sequence[str], stdin: str, seconds: float, *, confined: bool) -> RunResult:
    async with aclosing(StartedSandbox(spec, argv, stdin, confined=confined)) as started:
        return await wait_for_end(started, seconds, Control())


async def wait_for_end(
    started: StartedSandbox, seconds: float, control: Control, layers: Sequence[MeasurableLayer] = ()
) -> RunResult:
    """Collect the program's output until it ends. Stop it after `seconds`, or when a layer is too large."""
    sandbox = started.sandbox
    echo_stdout, echo_stderr = control.echo or (None, None)
    streams = (Stream(echo=echo_stdout), Stream(echo=echo_stderr))
    outputs = list(zip(streams, started.outputs, strict=True))
    flooded = asyncio.Future[None]()
    waiting = asyncio.create_task(sandbox.wait())
    watching = [asyncio.create_task(_until_too_large(layers))] if layers else []
    tasks = [*(asyncio.create_task(stream.fill(fd, flooded)) for stream, fd in outputs), *watching]
    try:
        if await sandbox.connect(control.shared_ports) and not control.started.done():
            control.started.set_result(sandbox)
        endings: list[asyncio.Future[Any]] = [waiting, flooded, control.stopping, *watching]
        await asyncio.wait(endings, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        code = waiting.result() if waiting.done() else None
        outgrew = code is None and any(task.done() for task in watching)
    finally:
        for task in (waiting, *tasks):
            task.cancel()
        try:
            await asyncio.wait([waiting, *tasks])  # the tasks must let go of the descriptors first
        finally:
            await sandbox.stop(gently=not control.discards)
    for stream, fd in outputs:
        with suppress(BlockingIOError):
            stream.add(os.read(fd, KEPT_BYTES))
    if code is not None and not sandbox.executed and not sandbox.ran_out_of_memory:
        raise explain(streams[1].text)
    stopped = control.stopping.result() if code is None and control.stopping.done() else ""
    trouble = list(sandbox.network.trouble)
    return RunResult(code, *streams, flooded.done(), outgrew, trouble, stopped, sandbox.ran_out_of_memory)
