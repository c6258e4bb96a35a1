"""The worker around a program: it looks through the grants before, and lands or quarantines what the program made."""

import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from stockade.calls.arguments import Packed
from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Denied, Reply, Tool, table
from stockade.guards.facts import POINTERS, Found
from stockade.guards.running import Record
from stockade.guards.steps import RECHECK, SCAN, SWEEP, Recheck, Scan, Sweep
from stockade.guards.worker.survey import Survey, git_pointers
from stockade.history.steps import DISCARD, KEEP, LAND, MEASURE, PREPARE, Layer, LayerLanding, Setup
from stockade.history.worker import layer as layers
from stockade.history.worker.store import History
from stockade.programs.worker import staged, stores
from stockade.programs.worker.quarantine import Quarantine
from stockade.worker import loop
from stockade.worker.syscalls import birth_time_ns
from stockade_policy.builtin import TRANSIT
from stockade_policy.decision import deny
from stockade_policy.paths import within_any

MAX_GUARDED = 500  # each is a mount, and many mounts are slow
MAX_LINKS = 5000
TOP_LEVELS = 2  # of a toolchain's folder, which is too large to scan for each call


class Context(NamedTuple):
    survey: Survey
    history: History


def _scan(survey: Survey, question: Scan) -> Found:
    files = question.files
    found = survey.scan(files)
    outside = [path for path in question.toolchain if os.path.isdir(path) and not files.grant_for(path)]
    for path, is_dir in survey.hidden_near_the_top(files, outside, TOP_LEVELS).items():
        # Package managers keep clones there, and uv writes an empty `.git` at each start.
        if not (path.endswith("/.git") and within_any(path, question.stores)):
            found.hidden[path] = is_dir
    writable = files.write_roots if question.write else []
    found.protected = {path for path in found.protected if within_any(path, writable)}
    _check_size(found)
    for path in found.paths | found.closed:
        with suppress(OSError):
            found.inodes[path] = os.lstat(path).st_ino
    return found


@lru_cache(maxsize=16)
def _question(data: bytes) -> Scan:
    """Rules are quicker once they have been used."""
    return unpack(data, Scan)


def scan(context: Context, arguments: Packed) -> Reply:
    return Reply(data=pack(_scan(context.survey, _question(arguments.data))))


def recheck(context: Context, arguments: Packed) -> Reply:
    question = unpack(arguments.data, Recheck)
    before = question.before
    now = _scan(context.survey, question.scan)
    unguarded = {*now.hidden, *now.protected} - before.paths
    if question.scan.write:
        unguarded.update(path for path, _ in now.links.items() ^ before.links.items())
    for path in filter(now.inodes.__contains__, question.mounted):
        # A new file often gets the number of the one that it replaces.
        if now.inodes[path] != before.inodes.get(path) or (birth_time_ns(path) or 0) > question.started:
            unguarded.add(path)
    passing = f"/{TRANSIT}"  # another call's change, on its way
    # What lies in a protected folder is read-only by that folder's mount.
    covered = {path for path in now.protected if within_any(os.path.dirname(path), before.protected)}
    return Reply(data=pack(sorted(path for path in unguarded - covered if passing not in path)))


def _check_size(found: Found) -> None:
    mounts = [*found.hidden, *found.closed, *found.protected]
    for paths, most in ((mounts, MAX_GUARDED), (list(found.links), MAX_LINKS)):
        if len(paths) > most:
            reason = f"over {most} paths are hidden or protected, such as {max(paths)}"
            raise Denied(deny("files.hide", reason, "The user can name their folder instead, or use files.except."))


def sweep(context: Context, arguments: Packed) -> Reply:
    question = unpack(arguments.data, Sweep)
    record = unpack(Path(question.record).read_bytes(), Record)
    return Reply(data=pack(Quarantine(context.survey, record, question).run()))


def prepare(context: Context, arguments: Packed) -> Reply:
    layer = unpack(arguments.data, Layer)
    try:
        layers.prepare(layer)
        for store in layer.stores:
            stores.refresh(store)
            stores.hide_saved_edits(store)
    except OSError as error:
        return Reply(data=pack(f"its folder cannot be prepared: {error.strerror}"))
    return Reply(data=pack(""))


def keep(context: Context, arguments: Packed) -> Reply:
    try:
        for store in unpack(arguments.data, Layer).stores:
            stores.keep(store)
    except OSError as error:
        return Reply(data=pack(f"Not all that it added to its stores was kept: {error.strerror}."))
    return Reply(data=pack(""))


def land(context: Context, arguments: Packed) -> Reply:
    return staged.land(context.survey, context.history, unpack(arguments.data, LayerLanding))


STEPS = table(POINTERS, SCAN, RECHECK, SWEEP, PREPARE, MEASURE, KEEP, LAND, DISCARD)
HANDLERS: dict[str, loop.Handler] = {
    POINTERS.name: lambda context, _: git_pointers(context.survey.setup.files.roots),
    SCAN.name: scan,
    RECHECK.name: recheck,
    SWEEP.name: sweep,
    PREPARE.name: prepare,
    MEASURE.name: lambda _, arguments: Reply(data=pack(layers.measure(unpack(arguments.data, Layer)))),
    KEEP.name: keep,
    LAND.name: land,
    DISCARD.name: lambda _, arguments: Reply(data=pack(staged.discard(unpack(arguments.data, Layer)))),
}


def _start(setup: Setup) -> loop.Opener:
    context = nullcontext(Context(Survey(setup.guards), History(setup.history)))
    return lambda _: context


def main(steps: Mapping[str, Tool] = STEPS, handlers: Mapping[str, loop.Handler] = HANDLERS) -> None:
    loop.serve(steps, handlers, Setup, _start)
