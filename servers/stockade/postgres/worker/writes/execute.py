"""The `execute` tool: run a write, judge it by what it did, and then commit it, show it or ask about it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec import Raw, msgpack
from msgspec import json as fast_json
from msgspec.structs import replace
from psycopg.pq.abc import PGresult

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.text import fit, lines_of, some_of
from stockade.calls.tool import Changed, Denied, Effect, Failure, Reply
from stockade.postgres import arguments as a
from stockade.postgres.connection import Lost, SqlError
from stockade.postgres.history import records
from stockade.postgres.history.records import MAX_BYTES, Record, Rows, Summary
from stockade.postgres.sql import parse
from stockade.postgres.worker import results
from stockade.postgres.worker.queries import Call
from stockade.postgres.worker.refusals import refusal
from stockade.postgres.worker.writes import counts, obstacles, question, shapes
from stockade.postgres.worker.writes.capture import Capture
from stockade.postgres.worker.writes.committing import commit
from stockade.postgres.worker.writes.statement import Sent, Write
from stockade_policy import tables
from stockade_policy.decision import confirm
from stockade_policy.tables import Relation

SHOWN_ROWS = 10  # of a dry run

_NO_RIGHT = "42501"


@dataclass
class _Trial:
    """A write that has run, and is not committed yet."""

    record: Record
    result: PGresult
    now: str


class _Execution:
    def __init__(self, call: Call, arguments: a.Execute) -> None:
        assert call.session.setup.database.writes
        self._call = call
        self._session = call.session
        self._arguments = arguments
        self._rules = call.session.setup.database.writes
        self._parsed = parse(arguments.sql)
        self.write = call.session.attempt(self._judged)
        self._sent = Sent("", "")
        self._may_capture = True
        self._has_room = True  # whether the history has room for the rows of the last trial

    def _judged(self) -> Write:
        return Write(self._session, self._parsed, self._rules)

    def run(self) -> Reply:
        try:
            try:
                return self._session.attempt(self._attempt)
            except SqlError as error:
                # Row-level security may let a login add a row that it cannot read back.
                if error.state != _NO_RIGHT or not self.write.target.relation.secured_for_login:
                    raise
                self._may_capture = False
                return self._session.attempt(self._attempt)
        except SqlError as error:
            raise self.write.explain(error, self._sent.prefix) from None

    def _attempt(self) -> Reply:
        if self.write.outdated:
            self.write = self._judged()
        approval = self._call.job.approval
        name = self._session.setup.name
        with self._trial() as trial:
            record = trial.record
            if self._arguments.dry_run:
                return self._preview(trial)
            rule = approval.wanted
            if record.summary.irreversible and self._rules.irreversible == "confirm":
                rule = rule or f"{self._session.rule}.writes.irreversible"
            answered = approval.questions
            if not rule or question.text(name, record, question.varying_in(answered)) in answered:
                reply = self._reply(trial)
                kept = record if self._has_room else Record(record.summary, replace(record.rows, rows=[]))
                commit(self._session, [kept] if record.summary.counts or record.summary.irreversible else [])
                return reply
        varies = []
        if any(row.after for row in record.rows.rows):
            with self._trial() as second:
                varies = question.varying(record, second.record, second.now)
        raise Denied(confirm(rule, question.text(name, record, varies)))

    @contextmanager
    def _trial(self) -> Iterator[_Trial]:
        """Run the write and check its effect, in a transaction that is rolled back unless the caller commits.

        Once the statement is sent, a lost connection ends the call. It is not raised as `Lost`, which would be retried.
        """
        session = self._session
        sent = self._sent = self.write.sent(may_capture=self._may_capture)
        values = self._call.bound(sent.sql)
        with session.writing([counts.BEFORE]) as opened:
            if self.write.order_guard:
                self.write.order_guard.prepare(sent.sql, values)
            try:
                result, *_, after = session.write([(sent.sql, values), *counts.AFTER])
                effect = counts.between(session, opened[-1], after)
                totals = counts.by_root_table(session, effect)
                self._require_within_rules(effect, totals, result)
                yield _Trial(self._record(effect, totals, result), result, effect.now)
            except Lost as lost:
                session.forget()
                raise Failure(f"A connection was lost, or could not be made: {lost}. Nothing was changed.") from None

    def _own_count(self, result: PGresult) -> int:
        return result.ntuples if self._sent.prefix else result.command_tuples or 0

    def _require_within_rules(
        self, effect: counts.Effect, totals: dict[Relation, Counter[str]], result: PGresult
    ) -> None:
        session = self._session
        what = some_of(records.count_lines(counts.named(totals))) or "no row of this database"
        altered = [table for table, n in effect.by_table.items() if n["updated"] or n["deleted"]] + effect.uncounted
        for table in altered:
            if not any(tables.may_be_affected(session.setup.database, each) for each in counts.lineage(session, table)):
                table = counts.root_table(session, table)
                reason = f"the statement also changed {table}, so it was rolled back ({what})"
                instead = f"If that is wanted, the user can add {table} to `writes.side_effects`."
                raise refusal(session, "writes.side_effects", reason, instead)
        most = self._rules.max_affected_rows
        if max(self._own_count(result), sum(each.total() for each in totals.values())) > most:
            reason = f"the statement changed more than {most} rows, so it was rolled back ({what})"
            raise refusal(session, "writes.max_affected_rows", reason, "Change fewer at a time.")

    def _record(self, effect: counts.Effect, totals: dict[Relation, Counter[str]], result: PGresult) -> Record:
        session = self._session
        sent = self._sent
        capture = Capture(session, totals)
        capture.rows.time_zone, capture.rows.transaction = effect.time_zone, effect.transaction
        capture.rows.database = session.login.database
        too_large = "its rows are too large to keep"
        if not sent.values:
            has_effect = totals or effect.uncounted or self._own_count(result)
            obstacle = f"{self.write.target} has a rule, or the writer cannot read it" if has_effect else ""
        elif result.ntuples and result.get_value(result.ntuples - 1, result.nfields - 1) is None:
            obstacle = too_large
        else:
            returned = shapes.images(session, result, sent.value_columns(result))
            old_keys = shapes.images(session, result, sent.old_key_columns(result)) if sent.old_keys else []
            capture.start(self.write.shape, self.write.kind, returned, old_keys, keeps_keys=self.write.keeps_keys)
            obstacle = obstacles.first(session, effect, capture, self.write.assigned)
        summary = Summary(self._arguments.sql, [text for text, _ in self._call.job.values], counts.named(totals))
        summary.staying = [f"the sequence {name}" for name in effect.sequences]
        if obstacle:
            has_new_rows = bool(capture.rows.rows) or self.write.kind == "deleted"
            summary.is_all_seen = capture.add_old_rows(effect.transaction) and has_new_rows and not effect.uncounted
        else:
            summary.staying += [
                f"{n} inserted by a trigger in {table}" for table, n in capture.by_triggers().items() if n
            ]
        weight = len(msgpack.encode(capture.rows))
        self._has_room = weight <= min(MAX_BYTES, self._call.job.room)
        if totals and not self._has_room and not obstacle:
            obstacle = (
                too_large
                if weight > MAX_BYTES
                else "the history is full (history.max_bytes), until the user runs `stockade forget`"
            )
        summary.irreversible = obstacle
        return Record(summary, capture.rows)

    def _reply(self, trial: _Trial, extra: dict[str, Any] | None = None, notice: str = "") -> Reply:
        summary = trial.record.summary
        count = self._own_count(trial.result)
        text = fast_json.encode({"rows_affected": count, "tables": summary.counts, **(extra or {})}).decode()
        is_cut = False
        if self.write.returns:
            ours = self._sent.our_columns(trial.result)
            rows, shown = results.as_json(self._session, trial.result, range(count), ours, spare=len(text) + 10)
            text = f'{text[:-1]},"rows":{rows}}}'
            is_cut = shown < count
            if is_cut:
                notice = lines_of(notice, f"Only {shown} of the returned rows fit here (limits.output_chars).")
        if summary.irreversible:
            notice = lines_of(notice, f"This write cannot be undone: {summary.irreversible}.")
        changed = None if self._arguments.dry_run else Changed(rows=summary.counts)
        notice = lines_of(notice, *self.write.notices)
        return Reply(text, notice, warning=self._session.login.warning, changed=changed, cut="part" if is_cut else "")

    def _preview(self, trial: _Trial) -> Reply:
        rows = trial.record.rows
        lines = (fast_json.encode(self._shown(rows, row)).decode() for row in rows.rows[:SHOWN_ROWS])
        shown, _ = fit(lines, MAX_REPLY_CHARS.get() // 2)
        notice = "This was a dry run, and was rolled back."
        if len(shown) < len(rows.rows):
            notice += f" `changes` has the first {len(shown)} of {len(rows.rows)} rows."
        return self._reply(trial, {"dry_run": True, "changes": [Raw(line.encode()) for line in shown]}, notice)

    def _shown(self, rows: Rows, row: records.Row) -> dict[str, Any]:
        layout = rows.layouts[row.table]
        place = (layout.schema, layout.name)
        shape = shapes.of(self._session, self._session.objects.named_relations([place])[place][0])
        converters = dict(
            zip(shape.type_oids, results.converters(self._session, list(shape.type_oids.values())), strict=True)
        )
        shown: dict[str, Any] = {"table": str(layout)}
        for label, image in (("before", row.before), ("after", row.after)):
            values = layout.values(image).items() if image else ()
            shown[label] = {name: text and converters[name](text.encode()) for name, text in values} or None
        if (layout.lacks_before and not row.before) or layout.lacks_after:
            shown["after" if layout.lacks_after else "before"] = "unknown"
        return shown


def execute(call: Call, arguments: a.Execute) -> Effect:
    execution = _Execution(call, arguments)
    if not call.act:
        execution.write.rehearse()
    return execution.run
