"""Starting to serve: the workers first, so that they come up while the SDK is imported."""

from collections.abc import Callable

import uvloop

from stockade.collector import collector_off
from stockade.monitor.audit import telemetry
from stockade.monitor.gate import Gate
from stockade.monitor.reload import ForRoots, ReloadingGate


def serve(name: str, build: Callable[[], Gate], for_roots: ForRoots | None = None) -> None:
    with collector_off():
        reloading = ReloadingGate(build)
        reloading.start()
        telemetry.start()
        from stockade.protocol.server import Front

    uvloop.run(Front(name, reloading, for_roots).serve_stdio())
