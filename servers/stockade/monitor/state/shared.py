"""What the monitor asks of the database that replicas share. `monitor/replicas/` has the code behind it."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from stockade_policy.policy import Policy

NOW = "extract(epoch FROM now())"  # by the database's clock, since the replicas' clocks may differ


class Rows(NamedTuple):
    rows: list[tuple[Any, ...]]
    changed: int  # how many rows the statement affected
    session: int = 0  # the number of the connection, which changes when it was lost and made again


class SharedState(ABC):
    @abstractmethod
    async def run(self, sql: str, *values: object) -> Rows:
        """Run a statement, which goes on to its end even if the caller is cancelled. Raises `Denied`."""

    @abstractmethod
    def run_now(self, sql: str, *values: object) -> Rows:
        """Run a statement and block, for a caller with no event loop."""

    @abstractmethod
    def run_later(self, session: int, sql: str, *values: object) -> None:
        """Run a statement in the background, unless `session` has ended. This is for releasing that session's locks."""

    @abstractmethod
    def hold(self, kind: str, folders: tuple[str, ...], patience: float) -> AbstractAsyncContextManager[None]:
        """Hold a turn on the folders among the replicas. Wait up to `patience` seconds for it."""


def shared_state(policy: Policy) -> SharedState | None:
    url = policy.document.http.state
    if url is None:
        return None
    from stockade.monitor.replicas import database  # imported late: it loads libpq, which only replicas need

    return database.at(url)


def replica_hint(policy: Policy, what: str) -> str:
    """Return a sentence for an error, saying that `what` stays with one replica.

    It is empty if there are no replicas.
    """
    if policy.document.http.state is None:
        return ""
    return f" {what} stay with the replica that made them, and this call may have reached another."
