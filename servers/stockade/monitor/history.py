"""Where the history of a set of write grants lies. Only workers look inside it."""

import asyncio
import fcntl
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Denied
from stockade.history.steps import DATABASE, KEPT, LANDING_JOURNAL, LAYERS, STAGING, HistorySetup
from stockade.monitor import process
from stockade.monitor.specs import bare_spec
from stockade_policy import model
from stockade_policy.builtin import TRANSIT
from stockade_policy.decision import deny
from stockade_policy.files import Files
from stockade_policy.paths import join, within, within_any
from stockade_policy.policy import Policy
from stockade_policy.programs import files_for_undo
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.spec import SandboxSpec

UNUSED_SECONDS = 24 * 3600  # how long the empty folder of a history that is turned off stays
REMOVING_SECONDS = 600

_RENAME = "import os, sys; os.rename(*sys.argv[1:])"


class About(Struct, frozen=True):
    """Lies beside a history's folder, where no worker can change it."""

    files: Files
    user: str | None
    settings: model.History | None
    version: int = 1


def all_histories(policy: Policy) -> str:
    return join(policy.state_folder, "history")


def folders(policy: Policy) -> list[str]:
    """Of each of this user account's histories."""
    return sorted(str(path.with_suffix("")) for path in Path(all_histories(policy)).glob("*.json"))


def stored(chosen: Iterable[str]) -> Iterator[tuple[str, About]]:
    for folder in chosen:
        with suppress(OSError, ValueError):
            yield folder, unpack(Path(f"{folder}.json").read_bytes(), About)


def was_cut_off(folder: str) -> bool:
    with suppress(FileNotFoundError):
        return bool(os.lstat(f"{folder}/{LANDING_JOURNAL}").st_size)
    return False


class HistoryFolder:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._roots = tuple(policy.files.write_roots)
        # Without a write grant, it holds only layers that are thrown away.
        owner = ascii((policy.user, sorted(self._roots), [] if self._roots else sorted(policy.files.roots)))
        self.path = join(all_histories(policy), hashlib.sha256(owner.encode()).hexdigest()[:24])
        self.layers = join(self.path, LAYERS)
        self.setup = HistorySetup(self.path, self._roots, policy.history)
        self._fd: int | None = None

    def open(self) -> None:
        """While it is open, no other process takes it for abandoned."""
        if self._fd is not None and os.path.isdir(self.layers):
            return
        self.close()
        try:
            for folder in (self._policy.state_folder, all_histories(self._policy), self.path, self.layers):
                os.makedirs(folder, 0o700, exist_ok=True)
            self._fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._fd, fcntl.LOCK_SH)
            self._describe()
        except OSError as error:
            self.close()
            reason = f"{self.path} cannot be written: {error.strerror}"
            raise Denied(deny("history", reason, "The user can mend that, or set XDG_STATE_HOME.")) from None

    def _describe(self) -> None:
        files = files_for_undo(self._policy.files, self._policy.document)
        about = pack(About(files, self._policy.user, self._policy.history))
        path = Path(f"{self.path}.json")
        if not path.exists() or path.read_bytes() != about:
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(about)
            draft.replace(path)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None

    def mounted_in(self, spec: SandboxSpec) -> SandboxSpec:
        self.open()
        return replace(spec, write=(*spec.write, self.path))

    def _may_rename(self, source: str, target: str) -> bool:
        """Only a holder, and only between the write grants and this history."""
        if any(os.path.normpath(path) != path or "\0" in path for path in (source, target)):
            return False
        if os.path.basename(source).startswith(TRANSIT):
            return within_any(source, self._roots) and within(target, join(self.path, KEPT))
        from_history = within(source, self.layers) or source == join(self.path, STAGING)
        return from_history and os.path.basename(target).startswith(TRANSIT) and os.path.dirname(target) in self._roots

    async def rename(self, source: str, target: str) -> bool:
        """In a sandbox that has both on one mount, and that runs nothing else. False if that cannot be done."""
        if not self._may_rename(source, target):
            return False
        root = next(root for root in self._roots if within(source, root) or within(target, root))
        shared = os.path.commonpath([root, self.path])
        argv = [sys.executable, "-I", "-S", "-c", _RENAME, source, target]
        with suppress(SandboxError):
            return await self._run(replace(bare_spec(self._policy), write=(shared,)), argv)
        return False

    async def remove(self, path: str) -> bool:
        """Something that workers or programs have filled."""
        spec = replace(bare_spec(self._policy), write=(os.path.dirname(path),))
        await self._run(spec, ["/usr/bin/env", "chmod", "-R", "u+rwX", "--", path])
        return await self._run(spec, ["/usr/bin/env", "rm", "-rf", "--", path])

    async def remove_whole(self) -> None:
        if await self._remove_unless_in_use(self.path):
            Path(f"{self.path}.json").unlink(missing_ok=True)

    async def _run(self, spec: SandboxSpec, argv: list[str]) -> bool:
        ended = await process.run(spec, argv, "", REMOVING_SECONDS, confined=self._policy.document.sandbox)
        return ended.code == 0

    async def remove_abandoned(self) -> None:
        """Layers whose Stockade was killed, and histories that nobody has added to for longer than they are kept."""
        for folder, about in stored(folders(self._policy)):
            await asyncio.sleep(0)  # calls come first
            layers = join(folder, LAYERS)
            for name in os.listdir(layers) if os.path.isdir(layers) else ():
                await self._remove_unless_in_use(join(layers, name))
            files = [f"{folder}.json", join(folder, DATABASE), join(folder, f"{DATABASE}-wal")]
            used = max((os.lstat(path).st_mtime for path in files if os.path.lexists(path)), default=0)
            expired = time.time() - used > (about.settings.keep if about.settings else UNUSED_SECONDS)
            if expired and not was_cut_off(folder) and await self._remove_unless_in_use(folder):
                Path(f"{folder}.json").unlink(missing_ok=True)

    async def _remove_unless_in_use(self, folder: str) -> bool:
        try:
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            return not os.path.lexists(folder)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return await self.remove(folder)
        except (BlockingIOError, SandboxError):
            return False
        finally:
            os.close(fd)
