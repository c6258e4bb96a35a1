"""A policy's effective grants, on one screen."""

import json
import textwrap
from collections.abc import Iterable, Iterator

from stockade.calls.schema import definition
from stockade.calls.text import size
from stockade.monitor.gate import Gate
from stockade_policy import commands, remotes
from stockade_policy.policy import Policy

Row = tuple[str, Iterable[str]]


def _files(policy: Policy) -> Iterator[Row]:
    yield "read and write", (grant.path for grant in policy.files.grants if grant.write)
    yield "read only", (grant.path for grant in policy.files.grants if not grant.write)
    rows: dict[str, list[str]] = {}
    for denial in policy.files.denials:
        label = denial.kind + " (built in)" * (denial.rule.startswith("builtin") and denial.kind != "never writable")
        rows.setdefault(label, []).extend(pattern.text for pattern in denial.patterns.patterns)
    yield from sorted(rows.items())
    yield "except", policy.document.files.lift


def _servers(policy: Policy) -> Iterator[Row]:
    document = policy.document
    if document.git:
        for rule in document.git.remotes:
            pushes = f"push {' '.join(rule.push)} (force: {rule.force})" if rule.push else "no push"
            yield "git remote", [remotes.parse(rule.url).url, pushes]
        yield "protected branches", document.git.protected_branches
        yield "git filters", document.git.filters
    for name, database in document.postgres.databases.items() if document.postgres else ():
        rules = [f"read {' '.join(database.tables or ()) or 'nothing'}" if database.tables is not None else "read all"]
        rules += [f"hide {pattern}" for pattern in (*database.hide_tables, *database.hide_columns)]
        rules += [f"filter {table}" for table in database.row_filters] + [f"{database.max_rows} rows a reply"]
        rules += [f"write {' '.join(database.writes.tables)}"] if database.writes else []
        yield f"query {name}", rules
    for key, program in document.command.programs.items() if document.command else ():
        notes = ["may write"] * program.write + [f"connect to {host}" for host in program.network]
        notes += [f"read {name}" for name in (*program.read, *program.reveal, *[".git"] * (program.git == "read"))]
        yield "run", [*commands.usage(key, program), *notes]
    for name, server in document.servers.items():
        notes = [*(f"read {path}" for path in server.read), *(f"write {path}" for path in server.write)]
        notes += [f"connect to {host}" for host in server.network] + ["may ask to sample"] * (server.sampling != "deny")
        yield f"server {name}", [*server.command[:1], f"tools {' '.join(server.tools) or 'none'}", *notes]


def tokens(gate: Gate) -> int:
    """An estimate of what the definitions cost in each request to the model."""
    return len(json.dumps([definition(tool) for tool in gate.offered()], separators=(",", ":"))) * 10 // 41


def _calls(gate: Gate) -> Iterator[Row]:
    document, limits = gate.policy.document, gate.policy.document.limits
    yield "tools", (tool.name for tool in gate.allowed())
    for name, user in document.http.users.items():
        tools = "all tools" if user.tools is None else " ".join(user.tools) or "no tools"
        yield f"user {name}", [tools, *(f"own login to {database}" for database in user.databases)]
    yield "other users", [f"anyone whom {document.http.oauth.issuer} admits"] if document.http.oauth else []
    yield "tools denied", document.tools.deny
    yield "tools confirmed", document.tools.confirm
    amounts = [f"{limits.output_chars} characters a reply", f"{size(limits.request_bytes)} a request"]
    amounts += [f"{limits.calls_per_minute} calls a minute", f"{size(limits.memory)} of memory"]
    yield "limits", [*amounts, f"{limits.timeouts.quick:g} s or {limits.timeouts.long:g} s a call"]
    yield "audit log", [gate.policy.audit_path]
    yield "sandbox", ["on" if document.sandbox else "off"]


def overview(gate: Gate) -> Iterator[str]:
    for label, values in (*_files(gate.policy), *_servers(gate.policy), *_calls(gate)):
        if text := ", ".join(dict.fromkeys(values)):
            first, rest = f"  {label:<23} ", " " * 26
            yield textwrap.fill(
                text, 118, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False, break_long_words=False
            )
