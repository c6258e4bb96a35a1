"""Starting to serve: the workers and third-party servers first, so that they come up while the SDK is imported."""

from collections.abc import Callable

import uvloop

from stockade.collector import collector_off
from stockade.monitor.audit import telemetry
from stockade.monitor.gate import Gate
from stockade.monitor.offering import ThirdPartyService
from stockade.monitor.reload import ForRoots, ReloadingGate


def serve(name: str, build: Callable[[], Gate], for_roots: ForRoots | None = None) -> None:
    with collector_off():
        reloading = ReloadingGate(build)
        reloading.start()
        telemetry.start()
    uvloop.run(_serve(name, reloading, for_roots))


async def _serve(name: str, reloading: ReloadingGate, for_roots: ForRoots | None) -> None:
    if third_parties := reloading.gate.service(ThirdPartyService):
        await third_parties.start_ahead()
    with collector_off():
        from stockade.protocol.server import Front

    await Front(name, reloading, for_roots).serve_stdio()
