"""`stockade doctor`: try the real thing, and say how to mend what fails."""

import asyncio
import os
import shlex
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from stockade.calls.frames import pack
from stockade.calls.text import size
from stockade.calls.tool import Denied, Failure
from stockade.cli import doctor_fix
from stockade.cli.client_report import report_clients
from stockade.cli.common import load_policy, say
from stockade.cli.histories import histories
from stockade.filesystem.arguments import OnePath
from stockade.filesystem.plan import WORKER
from stockade.filesystem.tools import TOOLS, Setup
from stockade.guards.facts import Facts
from stockade.guards.setup import GuardSetup
from stockade.history import descriptions, notes
from stockade.history.recovery import turn_for_changes
from stockade.history.steps import HistorySetup
from stockade.history.undo.steps import CHECK, Health
from stockade.monitor.asking.consent import Consent
from stockade.monitor.audit.log import AuditLog
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.pool import Pool, Worker
from stockade.monitor.sandboxes.process import Control
from stockade.monitor.sandboxes.specs import files_spec
from stockade.postgres.url import unusable_urls
from stockade.programs import overlays
from stockade.programs.guard import ProgramGuard
from stockade.programs.launch import Invocation, Launch
from stockade.programs.layers import NO_LAYER_REMEDY
from stockade.programs.sandbox import ProgramSandbox
from stockade.programs.specs import Toolchain
from stockade_policy.files import Files, Grant
from stockade_policy.model import Program
from stockade_policy.policy import Policy
from stockade_sandbox import cgroups
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.launch import command_line
from stockade_sandbox.runtime import python_command


async def _try_sandbox(policy: Policy) -> None:
    """Start a real worker that believes all to be granted, and see that the kernel keeps a host file from it."""
    everything = GuardSetup(Files((Grant("/", write=False),)), pack(Facts()), "", "")
    limits = policy.document.limits
    pool = Pool(
        lambda: Worker(
            WORKER,
            files_spec(policy, write=True),
            Setup(everything, HistorySetup("", (), None), limits),
            limits,
            confined=True,
        )
    )
    try:
        with tempfile.NamedTemporaryFile(prefix="stockade-doctor-") as marker:
            seen = await pool.call(TOOLS["get_file_info"], OnePath(path=marker.name))
            if not seen.failed and not policy.files.grant_for(os.path.realpath(marker.name)):
                raise SandboxError("the sandbox can see a host file that is not granted. Is bwrap genuine?")
    finally:
        await pool.retire()


async def _try_layer(policy: Policy) -> dict[str, str]:
    """Over the policy's own grants, or else over an empty folder. Gives those that were copied, and why."""
    with tempfile.TemporaryDirectory(prefix="stockade-doctor-") as folder:
        files = policy.files if policy.files.grants else Files((Grant(os.path.realpath(folder), write=True),))
        launcher = Launcher(replace(policy, files=files))
        guard = ProgramGuard(launcher, layers=True)
        sandbox = ProgramSandbox(launcher, guard, "true", Program(), files, Toolchain(), "/")
        try:
            await Launch(sandbox, Invocation(("/usr/bin/env", "true"), "", 30), Control()).in_a_layer(Consent())
            return await overlays.obstacles(launcher, files.write_roots)
        finally:
            await guard.close()
            launcher.history.close()
            if not policy.files.grants:
                await launcher.history.remove_whole()


def _say_whether_layers_work(policy: Policy) -> bool:
    """False if the policy needs them and they do not."""
    try:
        copied = asyncio.run(_try_layer(policy))
    except (SandboxError, Denied, Failure) as error:
        programs = policy.document.command.programs.values() if policy.document.command else ()
        needed = any(program.write == "staged" for program in programs)
        servers = policy.server_files.items()
        needed = needed or any(own.write_roots and not policy.document.servers[name].in_place for name, own in servers)
        needed = needed or bool(policy.document.git and policy.document.git.hooks.run)
        effect = "A program with no `write` runs read-only. Staged programs, jobs that write, and hooks are refused."
        say(
            f"{'FAILED ' if needed else 'warning'} No private layer can be made: {error}", "red" if needed else "yellow"
        )
        say(f"        {effect} {NO_LAYER_REMEDY}")
        return not needed
    say("ok      A program can write into a private layer.", "green")
    for folder, why in copied.items():
        say(f"note    Programs get a copy of {folder}, which is slower than an overlay: {why}.")
    return True


async def _check_histories(policy_file: str | None) -> bool:
    """Of the policy's grants, or else of the project that we are in. It finishes a change that was cut off."""
    is_healthy = True
    async with histories(policy_file, None, of_all_users=True) as found:
        for path in descriptions.unreadable(found.policy):
            say(
                f"FAILED  {path} is damaged. Start a server in the project that it is for, which writes it again.",
                "red",
            )
            is_healthy = False
        notes.read(found.policy)
        for source in found.sources:
            try:
                async with turn_for_changes(source.launcher):
                    health = await source.pool.step(CHECK, None)
            except (Denied, Failure) as error:
                health = Health(0, 0, [str(error)], [])
            for fault in health.faults:
                say(f"FAILED  {fault}", "red")
                is_healthy = False
            for warning in health.warnings:
                say(f"warning {warning}", "yellow")
            if not health.faults:
                holds = f"{health.changes} {'change' if health.changes == 1 else 'changes'}, {size(health.weight)}"
                say(f"ok      The history is sound ({holds}): {source.launcher.history.path}", "green")
    return is_healthy


def _say_whether_histories_are_sound(policy_file: str | None) -> bool:
    try:
        return asyncio.run(_check_histories(policy_file))
    except (SandboxError, Denied, Failure) as error:
        say(f"FAILED  {error}", "red")
        return False


def _print_argv(policy: Policy) -> None:
    argv = command_line(files_spec(policy, write=True), python_command(WORKER))
    command = argv.index("--")
    say("\nThe filesystem worker's sandbox. The seccomp filter and the environment are passed by descriptor.\n")
    say(shlex.join(argv[:command]).replace(" --", " \\\n  --") + f" \\\n  {shlex.join(argv[command:])}")


def _passes(claim: str, check: Callable[[], object]) -> bool:
    try:
        check()
    except (SandboxError, Denied, Failure, TimeoutError) as error:
        say(f"FAILED  {str(error) or 'the sandbox did not answer in 30 s.'}", "red")
        return False
    say(f"ok      {claim}", "green")
    return True


def _say_whether_sandboxes_work(policy: Policy) -> bool:
    claim = "A worker starts in a sandbox, and host files are out of its sight."
    return _passes(claim, lambda: asyncio.run(asyncio.wait_for(_try_sandbox(policy), 30)))


def doctor(fix: bool, policy_file: str | None) -> None:
    policy = load_policy(policy_file)
    healthy = _say_whether_sandboxes_work(policy)
    if not healthy and fix and doctor_fix.offer_profile(policy):
        healthy = _say_whether_sandboxes_work(policy)
    healthy &= _passes(f"The audit log can be written: {policy.audit_path}", AuditLog(policy).ensure_open)
    if healthy:
        healthy = all([_say_whether_histories_are_sound(policy_file), _say_whether_layers_work(policy)])
    if cgroups.parents():
        say("ok      Memory and process limits cover a program's whole sandbox.", "green")
    else:
        say("warning No cgroup is delegated here, so the memory limit holds for each process alone.", "yellow")
        say("        Stockade gets one in a systemd user session. A service needs `Delegate=memory pids`.")
    for warning in (*policy.warnings, *unusable_urls(policy)):
        say(f"warning {warning}", "yellow")
    report_clients(policy)
    if policy_file:
        with suppress(SandboxError):
            _print_argv(policy)
    sys.exit(0 if healthy else 1)
