"""A statement that has passed the check, as it is sent to the database."""

import re
from collections.abc import Iterator

from stockade.calls.text import some_of
from stockade.calls.tool import Denied, Failure
from stockade.postgres.connection import SqlError
from stockade.postgres.sql import Edit, at_position
from stockade.postgres.syntax import WRITES, Statement
from stockade.postgres.worker import judge, refusals
from stockade.postgres.worker.index_order import IndexOrderGuard
from stockade.postgres.worker.rewriting.sources import Rewriting
from stockade.postgres.worker.session import Session

_NO_RIGHT = "42501"
_UNDEFINED_COLUMN = "42703"
_GROUPING_ERROR = "42803"
_BAD_BYTES = "22021"
_NOT_OF_A_VIEW = re.compile(r"TABLESAMPLE|\b(ctid|tableoid|xmin|xmax)\b")
_IN_FUNCTIONS = (
    "A function must name the visible columns. It finds a filtered table only without its schema, "
    "and only if it sets no search_path."
)
_TIMEOUTS = ("57014", "55P03")


class JudgedStatement:
    def __init__(self, session: Session, statement: Statement) -> None:
        self._session = session
        self.statement = statement
        self._catalogue_version = session.catalogue_version
        self.tables, self.reach = judge.judge(session, statement)
        self.rewriting = Rewriting(session, statement, self.tables)
        self.edits = self.rewriting.edits
        self.reached = [*self.tables.values(), *(session.table(read.table) for read in self.reach.reads)]
        self.order_guard = self._order_guard()
        self.notices = list(filter(None, [refusals.missing_columns(session, self.rewriting.starred), *self._notices()]))

    def _order_guard(self) -> IndexOrderGuard | None:
        catalog = self._session.login.catalog
        by_table = catalog.side_channels.indexes_on_hidden if catalog else {}
        indexes = {index for table in self.reached for index in by_table.get(table.oid, ())}
        # The planner takes a stable function's value into account, so a fickle one could change the plan.
        is_unstable = self.reach.is_unstable
        in_functions = any(not read.is_in_plan and read.table.oid in by_table for read in self.reach.reads)
        if self.reach.runs_text and any(read.table.oid in by_table for read in self.reach.reads if not read.is_in_plan):
            reason = "SQL in a string reads a table with an index on a hidden column, and its plan cannot be seen"
            raise refusals.refusal(self._session, "hide_columns", reason, "Send that SQL as a statement of its own.")
        return (
            IndexOrderGuard(self._session, indexes, has_unseen_plans=is_unstable or in_functions) if indexes else None
        )

    def _notices(self) -> Iterator[str]:
        for name, mask in self.rewriting.masks.items():
            if mask.is_noted:
                yield f"{name} is given as null where it could show {mask.what}.{mask.advice}"
        behind_views = (read.table for read in self.reach.reads if read.table.secured and read.rights == "owner")
        secured = {str(table) for table in self.reached if table.relation.secured_for_login}
        if secured := secured.union(map(str, behind_views)):
            yield f"Row-level security applies to {some_of(sorted(secured))}, so some rows may not show."

    @property
    def outdated(self) -> bool:
        return self._catalogue_version != self._session.catalogue_version

    @property
    def text(self) -> str:
        return self.text_from(0)

    def text_from(self, start: int, *more: Edit) -> str:
        data = self.statement.text.encode()
        parts = []
        for edit in self._edits_in_order(*more):
            if edit.start >= start:
                parts += [data[start : edit.start].decode(), edit.text]
                start = edit.end
        return "".join([*parts, data[start:].decode()])

    def _edits_in_order(self, *more: Edit) -> list[Edit]:
        return sorted(dict.fromkeys([*self.edits, *more]), key=lambda edit: (edit.start, edit.end))

    def _original_position(self, position: int) -> int:
        data = self.statement.text.encode()
        for edit in self._edits_in_order():
            if position > len(data[: edit.start].decode()) + 1:
                position -= len(edit.text) - len(data[edit.start : edit.end].decode())
        return position

    def rehearse(self) -> None:
        """Refuse the use of a hidden column without running anything, by having the database describe the statement."""
        try:
            if self.rewriting.substituted:
                self._session.describe(self.text)
        except SqlError as error:
            if isinstance(refusal := self.explain(error, ""), Denied):
                raise refusal from None

    def _names_ruled_table(self, error: SqlError) -> bool:
        catalog = self._session.login.catalog
        if not catalog or any(error.message.endswith(f" {table.name}") for table in self.tables.values()):
            return False
        ruled = (catalog.relations[oid].name for oid, access in catalog.access.items() if access.rule)
        return any(error.message.endswith(f" {name}") for name in ruled)

    def explain(self, error: SqlError, prefix: str) -> Exception:
        """Return the error in terms of the statement as it was written. `prefix` is what was sent before `text`."""
        if error.state == _UNDEFINED_COLUMN:
            for table in self.tables.values():
                for column in sorted(table.lacks):
                    if re.search(rf'[".]{re.escape(column)}"? ', error.message):
                        return refusals.hidden_column(self._session, table, column)
        message = str(error)
        position = self._original_position(error.position - len(prefix))
        if 0 < position <= len(self.statement.text):
            message += at_position(self.statement.text, position)
        if error.state == _GROUPING_ERROR and self.rewriting.substituted:
            message += "\nThe table rules hide the table's key here. Group by that column too, or leave it out."
        if self.rewriting.substituted and _NOT_OF_A_VIEW.search(error.message):
            message += "\nThe table rules leave the table no system columns here, and with a row filter no TABLESAMPLE."
        if error.state == _BAD_BYTES and not self._session.connection.is_utf8:
            message += "\nThe user can name the data's encoding in the URL, such as client_encoding=LATIN1."
        has_user_tables = any(not table.relation.is_system for table in self.tables.values())
        missing = refusals.missing_columns(self._session, self.tables.values())
        if error.state in (_UNDEFINED_COLUMN, _NO_RIGHT) and missing:
            message += f"\n{missing}"
        elif error.state == _NO_RIGHT and self.statement.kind in WRITES and self.statement.options is not None:
            message += "\nEven a plan needs the right to write. EXPLAIN a SELECT with the same WHERE."
        elif error.state == _NO_RIGHT and "hypopg_list_indexes" in error.message:
            message += "\nSELECT * FROM hypopg() lists them too."
        elif error.state == _NO_RIGHT and "for schema" in error.message:
            message += "\nIf the login should use that schema's functions and types, the user can GRANT USAGE on it."
        elif error.state == _NO_RIGHT and error.context and self._session.has_rules:
            message += f"\n{_IN_FUNCTIONS}"
        elif error.state == _NO_RIGHT and self._names_ruled_table(error):
            message += (
                "\nThe table rules keep it back, and a row-level security policy or a view reads it as this login."
            )
        elif error.state == _NO_RIGHT and self._session.login.is_ours and has_user_tables:
            command = self._session.login.repair_command
            message += f"\nIf a table is newer than the login, the user can grant it with {command}."
        if error.state in _TIMEOUTS:
            message += f"\nThe limit is {self._session.setup.database.timeout:g} s ({self._session.rule}.timeout)."
        return Failure(message)
