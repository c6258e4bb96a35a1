"""Keeping the history within its bounds.

Versions that the model made are dropped without asking, and so are contents that are kept only for merges and diffs.
Everything else is the person's: every other content, git's objects, and the record of each change. That is dropped only
when it expires or with the person's consent.
"""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct

from stockade.calls.text import one_line, size, some_of
from stockade.calls.tool import Approval, Denied
from stockade.history.steps import DAMAGED, FULL_RULE, RECOVERY, UNDO
from stockade.history.worker import disk
from stockade.history.worker.displaced import OldContent
from stockade.history.worker.entries import MODEL_ALONE, Entry, describe, display_path, in_order, summary
from stockade.history.worker.store import History
from stockade_policy.decision import confirm
from stockade_policy.paths import join

MAX_NAMED_PATHS = 5
TRIM_TO_SHARE = 0.9  # a full history is cut down to this share of its limit, so that not every change has to make room
EXPIRY_INTERVAL_SECONDS = 60  # the least time between two searches for what has expired

# A version that the model made from the person's counts as theirs once the change that keeps theirs has gone.
_PERSONS_CONTENTS = f"""
SELECT key, weight, max(change) FROM contents JOIN (
    SELECT old AS key, change FROM entries
    WHERE old IS NOT NULL AND maker != {MODEL_ALONE} AND maker NOT IN (SELECT number FROM changes)
    UNION ALL SELECT key, change FROM packs
) USING (key) GROUP BY key
"""
_DERIVED_CONTENTS = """
SELECT key, weight, min(maker), max(change) FROM contents JOIN entries ON old = key WHERE maker > 0 GROUP BY key
"""


class RoomRequest(NamedTuple):
    """A change that needs room in the history."""

    approval: Approval
    entries: list[Entry]
    old_contents: list[OldContent]
    rows: int  # the bytes of its record


class Eviction(Struct):
    """What the history gives up so that a change fits."""

    own: list[OldContent] = []  # contents that the change itself displaces
    changes: list[int] = []  # the numbers of old changes to forget, oldest first


def total_bytes(history: History) -> int:
    return int(history.run("SELECT bytes FROM totals")[0][0])


def expire(history: History) -> int:
    """Forget the changes that have expired, and return the history's size in bytes.

    A change stays for the longer of two times: what its own policy said, and what the present policy says.
    """
    assert history.settings
    keep = history.settings.keep
    now = time.time()
    [(total, next_expiry)] = history.run("SELECT bytes, next_expiry FROM totals")
    if now < next_expiry:
        return int(total)
    if expired := history.run("SELECT number FROM changes WHERE max(until, time + ?) <= ?", keep, now):
        history.forget(number for (number,) in expired)
        history.database.shrink()
    with suppress(OSError, ValueError):
        damaged = join(history.folder, DAMAGED)
        for name in os.listdir(damaged):
            if int(name) / 10**9 + keep <= now:
                disk.remove(join(damaged, name))
    soonest = "SELECT coalesce(min(max(until, time + ?1)), ?2 + ?1) FROM changes"
    history.run(f"UPDATE totals SET next_expiry = max(({soonest}), ?2 + ?3)", keep, now, EXPIRY_INTERVAL_SECONDS)
    return total_bytes(history)


def make_room(history: History, need: RoomRequest, total: int) -> Eviction:
    """Decide what to give up.

    Under `full: confirm`, raise a question unless none of it is the person's or they have agreed.
    """
    assert history.settings
    eviction = Eviction([each for each in need.old_contents if not each.can_be_kept])
    old_contents = [each for each in need.old_contents if each.can_be_kept]
    if total + need.rows + sum(each.weight for each in old_contents if not each.is_held) > history.settings.max_bytes:
        _choose_eviction(
            history, eviction, old_contents, need.rows, spare_persons=need.approval.tool in (UNDO, RECOVERY)
        )
    lost = [each for each in eviction.own if each.is_persons]
    if history.settings.full == "confirm" and (lost or eviction.changes):
        question = _question(history, need, lost, eviction.changes)
        if question not in need.approval.questions:
            raise Denied(confirm(FULL_RULE, question))
    return eviction


def _choose_eviction(
    history: History, eviction: Eviction, old_contents: list[OldContent], rows: int, *, spare_persons: bool
) -> None:
    """Add to `eviction` what must go for the change to fit. With `spare_persons`, nothing of the person's goes."""
    assert history.settings
    max_bytes = history.settings.max_bytes
    persons = {key: (weight, last_change) for key, weight, last_change in history.run(_PERSONS_CONTENTS)}
    needed = rows + sum(weight for weight, _ in persons.values())
    needed += history.run("SELECT coalesce(sum(weight), 0) FROM changes")[0][0]
    arriving = sorted((each for each in old_contents if each.key not in persons), key=lambda each: each.weight)
    of_person = [each for each in arriving if each.is_persons]
    needed += sum(each.weight for each in of_person)
    if needed > max_bytes and not spare_persons:
        # The change could never fit, so give up its largest files before any older change.
        if rows + sum(each.weight for each in of_person) > max_bytes:
            while of_person and needed > TRIM_TO_SHARE * max_bytes:
                eviction.own.append(of_person.pop())
                needed -= eviction.own[-1].weight
        if needed > max_bytes:
            for number, freed in _bytes_freed_by_change(history, persons, old_contents).items():
                if needed > TRIM_TO_SHARE * max_bytes:
                    eviction.changes.append(number)
                    needed -= freed
    for each in arriving:
        if not each.is_persons:
            # A derived version counts as the person's once the change that keeps their original is forgotten.
            each.is_persons = bool(eviction.changes) and 0 < each.maker <= eviction.changes[-1]
            if needed + each.weight <= max_bytes:
                needed += each.weight
            elif each.is_persons or not each.is_held:
                eviction.own.append(each)


def _bytes_freed_by_change(
    history: History, persons: dict[bytes, tuple[int, int]], old_contents: list[OldContent]
) -> dict[int, int]:
    """Map each change, oldest first, to the bytes of the person's that forgetting it frees once all older changes have
    gone.
    """
    freed = dict(history.run("SELECT number, weight FROM changes ORDER BY number"))
    staying = {each.key for each in old_contents if each.is_persons}
    for key, (weight, last_change) in persons.items():
        freed[last_change] += 0 if key in staying else weight
    for key, weight, maker, last_change in history.run(_DERIVED_CONTENTS):
        if key not in persons:
            freed[maker] -= weight
            freed[last_change] += weight
    return freed


def _question(history: History, need: RoomRequest, lost: list[OldContent], changes: list[int]) -> str:
    assert history.settings
    call = one_line(f"{need.approval.tool} {need.approval.label}".strip())
    if items := summary(in_order(need.entries)):
        call += f" ({some_of((describe(item, history.roots[0]) for item in items), MAX_NAMED_PATHS)})"
    sentences = [f"Allow {call}?\nThe history holds at most {size(history.settings.max_bytes)} (history.max_bytes)."]
    if lost:
        names = ", ".join(
            _display_name(history, each) for each in lost
        )  # name every file, since the answer covers each
        weight = size(sum(each.weight for each in lost))
        sentences.append(
            f"It replaces or deletes {weight} of your files, which could then not be brought back: {names}."
        )
    if changes:
        [(made,)] = history.run("SELECT time FROM changes WHERE number = ?", changes[-1])
        which = f"{_old_changes_phrase(changes)}, up to {datetime.fromtimestamp(made):%Y-%m-%d %H:%M:%S},"
        sentences.append(f"To make room, {which} would be forgotten, and could no longer be undone.")
    return " ".join(sentences)


def _display_name(history: History, content: OldContent) -> str:
    return (
        "the commits and staged files that it discards"
        if content.is_pack
        else display_path(content.path, history.roots[0])
    )


def _old_changes_phrase(changes: list[int]) -> str:
    return "one old change" if len(changes) == 1 else f"{len(changes)} old changes"


def trim(history: History, eviction: Eviction, displaced: Collection[bytes]) -> str:
    """Carry out the eviction, after a change that displaced the contents in `displaced` has landed.

    Then drop the model's versions until the history fits. Return a notice of what is no longer kept.
    """
    assert history.settings
    max_bytes = history.settings.max_bytes
    lost = [_display_name(history, each) for each in eviction.own]
    if models := [each.key for each in eviction.own if not each.is_persons]:
        _drop(history, models)
    if eviction.changes:
        history.forget(eviction.changes)
        history.run("UPDATE totals SET dropped = dropped + ?", len(eviction.changes))
        history.database.shrink()
    if (total := total_bytes(history)) > max_bytes:
        keys = []
        for key, weight in sorted(_models_versions(history), key=lambda pair: pair[0] in displaced):
            if total > (max_bytes if key in displaced else TRIM_TO_SHARE * max_bytes):
                keys.append(key)
                total -= weight
        lost += _drop(history, keys)
        history.database.shrink()
    parts = []
    if names := list(dict.fromkeys(lost)):
        parts.append(f"earlier versions of {some_of(names, MAX_NAMED_PATHS)}")
    if eviction.changes:
        parts.append(_old_changes_phrase(eviction.changes))
    return f"The history is full (history.max_bytes), and no longer keeps {', or '.join(parts)}." if parts else ""


def _models_versions(history: History) -> list[tuple[bytes, int]]:
    """Return the key and weight of each content that is not the person's, oldest first."""
    persons = {key for key, _, _ in history.run(_PERSONS_CONTENTS)}
    return [row for row in history.run("SELECT key, weight FROM contents ORDER BY rowid") if row[0] not in persons]


def _drop(history: History, keys: list[bytes]) -> list[str]:
    """Drop these contents, and return their paths for display.

    The original that a dropped version was derived from then stays for as long as that version would have.
    """
    paths = []
    users = "SELECT path, roots, maker, until FROM entries JOIN changes ON number = change WHERE old = ?"
    with history.transaction():
        for key in keys:
            for path, roots, maker, until in history.run(users, key):
                paths.append(display_path(history.renamer_for(roots)(os.fsdecode(path)), history.roots[0]))
                history.run("UPDATE changes SET until = ?1 WHERE number = ?2 AND until < ?1", until, maker)
        history.contents.drop(keys)
    return paths
