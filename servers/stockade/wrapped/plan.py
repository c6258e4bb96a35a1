"""Third-party servers as the front sees them. The model is shown only definitions that a person has pinned."""

import asyncio
import base64
import dataclasses
import logging
import re
from collections.abc import Iterator
from typing import Annotated

import msgspec

from stockade.calls.text import redact
from stockade.calls.tool import Approval, Arguments, Denied, Failure, Foreign, Media, Reply, Tool
from stockade.monitor.service import Service
from stockade.wrapped.connection import START_SECONDS, Connection
from stockade.wrapped.definitions import Pin, difference, read_pins
from stockade_policy.decision import Decision, allow, deny, first_match
from stockade_policy.files import Files
from stockade_policy.loading.load import pins_path
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.spec import SandboxSpec

LISTING_SECONDS = 15  # a slow server must not keep the others' tools from the client
_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASS|AUTH|CREDENTIAL", re.IGNORECASE)

_log = logging.getLogger(__name__)


class _Resource(msgspec.Struct):
    text: str | None = None


class _Block(msgspec.Struct, rename="camel"):
    type: str
    text: str | None = None
    data: str = ""
    mime_type: str | None = None
    uri: str | None = None
    resource: _Resource | None = None


class _Result(msgspec.Struct, rename="camel"):
    content: Annotated[list[_Block], msgspec.Meta(max_length=100_000)] = []
    structured_content: msgspec.Raw = msgspec.Raw()
    is_error: bool | None = None


def offered_name(server: str, tool: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", f"{server}_{tool}")[:59]


class Wrapped(Service):
    name = "servers"
    tools: dict[str, Tool] = {}  # noqa: RUF012

    def __init__(self, policy: Policy, rules: Policy) -> None:
        super().__init__(policy, rules)
        self.connections = {name: Connection(name, policy) for name in policy.server_files}
        self._pins, self._told, self._down = dict[str, dict[str, Pin]](), set[str](), set[str]()
        self._checks: dict[str, asyncio.Task[None]] = {}
        try:
            self._pins = read_pins(pins_path(policy.sources[0])).servers if self.connections else {}
        except Failure as failure:
            _log.error("%s", failure)
        self.tools, self._origins = {}, dict[str, tuple[Connection, str]]()
        for server, connection in self.connections.items():
            entry = connection.entry
            for name, pin in self._pins.get(server, {}).items():
                if first_match(entry.tools, name) and (offered := offered_name(server, name)) not in self.tools:
                    self._origins[offered] = connection, name
                    self.tools[offered] = Tool(
                        offered, pin.description, Foreign, effect="destroys", open_world=True, schema=pin.schema,
                        asks=entry.sampling == "confirm",
                    )  # fmt: skip

    @property
    def unpinned(self) -> list[str]:
        return [name for name in self.connections if not self._pins.get(name)]

    def _is_pinned(self, connection: Connection, name: str, current: dict[str, Pin]) -> bool:
        pin = self._pins.get(connection.name, {}).get(name)
        return bool(pin and name in current and current[name].sha256 == pin.sha256)

    def offers(self, tool: Tool) -> bool:
        connection, name = self._origins[tool.name]
        current = connection.current
        return connection.name not in self._down and (current is None or self._is_pinned(connection, name, current))

    async def refresh(self) -> None:
        for name, connection in self.connections.items():
            if name not in self._checks or self._checks[name].done():
                self._checks[name] = asyncio.create_task(self._check(connection))
        if self._checks:
            await asyncio.wait(self._checks.values(), timeout=LISTING_SECONDS)

    async def _check(self, connection: Connection) -> None:
        try:
            await self._ready(connection)
        except (Failure, Denied, SandboxError) as error:
            self._down.add(connection.name)
            _log.error("%s", error)

    async def _ready(self, connection: Connection) -> dict[str, Pin]:
        current = await connection.ready()
        self._down.discard(connection.name)
        for name, new in current.items():
            if (
                new.sha256 not in self._told
                and not self._is_pinned(connection, name, current)
                and len(self._told) < 5000
            ):
                self._told.add(new.sha256)
                change = difference(self._pins.get(connection.name, {}).get(name), new)
                _log.warning(
                    "%s is withheld until `stockade policy pin`:\n%s", offered_name(connection.name, name), change
                )
        return current

    def decide(self, tool: Tool, arguments: Arguments) -> Decision:
        return allow(f"servers.{self._origins[tool.name][0].name}.tools")

    def deadline(self, tool: Tool, arguments: Arguments) -> tuple[float, str]:
        connection = self._origins[tool.name][0]
        seconds = connection.entry.timeout or self.policy.document.limits.timeouts.long
        return seconds + START_SECONDS * (connection.current is None), f"servers.{connection.name}.timeout"

    async def run(self, tool: Tool, arguments: Arguments, approval: Approval) -> Reply:
        assert isinstance(arguments, Foreign)
        (connection, name), notices = self._origins[tool.name], list[str]()
        try:
            if not self._is_pinned(connection, name, await self._ready(connection)) and self.rules.checked:
                reason = f"the definition of {tool.name} has changed since it was pinned"
                raise Denied(deny(f"servers.{connection.name}.pins", reason, "The user can run `stockade policy pin`."))
            text, media, failed = self._read(await connection.call(name, arguments.values, notices), notices)
        except Failure as failure:
            text, media, failed = str(failure), None, True
        secrets = [value for key, value in connection.entry.env.items() if _SECRET_NAME.search(key) and len(value) > 7]
        text = redact(text, secrets)
        whole = text if len(text) > self.policy.document.limits.output_chars else ""
        return Reply(text, "\n".join(notices), failed, media=media, whole=whole)

    def _read(self, raw: msgspec.Raw, notices: list[str]) -> tuple[str, Media | None, bool]:
        texts, media, dropped = [], None, 0
        try:
            result = msgspec.json.decode(raw, type=_Result)
            for block in result.content:
                kind, fits = block.mime_type or "", len(block.data) * 3 // 4 <= self.policy.document.limits.media_bytes
                if (text := block.resource.text if block.resource else block.uri or block.text) is not None:
                    texts.append(text)
                elif not media and fits and re.fullmatch(r"(image|audio)/[\w.+-]{1,50}", kind):
                    media = Media(base64.b64decode(block.data), kind, "")
                else:
                    dropped += 1
            whole = "\n".join(texts) if texts or media else bytes(result.structured_content).decode()
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise Failure(f"The server's reply is malformed: {str(error)[:200]}") from None
        notices += [
            f"Left out {dropped} blocks. A reply holds text and one image or sound (limits.media_bytes)."
        ] * bool(dropped)
        return whole, media, bool(result.is_error)

    def sandboxes(self) -> Iterator[tuple[str, SandboxSpec, Files | None]]:
        problems = [f"{key}: {why}" for key, why in self.policy.out_of_service.items() if key.startswith("servers.")]
        for name, connection in self.connections.items():
            try:
                yield f"server {name}", dataclasses.replace(connection.plan()[0], home=""), connection.policy.files
            except Failure as failure:
                problems.append(str(failure))
        if problems:
            raise Failure("; ".join(problems))

    async def close(self) -> None:
        for check in self._checks.values():
            check.cancel()
        await asyncio.gather(*self._checks.values(), return_exceptions=True)
        for connection in self.connections.values():
            await connection.stop()
