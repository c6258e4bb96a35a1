"""One run of a program: in a private layer, or on the grants themselves."""

import dataclasses
import tempfile
from contextlib import AsyncExitStack
from typing import NamedTuple

from msgspec.structs import replace

from stockade.calls.text import lines_of, size, some_of
from stockade.calls.tool import Approval, Denied, Reply
from stockade.command.report import report
from stockade.guards.facts import Found
from stockade.monitor import process, program_sandbox
from stockade.monitor.launcher import Launcher
from stockade.monitor.layers import PrivateLayer, private_layer
from stockade.monitor.process import Ended
from stockade.monitor.program_guard import ProgramGuard
from stockade.monitor.program_sandbox import Toolchain
from stockade_policy.files import Files, Grant
from stockade_policy.model import Program
from stockade_policy.programs import grant_of, search_path
from stockade_sandbox.bwrap import SYSTEM_PATH
from stockade_sandbox.spec import SandboxSpec

_BY_A_SIGNAL = range(129, 193)


class Job(NamedTuple):
    argv: tuple[str, ...]
    stdin: str
    seconds: float


@dataclasses.dataclass
class Launch:
    launcher: Launcher
    guard: ProgramGuard
    key: str
    program: Program
    files: Files  # as the program meets them
    toolchain: Toolchain
    directory: str

    @property
    def _rule(self) -> str:
        return f"command.programs.{self.key}"

    async def prepare(self, *, layered: bool) -> tuple[Found, SandboxSpec]:
        policy = self.launcher.policy
        program = self.program
        found = await self.guard.scan(self.files, self.toolchain.paths, write=program.write is True)
        shaping = policy
        if layered and not program.write:  # nothing of this layer lands, so it covers read grants too
            grants = tuple(Grant(root, write=True) for root in policy.files.roots)
            shaping = replace(policy, files=replace(policy.files, grants=grants))
        search = ":".join([*search_path(grant_of(self.files, self.directory), program.path), SYSTEM_PATH])
        env = {"PATH": search, **program.env}
        write = layered or program.write is True
        spec = program_sandbox.spec_for(
            shaping, found, self.toolchain, write=write, layered=layered, network=program.network, env=env
        )
        return found, dataclasses.replace(
            spec,
            directory=self.directory,
            memory=program.memory or spec.memory,
            tmp_bytes=program.scratch,
            unix_sockets=program.unix_sockets,
            home=program_sandbox.lasting_home(policy, self.key) if program.cache else "",
        )

    async def in_place(self, job: Job) -> Reply:
        """The grants are read-only, unless the program has `write: true`."""
        confined = self.launcher.policy.document.sandbox
        found, spec = await self.prepare(layered=False)
        notices: list[str] = []
        async with AsyncExitStack() as stack:
            if not confined:
                home = spec.home or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                spec = dataclasses.replace(spec, env={**spec.env, "HOME": home})
            elif spec.write:
                await stack.enter_async_context(self.guard.watching(self.files, found, notices))
            ended = await process.run(spec, job.argv, job.stdin, job.seconds, confined=confined)
        reply = self._report(ended, job, found, layered=False)
        return replace(reply, notice=lines_of(*notices, reply.notice))

    async def in_a_layer(self, job: Job, approval: Approval) -> Reply:
        async with private_layer(self.launcher, self.guard.pool) as layer:
            found, spec = await self.prepare(layered=True)
            spec = await layer.cover(spec)
            ended = await process.run(spec, job.argv, job.stdin, job.seconds, confined=True, layer=layer)
            reply = self._report(ended, job, found, layered=True)
            if not self.program.write or ended.code is None or ended.code in _BY_A_SIGNAL:
                return replace(reply, notice=lines_of(await self._discard(layer, ended), reply.notice))
            try:
                landed = await layer.land(self.files, found.facts, approval)
            except Denied as denied:
                refusal = f"Nothing that the program wrote was kept. {denied.decision.refusal}"
                landed = Reply(refusal, failed=True, denial=denied.decision)
        notice = lines_of(landed.text, landed.notice, reply.notice)
        return replace(reply, notice=notice, failed=landed.failed, denial=landed.denial, changed=landed.changed)

    async def _discard(self, layer: PrivateLayer, ended: Ended) -> str:
        most = size(self.launcher.policy.document.limits.layer_bytes)
        too_large = f"It was stopped for writing over {most} (limits.layer_bytes)." if ended.outgrew else ""
        if not (names := some_of(await layer.discard(), 5)):
            return too_large
        if not self.program.write:
            return lines_of(too_large, f"Its changes were discarded ({self._rule}.write is not `staged`): {names}.")
        why = "did not finish" if ended.code is None else "crashed"
        return lines_of(too_large, f"It {why}, so its changes were discarded: {names}.")

    def _report(self, ended: Ended, job: Job, found: Found, *, layered: bool) -> Reply:
        document = self.launcher.policy.document
        as_json = document.tools.mode == "code"
        return report(
            ended, self._rule, job.seconds, found, document.limits.output_chars, as_json=as_json, layered=layered
        )
