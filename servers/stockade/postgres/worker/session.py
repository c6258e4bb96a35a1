"""A worker's connection, its transactions, and what it remembers of the catalogue."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from msgspec import Struct
from psycopg.pq.abc import PGresult

from stockade.calls.tool import Denied, Failure
from stockade.postgres.arguments import Setup
from stockade.postgres.connection import Connection, Lost, SqlError, Step, as_json, own, texts
from stockade.postgres.reach import builtin
from stockade.postgres.reach.objects import Objects
from stockade.postgres.reach.walk import Walk
from stockade.postgres.syntax import Name
from stockade.postgres.worker import login
from stockade.postgres.worker.catalogue_watch import PROBE, CatalogueWatch, Stale, tripped
from stockade_policy import table_rules, tables
from stockade_policy.tables import Relation, TableAccess

FRESH_SECONDS = 10.0  # for what the watch does not cover, such as the warning about a login that can write
MAX_REMEMBERED = 10_000
MAX_TRIES = 5
T = TypeVar("T")
Query = tuple[str, *tuple[object, ...]]  # SQL, and the values of its parameters

ROLLBACK: Step = ("ROLLBACK AND CHAIN", ())  # the connection cleans up in the chained transaction
# At a stricter level, the check that follows a statement would not see what was committed since the start.
BEGIN_READ = "BEGIN ISOLATION LEVEL READ COMMITTED, READ ONLY"
END_READ = ROLLBACK
_BEGIN_LOOK_UP = own((BEGIN_READ, ()))
_END_LOOK_UP = own(("ROLLBACK", ()))
# The server must read a statement as our parser did, and write values as we expect them.
_FIXED = {
    "standard_conforming_strings": "on", "DateStyle": "ISO", "IntervalStyle": "postgres",
    "bytea_output": "hex", "extra_float_digits": "3",
}  # fmt: skip
_IS_TYPE = "SELECT FROM pg_type WHERE typname = $1::name"
_HAS_CHILDREN = "SELECT FROM pg_inherits WHERE inhparent = $1 LIMIT 1"


class Table(Struct, frozen=True):
    """A relation under the name that the policy knows, with what is offered of it."""

    relation: Relation
    access: TableAccess = TableAccess()
    view: str = ""  # the schema of its stand-in, if the login must use that
    lacks: frozenset[str] = frozenset()  # the columns that are hidden, or newer than the login's grants
    masks: tuple[builtin.Mask, ...] = ()
    is_granted: bool = True  # whether the login may read all that is offered of it

    @property
    def oid(self) -> int:
        return self.relation.oid

    @property
    def schema(self) -> str:
        return self.relation.schema

    @property
    def name(self) -> str:
        return self.relation.name

    @property
    def columns(self) -> tuple[str, ...]:
        return self.relation.columns

    @property
    def offered(self) -> list[str]:
        return [column for column in self.columns if column not in self.lacks]

    @property
    def key(self) -> tuple[str, ...]:
        """The primary key, if all its columns are offered."""
        return self.relation.key if self.lacks.isdisjoint(self.relation.key) else ()

    def __str__(self) -> str:
        return str(self.relation)


class Session:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.rule = f"postgres.databases.{setup.name}"
        self.has_rules = table_rules.has_rules(setup.database)
        self.best_effort = self.has_rules and setup.database.enforce == "statement"
        self.login = login.Login()
        self.objects = Objects(self.fetch)
        self.types: dict[int, Any] = {}  # converters, by the type's oid
        self.catalogue_version = 0  # how often the catalogue has been read; a verdict holds until the next time
        self._watch = CatalogueWatch(relations=self.has_rules, writer=bool(setup.reader))
        self._connection: Connection | None = None
        self._tables: dict[Relation, Table] = {}
        self._is_writing = False
        self._last_fetch_agreed = False  # whether nothing had been committed, up to the end of that fetch
        self._expires = 0.0
        self._observer: Connection | None = None
        self._settings = ""

    def _set_config(self, role: str) -> str:
        milliseconds = str(max(1, round(self.setup.database.timeout * 1000)))
        values = _FIXED | {"statement_timeout": milliseconds, "lock_timeout": milliseconds}
        values["client_encoding"] = self.connection.encoding
        if role:
            values["role"] = role
        return ", ".join(f"pg_catalog.set_config('{name}', '{value}', true)" for name, value in values.items())

    @property
    def connection(self) -> Connection:
        if not self._connection:
            connection = Connection(self.setup.parameters)
            connection.keep_own_statements()
            self._connection = connection
        return self._connection

    def forget(self) -> None:
        self._connection = None
        self._observer = None
        self.types = {}
        self.expire()

    def expire(self) -> None:
        self._expires = 0.0

    def _begin(self) -> list[Step]:
        return [_BEGIN_LOOK_UP, own((f"SELECT {self._settings}", ()))]

    def _look_up_on(self, connection: Connection, steps: Sequence[Step]) -> list[PGresult]:
        """Run steps that leave nothing to clean up, in a read-only transaction."""
        try:
            return connection.run([*self._begin(), *steps, _END_LOOK_UP])[2:-1]
        except SqlError:
            connection.run([_END_LOOK_UP])
            raise

    def fetch(self, sql: str, *values: object) -> list[Any]:
        """Run one of our own queries."""
        return self.fetch_each((sql, *values))[0]

    def fetch_each(self, *queries: Query) -> list[list[Any]]:
        """Run several of our own queries in one round trip."""
        connection = self.connection
        steps = [own(as_json(sql, texts(*values))) for sql, *values in queries]
        if self._is_writing:
            results = connection.run(steps)
        else:
            *results, probed = self._look_up_on(connection, [*steps, PROBE])
            self._last_fetch_agreed = self._watch.agrees(probed)
        return list(map(connection.decoded, results))

    def run_on_observer(self, step: Step) -> PGresult:
        """Run a step on a second connection, which still sees the rows as they were before the uncommitted write."""
        if self._observer:
            with suppress(Lost):  # it may have been closed for being idle
                return self._look_up_on(self._observer, [step])[0]
        self._observer = Connection(self.setup.parameters)
        return self._look_up_on(self._observer, [step])[0]

    def _fetch_on_observer(self, sql: str, *values: object) -> list[Any]:
        return self.connection.decoded(self.run_on_observer(as_json(sql, texts(*values))))

    def fetch_as(self, role: str, sql: str) -> list[Any]:
        return self.fetch_each(("SELECT pg_catalog.set_config('role', $1, true)", role), (sql,))[1]

    def describe(self, sql: str) -> PGresult:
        return self.connection.run_and_clean_up([*self._begin(), (sql, None)], [ROLLBACK])[-1]

    def read(self, steps: Sequence[Step], clean_up: Sequence[Step] = ()) -> list[PGresult]:
        """Run the steps in a read-only transaction.

        Raise `Stale` if the catalogue has changed since they were judged.
        """
        # A migration can commit after the guard, above all while a statement waits for its lock.
        probe = [PROBE] if self.has_rules else []
        results = self._guarded(BEGIN_READ, [*steps, *probe], [END_READ, *clean_up])
        if probe and not self._watch.agrees(results.pop()):
            self.confirm()
        return results

    @contextmanager
    def streaming(self, opening: Sequence[Step]) -> Iterator[list[PGresult]]:
        """Open a transaction for a result that is passed on as it comes.

        `opening` must lock the tables that are read.
        """
        *results, probed = self._guarded(BEGIN_READ, [*opening, PROBE])
        connection = self.connection
        try:
            if not self._watch.agrees(probed):
                self._watch.confirm(connection.fetch)
            yield results
            connection.run_and_clean_up([], [END_READ])
        except BaseException:
            connection.cancel()
            connection.close()
            self.forget()
            raise

    @contextmanager
    def writing(self, opening: Sequence[Step]) -> Iterator[list[PGresult]]:
        """Open a transaction that is rolled back unless `commit` is called. Raise `Stale` as `read` does."""
        results = self._guarded("BEGIN READ WRITE", opening)
        self._is_writing = True
        try:
            yield results
        finally:
            if self._is_writing:
                self._is_writing = False
                with suppress(Lost):
                    self._roll_back()

    def write(self, steps: Sequence[Step]) -> list[PGresult]:
        """Run the steps inside `writing`. Raise `Stale` if a migration was committed meanwhile."""
        *results, probed = self.connection.run([*steps, PROBE])
        if self.login.isolation in ("repeatable read", "serializable"):
            # This transaction cannot see later commits, and the application may depend on its level.
            self._watch.confirm(self._fetch_on_observer)
        elif not self._watch.agrees(probed):
            self._watch.confirm(self.connection.fetch)
        return results

    def commit(self) -> None:
        self._is_writing = False
        self.connection.commit_and_clean_up()

    def _roll_back(self) -> None:
        self.connection.run_and_clean_up([], [ROLLBACK])

    def _guarded(self, begin: str, steps: Sequence[Step], ending: Sequence[Step] = ()) -> list[PGresult]:
        """Begin a transaction, and run the steps in it unless the catalogue has changed.

        Without an `ending`, the transaction stays open unless a step fails.
        """
        connection = self.connection
        batch = [own((begin, ())), own(self._watch.guard(self._settings)), *steps]
        try:
            _, guarded, *results = connection.run_and_clean_up(batch, ending) if ending else connection.run(batch)
        except SqlError as error:
            if not ending:
                self._roll_back()
            if tripped(error):
                raise Stale from None
            error.earlier = error.earlier[2:]  # after BEGIN and the guard
            raise
        self._watch.passed(guarded)
        return results

    def confirm(self) -> None:
        """Raises `Stale` if the catalogue is no longer the one that is remembered."""
        self._watch.confirm(self.fetch)

    def attempt(self, work: Callable[[], T]) -> T:
        """Run `work`, and again after a migration or a lost connection. If it fails, it must have changed nothing."""
        may_reconnect = self._connection is not None  # the database may have restarted since the last call
        for _ in range(MAX_TRIES):
            try:
                self._refresh()
                try:
                    return work()
                except (Denied, SqlError):
                    self.confirm()  # a refusal may be out of date, and an error may quote what is now hidden
                    raise
            except Stale:
                self._watch.distrust()
            except Lost as lost:
                self.forget()
                if not may_reconnect:
                    remedy = "The user can check that it runs, and the URL; a password must be percent-encoded."
                    raise Lost(f"The database '{self.setup.name}' cannot be reached: {lost}\n{remedy}") from None
                may_reconnect = False
        raise Failure("The database's schema kept changing during the call. Nothing was changed. Try again.")

    def look_up(self, work: Callable[[], T]) -> T:
        """Run `work` as `attempt` does, and then confirm the catalogue. For work that only uses `fetch`."""

        def confirmed() -> T:
            self._last_fetch_agreed = False
            result = work()
            if not self._last_fetch_agreed:
                self.confirm()
            return result

        return self.attempt(confirmed)

    def _refresh(self) -> None:
        keep = time.monotonic() < self._expires and self.objects.size < MAX_REMEMBERED
        if keep and self._watch.in_doubt:
            keep = self._watch.unchanged(self.fetch)
        if keep:
            return
        was_remembered = self._expires > 0 and self.objects.size < MAX_REMEMBERED
        self._expires = 0.0
        self._settings = self._set_config(role="")
        has_changed = self._watch.restart(self.fetch)  # first, so that a change during the reading is noticed
        if has_changed or not was_remembered or not self._watch.covers_tables:
            self.catalogue_version += 1
            self._tables = {}
            self.objects = Objects(self.fetch)
            self.login = login.check(self.fetch, self.setup, self.objects)
        self._settings = self._set_config(self.login.role)
        self._expires = time.monotonic() + FRESH_SECONDS

    def walk(self) -> Walk:
        return Walk(self.objects, self.setup.database, self.login.catalog.stand_ins if self.login.catalog else {})

    def table(self, found: Relation) -> Table:
        if found not in self._tables:
            self._tables[found] = self._table(found)
        return self._tables[found]

    def _table(self, found: Relation) -> Table:
        catalog = self.login.catalog
        relation = catalog.stand_ins.get(found.oid, found) if catalog else found
        masks = builtin.masks(
            relation,
            has_filters=bool(self.setup.database.row_filters),
            reads_all_settings=self.login.reads_all_settings,
        )
        if relation.schema.startswith("pg_toast"):  # it holds other tables' long values
            access = TableAccess("tables")
        elif relation.name in tables.STATE_TABLES:
            access = TableAccess(tables.STATE_RULE)
        elif not catalog or relation.is_system:
            access = TableAccess()
        else:
            access = catalog.access.get(relation.oid, TableAccess("tables"))
            if relation.oid in self.login.drift and not access.withheld:
                access = TableAccess("enforce")
        view = "" if relation.oid in self.login.direct else self.login.views.get(relation.oid, "")
        lacks = access.hidden.union(self.login.missing.get(relation.oid, ()))
        is_granted = relation.is_granted or bool(catalog and self.login.is_ours)
        return Table(relation, access, view, lacks, tuple(masks), is_granted)

    def tables(self, names: Collection[Name]) -> dict[Name, Table]:
        """Return the tables for those of the names that exist."""
        return {name: self.table(found[0]) for name, found in self.objects.named_relations(names).items()}

    def has_children(self, table: Table) -> bool:
        return bool(self.fetch(_HAS_CHILDREN, table.oid))

    def may_be_function(self, name: str) -> bool:
        """Return whether `row.name` could be a call of a function, or a cast, rather than a column."""
        return bool(self.objects.named_functions([("", name, 1)]) or self.fetch(_IS_TYPE, name))
