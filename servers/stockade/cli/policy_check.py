"""`stockade policy check`: validate a policy, show what it grants, and run its tests."""

import asyncio
import sys
from collections.abc import Iterator

import msgspec

from stockade.assembly import build_gate
from stockade.calls.tool import Denied, Failure, Tool, UnknownTool
from stockade.cli.common import as_user_errors, say
from stockade.cli.overview import overview, tokens
from stockade.monitor.gate import Gate
from stockade.postgres.url import unusable_urls
from stockade.programs.specs import require_guardable
from stockade.registry import SERVERS, enabled_servers, installation
from stockade.wrapped.plan import Wrapped
from stockade_policy.loading.load import load
from stockade_policy.policy import Policy
from stockade_policy.risks import risks
from stockade_sandbox.diagnose import SandboxError

_WHAT_STAGED_ADDS = (
    "With `write: staged` its changes could be undone, would land whole or not at all, "
    "and would never overwrite a file that you save meanwhile."
)


async def _failed_tests(gate: Gate) -> list[str]:
    failures = []
    for number, test in enumerate(gate.policy.document.tests, 1):
        try:
            raw = msgspec.to_builtins(test.arguments)
            if test.tool in gate.tools:  # in YAML every value was read as text
                raw = msgspec.json.decode(msgspec.json.encode(_typed(raw, gate.tools[test.tool][1])))
            decision, _ = await gate.explain(test.tool, raw)
            found = "" if decision.effect == test.expect else f"the verdict is {decision.effect} by {decision.rule}"
        except (Failure, UnknownTool, SandboxError) as error:
            found = str(error)
        if found:
            failures.append(f"Test {number} ({test.tool}) expects {test.expect}, but {found}")
    await gate.close()
    return failures


def _refused_writers(loaded: Policy) -> list[str]:
    programs = loaded.document.command.programs.values() if loaded.document.command else ()
    try:
        if any(program.write is True for program in programs):
            require_guardable(loaded, "write")
    except Denied as denied:
        return [f"Programs with `write: true` are refused: {denied.decision.reason}. {denied.decision.instead}"]
    return []


def _unrecorded_writers(loaded: Policy) -> Iterator[str]:
    programs = loaded.document.command.programs if loaded.document.command else {}
    for key, program in programs.items():
        if program.write is True:
            yield f"`{key}` writes in place. {_WHAT_STAGED_ADDS}"
        elif program.shared:
            yield f"`{key}` writes {', '.join(program.shared)} in place (shared), so that cannot be undone."
    for name, server in loaded.document.servers.items():
        if server.in_place:
            yield f"The server '{name}' writes in place (in_place), so its changes cannot be undone."


def _typed(raw: object, tool: Tool) -> object:
    try:
        return msgspec.convert(raw, tool.arguments, strict=False)
    except msgspec.ValidationError:
        return raw  # the gate words the error


def check(file: str, strict: bool, ceiling: str | None) -> None:
    with as_user_errors():
        loaded = load(file, msgspec.structs.replace(installation(), ceiling_on_trial=ceiling))
    under = f" under the ceiling {loaded.ceiling.sources[0]}" if loaded.ceiling else ""
    say(f"{file} is valid (sha256 {loaded.digest[:12]}){under}.", "green")
    with as_user_errors():
        gate = build_gate(loaded, enabled_servers(loaded) or SERVERS)
        for line in overview(gate):
            say(line)
        failures = asyncio.run(_failed_tests(build_gate(loaded, SERVERS)))
    count = len(gate.offered())
    cost = tokens(gate)
    budget = loaded.document.limits.tool_tokens
    many = " With `tools: {mode: search}` or `code` they would cost under 500." if count > 20 or cost > 10_000 else ""
    say(f"The client is shown {count} tools, whose definitions cost about {cost} tokens.{many}")
    if over := bool(budget and cost > budget):
        say(f"That is over limits.tool_tokens ({budget}).", "red")
    wrapped = gate.service(Wrapped)
    withheld = list(wrapped.warnings) if wrapped else []
    warnings = dict.fromkeys(
        (*loaded.warnings, *risks(loaded), *withheld, *_refused_writers(loaded), *unusable_urls(loaded))
    )
    for note in _unrecorded_writers(loaded):
        say(f"Note: {note}")
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
    for failure in failures:
        say(failure, "red")
    if tests := loaded.document.tests:
        say(f"{len(tests) - len(failures)} of {len(tests)} tests pass.", "red" if failures else "green")
    sys.exit(1 if failures or over or (strict and warnings) else 0)
