"""Running a call's hooks. Each runs in a layer, and what it stages is then staged in the real repository."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple

from msgspec.structs import replace

from stockade.calls.text import lines_of, one_line, without_passwords
from stockade.calls.tool import Denied, Failure, Reply, Tool, reply_for
from stockade.git.details import Update
from stockade.git.hooks.found import Hook
from stockade.git.hooks.listing import hooks_for, skipped_notice
from stockade.git.hooks.report import Report
from stockade.git.hooks.sandbox import RULE, HookSandbox
from stockade.git.hooks.steps import MESSAGE_FILE, STAGE, Stage, StandIn
from stockade.git.job import Job, Located, RemoteTarget
from stockade.git.layers import Changes
from stockade.history.steps import part_of
from stockade.monitor.asking.consent import Consent
from stockade.monitor.sandboxes.process import Control
from stockade.monitor.service import Deadline, Sample
from stockade.programs import specs
from stockade.programs.guard import ProgramGuard
from stockade.programs.launch import Invocation, Launch, Outcome
from stockade.programs.layers import NO_LAYER_REMEDY, private_layer
from stockade.programs.report import with_output
from stockade.programs.sandbox import ProgramSandbox
from stockade_policy.decision import deny
from stockade_policy.paths import join, within_any
from stockade_policy.programs import hook_program
from stockade_sandbox.bwrap import SYSTEM
from stockade_sandbox.diagnose import NoLayer

WORKER = "stockade.git.hooks.worker.main"
EXTRA_SECONDS = 60.0  # added to the deadline for each event, to scan the grants, build the stand-in and land

_COMMIT_EVENTS = ("pre-commit", "commit-msg")
_EVENTS_BY_TOOL = {
    "git_commit": _COMMIT_EVENTS,
    "git_sequence": _COMMIT_EVENTS,
    "git_merge": ("commit-msg",),
    "git_push": ("pre-push",),
}
_NO_LAYER_REMEDY = f"{NO_LAYER_REMEDY} Or, if the sandbox is off, they can turn it on, or git.hooks.run off."


class _HookInput(NamedTuple):
    """What every hook of one event gets."""

    job: Job
    stand_in: StandIn
    words: tuple[str, ...] = ()
    stdin: str = ""
    needs_turn: bool = False  # whether landing must take the turn for changes; a commit already holds it


def _argv(hook: Hook, inputs: _HookInput) -> tuple[str, ...]:
    if hook.command:  # as git runs it
        return ("/bin/sh", "-c", f'{hook.command} "$@"', hook.command, *inputs.words)
    # Like git, prlimit falls back to sh for a script that has no `#!` line.
    return ("/usr/bin/prlimit", "--", join(inputs.stand_in.hooks_folder, hook.event), *inputs.words)


class Hooks:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._sandboxes = sandboxes = changes.sandboxes
        self._launcher = sandboxes.launcher
        self._policy = sandboxes.policy
        self._enabled = sandboxes.section.hooks.run
        self._program = program = hook_program(sandboxes.section.hooks)
        self._usual_seconds = self._policy.document.limits.timeouts.long
        self._seconds = program.timeout or self._usual_seconds
        named = [path for path in (*program.read, *program.stores, *program.path) if path.startswith("/")]
        self._toolchain = toolchain = specs.toolchain_of(self._policy, named)
        self._guard = ProgramGuard(self._launcher, toolchain.paths, WORKER, layers=True, links=toolchain.links)

    def deadline(self, tool: Tool) -> Deadline | None:
        if not self._enabled or not (events := _EVENTS_BY_TOOL.get(tool.name)):
            return None
        seconds = 2 * self._usual_seconds + len(events) * (self._seconds + EXTRA_SECONDS)
        return Deadline(seconds, f"limits.timeouts.long and {RULE}.timeout")

    @asynccontextmanager
    async def usual_time_limit(self) -> AsyncIterator[None]:
        """Apply the usual time limit, so that a remote that hangs cannot use up the time that is meant for hooks."""
        try:
            async with asyncio.timeout(self._usual_seconds if self._enabled else None):
                yield
        except TimeoutError:
            limit = f"{self._usual_seconds:g} s (limits.timeouts.long)"
            raise Failure(f"Timed out after {limit}. Check whether the change was made.") from None

    def _to_run(self, located: Located, events: tuple[str, ...]) -> list[Hook]:
        if not self._enabled:
            return []
        return [hook for hook in hooks_for(self._launcher, located, events) if hook.runs]

    def will_run(self, tool: Tool, located: Located) -> bool:
        return bool(self._to_run(located, _EVENTS_BY_TOOL.get(tool.name, ())))

    def skipped_notice(self, located: Located, events: Iterable[str]) -> str:
        hooks = list(hooks_for(self._launcher, located, dict.fromkeys(events)))
        off = [] if self._enabled else [hook for hook in hooks if hook.runs]
        return skipped_notice(off, [hook for hook in hooks if not hook.runs])

    async def before_commit(self, tool: Tool, located: Located, job: Job, message: str, report: Report) -> None:
        """Run the commit's hooks. The caller holds the turn for changes, so what the hooks saw is what is committed."""
        for hook in self._to_run(located, _EVENTS_BY_TOOL[tool.name]):
            if hook.event == "commit-msg":
                stand_in = StandIn(located, hook.event, message=report.edited_message or message)
                inputs = _HookInput(job, stand_in, words=(f".git/{MESSAGE_FILE}",))
            else:
                inputs = _HookInput(job, StandIn(located, hook.event))
            if not await self._run(hook, inputs, report):
                break

    async def before_push(
        self, located: Located, job: Job, remote: RemoteTarget, update: Update, report: Report
    ) -> None:
        """Run pre-push. The caller does not hold the turn for changes."""
        if update.new == update.old:
            return
        stand_in = StandIn(located, "pre-push", update=update, remote=remote.name)
        words = (remote.name, without_passwords(remote.url))
        stdin = f"{update.ref} {update.new} {update.ref} {update.old}\n"
        inputs = _HookInput(job, stand_in, words, stdin, needs_turn=True)
        for hook in self._to_run(located, ("pre-push",)):
            if not await self._run(hook, inputs, report):
                break

    async def _run(self, hook: Hook, inputs: _HookInput, report: Report) -> bool:
        """Run one hook, add its result to `report`, and return whether the call may go on."""
        try:
            self._require_readable(hook)
            await self._run_and_stage(hook, inputs, report)
        except NoLayer as error:
            reason = f"the {one_line(hook.label)} hook needs a private layer, and none can be made here: {error}"
            report.add(reply_for(Denied(deny(f"{RULE}.run", reason, _NO_LAYER_REMEDY))))
        except (Denied, Failure) as error:
            report.add(reply_for(error))
        return not report.ending

    def _require_readable(self, hook: Hook) -> None:
        """Refuse a hook outside what hooks may read. The repository chooses that folder, so it is not just mounted."""
        if hook.outside and not within_any(hook.outside, (*SYSTEM, *self._toolchain.paths)):
            reason = f"the {hook.event} hook is {one_line(hook.outside)}, outside what hooks may read"
            raise Denied(deny(f"{RULE}.read", reason, f"The user can list its folder under {RULE}.read."))

    async def _run_and_stage(self, hook: Hook, inputs: _HookInput, report: Report) -> None:
        located = inputs.stand_in.located
        async with private_layer(self._launcher, self._guard.pool) as scratch:
            sandbox = self._sandbox(inputs, scratch.folder)
            invocation = Invocation(_argv(hook, inputs), inputs.stdin, self._seconds, f"{RULE}.timeout")
            outcome = await Launch(sandbox, invocation, Control()).in_a_layer(Consent(part_of(inputs.job.approval)))
            report.add(Reply(notice=sandbox.notice))
            report.add(self._reply(hook, outcome))
            if sandbox.left.message is not None and not report.ending:
                if not sandbox.left.message.strip():
                    raise Failure(f"The {one_line(hook.label)} hook emptied the message, so nothing was committed.")
                report.edited_message = sandbox.left.message
                report.add(Reply(notice=f"The {one_line(hook.label)} hook changed the message."))
            if sandbox.left.staged and not outcome.reply.is_unfinished:
                job = replace(inputs.job, approval=part_of(inputs.job.approval))
                entries = Stage(repo_path=".", scratch=os.fsencode(scratch.folder))
                async with sandbox.turn():
                    staged = await self._changes.make(STAGE, entries, job, located)
                if report.ending:  # the hook's own failure stays the reply
                    staged = Reply(notice=lines_of(staged.text, staged.notice), changed=staged.changed)
                report.add(staged)
            await scratch.discard()

    def _sandbox(self, inputs: _HookInput, scratch: str) -> HookSandbox:
        env = {"GIT_EDITOR": ":", "GIT_PREFIX": "", **self._sandboxes.env}
        if inputs.stand_in.event in _COMMIT_EVENTS:
            env["GIT_INDEX_FILE"] = ".git/index"
        return HookSandbox(
            self._launcher,
            self._guard,
            RULE,
            replace(self._program, env=env | self._program.env),
            self._policy.files,
            self._toolchain,
            inputs.stand_in.located.layout.top,
            stand_in=replace(inputs.stand_in, scratch=scratch, most_bytes=self._policy.document.limits.layer_bytes),
            needs_turn=inputs.needs_turn,
        )

    def _reply(self, hook: Hook, outcome: Outcome) -> Reply:
        ended, reply = outcome
        label = one_line(hook.label)
        if reply.question:
            return reply
        if ended.code == 0 and not reply.failed:
            return replace(reply, notice=lines_of(f"The {label} hook passed.", reply.notice))
        verb = "pushed" if hook.event == "pre-push" else "committed"
        heading = f"The {label} hook failed, so nothing was {verb}."
        shown = with_output(reply, ended.stdout.text, ended.stderr.text, as_json=False, heading=heading)
        return replace(shown, failed=True, whole="")

    async def samples(self) -> list[Sample]:
        files = self._policy.files
        if not self._enabled or not files.write_roots:
            return []
        plain = replace(self._program, cache=False, write=False)
        sandbox = ProgramSandbox(self._launcher, self._guard, RULE, plain, files, self._toolchain, files.write_roots[0])
        found, spec = await sandbox.prepare(layered=False)
        return [Sample("git hooks", spec, self._policy, found)]

    async def close(self) -> None:
        await self._guard.close()
