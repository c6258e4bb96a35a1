"""A program's private layer, from the monitor's side. A worker makes it, measures it, and lands or discards it."""

import dataclasses
import hashlib
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress

from msgspec.structs import replace

from stockade.calls.text import some_of
from stockade.calls.tool import Approval, Denied, Failure, Reply, StepFailed
from stockade.guards.facts import Facts
from stockade.guards.steps import Update
from stockade.history.layer_folders import folder_for_copy, locked_folder, make_folder
from stockade.history.recovery import run_uncancelled, turn_for_changes
from stockade.history.steps import DISCARD, KEEP, LAND, MEASURE, PREPARE, STORES, Copy, Layer, LayerLanding, Store
from stockade.monitor.asking.consent import Consent
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.pool import Pool
from stockade.programs import overlays
from stockade.programs.covering import Covering, covering, mount_of
from stockade.programs.steps import CHANGED_NAMES, FILL, GATHER, REFRESH_STORES, UNCOVERED, Filling, pack_rules
from stockade_policy.files import Files
from stockade_policy.paths import below, join, within
from stockade_sandbox.diagnose import NoLayer, SandboxError
from stockade_sandbox.layers import UPPER
from stockade_sandbox.spec import Overlay, SandboxSpec

MAX_ENV_FILES = 10  # how many `.env` files have their editors' backup and swap names hidden in advance
MAX_QUESTIONS = 3  # for one landing: the history may fill further while the person decides
_STILL_PENDING = "What the program wrote has not landed. Each call tries again, until the program ends."
NO_LAYER_REMEDY = (
    "The user can set XDG_STATE_HOME to a folder on a local disk with room, raise limits.layer_bytes, or grant less."
)


class PrivateLayer:
    def __init__(self, launcher: Launcher, pool: Pool, folder: str, locks: ExitStack) -> None:
        """The caller closes `locks` when the layer is no longer in use."""
        self._launcher = launcher
        self._pool = pool
        self._locks = locks
        self._max_bytes = launcher.policy.document.limits.layer_bytes
        self.folder = folder
        self.description = Layer(folder, {}, (), self.now())
        self._covering = Covering()
        self._copied_bytes = 0
        self.notice = ""  # tells of stores that the program had to run without
        self._arrived: set[str] = set()

    def now(self) -> int:
        """Return the time by the clock that stamps the grants' files. A file server has a clock of its own."""
        history = self._launcher.history
        if history.scratch != history.path and self._history_shares_a_disk_with_grants():
            return _touch(history.path)
        return _touch(self.folder)

    def _history_shares_a_disk_with_grants(self) -> bool:
        device = os.lstat(self._launcher.history.path).st_dev
        with suppress(OSError):
            return any(os.lstat(root).st_dev == device for root in self._launcher.policy.files.write_roots)
        return False

    async def begin(self) -> None:
        """Call this just before the program starts. From then on, a change in the grants counts as someone else's."""
        self.description = replace(self.description, covered_at=_touch(self.folder))
        if not self.description.copies:  # a copy shows the grants as of when it was made, so that time stays
            self.description = replace(self.description, started=self.now())
            self._arrived.clear()
        if self.description.stores:
            await self._pool.step(REFRESH_STORES, self.description)

    def note(self, update: Update) -> None:
        """Remember the folders that have arrived, since a file's own times do not show that its folder was moved."""
        self._arrived.update(update.arrived)

    def _store(self, number: int, path: str) -> Store:
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:24]
        kept = f"{self._launcher.history.scratch}/{STORES}/{name}"
        make_folder(kept)
        return Store(path, kept, f"{self.folder}/store{number}")

    async def cover(self, spec: SandboxSpec, stores: Sequence[str], *, grants: bool) -> SandboxSpec:
        """Return `spec` with the layer over the stores and, if `grants` is set, over the grants that could be written.

        Hidden paths under the layer are absent.
        """
        if grants:
            self._covering = await covering(self._launcher, spec)
        covered = self._covering.roots
        mounted = self._covering.applied_to(spec)
        hidden = [path for path in spec.masks if mount_of(mounted, path) in covered]
        self.description = replace(
            self.description,
            grants={path: join(self.folder, str(number)) for number, path in enumerate(covered)},
            hidden=tuple(dict.fromkeys([*hidden, *self._editor_file_names(hidden)])),
            stores=tuple(self._store(number, path) for number, path in enumerate(stores)),
        )
        if covered or stores:
            await self._prepare(mounted)
        return self.shown_in(spec)

    async def _prepare(self, spec: SandboxSpec) -> None:
        sources = self._sources()
        obstacles = await overlays.obstacles(self._launcher, [lower[0] for lower in sources.values()])
        copies = {path: self._copy(spec, path, lower) for path, lower in sources.items() if lower[0] in obstacles}
        self.description = replace(self.description, copies=copies)
        if problem := await self._pool.step(PREPARE, self.description):
            raise NoLayer(problem)
        if copies:
            try:
                filled = await self._pool.step(FILL, Filling(self.description, self._max_bytes))
            except StepFailed as error:
                raise NoLayer(f"{next(iter(obstacles.values()))}, and {error}") from None
            self._copied_bytes = filled.size
            self.description = replace(self.description, not_copied=frozenset(filled.unreadable))
            if filled.too_large:
                why = "Its copy would be over limits.layer_bytes"
                self.notice = f"It ran without the user's {some_of(filled.too_large)}. {why}."

    def _sources(self) -> dict[str, tuple[str, ...]]:
        """Return each path that the layer covers, with the host folders that are shown there, lowest first."""
        sources: dict[str, tuple[str, ...]] = {path: (path,) for path in self.description.grants}
        for store in self.description.stores:
            sources[store.path] = (store.path, store.kept) if os.path.isdir(store.path) else (store.kept,)
        return sources

    def _copy(self, spec: SandboxSpec, root: str, sources: tuple[str, ...]) -> Copy:
        hidden = set(self.description.hidden)
        folders = filter(os.path.isdir, (*spec.read, *spec.write, *self._sources()))
        masks = (path for path in spec.masks if path not in hidden or path.endswith("/.git"))
        emptied = frozenset(path for path in (*folders, *masks) if within(path, root))
        # Programs that see `.git` use a separate copy. Otherwise `.git` would be removed and copied again whenever the
        # two kinds of program alternate.
        name = root if join(root, ".git") in hidden else join(root, ".git")
        return Copy(self._locks.enter_context(folder_for_copy(self._launcher.history.layers, name)), sources, emptied)

    def _editor_file_names(self, hidden: list[str]) -> list[str]:
        """Return the backup and swap names to hide in advance, so that editing `.env` does not stop the program."""
        edited = [path for path in hidden if os.path.basename(path).startswith(".env")][:MAX_ENV_FILES]
        names = (path + ending for path in edited for ending in ("~", ".swp", ".swx", ".swpx"))
        files = self._launcher.policy.files
        return [name for name in names if files.denial_for(name, "read", is_dir=False)]

    @property
    def hidden(self) -> tuple[str, ...]:
        return self.description.hidden

    async def uncovered(self, paths: list[str]) -> list[str]:
        return await self._pool.step(UNCOVERED, replace(self.description, hidden=tuple(paths)))

    def shown_in(self, spec: SandboxSpec) -> SandboxSpec:
        layer = self.description
        spec = self._covering.applied_to(spec)
        parts = layer.grants | {store.path: store.layer for store in layer.stores}
        shown = {}
        for path, lower in self._sources().items():
            if copy := layer.copies.get(path):
                shown[path] = Overlay((), copy.folder)
            else:
                shown[path] = Overlay(lower, parts[path], path in self._covering.only_to_hide)
        masks = {path: is_dir for path, is_dir in spec.masks.items() if mount_of(spec, path) not in layer.grants}
        spec = dataclasses.replace(spec, overlays={**spec.overlays, **shown}, masks=masks)
        if not layer.grants:
            return spec
        return dataclasses.replace(spec, file_bytes=max(self._max_bytes, spec.tmp_bytes) + 1, renames_folders=True)

    def take_shape_of(self, other: "PrivateLayer") -> None:
        """Cover the same grants as `other`, without mounting. A worker then fills this layer with what is to land."""
        grants = {path: join(self.folder, str(number)) for number, path in enumerate(other.description.grants)}
        model = other.description
        self.description = replace(self.description, grants=grants, hidden=model.hidden, not_copied=model.not_copied)

    async def gather(self) -> None:
        """Once the program has ended, move its changes from any copies into the layer, where an overlay has them."""
        if self.description.copies:
            self.description = await self._pool.step(GATHER, self.description)

    async def keep_stores(self) -> str:
        """Keep what the program added to its stores. Return what went wrong, or an empty string."""
        return await self._pool.step(KEEP, self.description) if self.description.stores else ""

    async def is_too_large(self) -> bool:
        layer = self.description
        max_bytes = self._max_bytes + self._copied_bytes
        return bool(layer.grants or layer.stores) and await self._pool.step(MEASURE, layer) > max_bytes

    def place_of(self, path: str) -> str:
        """Return where the layer keeps its own version of `path`, which lies in a grant that it covers."""
        root = max((root for root in self.description.grants if within(path, root)), key=len)
        copy = self.description.copies.get(root)
        return join(join(copy.folder if copy else self.description.grants[root], UPPER), below(path, root))

    async def land_now(self, files: Files, facts: Facts, approval: Approval, hook: str = "") -> Reply:
        """Land the layer. The caller must hold the turn for changes. The reply may be a question for the person."""
        layer = replace(self.description, arrived=frozenset(self._arrived))
        rules = pack_rules(files, self._launcher.policy.files)
        return await self._pool.step(LAND, LayerLanding(layer, rules, facts, approval, self._max_bytes, hook))

    async def land(self, files: Files, facts: Facts, consent: Consent, *, is_live: bool = False) -> Reply:
        """Land the layer, asking the person if needed.

        Only the landing is repeated after an answer, not the program.
        """

        async def attempt(approval: Approval) -> Reply:
            async with turn_for_changes(self._launcher):
                return await self.land_now(files, facts, approval)

        try:
            return await consent.run(attempt, rounds=MAX_QUESTIONS)
        except Denied as denied:
            outcome = _STILL_PENDING if is_live else "Nothing that the program wrote was kept."
            refusal = f"{outcome} {denied.decision.refusal}"
            return Reply(refusal, failed=True, denial=denied.decision)

    async def changed_names(self) -> list[str]:
        return await self._pool.step(CHANGED_NAMES, self.description)

    async def discard(self) -> None:
        await self._pool.step(DISCARD, self.description)

    async def remove(self) -> None:
        """Have the layer's worker remove it. If that fails, a sandbox of its own does, which takes much longer."""
        if self.description.grants or self.description.stores:
            with suppress(Failure, Denied, SandboxError):
                await self.discard()
        if os.path.lexists(self.folder):
            await self._launcher.history.remove(self.folder)


def _touch(folder: str) -> int:
    """Touch the folder, and return the time by its file system's clock."""
    os.utime(folder)
    return os.lstat(folder).st_ctime_ns


@asynccontextmanager
async def private_layer(launcher: Launcher, pool: Pool) -> AsyncIterator[PrivateLayer]:
    """Yield a new layer, and remove it afterwards.

    Its folder is locked meanwhile, which tells it from a layer left behind by a Stockade that was killed.
    """
    launcher.history.open()
    with ExitStack() as locks:
        layer = PrivateLayer(launcher, pool, locks.enter_context(locked_folder(launcher.history.layers)), locks)
        try:
            yield layer
        finally:
            with suppress(OSError):
                os.rmdir(layer.folder)  # succeeds only if the layer is empty
            if os.path.lexists(layer.folder):
                await run_uncancelled(layer.remove())
