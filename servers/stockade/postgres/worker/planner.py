"""What a call may tell the planner: its options, and HypoPG's hypothetical indexes."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from psycopg.pq.abc import PGresult

from stockade.calls.tool import Denied, Failure
from stockade.postgres.connection import Step, set_local, texts
from stockade.postgres.sql import quoted
from stockade.postgres.syntax import Statement
from stockade.postgres.values import as_text
from stockade.postgres.worker.session import Session
from stockade_policy.decision import deny

MAX_WORK_MEM = 256 << 10  # in kB
MAX_INDEXES = 50

_OPTIONS = re.compile(
    r"""enable_[a-z_]+ | (seq|random)_page_cost | cpu_(tuple|index_tuple|operator)_cost | parallel_(setup|tuple)_cost
    |jit(_(inline_|optimize_)?above_cost)? | effective_cache_size | work_mem | (join|from)_collapse_limit
    |geqo(_threshold)? | max_parallel_workers_per_gather | min_parallel_(table|index)_scan_size | plan_cache_mode
    |constraint_exclusion | recursive_worktable_factor""",
    re.VERBOSE,
)
_KILOBYTES = {"": 1, "kB": 1, "MB": 1 << 10}


def options(settings: Mapping[str, object]) -> Iterator[Step]:
    for name, given in settings.items():
        value = as_text(given) or ""
        if not _OPTIONS.fullmatch(name.lower()):
            instead = "Set enable_*, *_cost, work_mem, effective_cache_size, jit, *_collapse_limit or the like."
            raise Denied(deny("postgres.settings", f"{name[:100]} is not a planner option", instead))
        if name.lower() == "work_mem":
            size = re.fullmatch(r"([1-9]\d{0,9}) ?(kB|MB|)", value)
            if not size or int(size[1]) * _KILOBYTES[size[2]] > MAX_WORK_MEM:
                raise Denied(deny("postgres.settings", "work_mem may be at most 256MB", "Write it like 64MB."))
        yield set_local(name, value)


class HypotheticalIndexes:
    """The steps that keep hypothetical indexes from one call to the next.

    They live in a connection, which a pooler shares. So the monitor keeps their definitions, and each call makes them
    anew.
    """

    def __init__(self, session: Session, statement: Statement, indexes: Sequence[str]) -> None:
        self.before: list[Step] = []
        self.after: list[Step] = []
        self.clean_up: list[Step] = []
        schema = session.login.extensions.get("hypopg")
        is_about_them = "hypopg" in statement.text.lower()
        if not schema or not (is_about_them or (indexes and statement.options is not None)):
            return
        hypopg = f"{quoted(schema)}.hypopg"
        self.clean_up = [(f"SELECT {hypopg}_reset()", ())]
        if not any(name == "hypopg_reset" for name, _ in statement.arguments):  # an old one may no longer be valid
            self.before = [(f"SELECT {hypopg}_create_index($1)", texts(index)) for index in indexes]
        if is_about_them:
            self.after = [(f"SELECT pg_catalog.json_agg({hypopg}_get_indexdef(indexrelid)) FROM {hypopg}()", ())]

    def kept(self, last: PGresult) -> bytes:
        """Return the indexes' definitions as JSON for the monitor, or nothing if the statement cannot have changed
        them.
        """
        if not self.after:
            return b""
        found = last.get_value(0, 0) or b"[]"
        if len(json.loads(found)) > MAX_INDEXES:
            raise Failure(f"There may be {MAX_INDEXES} hypothetical indexes. Drop some, or call hypopg_reset().")
        return found
