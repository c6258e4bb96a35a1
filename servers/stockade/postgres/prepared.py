"""Which of Stockade's own statements a connection keeps prepared. Planning is most of what a catalogue query costs.

A function that the model's statement reaches could drop a prepared statement, or put another in its place. So once any
other SQL has been sent, nothing prepared is used until the session's list of them has been checked.
"""

from collections.abc import Sequence

MAX_STATEMENTS = 100
# SQL can only prepare a statement that is marked `from_sql`, and ours are prepared through the protocol.
LISTING = "ARRAY(SELECT from_sql FROM pg_catalog.pg_prepared_statement())"


class Own(str):
    """SQL that Stockade wrote, and that runs none of the database's own code. No other SQL is ever prepared."""


class Prepared:
    def __init__(self) -> None:
        self._names: dict[str, bytes] = {}
        self._sent_once: set[str] = set()
        self.is_in_doubt = False

    def due(self, batch: Sequence[str]) -> set[str]:
        """Return which of these statements to prepare now. Many are sent only once, so it waits for the second time."""
        unprepared: set[str] = {sql for sql in batch if isinstance(sql, Own) and sql not in self._names}
        if not unprepared or self.is_in_doubt:
            return set()
        repeated = unprepared & self._sent_once
        if len(self._sent_once) < MAX_STATEMENTS:
            self._sent_once |= unprepared
        return repeated

    @property
    def next_name(self) -> bytes:
        return b"stockade %d" % len(self._names)

    def add(self, sql: str) -> None:
        self._names[sql] = self.next_name

    def name_for_sending(self, sql: str) -> bytes | None:
        """Note that the statement is sent, and return the name to run it by, if there is one that can be trusted."""
        if not isinstance(sql, Own):
            self.is_in_doubt = True
        return None if self.is_in_doubt else self._names.get(sql)

    def check(self, listing: bytes | None) -> bool:
        """Return whether the value of `LISTING` shows all our statements, and no others."""
        self.is_in_doubt = listing != b"{%b}" % b",".join([b"f"] * len(self._names))
        return not self.is_in_doubt
