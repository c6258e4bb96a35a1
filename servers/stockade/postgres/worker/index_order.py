"""Keeps a statement from scanning an index on a hidden column, since the order of the rows would reveal that column.

The plan is checked in the statement's own transaction, because `now()` can change it from one transaction to the next.
"""

import msgspec
from psycopg.pq.abc import PGresult

from stockade.calls.tool import Denied
from stockade.postgres.arguments import Values
from stockade.postgres.connection import SqlError, Step, set_local
from stockade.postgres.worker.refusals import refusal
from stockade.postgres.worker.session import Session

# A bitmap scan can still use the index, and gives the rows in their stored order.
WITHOUT_INDEX_SCANS: list[Step] = [
    set_local("enable_indexscan", "off"),
    set_local("enable_indexonlyscan", "off"),
    set_local("enable_seqscan", "on"),
    ("DISCARD PLANS", ()),  # the plans that functions have cached
]
AS_EXPLAINED = set_local("plan_cache_mode", "force_custom_plan")  # EXPLAIN plans with the parameters' values
NOTICE = "An index has a hidden column, so index scans were turned off, and `settings` were not applied."
_EXPLAIN = "EXPLAIN (COSTS off, FORMAT json) "


class _Node(msgspec.Struct, rename={"kind": "Node Type", "index": "Index Name", "plans": "Plans"}):
    kind: str
    index: str = ""
    plans: list["_Node"] = []


class _Explained(msgspec.Struct, rename="pascal"):
    plan: _Node


def explaining(sql: str, values: Values) -> Step:
    return _EXPLAIN + sql, values


def as_if_not_explained(error: SqlError, skipped: int = 0) -> SqlError:
    """Make the error's position refer to the statement itself. Its first `skipped` characters were not explained."""
    if error.position:
        error.position += skipped - len(_EXPLAIN)
    return error


class IndexOrderGuard:
    def __init__(self, session: Session, indexes: set[str], *, has_unseen_plans: bool) -> None:
        self._session = session
        self._indexes = indexes
        self.has_unseen_plans = has_unseen_plans  # such as those of a function's own statements

    def uses_hidden_order(self, explained: PGresult) -> bool:
        text = (explained.get_value(0, 0) or b"").decode(self._session.connection.codec)
        waiting = [each.plan for each in msgspec.json.decode(text, type=list[_Explained])]
        while waiting:
            node = waiting.pop()
            if node.index in self._indexes and node.kind != "Bitmap Index Scan":
                return True
            waiting += node.plans
        return False

    def refusal(self) -> Denied:
        """Return the refusal for a plan that still scans the index. Turning scans off only makes them look costly."""
        reason = "the statement's plan would give rows in the order of a hidden column"
        return refusal(self._session, "hide_columns", reason, "Select fewer rows, or join fewer tables.")

    def prepare(self, sql: str, values: Values) -> None:
        """Turn index scans off if needed, or else refuse. Call this in the open transaction, before the statement."""
        run = self._session.connection.run
        try:
            may_rank = self.has_unseen_plans or self.uses_hidden_order(run([AS_EXPLAINED, explaining(sql, values)])[-1])
            if may_rank and self.uses_hidden_order(
                run([*WITHOUT_INDEX_SCANS, AS_EXPLAINED, explaining(sql, values)])[-1]
            ):
                raise self.refusal()
        except SqlError as error:
            raise as_if_not_explained(error) from None
