"""The worker that makes a program's layer, and afterwards lands or quarantines what the program made."""

from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from stockade.calls.frames import unpack
from stockade.calls.step import HandledStep
from stockade.calls.tool import Failure, Reply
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
    CHANGED_NAMES,
    FILL,
    GATHER,
    REFRESH_STORES,
    SCAN_TOOLCHAIN,
    SHARE,
    UNCOVERED,
    Filled,
    Filling,
    Shared,
    Sharing,
    Toolchains,
    unpack_rules,
)
from stockade.programs.worker import copying, sharing, staged, stores
from stockade.programs.worker.quarantine import Quarantine
from stockade.worker import loop
from stockade_policy.files import Files
from stockade_policy.paths import join, within_any
from stockade_sandbox.layers import UPPER

TOP_LEVELS = 2  # how deep a toolchain's folder is scanned; a full scan for each call would be too slow


class Context(NamedTuple):
    survey: Survey
    history: History


def scan_toolchain(context: Context, toolchains: Toolchains) -> dict[str, bool]:
    files, tree = _listing(context.survey, toolchains)
    tree.update()
    hidden = guarded_paths(files, Facts(), tree).hidden
    # Package managers keep clones in a store, and uv writes an empty `.git` there at each start.
    clones = {path for path in hidden if path.endswith("/.git") and within_any(path, toolchains.stores)}
    return {path: is_dir for path, is_dir in hidden.items() if path not in clones}


@lru_cache(maxsize=16)
def _listing(survey: Survey, toolchains: Toolchains) -> tuple[Files, Tree]:
    """The tree is cached, so that only changed folders are listed again."""
    files = unpack_rules(toolchains.files, survey.setup.files)
    return files, Tree(files, toolchains.folders, levels=TOP_LEVELS)


def share(context: Context, wanted: Sharing) -> Shared:
    try:
        return sharing.share(with_facts(wanted.files, context.survey.facts), wanted.paths, wanted.rule)
    except OSError as error:
        raise Failure(f"{error.filename} cannot be shared ({wanted.rule}): {error.strerror}.") from None


def sweep(context: Context, wanted: Sweep) -> list[str]:
    record = unpack(Path(wanted.record).read_bytes(), Record)
    return Quarantine(record, wanted).run()


def prepare(context: Context, layer: Layer) -> str:
    try:
        layers.prepare(layer)
    except OSError as error:
        return f"its folder cannot be prepared: {error.strerror}"
    return ""


def refresh_stores(context: Context, layer: Layer) -> None:
    try:
        for store in layer.stores:
            if store.path not in layer.copies:
                stores.refresh(store)
                stores.hide_saved_edits(store)
    except OSError as error:
        raise Failure(f"Its stores cannot be prepared: {error.strerror}.") from None


def fill(context: Context, filling: Filling) -> Filled:
    by_path = {store.path: store for store in filling.layer.stores}
    filled = Filled()
    for path, copy in filling.layer.copies.items():
        try:
            if store := by_path.get(path):
                _fill_store(store, copy, filling.most_bytes, filled)
            else:
                filler = copying.Filler(path, copy, set(filling.layer.hidden))
                filled.size += filler.fill(filling.most_bytes)
                filled.unreadable |= filler.unreadable
        except OSError as error:
            disk.remove(join(copy.folder, UPPER))  # it may have filled the disk
            raise Failure(f"{path} cannot be copied to {copy.folder}: {error.strerror}") from None
    return filled


def _fill_store(store: Store, copy: Copy, most: int, filled: Filled) -> None:
    """Fill a store's copy. If it is too large, leave out the person's own store, which a program can do without."""
    stores.refresh(store)
    absent = {join(store.path, name) for name in stores.saved_edits(store)}
    try:
        filled.size += copying.Filler(store.path, copy, absent).fill(most)
    except copying.TooLarge:
        filled.size += copying.Filler(store.path, replace(copy, sources=(store.kept,)), absent).fill(most)
        filled.too_large.append(store.path)


def gather(context: Context, layer: Layer) -> Layer:
    gathered = replace(layer, copies={})
    uppers = layers.written_to(gathered)
    edited: list[str] = []
    try:
        for path, copy in layer.copies.items():
            edited += copying.move_changes(path, copy, uppers[path])
    except OSError as error:
        raise Failure(f"Nothing that the program wrote was kept: {error.strerror}.") from None
    return replace(gathered, edited=frozenset(edited))


def keep(context: Context, layer: Layer) -> str:
    try:
        for store in layer.stores:
            stores.keep(store)
    except OSError as error:
        return f"Not all that it added to its stores was kept: {error.strerror}."
    return ""


def land(context: Context, landing: LayerLanding) -> Reply:
    return staged.land(context.survey, context.history, landing)


STEPS = (
    POINTERS.handled_by(lambda context, _: git_pointers(context.survey.setup.files.roots)),
    SCAN_TOOLCHAIN.handled_by(scan_toolchain),
    SHARE.handled_by(share),
    SWEEP.handled_by(sweep),
    PREPARE.handled_by(prepare),
    MEASURE.handled_by(lambda _, layer: layers.measure(layer)),
    REFRESH_STORES.handled_by(refresh_stores),
    UNCOVERED.handled_by(lambda _, layer: layers.uncovered(layer)),
    FILL.handled_by(fill),
    GATHER.handled_by(gather),
    KEEP.handled_by(keep),
    LAND.handled_by(land),
    CHANGED_NAMES.handled_by(lambda _, layer: staged.changed_names(layer)),
    DISCARD.handled_by(lambda _, layer: layers.remove(layer)),
)


def _start(setup: Setup) -> loop.Opener:
    context = nullcontext(Context(Survey(setup.guards), History(setup.history)))
    return lambda _: context


def main(*more_steps: HandledStep) -> None:
    loop.serve(Setup, _start, steps=(*STEPS, *more_steps))
