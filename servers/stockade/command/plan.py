"""The command server: each call is judged, and then gets a sandbox of its own."""

import asyncio
import dataclasses
import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

from msgspec.structs import replace

from stockade.calls.tool import Approval, Arguments, Failure, Reply, Tool, require
from stockade.changes.quarantine import set_aside
from stockade.command.report import report
from stockade.command.tools import TOOLS, Run
from stockade.guards.scan import Found
from stockade.monitor import process, program_sandbox
from stockade.monitor.service import Service
from stockade_policy import commands
from stockade_policy.decision import Decision, allow
from stockade_policy.files import Files, decide_path
from stockade_policy.model import Program
from stockade_policy.policy import Policy
from stockade_policy.programs import decide_argument, files_for
from stockade_sandbox.bwrap import SYSTEM_PATH, trace
from stockade_sandbox.spec import SandboxSpec

SCANNING_SECONDS = 60.0

_log = logging.getLogger(__name__)


class Command(Service):
    name = "command"
    tools = TOOLS

    def __init__(self, policy: Policy, rules: Policy) -> None:
        super().__init__(policy, rules)
        self.programs = policy.document.command.programs if policy.document.command else {}
        self._toolchains = {
            key: trace(path for path in (*program.read, *program.path, key.split()[0]) if path.startswith("/"))
            for key, program in self.programs.items()
        }
        reaches = any(program.network or program.unix_sockets for program in self.programs.values())
        changes = reaches or any(program.write for program in self.programs.values())
        run = replace(TOOLS["run_command"], effect="destroys" if changes else "reads", open_world=reaches)
        self.tools = TOOLS | {run.name: run}

    def offers(self, tool: Tool) -> bool:
        return bool(self.programs)

    def _program(self, arguments: Run) -> tuple[str, Program]:
        """The empty rule is reached only where the attack suite has turned the check off."""
        key = commands.find(self.programs, arguments.command) or ""
        return key, self.programs.get(key) or Program(write=True)

    def _place(self, arguments: Run, files: Files) -> tuple[str, str]:
        """The working directory, and the grant that it lies in."""
        first = self.policy.files.grants[0].path if self.policy.files.grants else "/"
        directory = os.path.realpath(files.absolute(arguments.directory or first))
        grant = self.policy.files.grant_for(directory)
        return directory, grant.path if grant else "/"

    def decide(self, tool: Tool, arguments: Arguments) -> Decision:
        if not isinstance(arguments, Run) or not self.rules.checked:
            return allow("command")
        if any("\0" in word for word in (*arguments.command, arguments.directory or "")):
            raise Failure("An argument cannot hold a NUL character.")
        if sum(len(word.encode()) for word in arguments.command) > 120_000:
            raise Failure("The command is over 120 kB. Pass long text as stdin, or in a file.")
        files, (key, program) = self.rules.files, self._program(arguments)
        directory, grant = self._place(arguments, files)
        if arguments.directory:
            require(decide_path(files, files.absolute(arguments.directory), "read", True))
            require(decide_argument(files, "/", files.absolute(arguments.directory)))
        judge = partial(decide_argument, files_for(files, program, grant), directory)
        decision = require(commands.decide_command(self.programs, arguments.command, judge))
        if program.write:
            program_sandbox.require_guardable(self.policy, f"command.programs.{key}.write")
        return decision

    def _seconds(self, arguments: Run) -> float:
        most = self._program(arguments)[1].timeout or self.policy.document.limits.timeouts.long
        return min(most, arguments.timeout or most)

    def deadline(self, tool: Tool, arguments: Arguments) -> tuple[float, str]:
        if not isinstance(arguments, Run):
            return super().deadline(tool, arguments)
        return self._seconds(arguments) + SCANNING_SECONDS, "the time to scan the grants"

    @asynccontextmanager
    async def turn(self, tool: Tool, arguments: Arguments) -> AsyncIterator[None]:
        """Programs that write take turns, across servers: one would take what another has planted for the user's."""
        with ExitStack() as stack:
            writes = isinstance(arguments, Run) and self._program(arguments)[1].write
            for path in sorted(grant.path for grant in self.policy.files.grants if writes and grant.write):
                with suppress(FileNotFoundError):
                    stack.callback(os.close, fd := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
                    while not _locked(fd):
                        await asyncio.sleep(0.02)
            yield

    def _listing(self) -> str:
        lines = []
        for key, program in self.programs.items():
            notes = ["may write files"] * program.write + [f"reaches {host}" for host in program.network]
            lines += [form + f"  # {', '.join(notes)}" * bool(notes) for form in commands.usage(key, program)]
        return "\n".join([*lines, "Give each flag and value as a word of its own. There is no shell."])

    async def run(self, tool: Tool, arguments: Arguments, approval: Approval) -> Reply:
        if not isinstance(arguments, Run):
            return Reply(self._listing())
        (key, program), document = self._program(arguments), self.policy.document
        directory, grant = self._place(arguments, self.policy.files)
        if not os.path.isdir(directory):
            raise Failure(f"{arguments.directory or directory} is not a directory.")
        search = ":".join([*(os.path.normpath(os.path.join(grant, folder)) for folder in program.path), SYSTEM_PATH])
        rule, toolchain = f"command.programs.{key}", self._toolchains.get(key, ((), ()))
        if not (executable := shutil.which(arguments.command[0], path=search)):
            raise Failure(f"{arguments.command[0]} is not found in {search}. The user can set {rule}.path.")
        files = files_for(self.policy.files, program, grant)
        scanner, found = await asyncio.to_thread(program_sandbox.survey, files, toolchain[0], write=program.write)
        grants = program_sandbox.with_toolchain(self._grants(key, program, found, search, directory), toolchain)
        notices: list[str] = []
        with ExitStack() as stack:
            if not document.sandbox:
                home = grants.home or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                grants = dataclasses.replace(grants, env={**grants.env, "HOME": home})
            try:
                argv, seconds = (executable, *arguments.command[1:]), self._seconds(arguments)
                ended = await process.run(grants, argv, arguments.stdin, seconds, confined=document.sandbox)
            finally:
                # Not in a thread: no cancellation may cut it short, and no other call may move what it finds.
                if grants.write and document.sandbox:
                    notices = set_aside(scanner, found, list(grants.write))
                for notice in notices[:20]:
                    _log.warning("%s", notice)
        reply = report(ended, rule, seconds, found, document.limits.output_chars, as_json=document.tools.mode == "code")
        return replace(reply, notice="\n".join(filter(None, (*notices, reply.notice))))

    def _grants(self, key: str, program: Program, found: Found, search: str, directory: str) -> SandboxSpec:
        env = {"PATH": search, **program.env}
        grants = program_sandbox.spec_for(self.policy, found, write=program.write, network=program.network, env=env)
        return dataclasses.replace(
            grants,
            directory=directory,
            memory=program.memory or grants.memory,
            tmp_bytes=program.scratch,
            unix_sockets=program.unix_sockets,
            home=program_sandbox.lasting_home(self.policy, key) if program.cache else "",
        )

    def sandboxes(self) -> Iterator[tuple[str, SandboxSpec, Files | None]]:
        for key, program in self.programs.items():
            directory, grant = self._place(Run((key,)), self.policy.files)
            files, toolchain = files_for(self.policy.files, program, grant), self._toolchains[key]
            _, found = program_sandbox.survey(files, toolchain[0], write=program.write)
            grants = self._grants(key, replace(program, cache=False), found, SYSTEM_PATH, directory)
            yield f"command {key}", program_sandbox.with_toolchain(grants, toolchain), files


def _locked(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
