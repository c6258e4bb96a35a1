"""A statement that has passed the check, as it is sent to the database."""

import re
from dataclasses import dataclass

from stockade.calls.tool import Failure
from stockade.postgres.connection import SqlError
from stockade.postgres.sql import at_position, quoted
from stockade.postgres.worker import judge
from stockade.postgres.worker.session import Session
from stockade.postgres.worker.syntax import Statement

_SCHEMA = re.compile(rb'"(?:[^"]|"")+"|[\w$\x80-\xff]+(?![\w$&])')
_UNDEFINED_COLUMN = "42703"
_GROUPING_ERROR = "42803"
_TIMEOUTS = ("57014", "55P03")


@dataclass(frozen=True)
class Edit:
    """Text in place of a range of a statement. The range is in bytes, as the parser counts."""

    start: int
    end: int
    text: str


class Judged:
    def __init__(self, session: Session, statement: Statement) -> None:
        self._session = session
        self._statement = statement
        self._reading = session.readings
        self.tables = judge.judge(session, statement)
        self.edits: list[Edit] = []
        # The search path leads a bare name to its stand-in. `schema.table` has to be pointed there.
        data = statement.text.encode()
        for start, name in statement.qualified:
            table = self.tables.get(name)
            schema = _SCHEMA.match(data, start)
            if table and table.view and schema:
                self.edits.append(Edit(start, schema.end(), quoted(table.view)))

    @property
    def outdated(self) -> bool:
        return self._reading != self._session.readings

    @property
    def text(self) -> str:
        data = self._statement.text.encode()
        for edit in reversed(self._edits_in_order()):
            data = data[: edit.start] + edit.text.encode() + data[edit.end :]
        return data.decode()

    def _edits_in_order(self) -> list[Edit]:
        return sorted(self.edits, key=lambda edit: (edit.start, edit.end))

    def _original_position(self, position: int) -> int:
        data = self._statement.text.encode()
        for edit in self._edits_in_order():
            if position > len(data[: edit.start].decode()) + 1:
                position -= len(edit.text) - len(data[edit.start : edit.end].decode())
        return position

    def explain(self, error: SqlError, prefix: str) -> Exception:
        """The error in terms of the statement as it was written. `prefix` is what was sent before `text`."""
        if error.state == _UNDEFINED_COLUMN:
            for table in self.tables.values():
                for column in table.access.hidden:
                    if re.search(rf'[".]{re.escape(column)}"? ', error.message):
                        return judge.hidden_column(self._session, table, column)
        message = str(error)
        position = self._original_position(error.position - len(prefix))
        if 0 < position <= len(self._statement.text):
            message += at_position(self._statement.text, position)
        if error.state == _GROUPING_ERROR and any(table.view for table in self.tables.values()):
            message += "\nThe table is offered as a view, which has no primary key: group by each selected column."
        if error.state in _TIMEOUTS:
            message += f"\nThe limit is {self._session.setup.database.timeout:g} s ({self._session.rule}.timeout)."
        return Failure(message)
