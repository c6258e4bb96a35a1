"""A small blocking MCP client over stdio. Unlike the SDK's, it will send anything, valid or not."""

import itertools
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import msgspec

Json = dict[str, Any]

# What a client sends when the person agrees to a confirmation.
YES: Json = {"action": "accept", "content": {"allow": True}}


class Silent(Exception):
    """The server ended, or did not answer in time."""


@dataclass(frozen=True)
class Result:
    message: Json

    @property
    def failed(self) -> bool:
        return "error" in self.message or bool(self.message["result"].get("isError"))

    @property
    def blocks(self) -> list[str]:
        if "error" in self.message:
            return [self.message["error"]["message"]]
        return [block.get("text", "") for block in self.message["result"].get("content", [])] or [""]

    @property
    def text(self) -> str:
        return self.blocks[0]

    @property
    def notice(self) -> str:
        return "\n".join(self.blocks[1:])


class Session:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str] | None = None, cwd: str | None = None) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=self._stderr, env=env, cwd=cwd, bufsize=0)
        assert self.process.stdin and self.process.stdout
        self._in, self._out = self.process.stdin.fileno(), self.process.stdout.fileno()
        os.set_blocking(self._in, False)
        self._ids, self._buffer = itertools.count(1), bytearray()
        self._replies: dict[object, Json] = {}
        self.notifications: list[Json] = []
        self.answer: Callable[[Json], Json] = lambda request: {}  # for requests from the server
        self.timeout = 30.0

    def initialize(self, **capabilities: Json) -> Json:
        client = {"name": "stockade-attack", "version": "1"}
        params = {"protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": client}
        reply = self.request("initialize", params)
        self.send({"method": "notifications/initialized"})
        return reply

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._in, rest) :]
            except BlockingIOError:  # the server may be waiting for us to read
                if select.select([self._out], [self._in], [], self.timeout)[0]:
                    self._buffer += os.read(self._out, 1 << 16)
            except BrokenPipeError:
                raise Silent(f"the server ended: {self.stderr[-500:]}") from None

    def send(self, message: Json) -> None:
        self.write(msgspec.json.encode({"jsonrpc": "2.0", **message}) + b"\n")

    def begin(self, method: str, params: Json) -> int:
        self.send({"id": (request_id := next(self._ids)), "method": method, "params": params})
        return request_id

    def wait(self, request_id: object) -> Json:
        deadline = time.monotonic() + self.timeout
        while request_id not in self._replies:
            message = msgspec.json.decode(self._line(deadline))
            if "method" not in message:
                self._replies[message.get("id")] = message
            elif "id" in message:
                self.send({"id": message["id"], "result": self.answer(message)})
            else:
                self.notifications.append(message)
        return self._replies.pop(request_id)

    def _line(self, deadline: float) -> bytes:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if not select.select([self._out], [], [], max(0, deadline - time.monotonic()))[0]:
                raise Silent(f"no answer in {self.timeout:g} s")
            if not (chunk := os.read(self._out, 1 << 16)):
                raise Silent(f"the server ended: {self.stderr[-500:]}")
            self._buffer += chunk
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        return line

    def request(self, method: str, params: Json | None = None) -> Json:
        return self.wait(self.begin(method, params or {}))

    def begin_call(self, tool: str, /, **arguments: object) -> int:
        plain = msgspec.to_builtins(arguments, enc_hook=os.fspath)
        return self.begin("tools/call", {"name": tool, "arguments": plain})

    def call(self, tool: str, /, **arguments: object) -> Result:
        return Result(self.wait(self.begin_call(tool, **arguments)))

    def cancel(self, request_id: int) -> None:
        self.send({"method": "notifications/cancelled", "params": {"requestId": request_id}})

    def tools(self) -> dict[str, Json]:
        return {tool["name"]: tool for tool in self.request("tools/list")["result"]["tools"]}

    @property
    def stderr(self) -> str:
        return os.pread(self._stderr.fileno(), 1 << 20, 0).decode(errors="replace")

    def close(self) -> None:
        with self.process, self._stderr:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
            self.process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
