"""A server's notifications. Its progress goes to the client of the call, and its log messages to our stderr."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from stockade.calls.caller import Progress
from stockade.calls.text import one_line
from stockade.monitor.rate import Rate
from stockade.wrapped.blanking import blanked, redact
from stockade.wrapped.cleaning import MAX_DESCRIPTION, MAX_TEXT, clean

MAX_PER_MINUTE = 1200  # of each kind

_log = logging.getLogger(__name__)


class _Progress(msgspec.Struct, rename="camel"):
    progress_token: int
    progress: float
    total: float | None = None
    message: str | None = None


class _LogMessage(msgspec.Struct):
    level: str
    data: Any = None
    logger: str | None = None


class Reports:
    def __init__(self, server: str, secrets: Sequence[str], is_withheld: Callable[[], Awaitable[bool]]) -> None:
        """`is_withheld` tells whether the server may have read a hidden file. If so, its notifications are dropped."""
        self._server = server
        self._secrets = secrets
        self._is_withheld = is_withheld
        self._rates = {f"notifications/{kind}": Rate(MAX_PER_MINUTE) for kind in ("progress", "message")}
        self._tokens = itertools.count(1)
        self._followers: dict[int, Progress] = {}
        self._waiting: deque[_Progress | _LogMessage] = deque()
        self._passing: asyncio.Task[None] | None = None
        self._warned: set[str] = set()

    def warn_once(self, words: str) -> None:
        if words not in self._warned:
            self._warned.add(words)
            _log.warning("The server '%s' %s.", self._server, words)

    @contextmanager
    def following(self, progress: Progress) -> Iterator[int]:
        """Yield the token under which the server reports on one call. Those reports are passed to `progress`."""
        token = next(self._tokens)
        self._followers[token] = progress
        try:
            yield token
        finally:
            del self._followers[token]

    def add(self, method: str, params: msgspec.Raw) -> None:
        if method not in self._rates:
            return
        if self._rates[method].take().denied:
            return self.warn_once(f"sends over {MAX_PER_MINUTE} of {method} in a minute. The rest are left out")
        try:
            if method == "notifications/progress":
                self._waiting.append(msgspec.json.decode(params, type=_Progress))
            else:
                self._waiting.append(msgspec.json.decode(params, type=_LogMessage))
        except (msgspec.DecodeError, RecursionError):
            return self.warn_once(f"sends malformed {method}, which are left out")
        if not self._passing or self._passing.done():
            self._passing = asyncio.create_task(self._pass_on())

    async def flush(self) -> None:
        """Wait until the notifications that have come so far have been passed on."""
        if self._passing and not self._passing.done():
            await asyncio.wait([self._passing])

    async def _pass_on(self) -> None:
        while self._waiting:
            reports, self._waiting = self._waiting, deque()
            if await self._is_withheld():
                continue
            for report in reports:
                if isinstance(report, _LogMessage):
                    with suppress(RecursionError):
                        self._write(report)
                elif follower := self._followers.get(report.progress_token):
                    message = report.message and clean(redact(report.message, self._secrets), MAX_TEXT)
                    await follower(report.progress, report.total, message)

    def _write(self, message: _LogMessage) -> None:
        data = blanked(message.data, self._secrets)
        text = data if isinstance(data, str) else msgspec.json.encode(data).decode()
        source = redact(" ".join(filter(None, (message.level, message.logger))), self._secrets)
        _log.warning("The server '%s' logs %s", self._server, one_line(clean(f"{source}: {text}", MAX_DESCRIPTION)))
