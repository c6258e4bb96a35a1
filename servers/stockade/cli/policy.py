"""`stockade policy`: validate a policy and put questions to it."""

import asyncio
import json
import sys
import textwrap
from collections.abc import Iterable

import click

from stockade.cli.common import Mistake, load_policy, mistakes, say
from stockade.core.text import size
from stockade.front.assemble import SERVICES, assemble
from stockade.front.gate import Gate
from stockade_policy import commands, remotes
from stockade_policy.decision import Decision

_file = click.argument("file", envvar="STOCKADE_POLICY")


@click.group()
def policy() -> None:
    """Validate a policy, or ask it about a call."""


def _row(label: str, values: Iterable[str]) -> None:
    text = ", ".join(dict.fromkeys(values)) or "none"
    indents = {"initial_indent": f"  {label:<24}", "subsequent_indent": " " * 26}
    say(textwrap.fill(text, 110, break_long_words=False, break_on_hyphens=False, **indents))  # type: ignore[arg-type]


@policy.command()
@_file
def check(file: str) -> None:
    """Validate FILE and print what it grants."""
    loaded = load_policy(file)
    document, files, limits = loaded.document, loaded.files, loaded.document.limits
    say(f"{file} is valid (sha256 {loaded.digest[:12]}).", "green")
    _row("read and write", (grant.path for grant in files.grants if grant.write))
    _row("read only", (grant.path for grant in files.grants if not grant.write))
    rows: dict[str, list[str]] = {}
    for denial in files.denials:
        label = denial.kind + " (built in)" * (denial.rule.startswith("builtin") and denial.kind != "never writable")
        rows.setdefault(label, []).extend(pattern.text for pattern in denial.patterns.patterns)
    for label in sorted(rows):
        _row(label, rows[label])
    _row("except", document.files.lift)
    for rule in document.git.remotes if document.git else ():
        pushes = f"push {' '.join(rule.push)} (force: {rule.force})" if rule.push else "no push"
        _row("git remote", [remotes.parse(rule.url).url, pushes])
    if document.git:
        _row("protected branches", document.git.protected_branches)
        _row("git filters", document.git.filters)
    for name, database in document.postgres.databases.items() if document.postgres else ():
        rules = [f"read {' '.join(database.tables or ()) or 'nothing'}" if database.tables is not None else "read all"]
        rules += [f"hide {pattern}" for pattern in (*database.hide_tables, *database.hide_columns)]
        rules += [f"filter {table}" for table in database.row_filters] + [f"{database.max_rows} rows a reply"]
        rules += [f"write {' '.join(database.writes.tables)}"] if database.writes else []
        _row(f"database {name}", rules)
    for key, program in document.command.programs.items() if document.command else ():
        notes = ["write"] * program.write + [f"connect {host}" for host in program.network]
        _row("run", [*commands.usage(key, program), *notes, *(f"reveal {name}" for name in program.reveal)])
    with mistakes():
        _row("tools", (tool.name for tool in assemble(loaded, SERVICES).offered()))
    _row("tools denied", document.tools.deny)
    _row("tools confirmed", document.tools.confirm)
    _row(
        "limits",
        (
            f"{limits.output_chars} characters a reply",
            f"{size(limits.request_bytes)} a request",
            f"{limits.calls_per_minute} calls a minute",
            f"{size(limits.memory)} of memory",
            f"{limits.timeouts.quick:g} s or {limits.timeouts.long:g} s a call",
        ),
    )
    _row("audit log", [loaded.audit_path])
    _row("sandbox", ["on" if document.sandbox else "off"])
    for warning in loaded.warnings:
        say(f"Warning: {warning}", "yellow")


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
        raise Mistake(f"The arguments are not JSON: {error}") from None
    if not isinstance(raw, dict):
        raise Mistake("""The arguments must be a JSON object, such as '{"path": "README.md"}'.""")

    async def ask(gate: Gate) -> Decision:
        try:
            return await gate.explain(tool, raw)
        finally:
            await gate.close()

    with mistakes():
        decision = asyncio.run(ask(assemble(load_policy(file), SERVICES)))
    verdict = {"allow": "allowed", "confirm": "allowed, if a person confirms,", "deny": "denied"}[decision.effect]
    say(f"{verdict} by {decision.rule}", "red" if decision.denied else "green")
    if decision.denied:
        say(decision.refusal)
        sys.exit(1)
