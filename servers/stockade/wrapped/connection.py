"""One third-party server: its sandbox, its connection, and the tools that it has now."""

import asyncio
import dataclasses
import time
from contextlib import AsyncExitStack
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from stockade import __version__
from stockade.calls.caller import CALLER, Caller
from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.guards.facts import Found
from stockade.monitor import host, program_sandbox
from stockade.monitor.launcher import Launcher
from stockade.monitor.locks import Locks, Turn
from stockade.monitor.peer import Gone, Peer
from stockade.monitor.program_guard import ProgramGuard, recover
from stockade.monitor.program_sandbox import Toolchain
from stockade.monitor.toolchain import installation_of
from stockade.wrapped import sampling
from stockade.wrapped.definitions import Json, Pin, pin_of
from stockade_policy.decision import first_match
from stockade_policy.policy import Policy
from stockade_sandbox.bwrap import SYSTEM_PATH
from stockade_sandbox.links import follow, trusted_program
from stockade_sandbox.spec import SandboxSpec

START_SECONDS = 60
RESCAN_SECONDS = 5
MAX_TOOLS = 2000
MAX_SAMPLES = 5  # in one call


class _Page(msgspec.Struct, rename="camel"):
    tools: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_TOOLS)]
    next_cursor: str | None = None


class Connection:
    def __init__(self, name: str, policy: Policy, locks: Locks | None = None) -> None:
        self.name = name
        self.entry = policy.document.servers[name]
        self.policy = replace(policy, files=policy.server_files[name])
        self.turn: Turn | None = None
        if roots := tuple(self.policy.files.write_roots):
            self.turn = Turn("program", roots, exclusive=True, group=name)
        self.current: dict[str, Pin] | None = None  # None until it has listed its tools
        self.unusable: dict[str, str] = {}
        self._launcher = Launcher(self.policy, locks)
        self._guard = ProgramGuard(self._launcher)
        self._toolchain = Toolchain()
        self._found: Found | None = None  # what its sandbox guards
        self._scanned = 0.0
        self._peer: Peer | None = None
        self._starting = asyncio.Lock()
        self._callers: list[tuple[Caller, list[object]]] = []  # each with its requests to sample

    def _program(self, search: str) -> str:
        """One in a write grant runs only if the policy gives its path. It is not looked at here."""
        name = self.entry.command[0]
        if name.startswith("/") and follow(name, self.policy.writable).stopped:
            return name
        is_relative_path = "/" in name and not name.startswith("/")
        if not is_relative_path and (program := trusted_program(name, search.split(":"), self.policy.writable)):
            return program
        raise Failure(f"{name} is not found. The user can give its absolute path in servers.{self.name}.command")

    async def prepare(self) -> tuple[SandboxSpec, list[str], Found]:
        entry = self.entry
        search = entry.env.get("PATH") or ":".join([*host.search_path(self.policy), SYSTEM_PATH])
        argv = [self._program(search), *entry.command[1:]]
        if entry.write:
            program_sandbox.require_guardable(self.policy, f"servers.{self.name}.write")
            await recover(self._launcher)
        toolchain = program_sandbox.toolchain_of(self.policy, installation_of(argv, search, self.policy.writable))
        if toolchain != self._toolchain:
            await self._guard.close()
            self._toolchain = toolchain
            self._guard = ProgramGuard(self._launcher, toolchain.paths)
        found = self._found = await self._scan()
        roots = self.policy.files.roots
        if not roots:  # there is nothing to scan again
            await self._guard.close()
        env = {"PATH": search, **entry.env}
        spec = program_sandbox.spec_for(self.policy, found, toolchain, write=True, network=entry.network, env=env)
        spec = dataclasses.replace(
            spec,
            memory=entry.memory or spec.memory,
            tmp_bytes=512 << 20,
            directory=roots[0] if roots else "/",
            home=program_sandbox.lasting_home(self.policy, f"servers.{self.name}") if entry.cache else "",
        )
        return spec, argv, found

    async def _scan(self) -> Found:
        self._scanned = time.monotonic()
        return await self._guard.scan(self.policy.files, self._toolchain.paths, write=bool(self.turn))

    async def _outdated(self) -> bool:
        """Whether guarded paths have come or gone since its sandbox was made. A mount is lost with its file, too."""
        due = self.entry.write or time.monotonic() - self._scanned > RESCAN_SECONDS
        if not due or not self.policy.files.grants or not self._found or self._callers:
            return False
        earlier = self._found
        self._found = await self._scan()
        return self._found.inodes != earlier.inodes

    async def ready(self) -> dict[str, Pin]:
        """Start it if it is not running, and give its tools that the policy allows."""
        async with self._starting:
            if self._peer and (self._peer.ending.done() or await self._outdated()):
                await self._stop_peer()
            if self._peer and self.current is not None:
                return self.current
            try:
                async with asyncio.timeout(START_SECONDS):
                    self.current = await self._list(self._peer or await self._start())
                    return self.current
            except BaseException as error:
                await self.stop()
                if not isinstance(error, Failure | TimeoutError | msgspec.DecodeError | RecursionError):
                    raise
                keys = f"The user can look at servers.{self.name}: read, network, env and memory."
                raise Failure(f"The server '{self.name}' did not start: {str(error) or 'no answer'}\n{keys}") from None

    async def _start(self) -> Peer:
        spec, argv, _ = await self.prepare()
        peer = self._peer = Peer(spec, argv, self._answer, self._notified, confined=self.policy.document.sandbox)
        able: Json = {"sampling": {}} if self.entry.sampling == "confirm" else {}
        client = {"name": "stockade", "version": __version__}
        await peer.request("initialize", {"protocolVersion": "2025-11-25", "capabilities": able, "clientInfo": client})
        peer.send({"method": "notifications/initialized"})
        return peer

    async def _list(self, peer: Peer) -> dict[str, Pin]:
        found: dict[str, Pin] = {}
        cursor = None
        count = 0
        self.unusable = {}
        while not count or cursor:
            page = msgspec.json.decode(
                await peer.request("tools/list", {"cursor": cursor} if cursor else {}), type=_Page
            )
            count += max(1, len(page.tools))
            if count > MAX_TOOLS:
                raise Failure(f"it has over {MAX_TOOLS} tools")
            for raw in page.tools:
                definition = msgspec.json.decode(raw, type=Json) if len(raw) < 200_000 else {}
                if isinstance(name := definition.get("name"), str) and first_match(self.entry.tools, name):
                    try:
                        found[name] = pin_of(definition)
                    except Failure as failure:
                        self.unusable[one_line(name[:100])] = str(failure)
            cursor = page.next_cursor
        return found

    def _notified(self, method: str) -> None:
        if method == "notifications/tools/list_changed":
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

    async def call(self, tool: str, arguments: dict[str, Any], notices: list[str]) -> msgspec.Raw:
        """After `ready`. It is never repeated, whatever the tool says of itself."""
        assert self._found
        if not (peer := self._peer):
            raise Failure(f"The server '{self.name}' has just stopped. Call again.")
        mine: tuple[Caller, list[object]] = (CALLER.get(), [])
        self._callers.append(mine)
        try:
            async with AsyncExitStack() as stack:
                if self.turn and self.policy.document.sandbox:
                    await stack.enter_async_context(self._guard.watching(self.policy.files, self._found, notices))
                return await self._request(peer, tool, arguments)
        finally:
            self._callers = [each for each in self._callers if each is not mine]
            if trouble := peer.sandbox.relay.trouble:
                notices.append(f"The network relay refused: {'; '.join(trouble)} (servers.{self.name}.network).")
                trouble.clear()

    async def _request(self, peer: Peer, tool: str, arguments: dict[str, Any]) -> msgspec.Raw:
        try:
            return await peer.request("tools/call", {"name": tool, "arguments": arguments})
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

    async def stop(self) -> None:
        await self._stop_peer()
        await self._guard.close()
