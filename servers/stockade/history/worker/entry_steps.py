"""Turning the entries of a change into the steps that land them."""

import os
from collections.abc import Callable, Mapping

from stockade.history.worker import disk
from stockade.history.worker.entries import Entry, State, is_folder
from stockade.history.worker.stage import ChangedMeanwhile, is_at_or_below
from stockade.history.worker.step import Step, fingerprint
from stockade_policy.paths import join


def for_entry(entry: Entry, inner: list[Entry], slot: str, arriving: Mapping[str, State | None]) -> Step:
    """Return the step for an entry and the `inner` entries that are added or deleted with it.

    `arriving` has the state of what waits in the holder for each path.
    """
    new = arriving.get(entry.path)
    if entry.after and not new:
        raise ChangedMeanwhile(entry.path)
    if not entry.after:
        disk.make_folders(os.path.dirname(slot))
    old_tree = new_tree = ""
    if is_folder(entry.before):
        old_tree = fingerprint(entry.path, ((each.path, each.before) for each in inner if each.before))
    if is_folder(new):
        inside = ((each.path, arriving.get(each.path)) for each in inner)
        new_tree = fingerprint(entry.path, ((path, state) for path, state in inside if state))
    return Step(entry.path, slot, entry.before, new, old_tree, new_tree)


def direct_move(entry: Entry) -> Step:
    return Step(entry.moved_to, entry.path, None, entry.before, role="move")


def with_moves(steps: list[Step], moves: list[Entry], holder_near: Callable[[str], str]) -> list[Step]:
    """Return the steps with those of the moves added.

    A move whose way is not yet clear goes through a holder: out before the other steps, and in after them.
    """
    replaced = {step.path for step in steps} | {entry.path for entry in moves}
    ends = {end for entry in moves for end in (entry.path, entry.moved_to)}
    are_nested = any(is_at_or_below(os.path.dirname(end), ends) for end in ends)
    first = []
    last: list[Step] = []
    for entry in reversed(moves):  # from the inside out
        if are_nested or is_at_or_below(entry.moved_to, replaced) or disk.state_of(entry.moved_to):
            slot = join(holder_near(entry.path), str(len(last)))
            first.append(Step(entry.path, slot, entry.before, None, role="move"))
            last.append(Step(entry.moved_to, slot, None, entry.before, role="move"))
        else:
            first.append(direct_move(entry))
    return [*first, *steps, *sorted(last, key=lambda step: step.path)]
