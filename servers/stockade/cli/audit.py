"""`stockade audit`: read the log."""

import heapq
import json
import os
import re
import shlex
import socket
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

import click
import msgspec

from stockade.calls.text import one_line
from stockade.cli.common import UserError, load_policy, say
from stockade.monitor.audit import reading, verifying
from stockade.monitor.audit.log import Line
from stockade.monitor.audit.log_parts import is_part, log_of
from stockade.monitor.audit.reading import Log
from stockade_policy.paths import within

_decode = msgspec.json.Decoder(Line).decode


def _parse(lines: Iterable[bytes]) -> Iterator[tuple[Line, bytes]]:
    for data in lines:
        try:
            yield _decode(data), data
        except msgspec.DecodeError:
            click.echo("A damaged line was skipped.", err=True)


def _verify(logs: list[Log], kept_head: str) -> None:
    is_intact = True
    has_kept_head = not kept_head
    for log in logs:
        verdict = verifying.verify(log, kept_head)
        has_kept_head |= verdict.has_kept_head
        is_intact &= not verdict.fault
        for sentence in [verdict.fault] if verdict.fault else verifying.report(log.path, verdict):
            say(one_line(sentence), "red" if verdict.fault else None)
    if is_intact and not has_kept_head:
        say("The head that you kept is not there: the log was cut or rewritten, or that line has expired.", "red")
    sys.exit(0 if is_intact and has_kept_head else 1)


def _is_of_project(line: Line, folder: str) -> bool:
    """By where its server worked, or by the paths that it names."""
    arguments = [value for value in (line.arguments or {}).values() if isinstance(value, str)]
    paths = [line.project, line.policy_file, *line.paths, *arguments]
    return any(within(path, folder) for path in paths if isinstance(path, str))


def _show(line: Line, data: bytes, as_json: bool) -> None:
    if as_json:
        return click.echo(json.dumps(json.loads(data)))
    arguments = json.dumps(line.arguments, ensure_ascii=False)[:160] if line.arguments else ""
    rule = f"  [{line.rule}]" if line.decision == "deny" else ""
    text = f"{line.time.astimezone():%Y-%m-%d %H:%M:%S} {line.user} {line.outcome:<9} {line.tool} {arguments}{rule}"
    colour = "yellow" if line.exit_code else {"ok": None, "refused": "red"}.get(line.outcome, "yellow")
    say(one_line("  ".join([text, *_effects(line)])), colour)


def _effects(line: Line) -> Iterator[str]:
    if line.exit_code is not None:
        yield f"exit code {line.exit_code}"
    if line.network_rule:
        yield f"was refused {', '.join(line.endpoints) or 'an endpoint'} [{line.network_rule}]"
    if line.path_count:
        more = f" and {line.path_count - 3} more" if line.path_count > 3 else ""
        yield f"changed {', '.join(line.paths[:3])}{more}" if line.paths else f"changed {line.path_count} paths"
    yield from (f"commit {commit[:10]}" for commit in line.commits)
    if line.change:
        yield f"(change {line.change})"


def _time(pair: tuple[Line, bytes]) -> datetime:
    return pair[0].time


def _ended(lines: Iterable[tuple[Line, bytes]]) -> Iterator[tuple[Line, bytes]]:
    """Each call's last line. A change that started and has none is running, or its outcome is unknown."""
    started: dict[tuple[object, ...], tuple[Line, bytes]] = {}
    for line, data in lines:
        call = (line.host, line.pid, line.trace_id, line.request_id, line.tool)
        if line.event == "start":
            started[call] = line, data
        else:
            started.pop(call, None)
            yield line, data
    for line, data in started.values():
        alive = line.host == socket.gethostname() and os.path.exists(f"/proc/{line.pid}")
        line.outcome = "running" if alive else "unknown"
        yield line, data


def _summary(lines: Iterable[Line]) -> None:
    outcomes = defaultdict[str, Counter[str]](Counter)
    rules = Counter[str]()
    stages = defaultdict[tuple[str, str], list[float]](list)
    for line in lines:
        outcomes[line.tool][line.outcome] += 1
        if line.decision == "deny":
            rules[line.rule or ""] += 1
        if line.network_rule:
            rules[line.network_rule] += 1
        for stage, milliseconds in line.ms.items():
            stages[line.tool, stage].append(milliseconds)
    say(f"Calls: {sum(counts.total() for counts in outcomes.values())}")
    for tool, counts in sorted(outcomes.items(), key=lambda item: -item[1].total())[:40]:
        say(one_line(f"  {counts.total():7}  {tool:<28}{', '.join(f'{n} {name}' for name, n in counts.most_common())}"))
    say(f"Refusals: {rules.total()}")
    for rule, count in rules.most_common(20):
        say(one_line(f"  {count:7}  {rule}"))
    say("Slowest stages, in ms (longest, median):")
    for (tool, stage), times in sorted(stages.items(), key=lambda item: -max(item[1]))[:5]:
        say(one_line(f"  {max(times):7.1f}  {statistics.median(times):7.1f}  {tool} {stage}"))


def _command_again(logs: tuple[str, ...]) -> str:
    """The command that chooses the same refusals, without its policy."""
    context = click.get_current_context()
    words = ["stockade", "audit", *logs, "--suggest"]
    for name in ("last", "tool", "user", "project", "trace", "since", "until"):
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            value = context.params[name]
            words += [f"--{name}", value.isoformat() if isinstance(value, datetime) else str(value)]
    return shlex.join(words)


def audit(
    logs: tuple[str, ...],
    last: int,
    follow: bool,
    summary: bool,
    suggest: bool,
    write: bool,
    verify: bool,
    head: str,
    as_json: bool,
    policy_file: str | None,
    **want: Any,
) -> None:
    if write and (summary or not suggest or not policy_file):
        raise UserError("--write goes with --suggest and --policy FILE.")
    if head and not (verify and re.fullmatch(r"[0-9a-fA-F]{64}", head.strip())):
        raise UserError("--head goes with --verify, and takes the 64 digits that it printed.")
    policy = load_policy(policy_file)
    named_logs = logs or (policy.audit_path,)
    # A shell's `*` names the rotated files too.
    paths = [path for path in dict.fromkeys(named_logs) if not any(is_part(path, log) for log in named_logs)]
    project = want["project"] and os.path.realpath(os.path.expanduser(want["project"]))

    def chosen(*sources: Iterable[bytes]) -> Iterator[tuple[Line, bytes]]:
        for line, data in _ended(_parse(chain(*sources))):
            timely = (want["since"] or line.time) <= line.time <= (want["until"] or line.time)
            named = fnmatchcase(line.tool, want["tool"]) and line.trace_id.startswith(want["trace"])
            same = want["verdict"] in (None, line.decision) and want["user"] in (None, line.user)
            if timely and named and same and (not project or _is_of_project(line, project)):
                yield line, data

    def latest(log: Log) -> list[tuple[Line, bytes]]:
        """Older files are read only while there are too few calls."""
        parts = 0
        while True:
            found = heapq.nlargest(last or 1, chosen(log.lines(want["since"], parts)), key=_time)
            if len(found) >= last or parts >= len(log.parts):
                return found
            parts = 4 * parts + 1

    try:
        with ExitStack() as stack:
            opened = [stack.enter_context(closing(Log(path))) for path in paths]
            if verify:
                return _verify(opened, head.strip().lower())
            found = chosen(*(log.lines(want["since"]) for log in opened))
            if summary:
                return _summary(line for line, _ in found)
            if suggest:
                from stockade.cli import suggest_report  # slow to import

                refusals = (line for line, _ in found if line.decision == "deny" or line.endpoints)
                if write:
                    return suggest_report.ask_and_write(refusals, policy, last)
                return suggest_report.show(refusals, policy, last, _command_again(logs))
            for line, data in sorted(heapq.nlargest(last, chain(*map(latest, opened)), key=_time), key=_time):
                _show(line, data, as_json)
            for line, data in chosen(reading.follow(opened)) if follow else ():
                _show(line, data, as_json)
    except BrokenPipeError:
        raise  # the reader has seen enough, and click ends quietly
    except OSError as error:
        path = error.filename or paths[0]
        hint = " The first call makes the log." if isinstance(error, FileNotFoundError) and not log_of(path) else ""
        raise UserError(one_line(f"{path} cannot be read: {error.strerror}.{hint}")) from None
