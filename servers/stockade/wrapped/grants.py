"""A third-party server's folders: what its sandbox guards there, and what becomes of its changes."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from stockade.calls.text import lines_of, some_of
from stockade.calls.tool import Denied, Failure, Reply
from stockade.guards.facts import Facts, Found
from stockade.monitor.asking.consent import Ask, Consent
from stockade.monitor.locks.turns import Locks, Turn
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.service import Call
from stockade.programs import in_place, specs
from stockade.programs.exposure import WITHHELD, Exposure
from stockade.programs.guard import ProgramGuard, require_few_mounts
from stockade.programs.layers import NO_LAYER_REMEDY
from stockade.programs.live import LiveLayer
from stockade.programs.specs import Toolchain
from stockade.wrapped import sandbox
from stockade_policy.decision import deny
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import NoLayer
from stockade_sandbox.spec import SandboxSpec


class Exposed(Failure):
    """The server may have read a hidden file, and must be stopped."""


class Grants:
    def __init__(self, name: str, policy: Policy, locks: Locks | None) -> None:
        """`policy.files` are the server's own grants."""
        self._name = name
        self._policy = policy
        self._confined = policy.document.sandbox
        self._lone_files = policy.server_lone_files[name].values()
        roots = tuple(policy.files.write_roots)
        self._is_layered = bool(roots) and self._confined and not policy.document.servers[name].in_place
        self.turn = Turn("program", roots, exclusive=True, group=name) if roots and not self._is_layered else None
        self.is_unrecorded = bool(self.turn) or any(grant.write for grant in self._lone_files)
        self._launcher = Launcher(policy, locks)
        self._guard = ProgramGuard(self._launcher, layers=self._is_layered)
        self._toolchain = Toolchain()
        # These belong to the sandbox that was opened last.
        self._found = Found(Facts())
        self._survey = self._found
        self._mounted: list[str] = []
        self._inodes: dict[str, int] = {}
        self._exposure: Exposure | None = None
        self._following = AsyncExitStack()
        self._layer: LiveLayer | None = None
        self._last_call: Call | None = None

    async def prepare(self, *, layered: bool = False) -> tuple[SandboxSpec, list[str], Found]:
        start = sandbox.start_of(self._policy, self._name)
        if self.turn:
            specs.require_guardable(self._policy, f"servers.{self._name}.write")
            await in_place.recover(self._launcher)
        if start.toolchain != self._toolchain:
            await self._guard.close()
            self._toolchain = start.toolchain
            self._guard = ProgramGuard(self._launcher, start.toolchain.paths, layers=self._is_layered)
        files = self._policy.files
        found = await self._guard.scan(files, self._toolchain.paths, write=bool(files.write_roots) and not layered)
        return sandbox.spec_of(self._policy, self._name, start, found, layered=layered), start.argv, found

    async def open(self, stop: Callable[[], None]) -> tuple[SandboxSpec, list[str]]:
        """Prepare the sandbox, and return its spec and argv. Call `end` once the server has stopped.

        `stop` is called if the server may have read a hidden path.
        """
        spec, argv, self._found = await self.prepare(layered=self._is_layered)
        self._survey = self._launcher.watcher.found
        if self._policy.files.grants and self._confined and not self.turn:
            self._exposure = Exposure(self._launcher.watcher, self._policy.files)
            if self._is_layered:
                spec = await self._in_live_layer(spec, self._exposure)
            self._exposure.cause.add_done_callback(lambda _: stop())
            await self._following.enter_async_context(self._exposure.followed())
        if self._confined:
            require_few_mounts(spec, self._found)
        self._mounted = [*spec.masks, *self._found.protected, *(grant.path for grant in self._lone_files)]
        self._inodes = _inodes_of(self._mounted)
        if not self._policy.files.grants:  # there is nothing to survey
            await self._guard.close()
        return spec, argv

    async def _in_live_layer(self, spec: SandboxSpec, exposure: Exposure) -> SandboxSpec:
        self._layer = LiveLayer(self._launcher, self._policy.files, exposure, lands=True)
        try:
            await self._layer.mount(self._guard.pool, spec, tuple(grant.path for grant in self._lone_files))
        except NoLayer as error:
            key = f"servers.{self._name}"
            reason = f"a folder under `write` needs a private layer, and none can be made here: {error}"
            instead = f"{NO_LAYER_REMEDY} Or they can set {key}.in_place, whose changes are not recorded."
            raise Denied(deny(f"{key}.write", reason, instead)) from None
        return specs.with_exec_shim(self._layer.cover(spec))

    @property
    def is_exposed(self) -> bool:
        return bool(self._exposure and self._exposure.cause.done())

    async def may_have_read_hidden(self) -> bool:
        exposure = self._exposure
        return bool(exposure and (exposure.cause.done() or await exposure.check()))

    @property
    def alarms(self) -> list[asyncio.Future[str]]:
        """The futures that, once any is done, mean that the server must stop at once."""
        alarms = []
        if self._exposure:
            alarms.append(self._exposure.cause)
        if self._layer:
            alarms.append(self._layer.broken)
        return alarms

    @property
    def may_save(self) -> bool:
        """Whether the server may be given time to save before it is stopped.

        It may not after an alarm, or if a file that it has open was changed or undone: it would overwrite that file
        with what it remembers.
        """
        return not any(alarm.done() for alarm in self.alarms) and not (self._layer and self._layer.contested)

    async def is_outdated(self, *, is_idle: bool) -> bool:
        """Return whether the server must be restarted. While it has calls, only exposure or a broken layer counts."""
        if self._policy.files.grants:
            await self._guard.refresh()
            await self._launcher.watcher.survey(self._guard.pool)
        if (self._exposure and await self._exposure.check()) or (self._layer and self._layer.broken.done()):
            return True
        if self._layer and is_idle:
            await self._layer.feed()
            if self._layer.contested:  # a file that the server has open was changed, such as its database by an undo
                return True
        needs_other_mounts = not self._layer and self._launcher.watcher.found != self._survey
        return is_idle and (needs_other_mounts or _inodes_of(self._mounted) != self._inodes)

    @asynccontextmanager
    async def during_call(
        self, call: Call, landings: list[Reply], was_killed: Callable[[], bool]
    ) -> AsyncIterator[None]:
        """Guard one call. However it ends, `landings` gets what became of the server's changes.

        If the server may have read a hidden file, `Exposed` is raised in place of its reply.
        """
        self._last_call = call
        layer, exposure = self._layer, self._exposure
        notices: list[str] = []
        await self._launcher.unlanded.land(self._policy.files.roots)
        try:
            if self.turn and self._confined:
                async with in_place.watching(
                    self._launcher, self._guard.pool, self._policy.files, self._found, notices
                ):
                    yield
            else:
                if layer:
                    await layer.feed()
                yield
        finally:
            landed = await _land(layer, call.consent, was_killed()) if layer else Reply(notice=lines_of(*notices))
            if exposure and (exposure.cause.done() or await exposure.check()):
                raise Exposed(f"The server '{self._name}' was stopped: {exposure.cause.result()}. {WITHHELD}")
            landings.append(landed)

    async def hold_back_open_files(self) -> None:
        """Keep the files that the server still has open from landing. Call this just before it is stopped."""
        if self._layer:
            await self._layer.hold_back_open_files()

    async def end(self, ask: Ask, *, was_killed: bool) -> str:
        """Land what the server has written since its last call, as a part of that call. Return the landing's notice."""
        landed = Reply()
        layer, exposure = self._layer, self._exposure
        self._layer = self._exposure = None
        await self._following.pop_all().aclose()
        if layer:
            if last := self._last_call:
                landed = await _land(layer, Consent(last.approval, ask), was_killed)
                if landed.changed or landed.failed:
                    last.log_ending(landed)
            await layer.close()
        if exposure:
            await exposure.close()
        return landed.notice

    async def close(self) -> None:
        await self._guard.close()
        self._launcher.history.close()


async def _land(layer: LiveLayer, consent: Consent, was_killed: bool) -> Reply:
    landed = await (_discard(layer) if was_killed else layer.land(consent))
    if layer.broken.done():
        return Reply(notice=f"What the server wrote was thrown away: {layer.broken.result()}.", failed=True)
    return landed


async def _discard(layer: LiveLayer) -> Reply:
    """Land nothing of a server that was killed, and report what is thrown away."""
    await layer.feed()
    if not (names := await layer.unlanded()):
        return Reply()
    why = "It had to be stopped, so what it last wrote may be unfinished"
    return Reply(notice=f"{why}, and was thrown away: {some_of(names)}.", failed=True)


def _inodes_of(paths: list[str]) -> dict[str, int]:
    """Return the inode of each path that exists. A new inode means that the mount on that path has been lost."""
    found = {}
    for path in paths:
        with suppress(OSError):
            found[path] = os.lstat(path).st_ino
    return found
