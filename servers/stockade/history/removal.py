"""Removing histories and layers. The model has influenced what is in them, so each removal runs in a sandbox."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stockade.calls.tool import Failure
from stockade.history import layer_folders
from stockade.history.descriptions import folders, has_journal, read_descriptions
from stockade.history.steps import (
    CONTENTS,
    DAMAGED,
    DATABASE,
    INCOMING,
    KEPT_IN_FORMAT_1,
    LAYERS,
)
from stockade.monitor.locks import liveness
from stockade.monitor.sandboxes import process
from stockade.monitor.sandboxes.specs import bare_spec
from stockade_policy.paths import join
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.spec import SandboxSpec

UNUSED_SECONDS = 24 * 3600  # how long an unused copy stays, and the empty folder of a history that is turned off
TIMEOUT_SECONDS = 600  # for each `chmod` or `rm`


async def remove(policy: Policy, path: str) -> bool:
    """Remove a file or folder that workers or programs have filled. Return whether that succeeded."""
    spec = replace(bare_spec(policy), write=(os.path.dirname(path),))
    removing = ["/usr/bin/env", "rm", "-rf", "--", path]
    if await _succeeds(policy, spec, removing):
        return True
    await _succeeds(policy, spec, ["/usr/bin/env", "chmod", "-R", "u+rwX", "--", path])
    return await _succeeds(policy, spec, removing)


async def _succeeds(policy: Policy, spec: SandboxSpec, argv: list[str]) -> bool:
    ended = await process.run(spec, argv, "", TIMEOUT_SECONDS, confined=policy.document.sandbox)
    return ended.code == 0


async def _remove_unless_in_use(policy: Policy, folder: str) -> bool:
    with suppress(OSError, SandboxError), liveness.claim_folder(folder):
        return await remove(policy, folder)
    return not os.path.lexists(folder)


async def remove_records(policy: Policy, history: str) -> None:
    """Remove a history's database and saved contents, even if the history is in use or damaged."""
    for name in (f"{DATABASE}-shm", f"{DATABASE}-wal", DATABASE, CONTENTS, INCOMING, DAMAGED, KEPT_IN_FORMAT_1):
        if os.path.lexists(path := join(history, name)) and not await remove(policy, path):
            raise Failure(f"{path} cannot be removed. Remove it with the rights of its owner.")


async def remove_history(policy: Policy, folder: str) -> None:
    """Remove a history with its layers and its description, unless it is in use."""
    if await _remove_unless_in_use(policy, folder):
        for place in filter(layer_folders.is_private, layer_folders.places_for(folder)):
            await _remove_unless_in_use(policy, place)
        Path(f"{folder}.json").unlink(missing_ok=True)


async def remove_layers(policy: Policy, history: str, copies_after: float) -> None:
    """Remove a history's layers that are not in use.

    Keep a copy until it has been unused for `copies_after` seconds.
    """
    for place in layer_folders.places_for(history):
        if place == history or layer_folders.is_private(place):
            for layer in sorted(Path(place, LAYERS).glob("*")):
                with suppress(FileNotFoundError):
                    is_recent = time.time() - layer.lstat().st_mtime < copies_after
                    if not (layer.name.startswith(layer_folders.COPY_PREFIX) and is_recent):
                        await _remove_unless_in_use(policy, str(layer))


async def remove_abandoned(policy: Policy) -> None:
    """Remove the layers of Stockades that were killed, and the histories that have expired.

    A history expires when nobody has added to it for longer than its changes are kept.
    """
    for folder, about in read_descriptions(folders(policy)):
        await asyncio.sleep(0)  # let waiting calls run first
        await remove_layers(policy, folder, copies_after=UNUSED_SECONDS)
        files = [f"{folder}.json", join(folder, DATABASE), join(folder, f"{DATABASE}-wal")]
        last_used = max((os.lstat(path).st_mtime for path in files if os.path.lexists(path)), default=0)
        keep = max(about.longest_keep, about.settings.keep if about.settings else UNUSED_SECONDS)
        expired = time.time() - last_used > keep
        if expired and not has_journal(folder):
            await remove_history(policy, folder)
