"""The command server: each call is judged, and then gets a sandbox of its own."""

import dataclasses
import tempfile
from contextlib import AsyncExitStack

from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.text import lines_of
from stockade.calls.tool import Approval, Failure, Reply, Tool, require
from stockade.command.report import report
from stockade.command.tools import RESOLVE, TOOLS, Names, Resolved, Run
from stockade.guards.facts import Found
from stockade.monitor import process, program_sandbox
from stockade.monitor.launcher import Launcher
from stockade.monitor.locks import Turn
from stockade.monitor.program_guard import ProgramGuard
from stockade.monitor.program_sandbox import Toolchain
from stockade.monitor.service import Deadline, Plan, Sample, Service
from stockade_policy import commands
from stockade_policy.decision import Decision, allow
from stockade_policy.files import Files, decide_name
from stockade_policy.model import Program
from stockade_policy.policy import Policy
from stockade_policy.programs import argument_path, files_for, grant_of, search_path
from stockade_sandbox.bwrap import SYSTEM_PATH
from stockade_sandbox.spec import SandboxSpec

SCANNING_SECONDS = 60.0
MAX_BYTES = 120_000


class Command(Service):
    name = "command"
    tools = TOOLS
    keeps_results = True

    def __init__(self, policy: Policy, launcher: Launcher) -> None:
        super().__init__(policy, launcher)
        self.programs = policy.document.command.programs if policy.document.command else {}
        self._toolchains: dict[str, Toolchain] = {}
        for key, program in self.programs.items():
            paths = [path for path in (*program.read, *program.path, key.split()[0]) if path.startswith("/")]
            self._toolchains[key] = program_sandbox.toolchain_of(policy, paths)
        every_path = {path for toolchain in self._toolchains.values() for path in toolchain.paths}
        self._guard = ProgramGuard(launcher, sorted(every_path), "stockade.command.worker.main")
        reaches = any(program.network or program.unix_sockets for program in self.programs.values())
        changes = reaches or any(program.write for program in self.programs.values())
        run = replace(TOOLS["run_command"], effect="destroys" if changes else "reads", open_world=reaches)
        self.tools = TOOLS | {run.name: run}

    def offers(self, tool: Tool) -> bool:
        return bool(self.programs)

    def _program(self, arguments: Run) -> tuple[str, Program]:
        key = commands.find(self.programs, arguments.command)
        assert key
        return key, self.programs[key]

    def _directory(self, arguments: Run) -> str:
        files = self.policy.files
        return files.absolute(arguments.directory or (files.roots or ["/"])[0])

    def _files(self, program: Program, directory: str) -> Files:
        grant = grant_of(self.policy.files, directory)
        return files_for(self.policy.files, grant, program.reveal, shows_git=program.git == "read")

    def _decide(self, arguments: Run) -> tuple[Decision, list[str]]:
        """The verdict on the words as they are spelt, and those of them that are paths."""
        directory = self._directory(arguments)
        paths = []

        def decide_path(word: str) -> Decision:
            paths.append(word)
            files = self._files(self._program(arguments)[1], directory)
            return decide_name(files, argument_path(files, directory, word), "read")

        return commands.decide_command(self.programs, arguments.command, decide_path), paths

    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        if not isinstance(arguments, Run):
            return Plan(allow("command"))
        if any("\0" in word for word in (*arguments.command, arguments.directory or "")):
            raise Failure("An argument cannot hold a NUL character.")
        if sum(len(word.encode()) for word in arguments.command) > MAX_BYTES:
            raise Failure("The command is over 120 kB. Pass long text as stdin, or in a file.")
        decision = require(self._decide(arguments)[0])
        key, program = self._program(arguments)
        deadline = Deadline(self._seconds(arguments) + SCANNING_SECONDS, "the time to scan the grants")
        if not program.write:
            return Plan(decision, deadline)
        program_sandbox.require_guardable(self.policy, f"command.programs.{key}.write")
        # One at a time. Otherwise a guarded file that one program creates would look to the next like the person's.
        return Plan(decision, deadline, Turn("program", tuple(self.policy.files.write_roots), exclusive=True))

    def _seconds(self, arguments: Run) -> float:
        most = self._program(arguments)[1].timeout or self.policy.document.limits.timeouts.long
        return min(most, arguments.timeout or most)

    def _listing(self) -> str:
        lines = []
        for key, program in self.programs.items():
            notes = ["may write files"] if program.write else []
            notes += [f"reaches {host}" for host in program.network]
            comment = f"  # {', '.join(notes)}" if notes else ""
            lines += [form + comment for form in commands.usage(key, program)]
        return "\n".join([*lines, "Give each flag and value as a word of its own. There is no shell."])

    async def _resolve(self, arguments: Run) -> Resolved:
        key, program = self._program(arguments)
        _, paths = self._decide(arguments)
        directory = self._directory(arguments)
        shows_git = program.git == "read"
        names = Names(key, arguments.command[0], directory, tuple(paths), program.path, program.reveal, shows_git)
        await self._guard.refresh()
        return await self._guard.pool.step(RESOLVE, names, Resolved)

    async def rehearse(self, tool: Tool, arguments: Arguments) -> Reply:
        if isinstance(arguments, Run):
            await self._resolve(arguments)
        return Reply()

    async def run(self, tool: Tool, arguments: Arguments, approval: Approval) -> Reply:
        if not isinstance(arguments, Run):
            return Reply(self._listing())
        document = self.policy.document
        key, program = self._program(arguments)
        resolved = await self._resolve(arguments)
        files = self._files(program, resolved.directory)
        found, spec = await self._prepare(key, program, files, resolved.directory)
        seconds = self._seconds(arguments)
        notices: list[str] = []
        async with AsyncExitStack() as stack:
            if not document.sandbox:
                home = spec.home or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                spec = dataclasses.replace(spec, env={**spec.env, "HOME": home})
            elif spec.write:
                await stack.enter_async_context(self._guard.watching(files, found, notices))
            argv = (resolved.executable, *arguments.command[1:])
            ended = await process.run(spec, argv, arguments.stdin, seconds, confined=document.sandbox)
        as_json = document.tools.mode == "code"
        reply = report(ended, f"command.programs.{key}", seconds, found, document.limits.output_chars, as_json=as_json)
        return replace(reply, notice=lines_of(*notices, reply.notice))

    async def _prepare(self, key: str, program: Program, files: Files, directory: str) -> tuple[Found, SandboxSpec]:
        toolchain = self._toolchains.get(key, Toolchain())
        found = await self._guard.scan(files, toolchain.paths, write=program.write)
        search = ":".join([*search_path(grant_of(files, directory), program.path), SYSTEM_PATH])
        env = {"PATH": search, **program.env}
        spec = program_sandbox.spec_for(
            self.policy, found, toolchain, write=program.write, network=program.network, env=env
        )
        return found, dataclasses.replace(
            spec,
            directory=directory,
            memory=program.memory or spec.memory,
            tmp_bytes=program.scratch,
            unix_sockets=program.unix_sockets,
            home=program_sandbox.lasting_home(self.policy, key) if program.cache else "",
        )

    async def samples(self) -> list[Sample]:
        samples = []
        for key, program in self.programs.items():
            directory = self._directory(Run((key,)))
            files = self._files(program, directory)
            found, spec = await self._prepare(key, replace(program, cache=False), files, directory)
            samples.append(Sample(f"command {key}", spec, self.policy, found))
        return samples

    def warm(self) -> None:
        if self.programs:
            self._guard.pool.warm()

    async def close(self) -> None:
        await self._guard.close()
