"""The monitor's answer to a worker's `Rename` request: moving a holder between a write grant and the history.

A worker sees the two as separate mounts, so it cannot rename from one to the other itself.
"""

import os
import sys
from contextlib import suppress
from dataclasses import replace

from stockade.calls.requests import Rename
from stockade.history.steps import (
    INCOMING,
    LAYERS,
    HistorySetup,
)
from stockade.monitor.sandboxes import process
from stockade.monitor.sandboxes.specs import bare_spec
from stockade_policy.builtin import TRANSIT
from stockade_policy.paths import join, within, within_any
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import SandboxError

TIMEOUT_SECONDS = 600

_RENAME = "import os, sys; os.rename(*sys.argv[1:])"


def _is_allowed(source: str, target: str, history: HistorySetup, layers: str) -> bool:
    """Allow only the rename of a holder, and only between the write grants and this history.

    The request is untrusted, and the sandbox that renames can write more than the worker can.
    """
    if any(os.path.normpath(path) != path or "\0" in path for path in (source, target)):
        return False
    incoming = join(history.folder, INCOMING)
    if os.path.dirname(target) == incoming:
        return os.path.basename(source).startswith(TRANSIT) and within_any(source, history.roots)
    from_history = within(source, layers) or os.path.dirname(source) == incoming
    return from_history and os.path.basename(target).startswith(TRANSIT) and os.path.dirname(target) in history.roots


async def rename(policy: Policy, request: Rename, history: HistorySetup, scratch: str) -> bool:
    """Rename a holder in a sandbox that has both paths on one mount, and that runs nothing else.

    `scratch` is the folder that contains the history's layers. Return False if the rename is refused or fails.
    """
    source, target = request.source, request.target
    layers = join(scratch, LAYERS)
    if not _is_allowed(source, target, history, layers):
        return False
    root = next(root for root in history.roots if within(source, root) or within(target, root))
    above_both = os.path.commonpath([root, scratch if within(source, layers) else history.folder])
    argv = [sys.executable, "-I", "-S", "-c", _RENAME, source, target]
    with suppress(SandboxError):
        spec = replace(bare_spec(policy), write=(above_both,))
        ended = await process.run(spec, argv, "", TIMEOUT_SECONDS, confined=policy.document.sandbox)
        return ended.code == 0
    return False
