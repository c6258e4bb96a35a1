"""The sandbox of a listed program, with what its rule lets it see of git."""

import dataclasses

from stockade.command.tools import COPY_INDEXES, Indexes
from stockade.guards.facts import Found
from stockade.programs.layers import PrivateLayer
from stockade.programs.sandbox import ProgramSandbox
from stockade_policy.paths import within_any
from stockade_sandbox.spec import SandboxSpec


class CommandSandbox(ProgramSandbox):
    async def cover(self, spec: SandboxSpec, found: Found, layer: PrivateLayer, *, grants: bool) -> SandboxSpec:
        spec = await super().cover(spec, found, layer, grants=grants)
        if self.program.git != "read" or not found.hidden:
            return spec
        question = Indexes(list(found.facts.work_trees), list(found.hidden), layer.folder)
        indexes = await self.guard.pool.step(COPY_INDEXES, question, list[str])
        shown = (*self.files.roots, *self.launcher.view.external_git_dirs)
        stand_ins = {path: question.copy(number) for number, path in enumerate(indexes) if within_any(path, shown)}
        return dataclasses.replace(spec, stand_ins=stand_ins)
