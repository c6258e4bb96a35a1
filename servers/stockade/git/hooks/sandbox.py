"""The sandbox of one hook. It is that of a program in a layer, with a stand-in repository in place of `.git`."""

import dataclasses
from contextlib import AbstractAsyncContextManager, nullcontext

from msgspec.structs import replace

from stockade.calls.tool import Reply
from stockade.git.hooks.steps import BUILD, COLLECT, REMOVE, HookChanges, StandIn
from stockade.guards.facts import Found
from stockade.history.recovery import turn_for_changes
from stockade.monitor.asking.consent import Consent
from stockade.programs.layers import PrivateLayer
from stockade.programs.sandbox import ProgramSandbox
from stockade_policy.paths import join
from stockade_sandbox.spec import SandboxSpec

RULE = "git.hooks"


@dataclasses.dataclass(kw_only=True)
class HookSandbox(ProgramSandbox):
    stand_in: StandIn
    needs_turn: bool
    notice: str = ""
    left: HookChanges = dataclasses.field(default_factory=HookChanges)

    @property
    def rule(self) -> str:
        return RULE

    async def cover(self, spec: SandboxSpec, found: Found, layer: PrivateLayer, *, grants: bool) -> SandboxSpec:
        dot_git = join(self.directory, ".git")
        # Hide the real `.git`, even if it is a link.
        spec = dataclasses.replace(spec, masks={**spec.masks, dot_git: True})
        spec = await super().cover(spec, found, layer, grants=grants)
        self.stand_in = replace(self.stand_in, place=layer.place_of(dot_git))
        self.notice = await self.guard.pool.step(BUILD, self.stand_in)
        return spec

    async def uncover(self, layer: PrivateLayer, *, finished: bool) -> None:
        self.left = await self.guard.pool.step(COLLECT if finished else REMOVE, self.stand_in)

    def turn(self) -> AbstractAsyncContextManager[None]:
        """Take the turn for changes, unless the call already holds it."""
        return turn_for_changes(self.launcher) if self.needs_turn else nullcontext()

    async def land(self, layer: PrivateLayer, found: Found, consent: Consent) -> Reply:
        async with self.turn():
            return await layer.land_now(self.files, found.facts, consent.approval, self.stand_in.event)
