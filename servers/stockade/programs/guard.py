"""Finds what an untrusted program's sandbox must guard. The same pool of workers makes and lands its layers."""

import dataclasses
import os
from collections.abc import Iterable

from msgspec.structs import replace

from stockade.calls.tool import Denied
from stockade.guards.facts import Found, for_program
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.specs import with_paths
from stockade.programs import in_place
from stockade.programs.steps import SCAN_TOOLCHAIN, Toolchains, pack_rules
from stockade_policy.decision import deny
from stockade_policy.files import Files
from stockade_policy.paths import within_any
from stockade_sandbox.spec import SandboxSpec

MAX_MOUNTS = 500  # many mounts are slow


class ProgramGuard:
    def __init__(
        self,
        launcher: Launcher,
        toolchains: Iterable[str] = (),
        module: str = in_place.WORKER,
        *,
        layers: bool = False,
        links: Iterable[tuple[str, str]] = (),
    ) -> None:
        self._launcher = launcher
        self._policy = launcher.policy
        self._toolchains = [path for path in toolchains if not self._policy.files.grant_for(path)]
        self._links = tuple(links)  # the links that lead to the toolchains
        self.pool = launcher.pool(
            module, self._spec, launcher.changes_setup, records=layers, also_mounted=self._toolchains
        )

    def _spec(self) -> SandboxSpec:
        read = [*self._toolchains, *self._launcher.view.external_git_dirs]
        spec = with_paths(self._policy, in_place.sweeping_spec(self._launcher), read)
        return dataclasses.replace(spec, links=(*spec.links, *self._links))

    async def refresh(self) -> None:
        await self._launcher.refresh(self.pool, exact=True)

    async def scan(self, files: Files, toolchain: Iterable[str], *, write: bool, stores: Iterable[str] = ()) -> Found:
        """Return the guarded paths for a program whose file rules are `files`.

        Protected paths are included only if the program can `write` in place. Nothing is awaited between the survey and
        the return, so the caller can follow the watcher from there without missing an update.
        """
        await self.refresh()
        in_toolchain = {}
        if outside := tuple(path for path in toolchain if not files.grant_for(path) and os.path.isdir(path)):
            request = Toolchains(pack_rules(files, self._policy.files), outside, tuple(stores))
            in_toolchain = await self.pool.step(SCAN_TOOLCHAIN, request)
        watcher = self._launcher.watcher
        await watcher.survey(self.pool)
        found = for_program(watcher.found, files)
        protected = {path for path in found.protected if write and within_any(path, files.write_roots)}
        return replace(found, hidden=found.hidden | in_toolchain, protected=protected)

    async def close(self) -> None:
        await self.pool.retire()


def require_few_mounts(spec: SandboxSpec, found: Found) -> None:
    """Refuse a sandbox that needs too many mounts. Paths inside a layer need none, so they do not count."""
    paths = [*spec.masks, *found.protected, *map(os.path.dirname, spec.pinned)]
    if len(set(paths)) > MAX_MOUNTS:
        reason = f"over {MAX_MOUNTS} hidden or protected paths would each need a mount, such as {max(paths)}"
        instead = "The user can set `write: staged` in place of `write: true`, or hide a whole folder of them."
        raise Denied(deny("files.hide", reason, instead))
