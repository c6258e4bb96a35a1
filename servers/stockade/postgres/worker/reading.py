"""A statement that reads, with the steps that must run around it."""

import re
from collections.abc import Sequence

from stockade.calls.tool import Failure
from stockade.postgres import syntax
from stockade.postgres.connection import Step, set_local
from stockade.postgres.sql import Edit, Node, literal, quoted
from stockade.postgres.worker import paging
from stockade.postgres.worker.judged import JudgedStatement
from stockade.postgres.worker.session import Session

MAX_PARAMETERS = 10_000
_PLAN = '"stockade plan"'
_ASKS_THE_CATALOGUE = re.compile(r"pg_|regclass|current_schema|hypopg|pgstat", re.IGNORECASE)
_WITHOUT_FIGURES = ("format", "verbose", "settings", "generic_plan")  # options of EXPLAIN
_STARTS = ("select", "with", "values", "table", "insert", "update", "delete", "(")


class Reading(JudgedStatement):
    def __init__(self, session: Session, sql: str) -> None:
        statement = syntax.read(sql)
        super().__init__(session, statement)
        self.is_select = statement.kind == "SelectStmt"
        self.tie_breaker = paging.tie_breaker(statement, self.tables, self.reach)  # for `query` alone
        # A name in a string, as in `pg_relation_size('orders')`, should mean the table. But SQL that we cannot edit,
        # in a function's body, finds the stand-ins only by the search path.
        asks_catalogue = bool(session.login.views and _ASKS_THE_CATALOGUE.search(statement.text))
        self._plain_path = asks_catalogue and not self.reach.runs_unseen_sql and not self.reach.trusts
        self.generic_plan = ""  # the statement that follows ours, and gives the rows
        self.runs = statement.kind != "VariableShowStmt"
        self.start = 0  # of the statement that runs, in bytes
        if statement.options is not None:
            self._explain(statement.options)
        self.paged_text = self.text_from(0, self.tie_breaker) if self.tie_breaker else self.text

    def _explain(self, options: list[Node]) -> None:
        may_be_filtered = self.reach.trusts and bool(self._session.setup.database.row_filters)
        catalog = self._session.login.catalog
        by_hidden = catalog.side_channels.indexed_by_hidden if catalog else ()
        if may_be_filtered or any(table.access.row_filter or table.oid in by_hidden for table in self.reached):
            options = [option for option in options if option["defname"] in _WITHOUT_FIGURES]
            options.append({"defname": "costs", "arg": {"String": {"sval": "off"}}})
            self.notices.append("The plan has no figures, and was not run, since they would depend on hidden data.")
        self.runs = syntax.is_on(options, "analyze") or syntax.is_on(options, "analyse")
        tokens = self.rewriting.tokens
        first = tokens.at(self.statement.options[-1]["location"]) if self.statement.options else 1
        if tokens[first].depth:  # the options are in brackets
            first = tokens.closing(1)
        self.start = next(token.start for token in tokens[first:] if token.text in _STARTS)
        if syntax.is_on(options, "generic_plan") and not self.runs:
            self.generic_plan = _generic_plan(options, self.statement.parameters)
            self.edits.append(Edit(0, self.start, f"PREPARE {_PLAN} AS "))
        elif options is not self.statement.options:
            self.edits.append(Edit(0, self.start, f"EXPLAIN {_listed(options)} "))

    def with_search_path(self, steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
        """Return `steps` preceded by any change of the search path that they need, and the steps that undo it."""
        if not self._plain_path:
            return list(steps), []
        login = self._session.login
        return [set_local("search_path", login.plain_path), *steps], [set_local("search_path", login.search_path)]


def _listed(options: list[Node]) -> str:
    values = {quoted(each["defname"]): syntax.option_value(each) for each in options}
    listed = ", ".join(f"{name} {value if value in ('0', '1') else literal(value)}" for name, value in values.items())
    return f"({listed})" if listed else ""


def _generic_plan(options: list[Node], parameters: int) -> str:
    """Return an EXPLAIN of the prepared statement's generic plan.

    GENERIC_PLAN itself cannot be sent, since the extended protocol would want values for the parameters.
    """
    if parameters > MAX_PARAMETERS:
        raise Failure(f"A statement may have {MAX_PARAMETERS} parameters.")
    others = [option for option in options if option["defname"] != "generic_plan"]
    arguments = f"({', '.join(['NULL'] * parameters)})" if parameters else ""
    return f"EXPLAIN {_listed(others)} EXECUTE {_PLAN} {arguments}"
