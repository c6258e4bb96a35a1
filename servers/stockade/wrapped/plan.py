"""Third-party servers as the monitor sees them. The model is shown only definitions that a person has pinned."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile

from stockade.calls.arguments import Arguments, ThirdPartyArguments
from stockade.calls.text import one_line
from stockade.calls.tool import Approval, Denied, Failure, Reply, Tool
from stockade.monitor.asking.consent import Ask, nobody_to_ask
from stockade.monitor.offering import PROMPT, ThirdPartyService
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.peer import Rejected
from stockade.monitor.service import Call, Deadline, Plan, Sample, Service
from stockade.programs.relay_refusals import localhost_refusals, with_relay_refusals
from stockade.programs.report import with_landings
from stockade.wrapped.blanking import redact
from stockade.wrapped.bypasses import bypasses
from stockade.wrapped.cleaning import Json
from stockade.wrapped.connection import START_SECONDS, Connection
from stockade.wrapped.definitions import INSTRUCTIONS, KINDS, Kind, Pin, Pins, difference, layered_pins
from stockade.wrapped.listing import Listing
from stockade.wrapped.offers import COMPLETE, RESOURCES, Definition, Offers, offered_name
from stockade.wrapped.replies import ReplyBuilder
from stockade_policy import arguments as argument_rules
from stockade_policy.decision import Decision, allow, deny
from stockade_policy.loading.load import pins_path
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import SandboxError

LISTING_SECONDS = 15  # a slow server must not keep the others' tools from the client
LAUNCH_SECONDS = 1  # nor may a slow launch hold up our own start
GRACE_SECONDS = 30  # added to the gate's deadline, so that a call can report its own timeout first
MAX_WARNED = 5000  # withheld definitions that are reported on stderr

_log = logging.getLogger(__name__)


class Wrapped(ThirdPartyService):
    name = "servers"
    tools: dict[str, Tool] = {}  # noqa: RUF012
    keeps_results = True

    def __init__(self, policy: Policy, launcher: Launcher) -> None:
        super().__init__(policy, launcher)
        self.connections = {name: Connection(name, policy, launcher.locks) for name in policy.server_files}
        self._reviewed: dict[str, Listing] = {}
        self._warned_digests: set[str] = set()  # the digests of withheld definitions that the person has been shown
        self._down: set[str] = set()
        self._refreshes: dict[str, asyncio.Task[None]] = {}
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
            yield from bypasses(offers)

    def _can_offer(self, offers: Offers, definition: Definition) -> bool:
        """Return whether the server is up and the definition matches its pin. No server is started to find out."""
        current = offers.connection.current
        is_up = offers.connection.name not in self._down
        return is_up and (current is None or offers.is_unchanged(definition, current.pins))

    def offers(self, tool: Tool) -> bool:
        offers, definition = self._origins[tool.name]
        return bool(definition and definition.kind == "tools" and self._can_offer(offers, definition))

    def instructions(self, is_off: Callable[[Tool], bool]) -> str:
        """Return the instructions of the servers that offer a tool or a prompt. No server is started for this."""
        in_use = {
            offers
            for name, (offers, definition) in self._origins.items()
            if definition and not is_off(self.tools[name])
        }
        return "\n\n".join(
            offers.instructions
            for offers in self._offers.values()
            if offers in in_use
            and offers.pins["instructions"]
            and self._can_offer(offers, Definition("instructions", INSTRUCTIONS))
        )

    def prompts(self) -> Iterator[tuple[Tool, Json]]:
        for name, (offers, definition) in self._origins.items():
            if definition and name.startswith(PROMPT) and self._can_offer(offers, definition):
                yield self.tools[name], _prompt(name.removeprefix(PROMPT), offers.pin(definition))

    def resources(self, kind: Kind) -> Iterator[tuple[Tool, Json]]:
        key = "uriTemplate" if kind == "templates" else "uri"
        for server, offers in self._offers.items():
            for uri, pin in offers.pins[kind].items():
                if self._can_offer(offers, Definition(kind, uri)):
                    shown = {key: uri, "description": pin.description or None, **pin.schema, **pin.details}
                    yield self.tools[RESOURCES + server], shown

    def reader_of(self, uri: str) -> str | None:
        """A pin wins over a link, so that no server can take over another's resource by linking to it."""
        servers = [name for name, offers in self._offers.items() if offers.resource(uri)]
        servers += [name for name, offers in self._offers.items() if offers.has_linked(uri)]
        return RESOURCES + servers[0] if servers else None

    def completer_of(self, kind: Kind, name: str) -> str | None:
        rows = [COMPLETE + PROMPT + name]
        if kind == "templates":
            rows = [
                COMPLETE + RESOURCES + server for server, offers in self._offers.items() if name in offers.pins[kind]
            ]
        return next((row for row in rows if row in self.tools), None)

    async def start_ahead(self) -> None:
        """Start the servers that the client's first `tools/list` would.

        One with a granted folder waits for that request, since the event loop must watch its folder while it runs.
        """
        if self.policy.document.tools.mode != "direct":
            return
        early = [offers for offers in self._offers.values() if not offers.connection.policy.files.grants]
        for offers in early:
            self._refreshes[offers.connection.name] = asyncio.create_task(self._refresh_server(offers))
        with suppress(TimeoutError):
            async with asyncio.timeout(LAUNCH_SECONDS):
                for offers in early:
                    await offers.connection.was_launched.wait()

    async def refresh(self) -> None:
        for name, offers in self._offers.items():
            if name not in self._refreshes or self._refreshes[name].done():
                self._refreshes[name] = asyncio.create_task(self._refresh_server(offers))
        if self._refreshes:
            await asyncio.wait(self._refreshes.values(), timeout=LISTING_SECONDS)

    async def _refresh_server(self, offers: Offers) -> None:
        try:
            await self._ready(offers)
        except (Failure, Denied, SandboxError) as error:
            self._down.add(offers.connection.name)
            _log.error("%s", offers.connection.explained(error))

    async def _ready(self, offers: Offers, ask: Ask = nobody_to_ask) -> Listing:
        connection = offers.connection
        current = await connection.ready(ask)
        self._down.discard(connection.name)
        if self._reviewed.get(connection.name) is not current:
            self._reviewed[connection.name] = current
            self._warn_of_withheld(offers, current)
        return current

    def _clashes(self, offers: Offers, kind: Kind, current: Listing) -> dict[str, str]:
        """Return the definitions whose offered name is taken, each with an explanation. Pinning cannot help them.

        An earlier server keeps a name. Within one server, the definition that is pinned keeps it.
        """
        if kind not in ("tools", "prompts"):
            return {}
        connection = offers.connection
        earlier = takewhile(lambda other: other is not offers, self._offers.values())
        taken = {offered_name(other.connection, name) for other in earlier for name in other.pins["tools"]}
        owners: dict[str, str] = {}
        clashes = {}
        for name in sorted(current.pins[kind], key=lambda name: name not in offers.pins[kind]):
            offered = offered_name(connection, name)
            if kind == "tools" and offered in taken:
                clashes[name] = f"{offered} is left out: another tool has that name. Set {connection.key}.prefix"
            elif owners.setdefault(offered, name) != name:
                clashes[name] = one_line(f"{name} is left out: {owners[offered]} is offered as {offered} too")
        return clashes

    def _warn_of_withheld(self, offers: Offers, current: Listing) -> None:
        """Warn the person, once, of each definition that is new, changed or cannot be offered."""
        for kind in KINDS:
            for name in offers.pins[kind]:
                if why := _why_left_out(offers, Definition(kind, name), current):
                    offers.connection.reports.warn_once(f"has a pinned definition that cannot be offered. {why}")
            clashes = self._clashes(offers, kind, current)
            for name, new in current.pins[kind].items():
                old = offers.pins[kind].get(name)
                if name in clashes:
                    offers.connection.reports.warn_once(f"has a name that is taken. {clashes[name]}")
                    continue
                if old == new or (kind == "resources" and offers.has_linked(name) and not old):
                    continue
                if old and old.holds_for(new):
                    offers.connection.reports.warn_once("has more to show than is pinned. Run `stockade policy pin`")
                elif new.sha256 not in self._warned_digests and len(self._warned_digests) < MAX_WARNED:
                    self._warned_digests.add(new.sha256)
                    shown = offered_name(offers.connection, name) if kind in ("tools", "prompts") else name
                    if kind == "instructions":
                        shown = f"The new text of the instructions of '{offers.connection.name}'"
                    _log.warning("%s is withheld until `stockade policy pin`:\n%s", shown, difference(old, new))

    def _target(self, tool: Tool, values: Json) -> tuple[Offers, Definition | None]:
        """Return the server and the definition that a call is for.

        A resource known only from a link has no definition.
        """
        offers, definition = self._origins[tool.name]
        if definition:
            return offers, definition
        if tool.name.startswith(COMPLETE):
            if (template := str(values["of"])) in offers.pins["templates"]:
                return offers, Definition("templates", template)
        elif (definition := offers.resource(str(values["uri"]))) or offers.has_linked(str(values["uri"])):
            return offers, definition
        rule = f"{offers.connection.key}.resources"
        raise Denied(deny(rule, "no such resource is offered", "Use one from the list."))

    def _decide_completion(self, offers: Offers, definition: Definition) -> Decision:
        """Refuse to complete where a limit applies, since suggestions could name what that limit keeps hidden."""
        entry, key = offers.connection.entry, offers.connection.key
        if definition.kind == "prompts" and offers.limited_arguments(definition):
            return deny(f"{key}.arguments", "a prompt with limited arguments is not completed", "Type the value.")
        if definition.kind == "templates" and "*" not in entry.resources:
            return deny(f"{key}.resources", "a template is completed only if every URI is allowed", "Type the value.")
        return offers.misspelt or allow(f"{key}.{'prompts' if definition.kind == 'prompts' else 'resources'}")

    def _decide(self, tool: Tool, offers: Offers, definition: Definition | None, values: Json) -> Decision:
        connection = offers.connection
        if definition and tool.name.startswith(COMPLETE):
            return self._decide_completion(offers, definition)
        if not definition or definition.kind in ("resources", "templates"):
            return allow(f"{connection.key}.resources")
        refusal = offers.misspelt
        if rules := connection.entry.arguments:
            limited = offers.limited(definition)
            refusal = refusal or argument_rules.check_arguments(
                connection.name, rules, limited, values, connection.policy.files
            )
        return refusal or allow(f"{connection.key}.{definition.kind}")

    def uses_grants(self, tool: Tool) -> bool:
        return False  # each server has its own grants

    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        assert isinstance(arguments, ThirdPartyArguments)
        offers, definition = self._target(tool, arguments.values)
        connection = offers.connection
        deadline = Deadline(START_SECONDS + connection.timeout + GRACE_SECONDS, f"{connection.key}.timeout")
        unrecorded = ""
        if connection.grants.is_unrecorded and tool.mutates:
            unrecorded = f"the server writes in place ({connection.key}.write), so its changes are not recorded"
        return Plan(
            self._decide(tool, offers, definition, arguments.values),
            deadline,
            connection.grants.turn,
            unrecorded=unrecorded,
        )

    def _require_pinned(self, offers: Offers, definition: Definition, current: Listing) -> None:
        """Refuse the call if the server has changed the definition since the person reviewed it."""
        if why := _why_left_out(offers, definition, current):
            instead = "The user can look at the server's entry. Pinning again does not help."
            raise Denied(deny(offers.connection.key, why, instead))
        if not offers.is_unchanged(definition, current.pins):
            reason = f"the definition of {definition.name} has changed since it was pinned"
            raise Denied(deny(f"{offers.connection.key}.pins", reason, "The user can run `stockade policy pin`."))

    async def run(self, tool: Tool, arguments: Arguments, call: Call) -> Reply:
        assert isinstance(arguments, ThirdPartyArguments)
        offers, definition = self._target(tool, arguments.values)
        connection = offers.connection
        builder = ReplyBuilder(self.policy.document.limits, connection.secrets)
        landings: list[Reply] = []
        if not call.approval.change:  # a server can write in a call that only claims to read
            approval = Approval(change=os.urandom(4).hex(), tool=tool.name)
            call = call._replace(consent=call.consent._replace(approval=approval))
        try:
            current = await self._ready(offers, call.consent.ask)
            if definition:
                self._require_pinned(offers, definition, current)
            method, params = _request(tool, definition, arguments.values, current)
            if method == "completion/complete" and not current.completes:
                return Reply(parts=({"values": []},))
            async with asyncio.timeout(connection.timeout):
                raw = await connection.call(method, params, call, landings)
            reply = builder.read(method, raw)
            offers.note_links(builder.links)
            for field in builder.dropped_fields:
                connection.reports.warn_once(f"has {field} in its replies, which is left out")
        except Rejected as rejected:
            reply = builder.error(rejected)
        except Failure as failure:
            reply = Reply(redact(str(failure), connection.secrets), failed=True)
        except TimeoutError:
            advice = "Check whether the change was made." if tool.mutates else "Ask for less."
            text = f"Timed out after {connection.timeout:g} s ({connection.key}.timeout). {advice}"
            reply = Reply(text, failed=True, timed_out=True)
        reply = with_landings(reply, landings)
        trouble = connection.take_trouble()
        if reply.failed and self.policy.document.sandbox and not connection.entry.url:
            trouble += localhost_refusals(arguments.values.values(), connection.entry.network)
        return with_relay_refusals(reply, list(dict.fromkeys(trouble)), connection.key)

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

    def hand_over(self, successor: Service | None) -> None:
        if isinstance(successor, Wrapped):
            for name in self.connections.keys() & successor.connections.keys():
                self.connections[name].hand_over(successor.connections[name])

    async def close(self) -> None:
        for task in self._refreshes.values():
            task.cancel()
        await asyncio.gather(*self._refreshes.values(), return_exceptions=True)
        await asyncio.gather(*(connection.stop() for connection in self.connections.values()))


def _prompt(name: str, pin: Pin) -> Json:
    arguments = [
        {
            "name": argument,
            "title": pin.details.get("argumentTitles", {}).get(argument),
            "description": about["description"] or None,
            "required": argument in pin.schema["required"],
        }
        for argument, about in pin.schema["properties"].items()
    ]
    return {
        "name": name,
        "title": pin.details.get("title"),
        "description": pin.description or None,
        "arguments": arguments or None,
    }


def _why_left_out(offers: Offers, definition: Definition, current: Listing) -> str:
    why = current.left_out.get(definition.kind, {}).get(definition.name)
    return one_line(redact(f"{definition.name} is left out, since {why}", offers.connection.secrets)) if why else ""


def _request(tool: Tool, definition: Definition | None, values: Json, current: Listing) -> tuple[str, Json]:
    if definition and tool.name.startswith(COMPLETE):
        reference = {"type": "ref/resource", "uri": definition.name}
        if definition.kind == "prompts":
            reference = {"type": "ref/prompt", "name": definition.name}
        return "completion/complete", {key: value for key, value in values.items() if key != "of"} | {"ref": reference}
    if not definition or definition.kind in ("resources", "templates"):
        return "resources/read", {"uri": values["uri"]}
    params = {"name": definition.name, "arguments": values}
    if definition.kind == "prompts":
        return "prompts/get", params
    return "tools/call", params | ({"task": {}} if definition.name in current.tasks else {})
