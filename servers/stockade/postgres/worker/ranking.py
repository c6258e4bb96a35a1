"""Keeps a statement from scanning an index that has a hidden column, since its rows would come ranked by that."""

from collections.abc import Sequence

import msgspec
from psycopg.pq.abc import PGresult

from stockade.postgres.arguments import Values
from stockade.postgres.connection import Step, set_local
from stockade.postgres.worker.refusals import refusal
from stockade.postgres.worker.session import Session

# A bitmap scan can still use the index, and gives the rows in their stored order.
_WITHOUT_ORDERED_SCANS = [
    set_local("enable_indexscan", "off"),
    set_local("enable_indexonlyscan", "off"),
    set_local("enable_seqscan", "on"),
]
NOTICE = "An index has a hidden column, so index scans were turned off, and `settings` were not applied."


class _Node(msgspec.Struct, rename={"kind": "Node Type", "index": "Index Name", "plans": "Plans"}):
    kind: str
    index: str = ""
    plans: list["_Node"] = []


class _Explained(msgspec.Struct, rename="pascal"):
    plan: _Node


class Ranking:
    def __init__(self, session: Session, indexes: set[str], *, has_unseen_plans: bool) -> None:
        self._session = session
        self._indexes = indexes
        self.has_unseen_plans = has_unseen_plans  # such as those of a function's own statements

    def explaining(self, sql: str, values: Values) -> Step:
        return f"EXPLAIN (COSTS off, FORMAT json) {sql}", values

    def ranks(self, explained: PGresult) -> bool:
        text = (explained.get_value(0, 0) or b"").decode(self._session.connection.codec)
        waiting = [each.plan for each in msgspec.json.decode(text, type=list[_Explained])]
        while waiting:
            node = waiting.pop()
            if node.index in self._indexes and node.kind != "Bitmap Index Scan":
                return True
            waiting += node.plans
        return False

    def settings(self, sql: str, values: Values, wanted: Sequence[Step] = ()) -> Sequence[Step]:
        """Under which to run the statement: `wanted` itself, if that is safe."""
        explaining = self.explaining(sql, values)
        if not self.has_unseen_plans and not self.ranks(self._session.rehearse([*wanted, explaining])):
            return wanted
        if self.ranks(self._session.rehearse([*_WITHOUT_ORDERED_SCANS, explaining])):
            reason = "the statement's plan would give rows in the order of a hidden column"
            raise refusal(self._session, "hide_columns", reason, "Select fewer rows, or join fewer tables.")
        return _WITHOUT_ORDERED_SCANS
