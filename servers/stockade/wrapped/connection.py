"""One third-party server: its sandbox, its connection, and the tools that it has now."""

import asyncio
import dataclasses
import logging
import os
import shutil
import time
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from stockade import __version__
from stockade.calls.caller import CALLER, Caller
from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.changes.quarantine import set_aside
from stockade.guards.scan import Found, Scanner
from stockade.monitor import program_sandbox
from stockade.monitor.peer import Gone, Peer
from stockade.monitor.toolchain import installation_of
from stockade.wrapped import sampling
from stockade.wrapped.definitions import Json, Pin, pin_of
from stockade_policy.decision import first_match
from stockade_policy.policy import Policy
from stockade_sandbox.bwrap import SYSTEM_PATH, trace
from stockade_sandbox.spec import SandboxSpec

START_SECONDS = 60
RESCAN_SECONDS = 5
MAX_TOOLS = 2000
MAX_SAMPLES = 5  # in one call

_log = logging.getLogger(__name__)


class _Page(msgspec.Struct, rename="camel"):
    tools: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_TOOLS)]
    next_cursor: str | None = None


def _inodes(found: Found) -> dict[str, int]:
    """A mount on a file is lost when the host replaces that file."""
    inodes = {}
    for path in found.paths | found.closed:
        with suppress(OSError):
            inodes[path] = os.lstat(path).st_ino
    return inodes


class Connection:
    def __init__(self, name: str, policy: Policy) -> None:
        self.name, self.entry = name, policy.document.servers[name]
        self.policy = replace(policy, files=policy.server_files[name])
        self._writable = [
            g.path for files in (policy.files, *policy.server_files.values()) for g in files.grants if g.write
        ]
        self._peer: Peer | None = None
        self._starting, self._callers = asyncio.Lock(), list[tuple[Caller, list[object]]]()
        self._guarded: tuple[Scanner, Found] | None = None
        self._inodes, self._scanned = dict[str, int](), 0.0
        self.current: dict[str, Pin] | None = None  # None until it has listed its tools
        self.unusable: dict[str, str] = {}

    def plan(self) -> tuple[SandboxSpec, list[str]]:
        entry, files = self.entry, self.policy.files
        search = entry.env.get("PATH") or ":".join([*filter(os.path.isabs, os.get_exec_path()), SYSTEM_PATH])
        name = entry.command[0]
        if ("/" in name and not name.startswith("/")) or not (program := shutil.which(name, path=search)):
            raise Failure(f"{name} is not found. The user can give its absolute path in servers.{self.name}.command")
        if entry.write:
            program_sandbox.require_guardable(self.policy, f"servers.{self.name}.write")
        argv = [program, *entry.command[1:]]
        toolchain = trace(installation_of(argv, search, self._writable))
        self._guarded = program_sandbox.survey(files, toolchain[0], write=bool(entry.write))
        self._inodes, self._scanned = _inodes(self._guarded[0].scan(g.path for g in files.grants)), time.monotonic()
        env = {"PATH": search, **entry.env}
        grants = program_sandbox.spec_for(self.policy, self._guarded[1], write=True, network=entry.network, env=env)
        grants = dataclasses.replace(
            program_sandbox.with_toolchain(grants, toolchain),
            memory=entry.memory or grants.memory,
            tmp_bytes=512 << 20,
            directory=files.grants[0].path if files.grants else "/",
            home=program_sandbox.lasting_home(self.policy, f"servers.{self.name}") if entry.cache else "",
        )
        return grants, argv

    async def _outdated(self) -> bool:
        """Whether hidden or protected paths have come or gone since its sandbox was made."""
        roots, due = (
            [grant.path for grant in self.policy.files.grants],
            time.monotonic() - self._scanned > RESCAN_SECONDS,
        )
        if not roots or not self._guarded or self._callers or not (due or self.entry.write):
            return False
        self._scanned = time.monotonic()
        return _inodes(await asyncio.to_thread(self._guarded[0].scan, roots)) != self._inodes

    async def ready(self) -> dict[str, Pin]:
        """Start it if it is not running, and give its tools that the policy allows."""
        async with self._starting:
            if self._peer and (self._peer.ending.done() or await self._outdated()):
                await self.stop()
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
        grants, argv = await asyncio.to_thread(self.plan)
        peer = self._peer = Peer(grants, argv, self._answer, self._notified, confined=self.policy.document.sandbox)
        able: Json = {"sampling": {}} if self.entry.sampling == "confirm" else {}
        client = {"name": "stockade", "version": __version__}
        await peer.request("initialize", {"protocolVersion": "2025-11-25", "capabilities": able, "clientInfo": client})
        peer.send({"method": "notifications/initialized"})
        return peer

    async def _list(self, peer: Peer) -> dict[str, Pin]:
        found, cursor, count = dict[str, Pin](), None, 0
        self.unusable = {}
        while not count or cursor:
            page = msgspec.json.decode(
                await peer.request("tools/list", {"cursor": cursor} if cursor else {}), type=_Page
            )
            if (count := count + max(1, len(page.tools))) > MAX_TOOLS:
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
        assert self._guarded
        if not (peer := self._peer):
            raise Failure(f"The server '{self.name}' has just stopped. Call again.")
        self._callers.append(mine := (CALLER.get(), list[object]()))
        try:
            return await peer.request("tools/call", {"name": tool, "arguments": arguments})
        except Gone as gone:
            raise Failure(f"The call was cut off, and not repeated. The server '{self.name}': {gone}") from None
        except asyncio.CancelledError:
            if not peer.pending:  # asking it to stop is no guarantee
                await peer.stop()
            raise
        finally:
            self._callers = [each for each in self._callers if each is not mine]
            if self.entry.write and self.policy.document.sandbox:
                notices += set_aside(*self._guarded, [grant.path for grant in self.policy.files.grants if grant.write])
            for notice in notices[:20]:
                _log.warning("%s", notice)
            if trouble := peer.sandbox.relay.trouble:
                notices.append(f"The network relay refused: {'; '.join(trouble)} (servers.{self.name}.network).")
                trouble.clear()

    async def stop(self) -> None:
        peer, self._peer = self._peer, None
        if peer:
            await peer.stop()
