"""Inside the code sandbox: runs one script in Monty, and sends its tool calls out to the monitor."""

import asyncio
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

import pydantic_monty as monty

MAX_OUTPUT = 1 << 20


def _send(message: dict[str, object]) -> None:
    sys.stdout.write(json.dumps(message, allow_nan=False) + "\n")
    sys.stdout.flush()


class _Monitor:
    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._slots = asyncio.Semaphore(16)

    async def listen(self, reader: asyncio.StreamReader) -> None:
        while line := await reader.readline():
            message = json.loads(line)
            waiter = self._waiting.pop(message.get("id"), None)
            if waiter and not waiter.done():
                waiter.set_result(message)

    def function(self, name: str) -> Callable[..., Any]:
        async def call(*positional: object, **arguments: object) -> Any:
            if positional:
                raise TypeError(f"{name} takes keyword arguments only")
            async with self._slots:
                number = next(self._ids)
                _send({"id": number, "method": name, "params": arguments})
                message = await self._waiting.setdefault(number, asyncio.Future())
            if "error" not in message:
                if "cut" in message["result"]:  # not RuntimeError, which a script may catch in order to try again
                    raise OverflowError(message["result"]["cut"])
                return message["result"]["value"]
            text = message["error"]["message"]
            raise PermissionError(text) if text.startswith("Access denied") else RuntimeError(text)

        return call


async def _run() -> None:
    reader = asyncio.StreamReader(limit=1 << 30)
    monitor = _Monitor()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    request = json.loads(await reader.readline())
    job = request["params"]
    printed = monty.CollectString(MAX_OUTPUT)
    listening = asyncio.create_task(monitor.listen(reader))
    functions = {name: monitor.function(name) for name in job["functions"]}
    returned = error = ""
    try:
        async with monty.AsyncMonty(binary_path=job["binary"]) as pool, pool.checkout(limits=job["limits"]) as session:
            value = await session.feed_run(job["code"], external_lookup=functions, print_callback=printed)
        if value is not None:
            returned = value if isinstance(value, str) else repr(value)
    except (monty.MontyRuntimeError, monty.MontySyntaxError) as failure:
        error = failure.display()
    except (monty.MontyError, ValueError, RecursionError) as failure:
        error = f"{type(failure).__name__}: {failure}"
    output = printed.output + returned
    if len(output) > MAX_OUTPUT:
        output = f"{output[:MAX_OUTPUT]}\n[... {len(output) - MAX_OUTPUT} more characters, not kept]"
    error = "\n".join(line[:1000] for line in error.splitlines()[-30:])
    _send({"id": request["id"], "result": {"output": output, "error": error}})
    listening.cancel()


def main() -> None:
    asyncio.run(_run())
