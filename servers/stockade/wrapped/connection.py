"""One third-party server: its sandbox, its connection, and the tools that it has now."""

import asyncio
import re
from contextlib import AsyncExitStack
from urllib.parse import parse_qsl, urlsplit

import msgspec
from msgspec.structs import replace

from stockade import __version__
from stockade.calls.caller import CALLER, Caller
from stockade.calls.secrets import is_secret_variable
from stockade.calls.text import lines_of, redact
from stockade.calls.tool import Approval, Denied, Failure, Reply
from stockade.guards.facts import Found
from stockade.monitor import in_place
from stockade.monitor.launcher import Launcher
from stockade.monitor.locks import Locks, Turn
from stockade.monitor.peer import Gone, Peer
from stockade.programs import specs
from stockade.programs.exposure import Exposure, inodes_of
from stockade.programs.guard import ProgramGuard, require_few_mounts
from stockade.programs.launch import NO_LAYER_REMEDY, WITHHELD
from stockade.programs.live import LiveLayer
from stockade.programs.specs import Toolchain
from stockade.programs.unreached import with_trouble
from stockade.wrapped import listing, sampling, sandbox
from stockade.wrapped.definitions import Json
from stockade.wrapped.listing import Listing
from stockade_policy.decision import deny
from stockade_policy.model import Server
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import NoLayer
from stockade_sandbox.spec import SandboxSpec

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
        roots = tuple(self.policy.files.write_roots)
        self._is_layered = bool(roots) and not self.entry.in_place and policy.document.sandbox
        self.turn = Turn("program", roots, exclusive=True, group=name) if roots and not self._is_layered else None
        self.writes_in_place = bool(self.turn) or any(grant.write for grant in policy.server_lone_files[name].values())
        self.current: Listing | None = None  # None until it has said what it offers
        self._greeting = msgspec.Raw()  # its answer to `initialize`
        self._launcher = Launcher(self.policy, locks)
        self._guard = ProgramGuard(self._launcher, layers=self._is_layered)
        self._toolchain = Toolchain()
        self._found: Found | None = None  # what its sandbox guards
        self._surveyed: Found | None = None  # the survey that this came from
        self._mounted: dict[str, int] = {}  # the inodes of the paths that a mount guards
        self._exposure: Exposure | None = None  # unless it writes a folder in place
        self._layer: LiveLayer | None = None
        self._last_approval: Approval | None = None  # for what it writes after its last call
        self._lone_inodes: list[int] = []
        self._peer: Peer | None = None
        self._trouble: dict[str, None] = {}  # the relay's, which outlasts a sandbox
        self._starting = asyncio.Lock()
        self._callers: list[tuple[Caller, list[object]]] = []  # each with its requests to sample

    async def prepare(self, *, layered: bool = False) -> tuple[SandboxSpec, list[str], Found]:
        start = sandbox.start_of(self.policy, self.name)
        if self.turn:
            specs.require_guardable(self.policy, f"servers.{self.name}.write")
            await in_place.recover(self._launcher)
        if start.toolchain != self._toolchain:
            await self._guard.close()
            self._toolchain = start.toolchain
            self._guard = ProgramGuard(self._launcher, start.toolchain.paths, layers=self._is_layered)
        write = bool(self.policy.files.write_roots) and not layered
        found = self._found = await self._guard.scan(self.policy.files, self._toolchain.paths, write=write)
        self._surveyed = self._launcher.watcher.found
        self._lone_inodes = sandbox.lone_inodes(self.policy, self.name)
        return sandbox.spec_of(self.policy, self.name, start, found, layered=layered), start.argv, found

    async def _outdated(self) -> bool:
        """Whether its sandbox no longer guards all that it must. A mount is lost with its file, too."""
        if self._exposure and await self._exposure.check():
            return True
        if self._layer and self._layer.broken.done():
            return True
        if self._callers:
            return False
        if self._lone_inodes != sandbox.lone_inodes(self.policy, self.name):
            return True
        if not self.policy.files.grants or self._layer:
            return False
        await self._guard.refresh()
        await self._launcher.watcher.survey(self._guard.pool)
        return self._launcher.watcher.found != self._surveyed or inodes_of(self._mounted) != self._mounted

    async def ready(self) -> Listing:
        """Start it if it is not running, and give what it offers that the policy allows."""
        async with self._starting:
            if self._peer and (self._peer.ending.done() or await self._outdated()):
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
        spec, argv, found = await self.prepare(layered=self._is_layered)
        if self.policy.files.grants and self.policy.document.sandbox and not self.turn:
            self._exposure = Exposure(self._launcher.watcher, self.policy.files)
            if self._is_layered:
                spec = await self._in_live_layer(spec, self._exposure)
            self._exposure.note_masks(spec.masks)
        require_few_mounts(spec, found)
        self._mounted = inodes_of([*spec.masks, *found.protected])
        if not self.policy.files.grants:  # there is nothing to survey
            await self._guard.close()
        peer = self._peer = Peer(spec, argv, self._answer, self._notified, confined=self.policy.document.sandbox)
        peer.sandbox.relay.trouble = self._trouble
        able: Json = {"sampling": {}} if self.entry.sampling == "confirm" else {}
        client = {"name": "stockade", "version": __version__}
        hello = {"protocolVersion": "2025-11-25", "capabilities": able, "clientInfo": client}
        self._greeting = await peer.request("initialize", hello)
        peer.send({"method": "notifications/initialized"})
        return peer

    async def _in_live_layer(self, spec: SandboxSpec, exposure: Exposure) -> SandboxSpec:
        self._layer = LiveLayer(self._launcher, self.policy.files, exposure, lands=True)
        bound = tuple(grant.path for grant in self.policy.server_lone_files[self.name].values())
        try:
            await self._layer.mount(self._guard.pool, spec, bound)
        except NoLayer as error:
            reason = f"a folder under `write` needs a private layer, and none can be made here: {error}"
            instead = f"{NO_LAYER_REMEDY} Or they can set {self.key}.in_place, whose changes are not recorded."
            raise Denied(deny(f"{self.key}.write", reason, instead)) from None
        return specs.with_starter(self._layer.cover(spec))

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
        assert self._found
        if not (peer := self._peer):
            raise Failure(f"The server '{self.name}' has just stopped. Call again.")
        mine: tuple[Caller, list[object]] = (CALLER.get(), [])
        self._callers.append(mine)
        self._last_approval = approval
        layer, exposure = self._layer, self._exposure
        notices: list[str] = []
        try:
            await self._launcher.unlanded.land(self.policy.files.roots)
            async with AsyncExitStack() as stack:
                if layer:
                    await layer.feed()
                    stack.push_async_callback(_land, layer, approval, landings)
                elif self.turn and self.policy.document.sandbox:
                    watching = in_place.watching(
                        self._launcher, self._guard.pool, self.policy.files, self._found, notices
                    )
                    await stack.enter_async_context(watching)
                return await self._request(peer, method, params)
        finally:
            self._callers = [each for each in self._callers if each is not mine]
            landings.append(Reply(notice=lines_of(*notices)))
            if exposure and await exposure.check():
                landings.clear()
                self._trouble.clear()
                await self._stop_peer()
                raise Failure(f"The server '{self.name}' was stopped: {exposure.cause.result()}. {WITHHELD}")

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

    async def _stop_peer(self) -> None:
        if peer := self._peer:
            self._peer = None
            await peer.stop()
        layer, exposure = self._layer, self._exposure
        self._layer = self._exposure = None
        if layer:
            if self._last_approval:
                await layer.land(self._last_approval)
            await layer.close()
        if exposure:
            await exposure.close()

    async def stop(self) -> None:
        await self._stop_peer()
        await self._guard.close()
        self._launcher.history.close()


async def _land(layer: LiveLayer, approval: Approval, landings: list[Reply]) -> None:
    landings.append(await layer.land(approval))
    if layer.broken.done():
        landings.append(Reply(notice=f"What the server wrote was thrown away: {layer.broken.result()}.", failed=True))
