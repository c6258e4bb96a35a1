"""Starting to serve: the workers first, so that they come up while the SDK is imported."""

import gc
import logging
from collections.abc import Callable, Sequence

import uvloop

from stockade.front.gate import Gate

_log = logging.getLogger(__name__)


def serve(name: str, gate: Gate, for_roots: Callable[[Sequence[str]], Gate] | None = None) -> None:
    for warning in gate.policy.warnings:
        _log.warning("%s", warning)
    for service in gate.services:
        service.warm()
    # The import makes a great many objects and frees few: collecting would only cost time.
    gc.disable()
    from stockade.front.server import Front

    gc.freeze()
    gc.enable()
    uvloop.run(Front(f"stockade-{name}", gate, for_roots).serve_stdio())
