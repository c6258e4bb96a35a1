"""The command server: each call is judged, and then gets a sandbox of its own."""

import asyncio
import json

from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.text import lines_of
from stockade.calls.tool import Failure, Reply, Tool, require
from stockade.command.jobs import Job, Jobs
from stockade.command.sandbox import CommandSandbox
from stockade.command.tools import RESOLVE, TOOLS, JobOutput, Names, OneJob, Resolved, Run
from stockade.monitor import checks
from stockade.monitor.asking.wording import ANSWER_SECONDS
from stockade.monitor.locks.turns import Turn
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.process import Control
from stockade.monitor.service import Call, Deadline, Plan, Sample, Service
from stockade.monitor.state.shared import replica_hint
from stockade.programs import specs
from stockade.programs.guard import ProgramGuard
from stockade.programs.launch import Invocation
from stockade.programs.prestarted import Spares
from stockade.programs.relay_refusals import with_relay_refusals
from stockade.programs.report import with_output
from stockade.programs.sandbox import ProgramSandbox
from stockade.programs.specs import Toolchain
from stockade_policy import commands
from stockade_policy.ceiling.listed import as_listed
from stockade_policy.decision import Decision, allow
from stockade_policy.files import Files, decide_name
from stockade_policy.model import Program
from stockade_policy.policy import Policy
from stockade_policy.programs import argument_path, files_for, grant_of, policy_allows_as_much, program_allows_as_much

WORKER = "stockade.command.worker.main"
EXTRA_SECONDS = 60.0 + ANSWER_SECONDS  # added to a deadline, for the survey, the landing and a question
STOPPING_SECONDS = 10.0
MAX_COMMAND_BYTES = 120_000


class Command(Service):
    name = "command"
    tools = TOOLS
    keeps_results = True
    long_calls = 16

    def __init__(self, policy: Policy, launcher: Launcher) -> None:
        super().__init__(policy, launcher)
        self.programs = policy.document.command.programs if policy.document.command else {}
        self.terminal: Control | None = None  # set when a person runs a single command at their terminal
        self._jobs = Jobs(replica_hint(policy, "Jobs"))
        self._superseded = False
        self._spares = Spares()
        self._toolchains: dict[str, Toolchain] = {}
        for key, program in self.programs.items():
            named = (*program.read, *program.stores, *program.path, key.split()[0])
            self._toolchains[key] = specs.toolchain_of(policy, [p for p in named if p.startswith("/")])
        programs = self.programs.values()
        every_path = {path for toolchain in self._toolchains.values() for path in toolchain.paths}
        every_link = [link for toolchain in self._toolchains.values() for link in toolchain.links]
        layers = bool(policy.files.grants) or any(program.stores for program in programs)
        self._guard = ProgramGuard(launcher, sorted(every_path), WORKER, layers=layers, links=every_link)
        reaches = any(program.network or program.unix_sockets or program.ports for program in programs)
        changes = reaches or any(program.write for program in programs)
        run = replace(TOOLS["run_command"], effect="destroys" if changes else "reads", open_world=reaches)
        self.tools = TOOLS | {run.name: run}

    def offers(self, tool: Tool) -> bool:
        return bool(self.programs)

    def uses_grants(self, tool: Tool) -> bool:
        return tool.arguments is Run

    def _program(self, arguments: Run) -> tuple[str, Program]:
        key = commands.find(self.programs, arguments.command)
        assert key
        return key, self.programs[key]

    def _directory(self, arguments: Run) -> str:
        files = self.policy.files
        return files.absolute(arguments.directory or (files.roots or ["/"])[0])

    def _files(self, program: Program, directory: str) -> Files:
        return files_for(self.policy.files, grant_of(self.policy.files, directory), program)

    def _decide(self, arguments: Run) -> tuple[Decision, list[str]]:
        """Return the decision on the command as it is spelt, and the words of it that are paths."""
        directory = self._directory(arguments)
        paths = []

        def decide_path(word: str) -> Decision:
            paths.append(word)
            files = self._files(self._program(arguments)[1], directory)
            return decide_name(files, argument_path(files, directory, word), "read")

        decision = commands.decide_command(self.programs, arguments.command, decide_path)
        listed = self.policy.ceiling.programs if self.policy.ceiling else None
        if listed and not decision.denied and (argv := as_listed(listed, arguments.command)):
            by_ceiling = commands.decide_command(listed, argv, decide_path)
            if by_ceiling.denied:
                decision = replace(by_ceiling, rule=f"ceiling.{by_ceiling.rule}")
        return decision, paths

    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        if not isinstance(arguments, Run):
            return Plan(
                allow("command"), Deadline(self._wait_seconds(arguments) + EXTRA_SECONDS, "limits.timeouts.long")
            )
        if any("\0" in word for word in (*arguments.command, arguments.directory or "")):
            raise Failure("An argument cannot hold a NUL character.")
        if sum(len(word.encode()) for word in arguments.command) > MAX_COMMAND_BYTES:
            raise Failure("The command is over 120 kB. Pass long text as stdin, or in a file.")
        decision, _ = self._decide(arguments)
        decision = require(decision)
        key, program = self._program(arguments)
        seconds, _ = self._time_limit(arguments)
        deadline = Deadline(seconds + EXTRA_SECONDS, "the time to survey the grants and land the changes")
        is_job = arguments.background or bool(self.terminal and program.ports)
        if program.write is not True or (is_job and self.policy.document.sandbox):
            unrecorded = f"it may have changed {', '.join(program.shared)} in place (command.programs.{key}.shared)"
            return Plan(decision, deadline, unrecorded=unrecorded if program.shared else "")
        rule = f"command.programs.{key}.write"
        specs.require_guardable(self.policy, rule)
        # Such programs run one at a time. Otherwise a guarded file that one creates would look to the next like the
        # person's.
        turn = Turn("program", tuple(self.policy.files.write_roots), exclusive=True)
        unrecorded = f"it wrote in place ({rule}), so its changes are not recorded"
        return Plan(decision, deadline, turn, unrecorded=unrecorded)

    def _time_limit(self, arguments: Run) -> tuple[float, str]:
        key, program = self._program(arguments)
        timeouts = self.policy.document.limits.timeouts
        most = program.timeout or (timeouts.job if arguments.background else timeouts.long)
        if arguments.timeout and arguments.timeout < most:
            return arguments.timeout, "the call's timeout"
        advice = "" if arguments.background or program.timeout else "; a job in the background gets longer"
        return most, f"command.programs.{key}.timeout{advice}"

    def _wait_seconds(self, arguments: Arguments) -> float:
        if isinstance(arguments, JobOutput):
            return min(arguments.wait, self.policy.document.limits.timeouts.long)
        return STOPPING_SECONDS

    def _listing(self) -> str:
        lines = []
        for key, program in self.programs.items():
            notes = ["may write files"] if program.write else []
            notes += [f"reaches {host}" for host in program.network]
            notes += [f"as a job, serves localhost:{port}" for port in program.ports]
            comment = f"  # {', '.join(notes)}" if notes else ""
            lines += [form + comment for form in commands.usage(key, program)]
        lines.append("Give each flag and value as a word of its own. There is no shell.")
        lines += [f"{job.name} is running: {' '.join(job.arguments.command)[:200]}" for job in self._jobs.running]
        return "\n".join(lines)

    async def _resolve(self, arguments: Run) -> Resolved:
        key, program = self._program(arguments)
        _, paths = self._decide(arguments)
        names = Names(key, arguments.command[0], self._directory(arguments), tuple(paths), program)
        await self._guard.refresh()
        return await self._guard.pool.step(RESOLVE, names)

    async def rehearse(self, tool: Tool, arguments: Arguments) -> Reply:
        if isinstance(arguments, Run):
            await self._resolve(arguments)
        return Reply()

    def _sandbox(self, key: str, program: Program, directory: str) -> ProgramSandbox:
        toolchain = self._toolchains.get(key, Toolchain())
        return CommandSandbox(
            self.launcher, self._guard, key, program, self._files(program, directory), toolchain, directory
        )

    async def run(self, tool: Tool, arguments: Arguments, call: Call) -> Reply:
        if isinstance(arguments, OneJob):
            return await self._job_output(arguments)
        if not isinstance(arguments, Run):
            return Reply(self._listing())
        resolved = await self._resolve(arguments)
        sandbox = self._sandbox(*self._program(arguments), resolved.directory)
        argv = (resolved.executable, *arguments.command[1:])
        invocation = Invocation(argv, arguments.stdin, *self._time_limit(arguments), arguments.background)
        if arguments.background:
            job = Job(arguments, sandbox)
            ports = await self._jobs.start(job, invocation, call, self._after_job)
            if not job.control.started.done():
                return job.ending.result()
            if self.policy.document.tools.mode == "code":
                return Reply(json.dumps({"job": job.name}), lines_of(*ports))
            started = f"Started {job.name}. job_output gives its output, and stop_job ends it."
            return Reply(lines_of(started, *ports))
        if self.terminal:
            return await self._jobs.run_for_person(sandbox, invocation, self.terminal, call.consent)
        ended, reply = await self._jobs.run(sandbox, invocation, Control(), call.consent, spares=self._spares)
        as_json = self.policy.document.tools.mode == "code"
        lost = ended.stdout.lost + ended.stderr.lost
        return with_output(reply, ended.stdout.text, ended.stderr.text, as_json=as_json, lost=lost)

    async def _after_job(self) -> None:
        if self._superseded:  # this service was closed, but the job has since reopened its pool and history
            await self._guard.close()
            self.launcher.history.close()

    async def _job_output(self, arguments: OneJob) -> Reply:
        job = self._jobs.get(arguments.job)
        stopping = not isinstance(arguments, JobOutput)
        if stopping:
            job.control.stop("stop_job was called")
        await asyncio.wait([job.ending], timeout=self._wait_seconds(arguments))
        running = not job.ending.done()
        lost = job.stdout.lost + job.stderr.lost
        stdout, stderr, trouble = await job.take_output()
        if running:
            reply = Reply(notice=job.take_landings())
            reply = with_relay_refusals(reply, trouble, f"command.programs.{job.sandbox.key}")
        else:
            ending = job.ending.result()  # its change and its refusal were already logged when the job ended
            reply = replace(ending, failed=ending.failed and not stopping, changed=None, denial=None, unreached=None)
        as_json = self.policy.document.tools.mode == "code"
        lost = lost if stdout or stderr else 0  # even the size of withheld output could leak a secret
        return with_output(reply, stdout, stderr, as_json=as_json, running=running, lost=lost)

    def _still_allows(self, job: Job) -> bool:
        by_name = checks.decide_by_tool_name(self.policy, self.tools["run_command"], for_every_user=False)
        if by_name.denied or self._decide(job.arguments)[0].denied:
            return False
        same_rule = program_allows_as_much(self._program(job.arguments)[1], job.sandbox.program)
        earlier = job.sandbox.launcher.policy
        now, before = (policy.ceiling and policy.ceiling.files for policy in (self.policy, earlier))
        return same_rule and now == before and policy_allows_as_much(self.policy.document, earlier.document)

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs.running)

    def hand_over(self, successor: Service | None) -> None:
        if isinstance(successor, Command):
            self._superseded = True
            successor._jobs = self._jobs
            self._jobs.keep_only(successor._still_allows)
        else:
            self._jobs.keep_only(lambda job: False)

    async def samples(self) -> list[Sample]:
        samples = []
        for key, program in self.programs.items():
            plain = replace(program, cache=False, write=program.write is True)
            found, spec = await self._sandbox(key, plain, self._directory(Run((key,)))).prepare(layered=False)
            samples.append(Sample(f"command {key}", spec, self.policy, found))
        return samples

    def warm(self) -> None:
        if self.programs:
            self._guard.pool.warm()

    async def close(self) -> None:
        if not self._superseded:
            await self._jobs.close()
        await self._jobs.until_cleared_away()
        await self._spares.close()
        await self._guard.close()
