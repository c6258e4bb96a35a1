"""Where the history of a set of write grants lies. Only workers look inside it."""

import asyncio
import hashlib
import os
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, structs

from stockade.calls.frames import pack, unpack
from stockade.calls.requests import Rename
from stockade.calls.tool import Denied, Failure
from stockade.history import layer_folders
from stockade.history.identity import identity_of, is_replaced, new_names, with_new_names
from stockade.history.steps import (
    CONTENTS,
    DAMAGED,
    DATABASE,
    INCOMING,
    KEPT_IN_FORMAT_1,
    LANDING_JOURNAL,
    LAYERS,
    SEQUENCE,
    HistorySetup,
    renamed,
)
from stockade.monitor.locks import liveness
from stockade.monitor.sandboxes import process
from stockade.monitor.sandboxes.specs import bare_spec
from stockade_policy import model
from stockade_policy.builtin import TRANSIT
from stockade_policy.decision import deny
from stockade_policy.files import Files
from stockade_policy.paths import join, overlaps, within, within_any
from stockade_policy.policy import Policy
from stockade_policy.programs import files_for_undo
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.spec import SandboxSpec

UNUSED_SECONDS = 24 * 3600  # how long an unused copy stays, and the empty folder of a history that is turned off
REMOVING_SECONDS = 600

_SETTLED_NS = 20 * 10**6  # two changes closer than this can leave the same time
_RENAME = "import os, sys; os.rename(*sys.argv[1:])"


class About(Struct, frozen=True):
    """Lies beside a history's folder, where no worker can change it."""

    files: Files
    user: str | None
    settings: model.History | None
    version: int = 2
    identities: dict[str, str] = {}  # as in `HistorySetup`; version 1 has none
    first_identities: dict[str, str] = {}
    was_off: float = 0  # when a server last took over from one that had the history off
    longest_keep: float = 0  # of all the servers that have used it


class Found(NamedTuple):
    folder: str
    about: About

    def under_present_names(self, near: Collection[str]) -> "Found":
        """If its folders have been renamed, and now lie in, above or beside those."""
        about = self.about
        if not (names := new_names(about.identities, near)):
            return self
        identities = {identity: renamed(root, names) for identity, root in about.identities.items()}
        return Found(
            self.folder, structs.replace(about, files=with_new_names(about.files, names), identities=identities)
        )

    @property
    def replaced_roots(self) -> list[str]:
        """Those whose names other folders have taken."""
        return [root for identity, root in self.about.identities.items() if is_replaced(root, identity)]

    @property
    def is_in_place(self) -> bool:
        return not self.replaced_roots and all(map(os.path.isdir, self.about.files.write_roots))


def all_histories(policy: Policy) -> str:
    return join(policy.state_folder, "history")


def folders(policy: Policy) -> list[str]:
    """Of each of this user account's histories."""
    return sorted(str(path.with_suffix("")) for path in Path(all_histories(policy)).glob("*.json"))


def stored(chosen: Iterable[str]) -> Iterator[Found]:
    for folder in chosen:
        with suppress(OSError, ValueError):
            yield Found(folder, unpack(Path(f"{folder}.json").read_bytes(), About))


def unreadable(policy: Policy) -> list[str]:
    """The descriptions that are damaged."""
    return [f"{folder}.json" for folder in folders(policy) if not any(stored([folder]))]


def was_cut_off(folder: str) -> bool:
    with suppress(OSError):
        return bool(os.lstat(f"{folder}/{LANDING_JOURNAL}").st_size)
    return False


def _folder_for(policy: Policy, roots: Iterable[str]) -> str:
    # Without a write grant, it holds only layers that are thrown away.
    owner = ascii((policy.user, sorted(roots), [] if policy.files.write_roots else sorted(policy.files.roots)))
    return join(all_histories(policy), hashlib.sha256(owner.encode()).hexdigest()[:24])


class HistoryFolder:
    def __init__(self, policy: Policy, found: Found | None = None) -> None:
        """Its name comes from what the write grants are, not from what they are called. Or it is the one `found`."""
        self._policy = policy
        self._roots = tuple(policy.files.write_roots)
        self._found = found
        self._bind((found and found.about.identities) or self._present_identities())
        self._fd: int | None = None
        self._scratch_fd: int | None = None
        self.scratch_version = 0  # grows when someone has removed that folder
        self._neighbours: list[Found] = []
        self._listed: int | None = None  # the time of the folder of all histories when they were looked up

    def _present_identities(self) -> dict[str, str]:
        return {identity_of(root): root for root in self._roots}

    def _bind(self, identities: dict[str, str]) -> None:
        self.path = self._found.folder if self._found else _folder_for(self._policy, identities)
        self.scratch = self.path  # has the layers and the stores; `open` may choose another
        self.setup = HistorySetup(self.path, self._roots, self._policy.history, identities)

    @property
    def layers(self) -> str:
        return join(self.scratch, LAYERS)

    def belong_to_present_folders(self) -> None:
        """If other folders have taken the grants' names, a server gets their history. A found one becomes theirs."""
        if any(is_replaced(root, identity) for identity, root in self.setup.identities.items()):
            self.close()
            self._listed = None
            self._bind(self._present_identities())
            self.open()

    def open(self) -> None:
        """While it is open, no other process takes it for abandoned."""
        if not self._found:
            self.belong_to_present_folders()
        if self._scratch_fd is not None:
            if _is_still_at(self._scratch_fd, self.scratch) and os.path.isdir(self.layers):
                return
            self.scratch_version += 1
        self.close()
        try:
            self._take_over_format_1()
            for folder in (self._policy.state_folder, all_histories(self._policy), self.path):
                os.makedirs(folder, 0o700, exist_ok=True)
            self.scratch = layer_folders.choose(self._policy, self.path)
            self._scratch_fd = os.open(self.scratch, os.O_RDONLY | os.O_DIRECTORY)
            liveness.hold(self._scratch_fd)  # systemd's cleaning of temporary folders respects this
            os.makedirs(self.layers, 0o700, exist_ok=True)
            self._fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            liveness.hold(self._fd)
            self._describe()
            with suppress(OSError):  # without the link, the clock orders the changes of different histories
                Path(counter := join(all_histories(self._policy), SEQUENCE)).touch(0o600)
                os.link(counter, join(self.path, SEQUENCE))
        except OSError as error:
            self.close()
            reason = f"{self.path} cannot be written: {error.strerror}"
            raise Denied(deny("history", reason, "The user can mend that, or set XDG_STATE_HOME.")) from None

    def _take_over_format_1(self) -> None:
        """Format 1 named a history's folder by its grants' paths. One that cannot be renamed now is found by them."""
        if os.path.lexists(self.path):
            return
        for old, about in stored([_folder_for(self._policy, self._roots)]):
            if about.identities in ({}, self.setup.identities):
                with suppress(OSError), liveness.claim_folder(old):
                    os.rename(old, self.path)
                    os.rename(f"{old}.json", f"{self.path}.json")

    def _describe(self) -> None:
        policy = self._policy
        earlier = next((about for _, about in stored([self.path])), None)
        keeps = [settings.keep for settings in (policy.history, earlier and earlier.settings) if settings]
        was_off = earlier.was_off if earlier else 0
        if earlier and policy.history and not earlier.settings:
            was_off = time.time()
        about = About(
            self._found.about.files if self._found else files_for_undo(policy.files, policy.document),
            policy.user,
            policy.history,
            identities=self.setup.identities,
            first_identities=(earlier and earlier.first_identities) or self.setup.identities,
            was_off=was_off,
            longest_keep=max([earlier.longest_keep if earlier else 0, *keeps]),
        )
        self.setup = structs.replace(self.setup, first_identities=about.first_identities)
        if not earlier or pack(earlier) != pack(about):
            draft = Path(f"{self.path}.{os.getpid()}")
            with draft.open("wb") as file:
                file.write(pack(about))
                file.flush()
                os.fsync(file.fileno())  # without it, the history is not found
            draft.replace(f"{self.path}.json")

    def neighbours(self) -> list[Found]:
        """The other histories whose write grants overlap these grants."""
        with suppress(OSError):
            changed = os.lstat(all_histories(self._policy)).st_mtime_ns
            if changed != self._listed:
                self._listed = changed if time.time_ns() - changed > _SETTLED_NS else None
                if self._fd is not None and not any(stored([self.path])):  # someone has removed it
                    self._describe()
                others = stored(folder for folder in folders(self._policy) if folder != self.path)
                roots = self._policy.files.roots
                self._neighbours = [
                    each for each in others if any(overlaps(root, roots) for root in each.about.files.write_roots)
                ]
        return self._neighbours

    def close(self) -> None:
        for fd in (self._fd, self._scratch_fd):
            if fd is not None:
                os.close(fd)
        self._fd = self._scratch_fd = None

    def mounted_in(self, spec: SandboxSpec) -> SandboxSpec:
        self.open()
        return replace(spec, write=(*spec.write, self.path, self.scratch), tells_owners_apart=True)

    def _may_rename(self, source: str, target: str) -> bool:
        """Only a holder, and only between the write grants and this history."""
        if any(os.path.normpath(path) != path or "\0" in path for path in (source, target)):
            return False
        incoming = join(self.path, INCOMING)
        if os.path.dirname(target) == incoming:
            return os.path.basename(source).startswith(TRANSIT) and within_any(source, self._roots)
        from_history = within(source, self.layers) or os.path.dirname(source) == incoming
        return from_history and os.path.basename(target).startswith(TRANSIT) and os.path.dirname(target) in self._roots

    async def rename(self, request: Rename) -> bool:
        """In a sandbox that has both on one mount, and that runs nothing else. False if that cannot be done."""
        source, target = request.source, request.target
        if not self._may_rename(source, target):
            return False
        root = next(root for root in self._roots if within(source, root) or within(target, root))
        shared = os.path.commonpath([root, self.scratch if within(source, self.layers) else self.path])
        argv = [sys.executable, "-I", "-S", "-c", _RENAME, source, target]
        with suppress(SandboxError):
            return await self._run(replace(bare_spec(self._policy), write=(shared,)), argv)
        return False

    async def remove(self, path: str) -> bool:
        """Something that workers or programs have filled."""
        spec = replace(bare_spec(self._policy), write=(os.path.dirname(path),))
        await self._run(spec, ["/usr/bin/env", "chmod", "-R", "u+rwX", "--", path])
        return await self._run(spec, ["/usr/bin/env", "rm", "-rf", "--", path])

    async def remove_records(self) -> None:
        """Also while it is in use, and however damaged it is."""
        for name in (f"{DATABASE}-shm", f"{DATABASE}-wal", DATABASE, CONTENTS, INCOMING, DAMAGED, KEPT_IN_FORMAT_1):
            if os.path.lexists(path := join(self.path, name)) and not await self.remove(path):
                raise Failure(f"{path} cannot be removed. Remove it with the rights of its owner.")

    async def remove_copies(self) -> None:
        """One can hold a file that the grants no longer have."""
        await self._remove_layers(self.path, copies_after=0)

    async def remove_whole(self) -> None:
        await self._remove_history(self.path)

    async def _remove_history(self, folder: str) -> None:
        if await self._remove_unless_in_use(folder):
            for place in filter(layer_folders.is_private, layer_folders.places_for(folder)):
                await self._remove_unless_in_use(place)
            Path(f"{folder}.json").unlink(missing_ok=True)

    async def _remove_layers(self, history: str, copies_after: float) -> None:
        """Those that are not in use. A copy goes once it has been unused for that many seconds."""
        for place in layer_folders.places_for(history):
            if place == history or layer_folders.is_private(place):
                for layer in sorted(Path(place, LAYERS).glob("*")):
                    with suppress(FileNotFoundError):
                        is_recent = time.time() - layer.lstat().st_mtime < copies_after
                        if not (layer.name.startswith(layer_folders.COPY) and is_recent):
                            await self._remove_unless_in_use(str(layer))

    async def _run(self, spec: SandboxSpec, argv: list[str]) -> bool:
        ended = await process.run(spec, argv, "", REMOVING_SECONDS, confined=self._policy.document.sandbox)
        return ended.code == 0

    async def remove_abandoned(self) -> None:
        """Layers whose Stockade was killed, and histories that nobody has added to for longer than they are kept."""
        for folder, about in stored(folders(self._policy)):
            await asyncio.sleep(0)  # calls come first
            await self._remove_layers(folder, copies_after=UNUSED_SECONDS)
            files = [f"{folder}.json", join(folder, DATABASE), join(folder, f"{DATABASE}-wal")]
            used = max((os.lstat(path).st_mtime for path in files if os.path.lexists(path)), default=0)
            keep = max(about.longest_keep, about.settings.keep if about.settings else UNUSED_SECONDS)
            expired = time.time() - used > keep
            if expired and not was_cut_off(folder):
                await self._remove_history(folder)

    async def _remove_unless_in_use(self, folder: str) -> bool:
        with suppress(OSError, SandboxError), liveness.claim_folder(folder):
            return await self.remove(folder)
        return not os.path.lexists(folder)


def _is_still_at(fd: int, path: str) -> bool:
    """In a temporary folder, another user can take a name that has become free."""
    with suppress(OSError):
        return os.path.samestat(os.fstat(fd), os.lstat(path))
    return False
