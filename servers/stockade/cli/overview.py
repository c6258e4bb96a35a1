"""A policy's effective grants, on one screen."""

import json
import textwrap
from collections.abc import Iterable, Iterator

from stockade.calls.schema import definition
from stockade.calls.text import size
from stockade.git.hooks.found import RUNNABLE_EVENTS
from stockade.monitor.gate import Gate
from stockade_policy import commands, remotes, scalars
from stockade_policy.model import Database, Git, Limits, Program, Server
from stockade_policy.policy import Policy
from stockade_policy.programs import hook_program

Row = tuple[str, Iterable[str]]

_CHARACTERS_PER_10_TOKENS = 41


def _files(policy: Policy) -> Iterator[Row]:
    yield "read and write", (grant.path for grant in policy.files.grants if grant.write)
    yield "read only", (grant.path for grant in policy.files.grants if not grant.write)
    rows: dict[str, list[str]] = {}
    for denial in policy.files.denials:
        label: str = denial.kind
        if denial.rule.startswith("builtin") and denial.kind != "never writable":
            label += " (built in)"
        rows.setdefault(label, []).extend(pattern.text for pattern in denial.patterns.patterns)
    yield from sorted(rows.items())
    yield "except", policy.document.files.lift


def _git(git: Git) -> Iterator[Row]:
    for rule in git.remotes:
        pushes = f"push {' '.join(rule.push)} (force: {rule.force})" if rule.push else "no push"
        yield "git remote", [remotes.parse(rule.url).url, pushes]
    yield "protected branches", git.protected_branches
    yield "git filters", git.filters
    if git.hooks.run:
        yield "git hooks", [*RUNNABLE_EVENTS, *_sandbox(hook_program(git.hooks))]


def _database(database: Database) -> Iterator[str]:
    if database.tables is None:
        yield "read all"
    else:
        yield f"read {' '.join(database.tables) or 'nothing'}"
    for pattern in (*database.hide_tables, *database.hide_columns):
        yield f"hide {pattern}"
    for table in database.row_filters:
        yield f"filter {table}"
    yield f"{database.max_rows} rows a reply"
    if database.export:
        yield f"export {database.export.max_rows} rows"
    if database.monitor:
        yield "monitor"
    if database.writes:
        yield f"write {' '.join(database.writes.tables)}"
        if database.writes.side_effects:
            yield f"side effects in {' '.join(database.writes.side_effects)}"
        if database.writes.irreversible == "allow":
            yield "no question before a write that cannot be undone"


def _program(key: str, program: Program) -> Iterator[str]:
    yield from commands.usage(key, program)
    yield from _sandbox(program)


def _sandbox(program: Program) -> Iterator[str]:
    if program.write:
        yield "may write in place" if program.write is True else "may write (staged)"
    for host in program.network:
        yield f"connect to {host}"
    for name in (*program.read, *program.reveal):
        yield f"read {name}"
    for name in program.stores:
        yield f"use a private copy of {name}"
    for name in program.unprotect:
        yield f"write {name}"
    for name in program.shared:
        yield f"write {name} in place"
    for port in program.ports:
        yield f"listen on localhost:{port}"
    if program.git == "read":
        yield "read .git"
    elif program.git == "filtered":
        yield "read a filtered .git"


def _wrapped_server(server: Server) -> Iterator[str]:
    yield from server.command[:1] or [scalars.endpoint_of(server.url) if server.url else "remote"]
    yield f"tools {' '.join(server.tools) or 'none'}"
    if server.read_only:
        yield f"read-only tools {' '.join(server.read_only)}"
    if server.arguments:
        yield f"limited arguments of {' '.join(server.arguments)}"
    for path in server.read:
        yield f"read {path}"
    for path in server.write:
        yield f"write {path} in place" if server.in_place else f"write {path}"
    for host in server.network:
        yield f"connect to {host}"
    if server.sampling != "deny":
        yield "may ask to sample"


def _servers(policy: Policy) -> Iterator[Row]:
    document = policy.document
    if document.git:
        yield from _git(policy.git)
    if document.postgres:
        for name, database in document.postgres.databases.items():
            yield f"query {name}", _database(database)
    if document.command:
        for key, program in document.command.programs.items():
            yield "run", _program(key, program)
    for name, server in document.servers.items():
        yield f"server {name}", _wrapped_server(server)


def tokens(gate: Gate) -> int:
    """An estimate of what the definitions cost in each request to the model."""
    text = json.dumps([definition(tool) for tool in gate.offered()], separators=(",", ":"))
    return len(text) * 10 // _CHARACTERS_PER_10_TOKENS


def _limits(limits: Limits) -> Iterator[str]:
    yield f"{limits.output_chars} characters a reply"
    yield f"{size(limits.request_bytes)} a request"
    yield f"{limits.calls_per_minute} calls a minute"
    yield f"{size(limits.memory)} of memory"
    yield f"{limits.timeouts.quick:g} s or {limits.timeouts.long:g} s a call"


def _history(policy: Policy) -> Iterator[str]:
    if history := policy.history:
        yield f"{history.keep / 86400:g} days"
        yield size(history.max_bytes)
        yield "asks before your files are lost" if history.full == "confirm" else "drops the oldest when full"
    else:
        yield "off"


def _calls(gate: Gate) -> Iterator[Row]:
    document = gate.policy.document
    yield "tools", (tool.name for tool in gate.allowed())
    for name, user in document.http.users.items():
        tools = "all tools"
        if any(group.tools is not None for group in document.http.groups.values()):
            tools = " ".join((*(user.tools or ()), "their groups' tools"))
        elif user.tools is not None:
            tools = " ".join(user.tools) or "no tools"
        logins = [f"own login to {database}" for database in user.databases]
        yield f"user {name}", [tools, *logins]
    if document.http.oauth:
        yield "other users", [f"anyone whom {document.http.oauth.issuer} admits"]
    yield "tools denied", document.tools.deny
    yield "tools confirmed", document.tools.confirm
    yield "limits", _limits(document.limits)
    yield "audit log", [gate.policy.audit_path]
    yield "history", _history(gate.policy)
    yield "sandbox", ["on" if document.sandbox else "off"]


def overview(gate: Gate) -> Iterator[str]:
    for label, values in (*_files(gate.policy), *_servers(gate.policy), *_calls(gate)):
        if text := ", ".join(dict.fromkeys(values)):
            yield textwrap.fill(
                text,
                width=118,
                initial_indent=f"  {label:<23} ",
                subsequent_indent=" " * 26,
                break_on_hyphens=False,
                break_long_words=False,
            )
