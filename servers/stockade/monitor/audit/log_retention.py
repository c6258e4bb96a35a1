"""Which parts of the audit log may be deleted, and when it is full.

A part has expired when the first line after it has. That line stays in the log, so `--verify` can check the deletion.
"""

import errno
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress

from stockade.calls.text import size
from stockade.monitor.audit import log_parts
from stockade.monitor.audit.chain import Start
from stockade_policy.model import Audit

WARNING_SHARE = 0.8

_log = logging.getLogger(__name__)


class Full(OSError):
    """The log has no room for another part, and none has expired."""


def _possible_starts(files: list[str]) -> Iterator[tuple[int, Start]]:
    """Yield each index in `files` before which all files have expired, with the log's start once those are deleted."""
    now = time.time()
    for index, name in enumerate(files):
        link = log_parts.first_link(name)
        if link and link.start and not link.has_expired(now):
            return
        if index and link and link.has_expired(now):
            yield index, Start(link.seq)


def plan_rotation(log: str, settings: Audit) -> Start | None:
    """Return where the log will start once it has rotated, or None if the start stays.

    Raise `Full` if there is no room.
    """
    parts = log_parts.parts(log)
    sizes = list(map(log_parts.size_of, parts))
    start, total = None, sum(sizes)
    for index, later in _possible_starts([*parts, log]):
        if len(parts) + 1 - index < settings.keep and total < settings.max_total:
            break
        start, total = later, sum(sizes[index:])
    if total >= settings.max_total:
        raise Full(errno.EDQUOT, f"its older files hold {size(total)}, and none has been kept for audit.keep_for yet")
    if total >= WARNING_SHARE * settings.max_total:
        _log.warning("The audit log's older files hold %s. At audit.max_total, calls are refused.", size(total))
    return start


def tidy(log: str, start: Start) -> None:
    """Delete the parts before `start`, which a line has announced, and compress the rest."""
    try:
        parts = log_parts.parts(log)
        first = next((index for index, later in _possible_starts(parts) if later == start), 0)
        if first:
            with suppress(FileNotFoundError):  # the newest file is being rotated
                log_parts.sync(log)  # if the deletion survives a power cut, the line that announces it must too
        for part in parts[:first]:
            log_parts.delete(part)
        for part in parts[first:]:
            log_parts.compress(part)
    except OSError as error:
        _log.warning("The older files in %s were not tidied: %s", os.path.dirname(log), error.strerror)
