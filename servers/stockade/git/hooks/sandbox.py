"""The sandbox of one hook: a staged program's, with a stand-in repository in its layer."""

import dataclasses
from contextlib import AbstractAsyncContextManager, nullcontext

from msgspec.structs import replace

from stockade.calls.tool import Reply
from stockade.git.hooks.steps import BUILD, COLLECT, REMOVE, Left, StandIn
from stockade.guards.facts import Found
from stockade.history.recovery import changing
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
    left: Left = dataclasses.field(default_factory=Left)

    @property
    def rule(self) -> str:
        return RULE

    async def cover(self, spec: SandboxSpec, found: Found, layer: PrivateLayer, *, grants: bool) -> SandboxSpec:
        dot_git = join(self.directory, ".git")
        spec = dataclasses.replace(spec, masks={**spec.masks, dot_git: True})  # also if it is a link
        spec = await super().cover(spec, found, layer, grants=grants)
        self.stand_in = replace(self.stand_in, place=layer.place_of(dot_git))
        self.notice = await self.guard.pool.step(BUILD, self.stand_in)
        return spec

    async def uncover(self, layer: PrivateLayer, *, finished: bool) -> None:
        self.left = await self.guard.pool.step(COLLECT if finished else REMOVE, self.stand_in)

    def turn(self) -> AbstractAsyncContextManager[None]:
        """The turn for changes, unless the call holds it."""
        return changing(self.launcher) if self.needs_turn else nullcontext()

    async def land(self, layer: PrivateLayer, found: Found, consent: Consent) -> Reply:
        async with self.turn():
            return await layer.land_now(self.files, found.facts, consent.approval, self.stand_in.event)
