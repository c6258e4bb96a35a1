"""Starting to serve: the workers first, so that they come up while the SDK is imported."""

import gc
from collections.abc import Callable

import uvloop

from stockade.monitor.audit import telemetry
from stockade.monitor.gate import Gate
from stockade.monitor.reload import ForRoots, ReloadingGate


def serve(name: str, build: Callable[[], Gate], for_roots: ForRoots | None = None) -> None:
    reloading = ReloadingGate(build)
    reloading.start()
    telemetry.start()
    # The import makes a great many objects and frees few: collecting would only cost time.
    gc.disable()
    from stockade.protocol.server import Front

    gc.freeze()
    gc.enable()
    uvloop.run(Front(name, reloading, for_roots).serve_stdio())
