"""A write that has passed the check, and the edits that make it return the rows that it changes."""

from typing import NamedTuple

from psycopg.pq.abc import PGresult

from stockade.postgres import syntax
from stockade.postgres.connection import SqlError
from stockade.postgres.history.records import MAX_BYTES, VERSION
from stockade.postgres.sql import Edit, Parsed, quoted
from stockade.postgres.worker.judged import JudgedStatement
from stockade.postgres.worker.queries import CAP_BEFORE, cap_after
from stockade.postgres.worker.refusals import refusal
from stockade.postgres.worker.rewriting import target, upsert
from stockade.postgres.worker.session import Session
from stockade.postgres.worker.writes import shapes
from stockade_policy import tables
from stockade_policy.model import Writes
from stockade_policy.tables import Change, Relation

_CHECK_OPTION = "44000"
_KINDS = {"InsertStmt": "inserted", "UpdateStmt": "updated", "DeleteStmt": "deleted"}
_KEY = "stockade key "
_WRAPPED = 'WITH "stockade rows" AS ('


class Sent(NamedTuple):
    sql: str
    prefix: str  # what is before the statement itself
    values: int = 0  # how many columns we have added to RETURNING for the row's values
    old_keys: int = 0  # how many columns follow those, for the row's old key; the size cap's column comes last

    def value_columns(self, result: PGresult) -> range:
        """Return the columns that hold the row's values, by position: the statement's own can have any label."""
        return range(result.nfields - 1 - self.old_keys - self.values, result.nfields - 1 - self.old_keys)

    def old_key_columns(self, result: PGresult) -> range:
        return range(result.nfields - 1 - self.old_keys, result.nfields - 1)

    def our_columns(self, result: PGresult) -> list[int]:
        """Return all the columns that Stockade added, including those that a star has taken from its join."""
        first = self.value_columns(result).start
        joined = [f"{_KEY}{n}".encode() for n in range(self.old_keys)]
        return [n for n in range(result.nfields) if n >= first or result.fname(n) in joined]


class Write(JudgedStatement):
    def __init__(self, session: Session, parsed: Parsed, rules: Writes) -> None:
        verb = parsed.kind.removesuffix("Stmt").upper()
        if parsed.kind not in syntax.WRITES:
            instead = "Use INSERT with ON CONFLICT." if verb == "MERGE" else "To read, use query."
            raise refusal(session, "writes", f"{verb} is not an INSERT, UPDATE or DELETE", instead)
        statement = syntax.survey(parsed)
        if verb != "INSERT" and "whereClause" not in statement.body:
            raise refusal(session, "writes", f"the {verb} has no WHERE clause", "Say which rows.")
        super().__init__(session, statement)
        table = session.tables([statement.target]).get(statement.target)
        if not table or not tables.writable(session.setup.database, table.relation):
            reason = f"{table or statement.target[1]} may not be changed"
            raise refusal(session, "writes.tables", reason, f"These may: {', '.join(rules.tables) or 'none'}.")
        self._rules = rules
        self.target = table
        self.shape = shapes.of(session, table.relation)
        self.kind = "updated" if upsert.updates(statement) else _KINDS.get(parsed.kind, "")
        self.returns = "returningList" in parsed.body
        self.assigned = frozenset(assignment["name"] for assignment in target.assignments(statement))
        self._refuse_hidden_checks(table.relation, self.assigned)
        self._refuse_hidden_cascades()

    def _refuse_hidden_checks(self, table: Relation, columns: frozenset[str]) -> None:
        """Refuse to set a column that is checked against a hidden one.

        Success or failure would leak the hidden value.
        """
        catalog = self._session.login.catalog
        checked = catalog.side_channels.checked_with_hidden.get(table.oid, ()) if catalog else ()
        if refused := columns.intersection(checked):
            column = min(refused)
            reason = f"a CHECK constraint, an index or the row filter compares {table}.{column} with a hidden column"
            raise refusal(self._session, "hide_columns", reason, "The user can make this change.")

    def _refuse_hidden_cascades(self) -> None:
        """Refuse a write that could cascade into hidden data, whichever rows it would reach.

        Judging by the rows that it really reaches would reveal whether a hidden row exists.
        """
        session = self._session
        catalog = session.login.catalog
        if not catalog or not session.has_rules or self.kind == "inserted":
            return
        start = Change(self.target.oid, None if self.kind == "deleted" else self.assigned)
        for change in tables.cascades(catalog.relations.values(), catalog.sources, session.login.foreign_keys, start):
            table = catalog.relations[change.table]
            is_allowed = tables.may_be_affected(session.setup.database, table)
            access = (catalog.hiding if is_allowed else catalog.access)[table.oid]
            if access.keeps_back(change.columns or ()):
                reason = f"a foreign key would carry this change into what is hidden of {table}"
                raise refusal(session, access.rule, reason, "The user can make this change.")
            self._refuse_hidden_checks(table, change.columns or frozenset())

    def sent(self, *, may_capture: bool) -> Sent:
        layout = self.shape.layout
        if not may_capture or self.shape.has_rules or not self.shape.is_readable:
            return Sent(self._wrapped(self.text, 0), _WRAPPED) if self.returns else Sent(self.text, "")
        source = next(source for source in self.statement.sources if source.is_target)
        added = [f"{quoted(source.alias)}.{quoted(name)}" for name in layout.columns]
        if VERSION in layout.columns and self.target.relation.kind == "p":  # a partitioned table cannot return `xmin`
            added[-1] = "pg_catalog.txid_current() % 4294967296"
        may_move = self.assigned.union(self.shape.generated).intersection(layout.key)
        old_key = layout.key if self.statement.kind == "UpdateStmt" and may_move else ()
        added += [f'"stockade old"."{_KEY}{n}"' for n in range(len(old_key))]
        text = self.text_from(0, *self._joining_old_key(source)) if old_key else self.text
        text += f"\n{',' if self.returns else 'RETURNING'} {', '.join(added)}"
        return Sent(self._wrapped(text, MAX_BYTES), _WRAPPED, len(layout.columns), len(old_key))

    @property
    def keeps_keys(self) -> bool:
        """Whether each updated row can be found by its old key. An upsert does not return that."""
        infer = self.statement.body.get("onConflictClause", {}).get("infer", {})
        by = {each["IndexElem"].get("name") for each in infer.get("indexElems", ())}
        key = self.shape.layout.key
        if self.statement.kind == "UpdateStmt" or self.assigned.union(self.shape.generated).isdisjoint(key):
            return True
        sets = ((each["name"], each["val"]) for each in target.assignments(self.statement) if each["name"] in key)
        copies = (
            syntax.words_of(value.get("ColumnRef", {}).get("fields", [])) == ("excluded", name) for name, value in sets
        )
        return by == set(key) and all(copies)

    def _wrapped(self, text: str, more_bytes: int) -> str:
        cap = cap_after(self._rules.max_affected_rows, 0, more_bytes)
        return f'{_WRAPPED}{text}\n) {CAP_BEFORE}TABLE "stockade rows"{cap}'

    def _joining_old_key(self, source: syntax.Source) -> list[Edit]:
        """Return the edits that join the table with itself to carry the old key along, since RETURNING has only the
        new.
        """
        key = list(enumerate(self.shape.layout.key))
        old = ", ".join(f'{quoted(name)} AS "{_KEY}{n}"' for n, name in key)
        alias = quoted(source.alias)
        same = "".join(f'"stockade old"."{_KEY}{n}" {self.shape.equals[c]} {alias}.{quoted(c)} AND ' for n, c in key)
        join = f"{',' if 'fromClause' in self.statement.body else 'FROM'} (SELECT {old} FROM {self.shape.source})"
        tokens = self.rewriting.tokens
        where = tokens.find("where", tokens.at(source.node["location"]))
        end = tokens[tokens.find("returning", where)].start
        opening = f' {join} "stockade old" WHERE {same} ('
        return [Edit(tokens[where].start, tokens[where].end, opening), Edit(end, end, "\n) ")]

    def explain(self, error: SqlError, prefix: str) -> Exception:
        session = self._session
        if upsert.tripped(error):
            reason = f"the row of {self.target} with that key is filtered out, or was changed just now"
            return refusal(session, "row_filters", reason, "Use another key. If query shows the row, try again.")
        if error.state == _CHECK_OPTION and self.target.access.row_filter:
            error.hint = f"The row would be outside the filter ({session.rule}.row_filters)."
        if error.detail and self._may_quote_hidden(error):
            error.detail = "Left out, since it could quote what the table rules hide."
        if error.state.startswith("22") and self.target.access.hidden and not error.position and not error.context:
            # A generated column or an index may have failed on a hidden value.
            error.message = error.message.partition('"')[0] or "a value is not valid"
        readers = session.login.catalog.derived.readers if session.login.catalog else ()
        if any(name in error.context for name in readers):
            error.message = "a trigger has failed. Its words are left out, since it reads what the table rules hide."
            error.detail = error.hint = ""
        return super().explain(error, prefix)

    def _may_quote_hidden(self, error: SqlError) -> bool:
        """Return whether the error's detail may quote hidden data, of the target or a table that a cascade reached."""
        if not self._session.has_rules or error.position:  # with a position, it is about the statement's text
            return False
        elsewhere = error.table not in (("", ""), (self.target.schema, self.target.name))
        return self.target.access.narrowed or elsewhere
