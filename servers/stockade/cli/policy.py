"""`stockade policy`: validate a policy and put questions to it."""

import asyncio
import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from stockade.calls.text import printable
from stockade.calls.tool import Denied, Failure, Tool
from stockade.cli.common import UserError, as_user_errors, load_policy, say
from stockade.cli.overview import overview, tokens
from stockade.cli.pin import pin
from stockade.monitor.gate import Gate, UnknownTool
from stockade.postgres.url import unusable_urls
from stockade.programs.specs import require_guardable
from stockade.registry import SERVERS, build_gate, enabled_servers, installation, service_class
from stockade.wrapped.plan import Wrapped
from stockade_policy.decision import Decision, deny
from stockade_policy.loading.load import load
from stockade_policy.policy import Policy
from stockade_policy.risks import risks
from stockade_policy.schema import json_schema
from stockade_sandbox.diagnose import SandboxError

_WHAT_STAGED_ADDS = (
    "With `write: staged` its changes could be undone, would land whole or not at all, "
    "and would never overwrite a file that you save meanwhile."
)

_file = click.argument("file", envvar="STOCKADE_POLICY")


@click.group()
def policy() -> None:
    """Write or validate a policy, or ask it about a call."""


policy.add_command(pin)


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


@policy.command()
@_file
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--ceiling", metavar="FILE", help="Try this ceiling in place of the machine's.")
def check(file: str, strict: bool, ceiling: str | None) -> None:
    """Validate FILE, print what it grants, and run its tests.

    Exits with 1 if a test fails or the tools cost too many tokens, and with 2 if the policy is not valid.
    """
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


@policy.command()
def schema() -> None:
    """Print a JSON Schema of the policy file, for editors."""
    click.echo(json.dumps(json_schema(), indent=1))


@policy.command()
@click.argument("file", required=False)
@click.option("--project", type=click.Path(exists=True, file_okay=False), default=".", help="By default, this folder.")
@click.option("--network", is_flag=True, help="Let the install commands reach their registries.")
def init(file: str | None, project: str, network: bool) -> None:
    """Look at a project and write a policy for it, by default to .stockade/policy.yaml."""
    from stockade.setup.init import draft, ignore_itself

    root = Path(project).resolve()
    if Path.home().resolve().is_relative_to(root):
        raise UserError(f"{root} holds your whole home directory. Run this in a project, or give --project.")
    path = Path(file).absolute() if file else root / ".stockade" / "policy.yaml"
    if not file and path.parent.is_symlink():
        raise UserError(f"{path.parent} is a symbolic link. Remove it, or name another file.")
    with as_user_errors():
        text, notes = draft(root, path, network=network)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "x", encoding="utf-8") as out:
            out.write(text)
        ignored = path.parent.name == ".stockade" and ignore_itself(path.parent)
    except OSError as error:
        raise UserError(f"{path} was not written: {error.strerror}. Name another file.") from None
    say(text)
    try:
        load_policy(str(path))
    except UserError as mistake:
        raise UserError(f"Wrote {printable(str(path))}, but you must edit it first. {mistake.message}") from None
    say(f"Wrote {path}. Give your client this command:\n  stockade serve --policy {shlex.quote(str(path))}")
    if ignored:
        say(f"Git ignores the policy. To commit it, delete {path.parent / '.gitignore'}.")
    for note in notes:
        say(f"Note: {note}", "yellow")


@policy.command()
@_file
@click.argument("tool")
@click.argument("arguments", metavar="JSON", default="{}")
def explain(file: str, tool: str, arguments: str) -> None:
    """Give the verdict and the rule for one call, without making it.

    Exits with 0 if it is allowed, 1 if it is denied and 2 on an error.
    """
    try:
        raw = json.loads(arguments)
        json.dumps(raw, ensure_ascii=False).encode()  # as on the wire, a lone surrogate is an error
    except (ValueError, RecursionError) as error:
        raise UserError(f"The arguments are not JSON: {error}") from None
    if not isinstance(raw, dict):
        raise UserError("""The arguments must be a JSON object, such as '{"path": "README.md"}'.""")

    with as_user_errors():
        decision, unknown = asyncio.run(_explain(load_policy(file), tool, raw))
    verdict = {"allow": "allowed", "confirm": "allowed, if a person confirms,", "deny": "denied"}[decision.effect]
    say(f"{verdict} by {decision.rule}", "red" if decision.denied else "green")
    if decision.denied:
        say(decision.refusal)
        sys.exit(1)
    if unknown:
        say(unknown, "yellow")


async def _explain(loaded: Policy, tool: str, raw: dict[str, object]) -> tuple[Decision, str]:
    """As `stockade serve` would answer. A policy that turns no server on is one for the single servers."""
    served = enabled_servers(loaded) or list(SERVERS)
    gate = build_gate(loaded, served)
    try:
        name, _ = gate.unwrap(tool, raw)
        for key in SERVERS:
            service = service_class(key)
            if key not in served and name in service.tools and name not in gate.tools:
                instead = f"The user can add a `{key}` section to the policy."
                return deny(key, f"`stockade serve` does not offer {name} under this policy", instead), ""
        return await gate.explain(tool, raw)
    finally:
        await gate.close()
