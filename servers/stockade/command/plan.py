"""The command server: each call is judged, and then gets a sandbox of its own."""

from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.tool import Approval, Denied, Failure, Reply, Tool, require
from stockade.command.launch import Job, Launch
from stockade.command.tools import RESOLVE, TOOLS, Names, Resolved, Run
from stockade.monitor import program_sandbox
from stockade.monitor.confirm import PATIENCE_SECONDS
from stockade.monitor.launcher import Launcher
from stockade.monitor.locks import Turn
from stockade.monitor.program_guard import ProgramGuard
from stockade.monitor.program_sandbox import Toolchain
from stockade.monitor.service import Deadline, Plan, Sample, Service
from stockade_policy import commands
from stockade_policy.decision import Decision, allow, deny
from stockade_policy.files import Files, decide_name
from stockade_policy.model import Program
from stockade_policy.policy import Policy
from stockade_policy.programs import argument_path, files_for, grant_of
from stockade_sandbox.diagnose import NoLayer

EXTRA_SECONDS = 60.0 + PATIENCE_SECONDS
MAX_BYTES = 120_000
NO_LAYER_REMEDY = (
    "The user can set XDG_STATE_HOME to a folder on ext4, XFS, Btrfs or tmpfs, and grant no folder with a mount in it. "
    "Or they can set `write: true`, whose changes are not recorded."
)


class Command(Service):
    name = "command"
    tools = TOOLS
    keeps_results = True
    long_calls = 16

    def __init__(self, policy: Policy, launcher: Launcher) -> None:
        super().__init__(policy, launcher)
        self.programs = policy.document.command.programs if policy.document.command else {}
        self._toolchains: dict[str, Toolchain] = {}
        for key, program in self.programs.items():
            paths = [path for path in (*program.read, *program.path, key.split()[0]) if path.startswith("/")]
            self._toolchains[key] = program_sandbox.toolchain_of(policy, paths)
        every_path = {path for toolchain in self._toolchains.values() for path in toolchain.paths}
        self._guard = ProgramGuard(
            launcher, sorted(every_path), "stockade.command.worker.main", layers=bool(policy.files.grants)
        )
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
        deadline = Deadline(
            self._seconds(arguments) + EXTRA_SECONDS, "the time to scan the grants and land the changes"
        )
        if program.write is not True:
            return Plan(decision, deadline)
        program_sandbox.require_guardable(self.policy, f"command.programs.{key}.write")
        # One at a time. Otherwise a guarded file that one program creates would look to the next like the person's.
        turn = Turn("program", tuple(self.policy.files.write_roots), exclusive=True)
        unrecorded = f"it wrote in place (command.programs.{key}.write), so its changes are not recorded"
        return Plan(decision, deadline, turn, unrecorded=unrecorded)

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
        key, program = self._program(arguments)
        resolved = await self._resolve(arguments)
        files = self._files(program, resolved.directory)
        argv = (resolved.executable, *arguments.command[1:])
        toolchain = self._toolchains.get(key, Toolchain())
        launch = Launch(self.launcher, self._guard, key, program, files, toolchain, resolved.directory)
        job = Job(argv, arguments.stdin, self._seconds(arguments))
        if program.write is True or not files.grants:
            return await launch.in_place(job)
        problem = "the sandbox is off"
        if self.policy.document.sandbox:
            try:
                return await launch.in_a_layer(job, approval)
            except NoLayer as error:  # the program has not run
                problem = str(error)
        if program.write:
            reason = f"`write: staged` needs a private layer, and none can be made here: {problem}"
            raise Denied(deny(f"command.programs.{key}.write", reason, NO_LAYER_REMEDY))
        return await launch.in_place(job)

    async def samples(self) -> list[Sample]:
        samples = []
        for key, program in self.programs.items():
            directory = self._directory(Run((key,)))
            files = self._files(program, directory)
            plain = replace(program, cache=False, write=program.write is True)
            launch = Launch(self.launcher, self._guard, key, plain, files, self._toolchains[key], directory)
            found, spec = await launch.prepare(layered=False)
            samples.append(Sample(f"command {key}", spec, self.policy, found))
        return samples

    def warm(self) -> None:
        if self.programs:
            self._guard.pool.warm()

    async def close(self) -> None:
        await self._guard.close()
