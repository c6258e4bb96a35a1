"""Third-party servers as the monitor sees them. The model is shown only definitions that a person has pinned."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Iterator

from stockade.calls.arguments import Arguments, ThirdPartyArguments
from stockade.calls.text import redact
from stockade.calls.tool import Approval, Denied, Failure, Reply, Tool
from stockade.monitor.launcher import Launcher
from stockade.monitor.service import Deadline, Plan, Sample, Service
from stockade.programs.report import with_landings
from stockade.programs.unreached import local_trouble, with_trouble
from stockade.wrapped.connection import START_SECONDS, Connection
from stockade.wrapped.definitions import KINDS, Json, Kind, Pin, Pins, difference, layered_pins
from stockade.wrapped.listing import Listing
from stockade.wrapped.offers import RESOURCES, Definition, Offers, offered_name
from stockade.wrapped.replies import Answer
from stockade_policy import arguments as argument_rules
from stockade_policy.decision import Decision, allow, deny
from stockade_policy.loading.load import pins_path
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import SandboxError

LISTING_SECONDS = 15  # a slow server must not keep the others' tools from the client
REPORTING_SECONDS = 30  # a call reports its own timeout, with what the relay refused it
MAX_TOLD = 5000

_log = logging.getLogger(__name__)


class Wrapped(Service):
    name = "servers"
    tools: dict[str, Tool] = {}  # noqa: RUF012
    keeps_results = True

    def __init__(self, policy: Policy, launcher: Launcher) -> None:
        super().__init__(policy, launcher)
        self.connections = {name: Connection(name, policy, launcher.locks) for name in policy.server_files}
        self._reviewed: dict[str, Listing] = {}
        self._told: set[str] = set()  # the digests of withheld definitions that the person has been shown
        self._down: set[str] = set()
        self._checks: dict[str, asyncio.Task[None]] = {}
        pins = Pins()
        try:
            if self.connections:
                pins = layered_pins([pins_path(source) for source in policy.sources])
        except Failure as failure:
            _log.error("%s", failure)
        self._offers = {name: Offers(connection, pins) for name, connection in self.connections.items()}
        self.tools = {}
        self._origins: dict[str, tuple[Offers, Definition | None]] = {}
        for offers in self._offers.values():
            for tool, definition in offers.rows():
                if tool.name not in self.tools:
                    self.tools[tool.name] = tool
                    self._origins[tool.name] = offers, definition

    @property
    def warnings(self) -> Iterator[str]:
        for name, offers in self._offers.items():
            if not any(offers.pins.values()):
                yield f"No tool of the server '{name}' is offered until you run `stockade policy pin`."
            elif offers.misspelt:
                yield f"Every call to the server '{name}' is refused: {offers.misspelt.reason}."

    def _stands(self, offers: Offers, definition: Definition) -> bool:
        """As far as is known without starting the server."""
        current = offers.connection.current
        is_up = offers.connection.name not in self._down
        return is_up and (current is None or offers.is_unchanged(definition, current.pins))

    def offers(self, tool: Tool) -> bool:
        offers, definition = self._origins[tool.name]
        return bool(definition and definition.kind == "tools" and self._stands(offers, definition))

    def prompts(self) -> Iterator[Tool]:
        for name, (offers, definition) in self._origins.items():
            if definition and definition.kind == "prompts" and self._stands(offers, definition):
                yield self.tools[name]

    def resources(self, kind: Kind) -> Iterator[tuple[Tool, str, Pin]]:
        """The row that reads each, and its URI or template."""
        for server, offers in self._offers.items():
            for uri, pin in offers.pins[kind].items():
                if self._stands(offers, Definition(kind, uri)):
                    yield self.tools[RESOURCES + server], uri, pin

    def reader_of(self, uri: str) -> str | None:
        return next((RESOURCES + server for server, offers in self._offers.items() if offers.resource(uri)), None)

    async def refresh(self) -> None:
        for name, offers in self._offers.items():
            if name not in self._checks or self._checks[name].done():
                self._checks[name] = asyncio.create_task(self._check(offers))
        if self._checks:
            await asyncio.wait(self._checks.values(), timeout=LISTING_SECONDS)

    async def _check(self, offers: Offers) -> None:
        try:
            await self._ready(offers)
        except (Failure, Denied, SandboxError) as error:
            self._down.add(offers.connection.name)
            _log.error("%s", offers.connection.explained(error))

    async def _ready(self, offers: Offers) -> Listing:
        connection = offers.connection
        current = await connection.ready()
        self._down.discard(connection.name)
        if self._reviewed.get(connection.name) is not current:
            self._reviewed[connection.name] = current
            self._tell_of_withheld(offers, current)
        return current

    def _tell_of_withheld(self, offers: Offers, current: Listing) -> None:
        for kind in KINDS:
            for name, new in current.pins[kind].items():
                is_news = new.sha256 not in self._told and len(self._told) < MAX_TOLD
                if is_news and not offers.is_unchanged(Definition(kind, name), current.pins):
                    self._told.add(new.sha256)
                    shown = offered_name(offers.connection, name) if kind in ("tools", "prompts") else name
                    change = difference(offers.pins[kind].get(name), new)
                    _log.warning("%s is withheld until `stockade policy pin`:\n%s", shown, change)

    def _target(self, tool: Tool, values: Json) -> tuple[Offers, Definition]:
        offers, definition = self._origins[tool.name]
        definition = definition or offers.resource(str(values["uri"]))
        if not definition:
            rule = f"{offers.connection.key}.resources"
            raise Denied(deny(rule, "no such resource is offered", "Use one from the list."))
        return offers, definition

    def _decide(self, offers: Offers, definition: Definition, values: Json) -> Decision:
        connection = offers.connection
        if definition.kind in ("resources", "templates"):
            return allow(f"{connection.key}.resources")
        refusal = offers.misspelt
        if rules := connection.entry.arguments:
            limited = offers.limited(definition)
            refusal = refusal or argument_rules.refusal(
                connection.name, rules, limited, values, connection.policy.files
            )
        return refusal or allow(f"{connection.key}.{definition.kind}")

    def uses_grants(self, tool: Tool) -> bool:
        return False  # each server has its own

    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        assert isinstance(arguments, ThirdPartyArguments)
        offers, definition = self._target(tool, arguments.values)
        connection = offers.connection
        deadline = Deadline(START_SECONDS + connection.timeout + REPORTING_SECONDS, f"{connection.key}.timeout")
        unrecorded = ""
        if connection.grants.is_unrecorded and tool.mutates:
            unrecorded = f"the server writes in place ({connection.key}.write), so its changes are not recorded"
        return Plan(
            self._decide(offers, definition, arguments.values), deadline, connection.grants.turn, unrecorded=unrecorded
        )

    def _require_pinned(self, offers: Offers, definition: Definition, current: Listing) -> None:
        if not offers.is_unchanged(definition, current.pins):
            reason = f"the definition of {definition.name} has changed since it was pinned"
            raise Denied(deny(f"{offers.connection.key}.pins", reason, "The user can run `stockade policy pin`."))

    async def run(self, tool: Tool, arguments: Arguments, approval: Approval) -> Reply:
        assert isinstance(arguments, ThirdPartyArguments)
        offers, definition = self._target(tool, arguments.values)
        connection = offers.connection
        method, params = _request(definition, arguments.values)
        landings: list[Reply] = []
        if not approval.change:  # a server can write in a call that only claims to read
            approval = Approval(change=os.urandom(4).hex(), tool=tool.name)
        try:
            self._require_pinned(offers, definition, await self._ready(offers))
            async with asyncio.timeout(connection.timeout):
                raw = await connection.call(method, params, approval, landings)
            reply = Answer(self.policy.document.limits, connection.secrets).read(method, raw)
        except Failure as failure:
            reply = Reply(redact(str(failure), connection.secrets), failed=True)
        except TimeoutError:
            advice = "Check whether the change was made." if tool.mutates else "Ask for less."
            text = f"Timed out after {connection.timeout:g} s ({connection.key}.timeout). {advice}"
            reply = Reply(text, failed=True, timed_out=True)
        reply = with_landings(reply, landings)
        trouble = connection.take_trouble()
        if reply.failed and self.policy.document.sandbox and not connection.entry.url:
            trouble += local_trouble(arguments.values.values(), connection.entry.network)
        return with_trouble(reply, list(dict.fromkeys(trouble)), connection.key)

    async def samples(self) -> list[Sample]:
        samples = []
        problems = [f"{key}: {why}" for key, why in self.policy.out_of_service.items() if key.startswith("servers.")]
        for name, connection in self.connections.items():
            try:
                spec, _, found = await connection.grants.prepare()
                samples.append(Sample(f"server {name}", dataclasses.replace(spec, home=""), connection.policy, found))
            except Failure as failure:
                problems.append(str(failure))
        if problems:
            raise Failure("; ".join(problems))
        return samples

    async def close(self) -> None:
        for check in self._checks.values():
            check.cancel()
        await asyncio.gather(*self._checks.values(), return_exceptions=True)
        for connection in self.connections.values():
            await connection.stop()


def _request(definition: Definition, values: Json) -> tuple[str, Json]:
    if definition.kind in ("resources", "templates"):
        return "resources/read", {"uri": values["uri"]}
    method = "tools/call" if definition.kind == "tools" else "prompts/get"
    return method, {"name": definition.name, "arguments": values}
