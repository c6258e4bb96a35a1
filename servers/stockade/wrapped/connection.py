"""One third-party server: its sandbox, its connection, and the tools that it has now."""

import asyncio
import logging
from functools import partial

import msgspec
from msgspec.structs import replace

from stockade import __version__
from stockade.calls.text import lines_of, printable
from stockade.calls.tool import Failure, Reply
from stockade.monitor.asking.consent import Ask, nobody_to_ask
from stockade.monitor.locks.turns import Locks
from stockade.monitor.sandboxes.peer import Gone, Peer
from stockade.monitor.service import Call
from stockade.programs.relay_refusals import with_relay_refusals
from stockade.wrapped import listing, sampling
from stockade.wrapped.blanking import redact
from stockade.wrapped.cleaning import Json
from stockade.wrapped.grants import Exposed, Grants
from stockade.wrapped.listing import Listing
from stockade.wrapped.reports import Reports
from stockade.wrapped.secrets import secrets_of
from stockade_policy.policy import Policy
from stockade_sandbox.launch import Sandbox

START_SECONDS = 60
SAVE_SECONDS = 2  # for a server to save and exit; the SDKs give a server as long, and give us twice that
MAX_SAMPLES = 5  # in one call

_log = logging.getLogger(__name__)


class _Task(msgspec.Struct, rename="camel"):
    task_id: str


class _Started(msgspec.Struct):
    task: _Task | None = None


class Connection:
    def __init__(self, name: str, policy: Policy, locks: Locks | None = None) -> None:
        self.name = name
        self.key = f"servers.{name}"
        self.entry = policy.document.servers[name]
        self.timeout = self.entry.timeout or policy.document.limits.timeouts.long
        self.secrets = secrets_of(self.entry)
        self.policy = replace(policy, files=policy.server_files[name])
        self.grants = Grants(name, self.policy, locks)
        self.reports = Reports(name, self.secrets, self.grants.may_have_read_hidden)
        self.current: Listing | None = None  # None until the server has said what it offers
        self.was_launched = asyncio.Event()  # set once its process has first been started, or that has failed
        self._greeting = msgspec.Raw()  # the server's reply to `initialize`
        self._peer: Peer | None = None
        self._trouble: dict[str, None] = {}  # the relay's complaints, which are kept across restarts of the sandbox
        self._starting = asyncio.Lock()
        self._stopping: asyncio.Task[None] | None = None
        self._predecessor: asyncio.Task[None] | None = None  # the task that stops this server under the previous policy
        self._calls: list[tuple[Call, list[object]]] = []  # the running calls, each with its sampling requests

    async def ready(self, ask: Ask = nobody_to_ask) -> Listing:
        """Start the server if it is not running, and return what it offers that the policy allows."""
        await self._after_predecessor()
        async with self._starting:
            if self._peer and (self._peer.ending.done() or await self.grants.is_outdated(is_idle=not self._calls)):
                await self._stop_peer(ask)
            if self._peer and self.current is not None:
                return self.current
            try:
                async with asyncio.timeout(START_SECONDS):
                    peer = self._peer or await self._start()
                    self.current = await listing.read(peer, self.entry, self._greeting, self.secrets)
                    return self.current
            except BaseException as error:
                self.was_launched.set()
                await self._stop_peer(save=False)
                await self.grants.close()
                if not isinstance(error, Failure | TimeoutError | msgspec.DecodeError | RecursionError):
                    raise
                why = redact(str(error), self.secrets)[:4000] or "no answer"
                which = "url and headers" if self.entry.url else "read, network, env and memory"
                keys = f"The user can look at {self.key}: {which}."
                raise Failure(f"The server '{self.name}' did not start: {why}\n{keys}") from None

    async def _start(self) -> Peer:
        spec, argv = await self.grants.open(self._stop_if_exposed)
        start = partial(Sandbox, spec, argv, confined=self.policy.document.sandbox)
        peer = self._peer = Peer(start, self._serve_request, self._notified)
        peer.sandbox.network.trouble = self._trouble
        self.was_launched.set()
        capabilities: Json = {"sampling": {}} if self.entry.sampling == "confirm" else {}
        client = {"name": "stockade", "version": __version__}
        hello = {"protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": client}
        self._greeting = await peer.request("initialize", hello)
        peer.send({"method": "notifications/initialized"})
        return peer

    def _notified(self, method: str, params: msgspec.Raw) -> None:
        if method.endswith("/list_changed"):
            self.current = None
        else:
            self.reports.add(method, params)

    async def _serve_request(self, method: str, params: msgspec.Raw) -> object:
        """Handle a request from the server. Only `ping`, and sampling during a call, can be allowed."""
        if method == "ping":
            return {}
        if method != "sampling/createMessage" or self.entry.sampling != "confirm" or not self._calls:
            raise Failure("The policy does not allow this request.")
        call, samples = self._calls[-1]
        samples.append(method)
        if len(samples) > MAX_SAMPLES:
            raise Failure(f"A call may sample {MAX_SAMPLES} times.")
        return await sampling.sample(self.name, params, call)

    async def call(self, method: str, params: Json, call: Call, landings: list[Reply]) -> msgspec.Raw:
        """Send one request, which is never repeated. Call `ready` first.

        However the request ends, `landings` gets what became of the server's changes.
        """
        if not (peer := self._peer):
            raise Failure(f"The server '{self.name}' has just stopped. Call again.")
        this_call: tuple[Call, list[object]] = (call, [])
        self._calls.append(this_call)
        try:
            async with self.grants.during_call(call, landings, lambda: peer.was_killed):
                if not (progress := call.caller.progress):
                    return await self._request(peer, method, params)
                with self.reports.following(progress) as token:
                    response = await self._request(peer, method, params | {"_meta": {"progressToken": token}})
                    await self.reports.flush()
                    return response
        except Exposed:
            self._trouble.clear()
            raise
        finally:
            self._calls = [each for each in self._calls if each is not this_call]

    def take_trouble(self) -> list[str]:
        taken = [redact(line, self.secrets) for line in self._trouble]
        self._trouble.clear()
        return taken

    def explained(self, error: Exception) -> str:
        """Tell the person why the server did not start, and what the relay refused it."""
        return lines_of(str(error), with_relay_refusals(Reply(), self.take_trouble(), self.key).notice)

    async def _request(self, peer: Peer, method: str, params: Json) -> msgspec.Raw:
        try:
            response = await peer.request(method, params)
            return await _result_of_task(peer, response) if "task" in params else response
        except Gone as gone:
            raise Failure(f"The call was cut off, and not repeated. The server '{self.name}': {gone}") from None
        except asyncio.CancelledError:
            if not peer.pending:  # the server may ignore a cancellation, so stop it unless other calls need it
                await peer.stop()
            raise

    def _stop_if_exposed(self) -> None:
        async def stop() -> None:
            async with self._starting:
                if self.grants.is_exposed:  # false if the server has been restarted meanwhile
                    await self._stop_peer()

        self._stopping = asyncio.create_task(stop())

    async def _stop_peer(self, ask: Ask = nobody_to_ask, *, save: bool = True) -> None:
        """Stop the server and land its last changes. With `save`, first give it time to save its state."""
        has_lingered = False
        try:
            if save and self._peer and self.grants.may_save:
                has_lingered = await self._let_save(self._peer)
        finally:
            is_cut_off = False
            if peer := self._peer:
                self._peer = None
                await peer.stop()
                is_cut_off = peer.sandbox.outlasted_its_grace if has_lingered else peer.was_killed
            if notice := await self.grants.end(ask, was_killed=is_cut_off):
                _log.warning("As the server '%s' ended: %s", self.name, printable(notice))

    async def _let_save(self, peer: Peer) -> bool:
        """Close the server's input, and wait. Return whether it still runs, as many servers do after saving."""
        peer.close_input()
        endings = [peer.ending, *self.grants.alarms]
        ended, _ = await asyncio.wait(endings, timeout=SAVE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not ended:
            self.reports.warn_once(f"still ran {SAVE_SECONDS} s after its input was closed, and was stopped")
            await self.grants.hold_back_open_files()
        return not ended

    def hand_over(self, successor: "Connection") -> None:
        """Stop the server unless it has calls, so that it saves its state before its successor reads that."""

        async def stop() -> None:
            await self._after_predecessor()
            async with self._starting:
                if not self._calls:
                    await self._stop_peer()

        successor._predecessor = asyncio.create_task(stop())

    async def _after_predecessor(self) -> None:
        if self._predecessor:
            await asyncio.wait([self._predecessor])
            self._predecessor = None

    async def stop(self) -> None:
        async with self._starting:
            await self._stop_peer()
            await self.grants.close()


async def _result_of_task(peer: Peer, response: msgspec.Raw) -> msgspec.Raw:
    """If the server replied with a task, wait for its result.

    The call then has a timeout and a landing like any other.
    """
    try:
        task = msgspec.json.decode(response, type=_Started).task
    except (msgspec.DecodeError, RecursionError) as error:
        raise Failure(f"The server's reply is malformed: {str(error)[:200]}") from None
    if not task:
        return response
    try:
        return await peer.request("tasks/result", {"taskId": task.task_id})
    except asyncio.CancelledError:
        peer.send({"id": f"cancel-{task.task_id}", "method": "tasks/cancel", "params": {"taskId": task.task_id}})
        raise
