"""Keeping the history within its bounds.

Versions that the model made go unasked, and so does what is kept only for merges and diffs. All else is the person's:
every other content, git's objects, and the record of each change. That goes only with their yes, or when it expires.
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
from stockade.history.worker.displaced import Keepsake
from stockade.history.worker.entries import MODEL_ALONE, Entry, describe, in_order, short, summary
from stockade.history.worker.store import History
from stockade_policy.decision import confirm
from stockade_policy.paths import join

MAX_NAMED = 5
SLACK = 0.9  # once it is full, it is cut down to this share, so that not every change has to make room
EXPIRY_SECONDS = 60  # the least time between two searches for what has expired

# A version that the model made from the person's counts as theirs once the change that keeps theirs has gone.
_PERSONS = f"""
SELECT key, weight, max(change) FROM contents JOIN (
    SELECT old AS key, change FROM entries
    WHERE old IS NOT NULL AND maker != {MODEL_ALONE} AND maker NOT IN (SELECT number FROM changes)
    UNION ALL SELECT key, change FROM packs
) USING (key) GROUP BY key
"""
_DERIVED = """
SELECT key, weight, min(maker), max(change) FROM contents JOIN entries ON old = key WHERE maker > 0 GROUP BY key
"""


class Need(NamedTuple):
    """A change that wants room."""

    approval: Approval
    entries: list[Entry]
    keepsakes: list[Keepsake]
    rows: int  # the weight of its record


class Sacrifice(Struct):
    """What goes so that a change fits."""

    own: list[Keepsake] = []  # of what it displaces
    changes: list[int] = []


def total_bytes(history: History) -> int:
    return int(history.run("SELECT bytes FROM totals")[0][0])


def expire(history: History) -> int:
    """Gives what the history then weighs.

    A change stays for the longer of two times: what its own policy said, and what the present one says.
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
        for name in os.listdir(damaged := join(history.folder, DAMAGED)):
            if int(name) / 10**9 + keep <= now:
                disk.remove(join(damaged, name))
    soonest = "SELECT coalesce(min(max(until, time + ?1)), ?2 + ?1) FROM changes"
    history.run(f"UPDATE totals SET next_expiry = max(({soonest}), ?2 + ?3)", keep, now, EXPIRY_SECONDS)
    return total_bytes(history)


def make_room(history: History, need: Need, total: int) -> Sacrifice:
    """Decide what must go. Under `full: confirm`, return only if none of it is the person's, or if they have agreed."""
    assert history.settings
    sacrifice = Sacrifice([each for each in need.keepsakes if not each.can_be_kept])
    keepsakes = [each for each in need.keepsakes if each.can_be_kept]
    if total + need.rows + sum(each.weight for each in keepsakes if not each.is_held) > history.settings.max_bytes:
        _choose(history, sacrifice, keepsakes, need.rows, spare_persons=need.approval.tool in (UNDO, RECOVERY))
    lost = [each for each in sacrifice.own if each.is_persons]
    if history.settings.full == "confirm" and (lost or sacrifice.changes):
        question = _question(history, need, lost, sacrifice.changes)
        if question not in need.approval.questions:
            raise Denied(confirm(FULL_RULE, question))
    return sacrifice


def _choose(history: History, sacrifice: Sacrifice, keepsakes: list[Keepsake], rows: int, spare_persons: bool) -> None:
    assert history.settings
    most = history.settings.max_bytes
    persons = {key: (weight, last_change) for key, weight, last_change in history.run(_PERSONS)}
    needed = rows + sum(weight for weight, _ in persons.values())
    needed += history.run("SELECT coalesce(sum(weight), 0) FROM changes")[0][0]
    arriving = sorted((each for each in keepsakes if each.key not in persons), key=lambda each: each.weight)
    of_person = [each for each in arriving if each.is_persons]
    needed += sum(each.weight for each in of_person)
    if needed > most and not spare_persons:
        if rows + sum(each.weight for each in of_person) > most:  # it could never fit, so it pushes nothing out
            while of_person and needed > SLACK * most:
                sacrifice.own.append(of_person.pop())
                needed -= sacrifice.own[-1].weight
        for number, freed in _freed_in_turn(history, persons, keepsakes).items() if needed > most else ():
            if needed > SLACK * most:
                sacrifice.changes.append(number)
                needed -= freed
    for each in arriving:
        if not each.is_persons:
            each.is_persons = bool(sacrifice.changes) and 0 < each.maker <= sacrifice.changes[-1]
            if needed + each.weight <= most:
                needed += each.weight
            elif each.is_persons or not each.is_held:
                sacrifice.own.append(each)


def _freed_in_turn(
    history: History, persons: dict[bytes, tuple[int, int]], keepsakes: list[Keepsake]
) -> dict[int, int]:
    """For each change, oldest first: how much less the person's part weighs once it has gone, after all older ones."""
    freed = dict(history.run("SELECT number, weight FROM changes ORDER BY number"))
    staying = {each.key for each in keepsakes if each.is_persons}
    for key, (weight, last_change) in persons.items():
        freed[last_change] += 0 if key in staying else weight
    for key, weight, maker, last_change in history.run(_DERIVED):
        if key not in persons:
            freed[maker] -= weight
            freed[last_change] += weight
    return freed


def _question(history: History, need: Need, lost: list[Keepsake], changes: list[int]) -> str:
    assert history.settings
    call = one_line(f"{need.approval.tool} {need.approval.label}".strip())
    if items := summary(in_order(need.entries)):
        call += f" ({some_of((describe(item, history.roots[0]) for item in items), MAX_NAMED)})"
    said = [f"Allow {call}?\nThe history holds at most {size(history.settings.max_bytes)} (history.max_bytes)."]
    if lost:
        names = ", ".join(_name(history, each) for each in lost)  # all, since the answer covers each
        weight = size(sum(each.weight for each in lost))
        said.append(f"It replaces or deletes {weight} of your files, which could then not be brought back: {names}.")
    if changes:
        [(made,)] = history.run("SELECT time FROM changes WHERE number = ?", changes[-1])
        which = f"{_count(changes)}, up to {datetime.fromtimestamp(made):%Y-%m-%d %H:%M:%S},"
        said.append(f"To make room, {which} would be forgotten, and could no longer be undone.")
    return " ".join(said)


def _name(history: History, keepsake: Keepsake) -> str:
    return (
        "the commits and staged files that it discards" if keepsake.is_pack else short(keepsake.path, history.roots[0])
    )


def _count(changes: list[int]) -> str:
    return "one old change" if len(changes) == 1 else f"{len(changes)} old changes"


def trim(history: History, sacrifice: Sacrifice, displaced: Collection[bytes]) -> str:
    """After a change that `displaced` those contents has landed. Says what is no longer kept."""
    assert history.settings
    most = history.settings.max_bytes
    lost = [_name(history, each) for each in sacrifice.own]
    if models := [each.key for each in sacrifice.own if not each.is_persons]:
        _drop(history, models)
    if sacrifice.changes:
        history.forget(sacrifice.changes)
        history.run("UPDATE totals SET dropped = dropped + ?", len(sacrifice.changes))
        history.database.shrink()
    if (total := total_bytes(history)) > most:
        keys = []
        for key, weight in sorted(_models_versions(history), key=lambda pair: pair[0] in displaced):
            if total > (most if key in displaced else SLACK * most):
                keys.append(key)
                total -= weight
        lost += _drop(history, keys)
        history.database.shrink()
    parts = []
    if names := list(dict.fromkeys(lost)):
        parts.append(f"earlier versions of {some_of(names, MAX_NAMED)}")
    if sacrifice.changes:
        parts.append(_count(sacrifice.changes))
    return f"The history is full (history.max_bytes), and no longer keeps {', or '.join(parts)}." if parts else ""


def _models_versions(history: History) -> list[tuple[bytes, int]]:
    """Their keys and weights, oldest first."""
    persons = {key for key, _, _ in history.run(_PERSONS)}
    return [row for row in history.run("SELECT key, weight FROM contents ORDER BY rowid") if row[0] not in persons]


def _drop(history: History, keys: list[bytes]) -> list[str]:
    """What a version was made from then stays for as long as that version would have. Gives their paths."""
    paths = []
    users = "SELECT path, roots, maker, until FROM entries JOIN changes ON number = change WHERE old = ?"
    with history.transaction():
        for key in keys:
            for path, roots, maker, until in history.run(users, key):
                paths.append(short(history.current_name(roots)(os.fsdecode(path)), history.roots[0]))
                history.run("UPDATE changes SET until = ?1 WHERE number = ?2 AND until < ?1", until, maker)
        history.contents.drop(keys)
    return paths
