"""One third-party server: its sandbox, its connection, and the tools that it has now."""

import asyncio
import re
from urllib.parse import parse_qsl, urlsplit

import msgspec
from msgspec.structs import replace

from stockade import __version__
from stockade.calls.caller import CALLER, Caller
from stockade.calls.secrets import is_secret_variable
from stockade.calls.text import lines_of, redact
from stockade.calls.tool import Approval, Failure, Reply
from stockade.monitor.locks import Locks
from stockade.monitor.peer import Gone, Peer
from stockade.programs.unreached import with_trouble
from stockade.wrapped import listing, sampling
from stockade.wrapped.definitions import Json
from stockade.wrapped.grants import Exposed, Grants
from stockade.wrapped.listing import Listing
from stockade_policy.model import Server
from stockade_policy.policy import Policy

START_SECONDS = 60
MIN_SECRET = 8
MAX_SAMPLES = 5  # in one call

_PLAIN_HEADER = re.compile(r"accept.*|content-type|user-agent|.*-version", re.IGNORECASE)


def secrets_of(entry: Server) -> list[str]:
    """A short one is left alone: it would turn up in ordinary text."""
    values = [value for name, value in entry.env.items() if is_secret_variable(name)]
    for name, value in entry.headers.items():
        if not _PLAIN_HEADER.fullmatch(name):
            values += [value, value.rpartition(" ")[2]]  # also without `Bearer`
    url = urlsplit(entry.url or "")
    values += [url.password or "", *(value for _, value in parse_qsl(url.query))]
    return [value for value in values if len(value) >= MIN_SECRET]


class Connection:
    def __init__(self, name: str, policy: Policy, locks: Locks | None = None) -> None:
        self.name = name
        self.key = f"servers.{name}"
        self.entry = policy.document.servers[name]
        self.timeout = self.entry.timeout or policy.document.limits.timeouts.long
        self.secrets = secrets_of(self.entry)
        self.policy = replace(policy, files=policy.server_files[name])
        self.grants = Grants(name, self.policy, locks)
        self.current: Listing | None = None  # None until it has said what it offers
        self._greeting = msgspec.Raw()  # its answer to `initialize`
        self._peer: Peer | None = None
        self._trouble: dict[str, None] = {}  # the relay's, which outlasts a sandbox
        self._starting = asyncio.Lock()
        self._stopping: asyncio.Task[None] | None = None
        self._callers: list[tuple[Caller, list[object]]] = []  # each with its requests to sample

    async def ready(self) -> Listing:
        """Start it if it is not running, and give what it offers that the policy allows."""
        async with self._starting:
            if self._peer and (self._peer.ending.done() or await self.grants.is_outdated(is_idle=not self._callers)):
                await self._stop_peer()
            if self._peer and self.current is not None:
                return self.current
            try:
                async with asyncio.timeout(START_SECONDS):
                    peer = self._peer or await self._start()
                    self.current = await listing.read(peer, self.entry, self._greeting)
                    return self.current
            except BaseException as error:
                await self.stop()
                if not isinstance(error, Failure | TimeoutError | msgspec.DecodeError | RecursionError):
                    raise
                why = redact(str(error), self.secrets) or "no answer"
                which = "url and headers" if self.entry.url else "read, network, env and memory"
                keys = f"The user can look at {self.key}: {which}."
                raise Failure(f"The server '{self.name}' did not start: {why}\n{keys}") from None

    async def _start(self) -> Peer:
        spec, argv = await self.grants.open(self._stop_soon)
        peer = self._peer = Peer(spec, argv, self._answer, self._notified, confined=self.policy.document.sandbox)
        peer.sandbox.relay.trouble = self._trouble
        able: Json = {"sampling": {}} if self.entry.sampling == "confirm" else {}
        client = {"name": "stockade", "version": __version__}
        hello = {"protocolVersion": "2025-11-25", "capabilities": able, "clientInfo": client}
        self._greeting = await peer.request("initialize", hello)
        peer.send({"method": "notifications/initialized"})
        return peer

    def _notified(self, method: str) -> None:
        if method.endswith("/list_changed"):
            self.current = None

    async def _answer(self, method: str, params: msgspec.Raw) -> object:
        if method == "ping":
            return {}
        if method != "sampling/createMessage" or self.entry.sampling != "confirm" or not self._callers:
            raise Failure("The policy does not allow this request.")
        caller, samples = self._callers[-1]
        samples.append(method)
        if len(samples) > MAX_SAMPLES:
            raise Failure(f"A call may sample {MAX_SAMPLES} times.")
        return await sampling.sample(self.name, params, caller)

    async def call(self, method: str, params: Json, approval: Approval, landings: list[Reply]) -> msgspec.Raw:
        """After `ready`. It is never repeated. However it ends, `landings` gets what became of its changes."""
        if not (peer := self._peer):
            raise Failure(f"The server '{self.name}' has just stopped. Call again.")
        mine: tuple[Caller, list[object]] = (CALLER.get(), [])
        self._callers.append(mine)
        try:
            async with self.grants.during_call(approval, landings):
                return await self._request(peer, method, params)
        except Exposed:
            self._trouble.clear()
            raise
        finally:
            self._callers = [each for each in self._callers if each is not mine]

    def take_trouble(self) -> list[str]:
        taken = [redact(line, self.secrets) for line in self._trouble]
        self._trouble.clear()
        return taken

    def explained(self, error: Exception) -> str:
        """For the person: why it did not start, with what the relay refused it."""
        return lines_of(str(error), with_trouble(Reply(), self.take_trouble(), self.key).notice)

    async def _request(self, peer: Peer, method: str, params: Json) -> msgspec.Raw:
        try:
            return await peer.request(method, params)
        except Gone as gone:
            raise Failure(f"The call was cut off, and not repeated. The server '{self.name}': {gone}") from None
        except asyncio.CancelledError:
            if not peer.pending:  # asking it to stop is no guarantee
                await peer.stop()
            raise

    def _stop_soon(self) -> None:
        async def stop() -> None:
            async with self._starting:
                if self.grants.is_exposed:  # and has not been started anew meanwhile
                    await self._stop_peer()

        self._stopping = asyncio.create_task(stop())

    async def _stop_peer(self) -> None:
        if peer := self._peer:
            self._peer = None
            await peer.stop()
        await self.grants.end()

    async def stop(self) -> None:
        await self._stop_peer()
        await self.grants.close()
