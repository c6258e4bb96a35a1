"""What the monitor asks of the database that replicas share. `monitor/replicas/` has the code behind it."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from stockade_policy.policy import Policy

NOW = "extract(epoch FROM now())"  # by the database's clock, since the replicas' clocks may differ


class Rows(NamedTuple):
    rows: list[tuple[Any, ...]]
    changed: int
    session: int = 0  # differs after the connection was lost


class SharedState(ABC):
    @abstractmethod
    async def run(self, sql: str, *values: object) -> Rows:
        """Once it has begun, it runs to its end even if the caller is cancelled. Raises `Denied`."""

    @abstractmethod
    def run_now(self, sql: str, *values: object) -> Rows:
        """For a caller with no event loop."""

    @abstractmethod
    def run_later(self, session: int, sql: str, *values: object) -> None:
        """For giving up what that session holds."""

    @abstractmethod
    def hold(self, kind: str, folders: tuple[str, ...], patience: float) -> AbstractAsyncContextManager[None]:
        """A turn on the folders, among the replicas."""


def shared_state(policy: Policy) -> SharedState | None:
    url = policy.document.http.state
    if url is None:
        return None
    from stockade.monitor.replicas import database  # and libpq with it, which one machine alone does without

    return database.at(url)


def stays_here(policy: Policy, what: str) -> str:
    """A sentence for an error, where there are replicas."""
    if policy.document.http.state is None:
        return ""
    return f" {what} stay with the replica that made them, and this call may have reached another."
