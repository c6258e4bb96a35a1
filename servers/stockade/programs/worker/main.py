"""The worker around a program: it makes its layer, and lands or quarantines what the program made."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from stockade.calls.arguments import Packed
from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Failure, Reply, Tool, table
from stockade.guards.facts import POINTERS, Facts, with_facts
from stockade.guards.running import Record
from stockade.guards.steps import SWEEP, Sweep
from stockade.guards.worker.findings import guarded_paths
from stockade.guards.worker.survey import Survey, git_pointers
from stockade.guards.worker.tree import Tree
from stockade.history.steps import DISCARD, KEEP, LAND, MEASURE, PREPARE, Copy, Layer, LayerLanding, Setup, Store
from stockade.history.worker import disk
from stockade.history.worker import layer as layers
from stockade.history.worker.store import History
from stockade.programs.steps import (
    FILL,
    GATHER,
    REFRESH_STORES,
    SCAN_TOOLCHAIN,
    SHARE,
    UNCOVERED,
    Filled,
    Filling,
    Sharing,
    Toolchains,
)
from stockade.programs.worker import copying, sharing, staged, stores
from stockade.programs.worker.quarantine import Quarantine
from stockade.worker import loop
from stockade_policy.paths import join, within_any
from stockade_sandbox.layers import UPPER

TOP_LEVELS = 2  # of a toolchain's folder, which is too large to scan for each call


class Context(NamedTuple):
    survey: Survey
    history: History


def scan_toolchain(context: Context, arguments: Packed) -> Reply:
    question = _toolchains(arguments.data)
    files = question.files
    hidden = guarded_paths(files, Facts(), Tree(files, question.folders, levels=TOP_LEVELS)).hidden
    # Package managers keep clones in a store, and uv writes an empty `.git` there at each start.
    clones = {path for path in hidden if path.endswith("/.git") and within_any(path, question.stores)}
    return Reply(data=pack({path: is_dir for path, is_dir in hidden.items() if path not in clones}))


@lru_cache(maxsize=16)
def _toolchains(data: bytes) -> Toolchains:
    """Rules are quicker once they have been used."""
    return unpack(data, Toolchains)


def share(context: Context, arguments: Packed) -> Reply:
    question = unpack(arguments.data, Sharing)
    try:
        shared = sharing.share(with_facts(question.files, context.survey.facts), question.paths, question.rule)
    except OSError as error:
        raise Failure(f"{error.filename} cannot be shared ({question.rule}): {error.strerror}.") from None
    return Reply(data=pack(shared))


def sweep(context: Context, arguments: Packed) -> Reply:
    question = unpack(arguments.data, Sweep)
    record = unpack(Path(question.record).read_bytes(), Record)
    return Reply(data=pack(Quarantine(record, question).run()))


def prepare(context: Context, arguments: Packed) -> Reply:
    layer = unpack(arguments.data, Layer)
    try:
        layers.prepare(layer)
    except OSError as error:
        return Reply(data=pack(f"its folder cannot be prepared: {error.strerror}"))
    return Reply(data=pack(""))


def refresh_stores(context: Context, arguments: Packed) -> Reply:
    layer = unpack(arguments.data, Layer)
    try:
        for store in layer.stores:
            if store.path not in layer.copies:
                stores.refresh(store)
                stores.hide_saved_edits(store)
    except OSError as error:
        raise Failure(f"Its stores cannot be prepared: {error.strerror}.") from None
    return Reply(data=pack(None))


def fill(context: Context, arguments: Packed) -> Reply:
    question = unpack(arguments.data, Filling)
    by_path = {store.path: store for store in question.layer.stores}
    filled = Filled()
    for path, copy in question.layer.copies.items():
        try:
            if store := by_path.get(path):
                _fill_store(store, copy, question.most_bytes, filled)
            else:
                filler = copying.Filler(path, copy, set(question.layer.hidden))
                filled.size += filler.fill(question.most_bytes)
                filled.unreadable |= filler.unreadable
        except OSError as error:
            disk.remove(join(copy.folder, UPPER))  # it may have filled the disk
            raise Failure(f"{path} cannot be copied to {copy.folder}: {error.strerror}") from None
    return Reply(data=pack(filled))


def _fill_store(store: Store, copy: Copy, most: int, filled: Filled) -> None:
    """A program can do without the person's part of a store."""
    stores.refresh(store)
    absent = {join(store.path, name) for name in stores.saved_edits(store)}
    try:
        filled.size += copying.Filler(store.path, copy, absent).fill(most)
    except copying.TooLarge:
        filled.size += copying.Filler(store.path, replace(copy, sources=(store.kept,)), absent).fill(most)
        filled.too_large.append(store.path)


def gather(context: Context, arguments: Packed) -> Reply:
    layer = unpack(arguments.data, Layer)
    gathered = replace(layer, copies={})
    uppers = layers.written_to(gathered)
    try:
        edited = [
            each for path, copy in layer.copies.items() for each in copying.move_changes(path, copy, uppers[path])
        ]
    except OSError as error:
        raise Failure(f"Nothing that the program wrote was kept: {error.strerror}.") from None
    return Reply(data=pack(replace(gathered, edited=frozenset(edited))))


def keep(context: Context, arguments: Packed) -> Reply:
    try:
        for store in unpack(arguments.data, Layer).stores:
            stores.keep(store)
    except OSError as error:
        return Reply(data=pack(f"Not all that it added to its stores was kept: {error.strerror}."))
    return Reply(data=pack(""))


def land(context: Context, arguments: Packed) -> Reply:
    return staged.land(context.survey, context.history, unpack(arguments.data, LayerLanding))


STEPS = table(
    POINTERS,
    SCAN_TOOLCHAIN,
    SHARE,
    SWEEP,
    UNCOVERED,
    PREPARE,
    FILL,
    REFRESH_STORES,
    MEASURE,
    GATHER,
    KEEP,
    LAND,
    DISCARD,
)
HANDLERS: dict[str, loop.Handler] = {
    POINTERS.name: lambda context, _: git_pointers(context.survey.setup.files.roots),
    SCAN_TOOLCHAIN.name: scan_toolchain,
    SHARE.name: share,
    SWEEP.name: sweep,
    PREPARE.name: prepare,
    MEASURE.name: lambda _, arguments: Reply(data=pack(layers.measure(unpack(arguments.data, Layer)))),
    REFRESH_STORES.name: refresh_stores,
    UNCOVERED.name: lambda _, arguments: Reply(data=pack(layers.uncovered(unpack(arguments.data, Layer)))),
    FILL.name: fill,
    GATHER.name: gather,
    KEEP.name: keep,
    LAND.name: land,
    DISCARD.name: lambda _, arguments: Reply(data=pack(staged.discard(unpack(arguments.data, Layer)))),
}


def _start(setup: Setup) -> loop.Opener:
    context = nullcontext(Context(Survey(setup.guards), History(setup.history)))
    return lambda _: context


def main(steps: Mapping[str, Tool] = STEPS, handlers: Mapping[str, loop.Handler] = HANDLERS) -> None:
    loop.serve(steps, handlers, Setup, _start)
