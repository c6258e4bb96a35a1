"""What the sandbox of one listed program gets."""

import dataclasses
import os
from functools import cache

from msgspec.structs import replace

from stockade.calls.tool import Reply
from stockade.guards.facts import Found
from stockade.monitor.asking.consent import Consent
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.specs import with_paths
from stockade.programs import host_settings, overlays, specs
from stockade.programs.guard import ProgramGuard
from stockade.programs.layers import PrivateLayer
from stockade.programs.specs import Toolchain
from stockade.programs.steps import SHARE, Shared, Sharing
from stockade_policy.files import Files, Grant
from stockade_policy.model import Program
from stockade_policy.paths import within_any
from stockade_policy.programs import grant_of, search_path
from stockade_sandbox import exec_shim
from stockade_sandbox.bwrap import SYSTEM, SYSTEM_PATH
from stockade_sandbox.links import follow
from stockade_sandbox.spec import Overlay, SandboxSpec

has_landlock = cache(exec_shim.has_landlock)
# The fields of a program's rule that give it no rights over files or the network.
_NO_RIGHTS = ("exact", "flags", "options", "arguments", "examples", "ports", "timeout", "memory", "scratch", "cache")


@dataclasses.dataclass
class ProgramSandbox:
    launcher: Launcher
    guard: ProgramGuard
    key: str
    program: Program
    files: Files  # the file rules as they apply to this program
    toolchain: Toolchain
    directory: str
    shared_ports: tuple[int, ...] = ()
    reachable: bool = False

    @property
    def rule(self) -> str:
        return f"command.programs.{self.key}"

    @property
    def _stores(self) -> tuple[str, ...]:
        """The program's stores that still resolve to where they did when the policy was loaded."""
        ends = (follow(path).end for path in self.program.stores)
        return tuple(path for path in ends if path in self.toolchain.paths)

    @property
    def rights(self) -> object:
        """A value that is equal for programs with the same rights.

        Such programs gain nothing from changing each other's files, so they can share a layer.
        """
        program = self.program
        plain = Program(write=bool(program.write))
        same = {name: getattr(plain, name) for name in ("write", *_NO_RIGHTS)}
        return self.files, replace(program, **same)

    async def prepare(self, *, layered: bool) -> tuple[Found, SandboxSpec]:
        policy = self.launcher.policy
        program = self.program
        found = await self.guard.scan(
            self.files, self.toolchain.paths, write=program.write is True and not layered, stores=self._stores
        )
        mount_policy = policy
        if layered and not program.write:  # nothing of this layer lands, so it covers read grants too
            grants = tuple(Grant(root, write=True) for root in policy.files.roots)
            mount_policy = replace(policy, files=replace(policy.files, grants=grants))
        search = ":".join([*search_path(grant_of(self.files, self.directory), program.path), SYSTEM_PATH])
        env = {"PATH": search, **program.env}
        write = layered or program.write is True
        spec = specs.spec_for(
            mount_policy, found, self.toolchain, write=write, layered=layered, network=program.network, env=env
        )
        if program.git == "read":
            spec = with_paths(policy, spec, read=self.launcher.view.external_git_dirs)
            spec = dataclasses.replace(spec, env={"GIT_OPTIONAL_LOCKS": "0", **spec.env})
        spec = dataclasses.replace(
            spec,
            directory=self.directory,
            memory=program.memory or spec.memory,
            tmp_bytes=program.scratch,
            unix_sockets=program.unix_sockets,
            home=specs.persistent_home(policy, self.key) if program.cache else "",
            shared_ports=self.shared_ports,
            reachable=self.reachable or bool(program.network),
        )
        return found, specs.with_exec_shim(spec)

    async def shared_files(self) -> Shared:
        grant = grant_of(self.files, self.directory)
        paths = tuple(self.files.absolute(os.path.join(grant, text)) for text in self.program.shared)
        request = Sharing(self.files, paths, f"{self.rule}.shared")
        return await self.guard.pool.step(SHARE, request) if paths else Shared()

    async def cover(self, spec: SandboxSpec, found: Found, layer: PrivateLayer, *, grants: bool) -> SandboxSpec:
        return await layer.cover(spec, self._stores, grants=grants)

    async def needs_copies(self) -> bool:
        return bool(await overlays.obstacles(self.launcher, [*self.files.roots, *self._stores]))

    async def completed(self, spec: SandboxSpec, shared: Shared) -> SandboxSpec:
        """Finish the spec of a layered sandbox.

        Add the exec shim and the shared files, and allow Unix sockets if the host's sockets stay out of reach.
        """
        spec = dataclasses.replace(spec, write=(*spec.write, *shared.files), held_databases=shared.databases)
        spec = specs.with_exec_shim(spec)
        if spec.unix_sockets or has_landlock():
            return sockets_by_landlock(spec)
        return await _sockets_by_overlays(self.launcher, spec)

    async def uncover(self, layer: PrivateLayer, *, finished: bool) -> None:
        """Remove from the layer what must not land, once the program has ended. For subclasses to override."""

    async def land(self, layer: PrivateLayer, found: Found, consent: Consent) -> Reply:
        return await layer.land(self.files, found.facts, consent)


async def _sockets_by_overlays(launcher: Launcher, spec: SandboxSpec) -> SandboxSpec:
    """Allow Unix sockets, and show each host folder through an overlay, unless that would leave a socket in reach."""
    system = (*SYSTEM, *host_settings.public_paths())
    others = [path for path in spec.read if path not in spec.overlays and not within_any(path, system)]
    folders = list(filter(os.path.isdir, others))
    has_layer = any(overlay.layer for overlay in spec.overlays.values())
    if not has_layer or not all(map(os.path.isfile, set(others) - set(folders))):
        return spec
    if await overlays.obstacles(launcher, folders, writable=False):
        return spec
    read_only = {path: Overlay((path,)) for path in folders}
    return dataclasses.replace(spec, overlays={**spec.overlays, **read_only}, unix_sockets=True)


def sockets_by_landlock(spec: SandboxSpec) -> SandboxSpec:
    """Allow Unix sockets, if this kernel can keep the host's out of reach."""
    if spec.unix_sockets or not has_landlock():
        return spec
    return specs.with_exec_shim(dataclasses.replace(spec, unix_sockets=True, landlock=True))
