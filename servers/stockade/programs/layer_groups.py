"""Groups of programs that share one live layer. The layer lasts until the last program of its group has ended."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from stockade.calls.tool import Reply
from stockade.history.recovery import run_uncancelled
from stockade.monitor.asking.consent import Consent
from stockade.programs.exposure import Exposure
from stockade.programs.live import LiveLayer
from stockade.programs.sandbox import ProgramSandbox
from stockade.programs.steps import Shared

MAX_LANDINGS = 10  # how many of the latest landings a member is told of, besides its first


@dataclass(eq=False)
class Member:
    consent: Consent
    landings: list[Reply]  # the replies of landings that other calls asked for


class LayerGroup:
    def __init__(self, sandbox: ProgramSandbox) -> None:
        self.rights = sandbox.rights
        self.members: list[Member] = []
        self._stack = AsyncExitStack()

    async def open(self, sandbox: ProgramSandbox) -> None:
        launcher = sandbox.launcher
        self.shared: Shared = await sandbox.shared_files()
        _, spec = await sandbox.prepare(layered=True)
        exposure = Exposure(launcher.watcher, sandbox.files)
        self._stack.push_async_callback(exposure.close)
        self.layer = layer = LiveLayer(launcher, sandbox.files, exposure, lands=bool(sandbox.program.write))
        self._stack.push_async_callback(layer.close)
        await layer.mount(sandbox.guard.pool, spec, self.shared.files, partial(sandbox.completed, shared=self.shared))
        await self._stack.enter_async_context(exposure.followed(layer.feed))
        await self._stack.enter_async_context(launcher.unlanded.offering(sandbox.files.roots, self._land))

    async def _land(self) -> None:
        """Land the layer. Nothing shows which member wrote what, so the member that joined last gets the landing."""
        if self.members:
            member = self.members[-1]
            reply = await self.layer.land(member.consent)
            if reply != Reply():
                member.landings.append(reply)
                del member.landings[1:-MAX_LANDINGS]

    async def close(self) -> None:
        await self._stack.aclose()


class LayerGroups:
    def __init__(self) -> None:
        self._open: list[LayerGroup] = []
        self._opening = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()

    def find(self, sandbox: ProgramSandbox) -> LayerGroup | None:
        """Return an open group that the program may join. A program whose changes are discarded never joins one."""
        if not self._open or not sandbox.program.write:
            return None
        rights = sandbox.rights
        return next((each for each in self._open if each.rights == rights and not each.layer.broken.done()), None)

    @asynccontextmanager
    async def joined(self, sandbox: ProgramSandbox, member: Member) -> AsyncIterator[LayerGroup]:
        async with self._opening:
            if not (group := self.find(sandbox)):
                group = LayerGroup(sandbox)
                try:
                    await group.open(sandbox)
                except BaseException:
                    await run_uncancelled(group.close())
                    raise
                self._open.append(group)
            group.members.append(member)
        try:
            yield group
        finally:
            group.members.remove(member)
            if not group.members:
                self._open.remove(group)
                closing = asyncio.create_task(group.close())  # all has landed, so no reply waits for this
                self._closing.add(closing)
                closing.add_done_callback(self._closing.discard)

    async def until_cleared_away(self) -> None:
        """Wait until the layers of the groups that have ended are gone."""
        if self._closing:
            await asyncio.wait(self._closing)
