"""The monitor's side of the workers: a small pool that grows on demand and shrinks when idle."""

import asyncio
import logging
import os
import socket
import stat
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import msgspec
from msgspec import msgpack
from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.frames import HEADER, Order, frame
from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.requests import AnyRequest, FromWorker, Response
from stockade.calls.step import Gives, Step, Takes
from stockade.calls.text import encodable
from stockade.calls.tool import Denied, Failure, Reply, StepFailed, Tool
from stockade_policy.model import MB, Limits
from stockade_sandbox import pipes
from stockade_sandbox.diagnose import SandboxError, explain
from stockade_sandbox.forked import start_module
from stockade_sandbox.network_access import NetworkAccess
from stockade_sandbox.spec import SandboxSpec

MAX_WORKERS = 8
IDLE_SECONDS = 30.0
RETRIES = 3
# The requests that a worker may make, each with its handler.
AllowedRequests = Mapping[type[AnyRequest], Callable[[Any], Awaitable[object]]]
NO_REQUESTS: AllowedRequests = {}

_log = logging.getLogger(__name__)
_decode = msgpack.Decoder(FromWorker).decode


class WorkerDied(Exception):
    """The worker ended, or broke the protocol."""


class Worker:
    """One sandboxed process. What it sends is untrusted, so a frame is bounded and typed."""

    def __init__(
        self,
        module: str,
        spec: SandboxSpec,
        setup: object,
        limits: Limits,
        *,
        confined: bool,
        inherited: Sequence[int] = (),
    ) -> None:
        """The worker gets the `inherited` descriptors under the same numbers."""
        self._survey = b""  # the last survey that the worker was sent
        self.always_allowed = NO_REQUESTS  # requests that the worker may make in any call
        self.last_used = 0.0
        self._setup: bytes | None = frame(setup)  # the part still to be sent; None once the worker has replied to it
        self._limits = limits
        ours, theirs = socket.socketpair()
        self._stderr, stderr = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            fd = theirs.fileno()
            self._sandbox = start_module(
                spec, module, stdin=fd, stdout=fd, stderr=stderr, confined=confined, inherited=inherited
            )
        except BaseException:
            ours.close()
            os.close(self._stderr)
            raise
        finally:
            theirs.close()
            os.close(stderr)
        ours.setblocking(False)
        self._fd = ours.detach()
        self._reader = pipes.Reader(self._fd)
        with suppress(OSError):  # sent at once, so that the worker can get ready before the first call
            self._setup = self._setup[os.write(self._fd, self._setup) :]

    @property
    def running(self) -> bool:
        return self._sandbox.running

    @property
    def network(self) -> NetworkAccess:
        return self._sandbox.network

    async def prepare(self) -> None:
        """Finish sending the set-up, and wait for its reply. Until that comes, the worker has seen no call."""
        if self._setup is not None:
            await self._sandbox.connect()
            try:
                await self._exchange(self._setup)
            except WorkerDied:
                if stderr_text := self.last_words():
                    raise explain(stderr_text) from None
                raise
            self._setup = None

    async def call(
        self,
        tool: Tool,
        arguments: Arguments,
        job: object,
        act: bool,
        allowed: AllowedRequests = NO_REQUESTS,
        survey: bytes = b"",
    ) -> Reply:
        order = Order(
            tool=tool.name,
            arguments=msgspec.Raw(msgpack.encode(arguments)),
            job=msgspec.Raw(msgpack.encode(job)),
            act=act,
            room=MAX_REPLY_CHARS.get(),
            survey=b"" if survey is self._survey else survey,
        )
        self._survey = survey or self._survey
        message = await self._exchange(frame(order))
        while not (reply := message.reply):
            message = await self._exchange(frame(await self._serve_request(message.request, allowed)))
        if trouble := self.network.trouble:
            if reply.failed:
                reply = replace(reply, notice=f"{reply.notice}\nThe relay says: {'; '.join(trouble)}.".lstrip())
            trouble.clear()
        return reply

    async def _serve_request(self, request: AnyRequest | None, allowed: AllowedRequests) -> Response:
        """Handle a worker's request. One that its call does not allow raises `WorkerDied`, which ends the worker."""
        handler = request and (allowed.get(type(request)) or self.always_allowed.get(type(request)))
        if not handler:
            _log.warning("a worker made a request that its call does not allow: %s", type(request).__name__)
            raise WorkerDied
        try:
            return Response(await handler(request))
        except StepFailed:  # another worker of this call has failed, and its reply ends the call
            raise
        except Denied as denied:
            return Response(refusal=denied.decision)
        except Failure as failure:
            return Response(problem=encodable(str(failure)))

    async def _exchange(self, message: bytes) -> FromWorker:
        """Send one frame and read one back. A frame that is too large or malformed raises `WorkerDied`."""
        try:
            await pipes.write(self._fd, message)
        except ConnectionError:
            raise WorkerDied from None
        max_bytes = 8 * max(self._limits.output_chars, MAX_REPLY_CHARS.get()) + self._limits.media_bytes + MB
        data = bytearray()
        total = HEADER
        while len(data) < total:
            chunk = await self._reader.read()
            data += chunk
            total = HEADER + int.from_bytes(data[:HEADER])
            if not chunk or total > max_bytes:
                raise WorkerDied
        try:
            return _decode(memoryview(data)[HEADER:])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise WorkerDied from None

    def last_words(self) -> str:
        with suppress(BlockingIOError):
            return os.read(self._stderr, 1 << 16).decode(errors="replace")
        return ""

    async def kill(self) -> None:
        """Return once no process is left in the worker's sandbox. `stop` must follow."""
        await self._sandbox.kill()

    async def stop(self, *, gently: bool = True) -> None:
        try:
            await self._sandbox.stop(gently=gently)
        finally:
            self._reader.release()
            os.close(self._fd)
            os.close(self._stderr)


class Surveyor(Protocol):
    """Knows what is guarded in the grants. It runs from the first use until its last user has released it."""

    def warm(self, user: object) -> None: ...

    async def survey(self, user: object) -> bytes: ...

    async def release(self, user: object) -> None: ...


class Pool:
    def __init__(
        self,
        spawn: Callable[[], Worker],
        mounted: Sequence[str] = (),
        version: Callable[[], int] = lambda: 0,
        surveyor: Surveyor | None = None,
    ) -> None:
        """The workers are replaced when a path in `mounted` is replaced, or when `version` changes."""
        self._spawn = spawn
        self._surveyor = surveyor
        self._mounted = mounted
        self._version = version
        self._fingerprint = self._fingerprint_now()
        self._idle: list[Worker] = []
        self._slots = asyncio.Semaphore(MAX_WORKERS)
        self._generation = 0
        self._shrinker: asyncio.Task[None] | None = None

    def _fingerprint_now(self) -> list[object]:
        """Return the version, and then the identity of each mounted path that exists."""
        found: list[object] = [self._version()]
        for path in self._mounted:
            try:
                status = os.lstat(path)
            except OSError:
                continue
            # A socket that is made again often gets its old inode, so its ctime counts too.
            found.append((status.st_ino, stat.S_ISSOCK(status.st_mode) and status.st_ctime_ns))
        return found

    def is_outdated(self) -> bool:
        """Return whether the workers must be replaced. A mount still shows a folder that was deleted and made again."""
        return self._fingerprint_now() != self._fingerprint

    def warm(self) -> None:
        """Start one worker, which needs no event loop. If that fails, each call will say why."""
        if self._surveyor:
            self._surveyor.warm(self)
        try:
            self.start_idle_worker()
        except (SandboxError, Denied) as error:
            _log.error("%s", error)

    def start_idle_worker(self) -> None:
        self._idle.append(self._spawn())
        self._fingerprint = self._fingerprint_now()

    async def call(
        self,
        tool: Tool,
        arguments: Arguments,
        job: object = None,
        *,
        act: bool = True,
        allowed: AllowedRequests = NO_REQUESTS,
    ) -> Reply:
        if self.is_outdated():
            self._fingerprint = self._fingerprint_now()
            await self._replace_workers()
        async with self._slots:
            for _ in range(1 + RETRIES):
                generation = self._generation
                sent = False
                worker = await self._take()
                try:
                    survey = await self._surveyor.survey(self) if self._surveyor and tool.needs_survey else b""
                    await worker.prepare()
                    sent = True
                    reply = await worker.call(tool, arguments, job, act, allowed, survey)
                except BaseException as error:
                    stderr_text = worker.last_words()
                    await worker.stop()
                    if not isinstance(error, WorkerDied):
                        raise
                    _log.warning("a worker died during %s: %s", tool.name, stderr_text[-2000:])
                    if sent and tool.mutates:
                        raise Failure(
                            "The worker died during the call, which was not repeated. "
                            "Check whether the change was made before you try again."
                        ) from None
                    continue
                if generation == self._generation:
                    self._give_back(worker)
                else:
                    await worker.stop()
                return reply
        raise Failure(f"The worker died {1 + RETRIES} times on this call. Ask for less, or raise limits.memory.")

    async def step(
        self, step: Step[Takes, Gives], value: Takes, job: object = None, *, allowed: AllowedRequests = NO_REQUESTS
    ) -> Gives:
        return step.result(await self.call(step.tool, step.arguments(value), job, allowed=allowed))

    async def _take(self) -> Worker:
        while self._idle:
            if (worker := self._idle.pop()).running:
                return worker
            await worker.stop()
        worker = self._spawn()
        was_a_path_missing = len(self._fingerprint) <= len(self._mounted)
        if was_a_path_missing:  # starting the worker may have created that path
            self._fingerprint = self._fingerprint_now()
        return worker

    def _give_back(self, worker: Worker) -> None:
        worker.last_used = time.monotonic()
        self._idle.append(worker)
        if len(self._idle) > 1 and (self._shrinker is None or self._shrinker.done()):
            self._shrinker = asyncio.create_task(self._shrink())

    async def _shrink(self) -> None:
        while len(self._idle) > 1:
            await asyncio.sleep(IDLE_SECONDS / 2)
            # The list is a stack, so the first entry has been unused the longest.
            while len(self._idle) > 1 and time.monotonic() - self._idle[0].last_used > IDLE_SECONDS:
                await self._idle.pop(0).stop()

    async def retire(self) -> None:
        """Stop idle workers now, and busy ones when they finish. Later calls get new sandboxes."""
        await self._replace_workers()
        if self._surveyor:
            await self._surveyor.release(self)

    async def _replace_workers(self) -> None:
        self._generation += 1
        idle = self._idle
        self._idle = []
        for worker in idle:
            await worker.stop()
