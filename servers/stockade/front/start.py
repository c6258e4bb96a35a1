"""Starting to serve: the workers first, so that they come up while the SDK is imported."""

import gc
from collections.abc import Callable, Sequence

import uvloop

from stockade.front import telemetry
from stockade.front.gate import Gate
from stockade.front.live import Live


def serve(name: str, build: Callable[[], Gate], for_roots: Callable[[Sequence[str]], Gate] | None = None) -> None:
    live = Live(build)
    live.start()
    telemetry.start()
    # The import makes a great many objects and frees few: collecting would only cost time.
    gc.disable()
    from stockade.front.server import Front

    gc.freeze()
    gc.enable()
    uvloop.run(Front(name, live, for_roots).serve_stdio())
