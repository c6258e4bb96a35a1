"""Programs that go on after their call. They belong to a connection, and so outlast a change of the policy."""

import asyncio
import itertools
import logging
import os
from collections.abc import Awaitable, Callable
from typing import Any

from stockade.calls.tool import Denied, Failure, Reply, refused
from stockade.command.ports import Ports
from stockade.command.tools import Run
from stockade.history.recovery import run_uncancelled
from stockade.monitor.asking.consent import Consent
from stockade.monitor.sandboxes.process import Control, Stream
from stockade.monitor.service import Call
from stockade.programs.launch import Invocation, Launch, Outcome
from stockade.programs.layer_groups import LayerGroups
from stockade.programs.prestarted import Spares
from stockade.programs.report import with_landings
from stockade.programs.sandbox import ProgramSandbox
from stockade_policy.decision import deny
from stockade_policy.model import KB
from stockade_sandbox.diagnose import SandboxError

UNREAD_BYTES = 256 * KB  # of each end of each stream
MAX_ENDED_JOBS = 16  # how many ended jobs can still be asked for their output

Cleanup = Callable[[], Awaitable[None]]

_log = logging.getLogger(__name__)


class Job:
    def __init__(self, arguments: Run, sandbox: ProgramSandbox) -> None:
        self.name = ""
        self.arguments = arguments
        self.sandbox = sandbox
        self.stdout = Stream(UNREAD_BYTES)
        self.stderr = Stream(UNREAD_BYTES)
        self.control = Control()
        self.control.echo = self.stdout.add, self.stderr.add
        self.ending = asyncio.Future[Reply]()  # without the output
        self.launch: Launch | None = None

    async def take_output(self) -> tuple[str, str, list[str]]:
        """Return the new stdout, stderr and relay refusals, or nothing if the job may have read a hidden path."""
        final = self.ending.done()
        output = self.stdout.take(final=final), self.stderr.take(final=final), self._take_trouble()
        exposure = self.launch and self.launch.exposure
        is_exposed = exposure and (exposure.cause.done() or (not final and await exposure.check()))
        return ("", "", []) if is_exposed else output

    def take_landings(self) -> str:
        """Return the notices of the landings since the last call. Their changed paths are kept for the audit log."""
        landings = self.launch.landings if self.launch else []
        notice = with_landings(Reply(), landings).notice
        landings[:] = [Reply(changed=landing.changed) for landing in landings if landing.changed]
        return notice

    def _take_trouble(self) -> list[str]:
        trouble = self.control.started.result().network.trouble if self.control.started.done() else {}
        taken = list(trouble)
        trouble.clear()
        return taken


class Jobs:
    def __init__(self, replica_note: str) -> None:
        """`replica_note` is a sentence saying that jobs stay on one replica. It is empty if there are no replicas."""
        self._replica_note = replica_note
        self._layer_groups = LayerGroups()
        self._ports = Ports()
        self._jobs: dict[str, Job] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._numbers = itertools.count(1)
        self._allowed: Callable[[Job], bool] = lambda job: True

    @property
    def running(self) -> list[Job]:
        return [job for job in self._jobs.values() if not job.ending.done()]

    def get(self, name: str) -> Job:
        if name not in self._jobs:
            known = ", ".join(self._jobs) or "none"
            raise Failure(f"There is no job '{name}'. These are known: {known}.{self._replica_note}")
        return self._jobs[name]

    async def run(
        self,
        sandbox: ProgramSandbox,
        invocation: Invocation,
        control: Control,
        consent: Consent,
        job: Job | None = None,
        spares: Spares | None = None,
    ) -> Outcome:
        """Run a program, in the foreground or as `job`. It can reach the jobs' ports, and may share their layer."""
        own = sandbox.program.ports if sandbox.reachable else ()
        sandbox.shared_ports = tuple(self._ports.open.difference(own))
        control.shared_ports = self._ports.connect
        launch = Launch(sandbox, invocation, control, self._layer_groups, spares)
        if job:
            job.launch = launch
        try:
            return await launch.run(consent)
        finally:
            if control.started.done():
                self._ports.remove(control.started.result())

    async def _open_ports(self, sandbox: ProgramSandbox, control: Control) -> list[str]:
        policy = sandbox.launcher.policy
        started = await asyncio.shield(control.started)
        if not started.running or not policy.document.sandbox:
            return []
        return await self._ports.add(started, sandbox.program.ports, sandbox.shared_ports, on_host=not policy.user)

    async def run_for_person(
        self, sandbox: ProgramSandbox, invocation: Invocation, terminal: Control, consent: Consent
    ) -> Reply:
        """Run a command at the person's terminal. One that has ports runs as a job, so that they can reach it."""
        sandbox.reachable = bool(sandbox.program.ports)
        opening = asyncio.create_task(self._open_ports(sandbox, terminal))
        try:
            return (await self.run(sandbox, invocation._replace(is_job=sandbox.reachable), terminal, consent)).reply
        finally:
            opening.cancel()

    def _add(self, job: Job) -> None:
        max_jobs = job.sandbox.launcher.policy.document.limits.jobs
        if len(self.running) >= max_jobs:
            names = ", ".join(other.name for other in self.running)
            raise Denied(
                deny("limits.jobs", f"{max_jobs} jobs are running already", f"Use stop_job on one of: {names}.")
            )
        if not self._allowed(job):
            raise Denied(deny("policy", "the policy changed while this call waited", "Call again."))
        ended = [name for name, other in self._jobs.items() if other.ending.done()]
        for name in ended[:-MAX_ENDED_JOBS]:
            del self._jobs[name]
        job.name = f"job-{next(self._numbers)}"
        if self._replica_note:  # so that no other replica has a job of that name
            job.name += f"-{os.urandom(3).hex()}"
        self._jobs[job.name] = job

    async def start(self, job: Job, invocation: Invocation, call: Call, cleanup: Cleanup) -> list[str]:
        """Start the job. Return once it runs or has failed to start, with a sentence for each of its ports."""
        self._add(job)
        job.sandbox.reachable = True
        task = asyncio.create_task(self._attend(job, invocation, call, cleanup))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            await run_uncancelled(self._until_started(job))
            return await self._open_ports(job.sandbox, job.control) if job.control.started.done() else []
        except asyncio.CancelledError:
            job.control.stop("the call that started it was cancelled")
            raise

    async def _until_started(self, job: Job) -> None:
        either: list[asyncio.Future[Any]] = [job.control.started, job.ending]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)

    async def _attend(self, job: Job, invocation: Invocation, call: Call, cleanup: Cleanup) -> None:
        try:
            reply = (await self.run(job.sandbox, invocation, job.control, call.consent.unattended(), job)).reply
        except Denied as denied:
            reply = refused(denied.decision)
        except (Failure, SandboxError) as error:
            reply = Reply(str(error), failed=True)
        except Exception:
            _log.exception("internal error in %s", job.name)
            reply = Reply("Stockade failed on this job. Its stderr has the details.", failed=True)
        if job.control.started.done():
            call.log_ending(reply)
        job.ending.set_result(reply)
        await self.until_cleared_away()
        await cleanup()

    async def until_cleared_away(self) -> None:
        await self._layer_groups.until_cleared_away()

    def keep_only(self, allowed: Callable[[Job], bool]) -> None:
        self._allowed = allowed
        for job in self.running:
            if not allowed(job):
                job.control.stop("the policy has changed, and no longer allows it as it was started", discard=True)

    async def close(self) -> None:
        for job in self.running:
            job.control.stop("its connection ended or was idle")
        if self._tasks:
            await asyncio.wait(self._tasks)
