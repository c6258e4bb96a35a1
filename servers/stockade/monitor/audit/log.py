"""The audit log: one JSON line for each call, in a file that several servers can share."""

import json
import os
import socket
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Annotated, Any

import msgspec

from stockade.calls.secrets import without_secrets
from stockade.calls.text import encodable, without_passwords
from stockade.calls.tool import Changed, Denied, Reply, Unreached
from stockade.monitor.audit import system_log
from stockade.monitor.audit.log_file import log_file
from stockade.monitor.audit.log_retention import Full
from stockade_policy.decision import Decision, confirm, deny
from stockade_policy.loading.load import local_user
from stockade_policy.policy import Policy

FORMAT = 1
MAX_TEXT = 200
MAX_ITEMS = 20
MAX_REASON = 1000
MAX_RULE = 5000
MAX_DEPTH = 4


class Line(msgspec.Struct):
    """The fields of a written line that the log's readers use."""

    time: Annotated[datetime, msgspec.Meta(tz=True)]
    user: str
    event: str
    trace_id: str
    tool: str
    outcome: str
    arguments: dict[str, Any] | None
    decision: str | None
    rule: str | None
    ms: dict[str, float]
    reason: str = ""
    worker_rule: str | None = None
    host: str = ""
    pid: int = 0
    policy: str = ""
    policy_file: str | msgspec.UnsetType | None = msgspec.UNSET  # older servers did not write it
    project: str | None = None
    request_id: str | int | None = None
    exit_code: int | None = None
    change: str = ""
    paths: list[str] = []
    path_count: int = 0
    commits: list[str] = []
    rows: dict[str, dict[str, int]] = {}
    network_rule: str = ""
    endpoints: list[str] = []

    def __post_init__(self) -> None:
        # Readers treat a worker's refusal like the monitor's own.
        if self.worker_rule is not None:
            self.rule = self.worker_rule
            if self.outcome in ("refused", "partial"):
                self.decision = "deny"


class Record(msgspec.Struct):
    """What is known of one call so far."""

    tool: str
    request_id: str | int | None
    trace_id: str
    arguments: dict[str, Any]
    parent_span: str = ""  # the parent's id and flags, as in `traceparent`
    inner: bool = False  # made by a script
    client: str = ""
    connection: str = ""
    content: frozenset[str] | None = None  # the arguments that must not be logged; None until the call is valid
    whole: tuple[str, ...] = ()  # the arguments that are not shortened
    third_party: bool = False  # if so, secrets among its arguments can be recognised only by their names
    key: str = ""  # the idempotency key
    repeated: bool = False  # whether the key had been used, so that the call was not run again
    decision: Decision | None = None  # the monitor's own
    worker_question: str = ""  # the rule under which a worker had the person asked
    worker_refusal: Decision | None = None
    approved: list[Decision] = []  # the questions that `stockade approve` has answered
    changed: Changed | None = None
    exit_code: int | None = None
    unreached: Unreached | None = None
    outcome: str = "cancelled"
    stages: dict[str, float] = {}
    _clock: float = msgspec.field(default_factory=time.perf_counter)

    def lap(self, stage: str) -> None:
        """Record the milliseconds since the previous stage ended."""
        now = time.perf_counter()
        self.stages[stage] = int((now - self._clock) * 1e6) / 1000
        self._clock = now

    def note_question_of_worker(self, question: Decision) -> None:
        """Note that a worker had the person asked.

        The line keeps the monitor's own rule, with the worker's beside it.
        """
        assert self.decision
        self.decision = confirm(self.decision.rule)
        self.worker_question = question.rule

    def note_reply(self, reply: Reply) -> None:
        self.worker_refusal = reply.denial
        self.changed = reply.changed
        self.exit_code = reply.exit_code
        self.unreached = reply.unreached
        if reply.denial:
            self.outcome = "refused" if reply.failed else "partial"
        elif self.repeated:
            self.outcome = "repeated"
        elif reply.timed_out:
            self.outcome = "timeout"
        else:
            self.outcome = "error" if reply.failed else "ok"

    def failed(self) -> None:
        if self.content is None:
            self.outcome = "invalid"
        elif self.outcome != "timeout":
            self.outcome = "error"


def shorten(value: Any, content: frozenset[str] = frozenset(), key: str = "", depth: int = 0) -> Any:
    """Return a bounded copy of a value for the log. A text under a key in `content` is replaced by its length."""
    if depth > MAX_DEPTH:
        return "<nested>"
    if isinstance(value, str):
        if key in content:
            return f"<{len(value)} characters>"
        text = without_passwords(value[: 4 * MAX_TEXT]) if "://" in value or "=" in value else value
        return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}...<{len(value)} characters>"
    if isinstance(value, dict):
        items = islice(value.items(), MAX_ITEMS)
        return {name[:MAX_TEXT]: shorten(item, content, name, depth + 1) for name, item in items}
    if isinstance(value, list):
        more = [f"<{len(value) - MAX_ITEMS} more>"] if len(value) > MAX_ITEMS else []
        return [shorten(item, content, key, depth + 1) for item in value[:MAX_ITEMS]] + more
    return value


def _ascii_json(line: object) -> bytes:
    """Encode the line as ASCII JSON. Every control character is escaped, so that the log is safe to print."""
    data = msgspec.json.encode(line)
    return data if data.isascii() else json.dumps(json.loads(data), separators=(",", ":")).encode()


def _to_system_log(step: Callable[[], None]) -> None:
    try:
        step()
    except OSError as error:
        reason = f"the system log at {system_log.SOCKET} cannot be written: {error.strerror or 'it does not answer'}"
        raise Denied(deny("audit.syslog", reason, "The user can start the system's log daemon.")) from None


class AuditLog:
    def __init__(self, policy: Policy) -> None:
        self._path = policy.audit_path
        self._settings = policy.document.audit
        self._file = log_file(self._path)
        self.user = policy.user or local_user()
        self._common_fields = {
            "host": socket.gethostname(),
            "user": self.user,
            "pid": os.getpid(),
            "policy": policy.digest,
            "policy_file": policy.source and encodable(policy.source),
            "project": next(map(encodable, policy.files.roots), None),
        }
        if policy.ceiling:
            self._common_fields["ceiling"] = policy.ceiling.digest

    def ensure_open(self) -> None:
        """Raises `Denied` if there is no log to write to."""
        try:
            self._file.ensure_room(self._settings)
        except OSError as error:
            raise self._refusal(error) from None
        if self._settings.syslog:
            _to_system_log(system_log.connect)

    def write(self, event: str, record: Record, outcome: str) -> None:
        line = {
            "version": FORMAT,
            "time": datetime.now(UTC),
            **self._common_fields,
            "client": record.client,
            "connection": record.connection,
            "event": event,
            "request_id": shorten(record.request_id),
            "trace_id": record.trace_id,
            "tool": shorten(record.tool),
            "arguments": self._arguments(record),
            "decision": record.decision and record.decision.effect,
            "rule": record.decision and record.decision.rule[:MAX_RULE],
            "outcome": outcome,
            "ms": record.stages,
        }
        if record.inner:
            line["inner"] = True
        if event == "call":
            line |= self._effects(record)
        refusal = record.decision if record.decision and record.decision.denied else record.worker_refusal
        if record.worker_refusal:
            line["worker_rule"] = record.worker_refusal.rule[:MAX_RULE]
        elif record.worker_question:
            line["worker_rule"] = record.worker_question[:MAX_RULE]
        if refusal and self._settings.arguments != "none":
            line["reason"] = without_passwords(refusal.reason[:MAX_REASON])
        has_run = event == "call" and not record.stages.keys().isdisjoint(("run", "job"))
        try:
            written = self._file.append(_ascii_json(line), self._settings, even_if_full=has_run)
        except OSError as error:
            raise self._refusal(error) from None
        if self._settings.syslog:
            _to_system_log(partial(system_log.send, written))

    def _effects(self, record: Record) -> dict[str, Any]:
        effects: dict[str, Any] = {}
        if record.exit_code is not None:
            effects["exit_code"] = record.exit_code
        if unreached := record.unreached:
            effects["network_rule"] = unreached.rule[:MAX_RULE]
            if self._settings.arguments != "none":
                effects["endpoints"] = shorten(list(unreached.endpoints))
        if changed := record.changed:
            if changed.change:
                effects["change"] = shorten(changed.change)
            if changed.commits:
                effects["commits"] = shorten(list(changed.commits))
            if changed.rows:
                effects["rows"] = changed.rows
            if changed.count:
                effects["path_count"] = changed.count
            if changed.paths and self._settings.arguments != "none":
                effects["paths"] = [path[:MAX_REASON] for path in changed.paths[:MAX_ITEMS]]
        return effects

    def _arguments(self, record: Record) -> object:
        if self._settings.arguments == "none":
            return None
        if record.content is not None:
            short = shorten(record.arguments, record.content)
            short |= {name: without_passwords(record.arguments[name]) for name in record.whole}
            return without_secrets(short) if record.third_party else short
        # The call is invalid, so any value could be file content under a misspelt name.
        return {name[:MAX_TEXT]: "<unchecked>" for name in list(record.arguments)[:MAX_ITEMS]}

    def _refusal(self, error: OSError) -> Denied:
        if isinstance(error, Full):
            reason = f"the audit log {self._path} is full: {error.strerror}"
            instead = "The user can see what filled it with `stockade audit --summary`, and raise audit.max_total."
            return Denied(deny("audit.max_total", reason, instead))
        reason = f"the audit log {self._path} cannot be written: {error.strerror}"
        return Denied(deny("audit", reason, "The user can mend that, or set audit.path in the policy."))
