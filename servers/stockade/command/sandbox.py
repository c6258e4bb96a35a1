"""The sandbox of a listed program, with what its rule lets it see of git."""

import dataclasses
import os

from stockade.calls.frames import pack
from stockade.calls.tool import Failure
from stockade.command.tools import COPY_INDEXES, FILTER_GIT, FilteredGit, Indexes
from stockade.guards import git_settings
from stockade.guards.facts import Found
from stockade.programs.layers import PrivateLayer
from stockade.programs.sandbox import ProgramSandbox
from stockade_policy.paths import join, within, within_any
from stockade_sandbox.spec import SandboxSpec

GIT_CACHE = "filtered-git"  # in the history's folder


class CommandSandbox(ProgramSandbox):
    async def cover(self, spec: SandboxSpec, found: Found, layer: PrivateLayer, *, grants: bool) -> SandboxSpec:
        spec = await super().cover(spec, found, layer, grants=grants)
        if self.program.git == "filtered":
            return await self._with_filtered_git(spec, found, layer)
        if self.program.git == "read" and found.hidden:
            return await self._with_own_indexes(spec, found, layer)
        return spec

    async def _with_filtered_git(self, spec: SandboxSpec, found: Found, layer: PrivateLayer) -> SandboxSpec:
        tops = _work_trees_around(self.directory, found)
        if not tops or not self.launcher.git:
            return spec
        view = self.launcher.view
        request = FilteredGit(
            tops,
            [path for path, is_dir in spec.masks.items() if path.endswith("/.git") and not is_dir],
            found.facts,
            pack(git_settings.for_workers(view)),
            view.external_git_dirs,
            join(layer.folder, f"git-{os.urandom(8).hex()}"),  # several commands can share one layer
            join(self.launcher.history.scratch, GIT_CACHE),
        )
        try:
            stand_ins = await self.guard.pool.step(FILTER_GIT, request)
        except Failure as error:
            raise Failure(f"{error} Or the user can set {self.rule}.git: hidden.") from None
        masks = {path: is_dir for path, is_dir in spec.masks.items() if path not in stand_ins}
        return dataclasses.replace(spec, masks=masks, stand_ins={**spec.stand_ins, **stand_ins})

    async def _with_own_indexes(self, spec: SandboxSpec, found: Found, layer: PrivateLayer) -> SandboxSpec:
        request = Indexes(list(found.facts.work_trees), list(found.hidden), layer.folder)
        indexes = await self.guard.pool.step(COPY_INDEXES, request)
        shown = (*self.files.roots, *self.launcher.view.external_git_dirs)
        stand_ins = {path: request.copy(number) for number, path in enumerate(indexes) if within_any(path, shown)}
        return dataclasses.replace(spec, stand_ins=stand_ins)


def _work_trees_around(directory: str, found: Found) -> list[str]:
    """Return the work tree that holds the directory (a submodule's outermost parent), and then its submodules."""
    git_dirs = {top: git_dir for top, git_dir in found.facts.work_trees.items() if join(top, ".git") in found.hidden}
    around = [top for top in git_dirs if within(directory, top)]
    if not around:
        return []

    def is_submodule(inner: str, outer: str) -> bool:
        return within(inner, outer) and git_dirs[inner] != git_dirs[outer] and within(git_dirs[inner], git_dirs[outer])

    nearest = max(around)
    top = min(outer for outer in around if outer == nearest or is_submodule(nearest, outer))
    return [top, *sorted(inner for inner in git_dirs if is_submodule(inner, top))]
