"""What a third-party server says that it offers."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.monitor.sandboxes.peer import Gone, Peer, Rejected
from stockade.wrapped.blanking import redact
from stockade.wrapped.cleaning import Cleaner, Json, clean
from stockade.wrapped.definitions import (
    INSTRUCTIONS,
    KINDS,
    Kind,
    Pin,
    pin_of,
    pin_of_instructions,
    pin_of_prompt,
    pin_of_resource,
)
from stockade_policy.decision import first_match
from stockade_policy.model import Server

MAX_LISTED = 2000  # of each kind
MAX_DEFINITION = 200_000
MAX_NAME = 2000
METHOD_NOT_FOUND = -32601


class _List(NamedTuple):
    method: str
    key: str  # the field that names a definition
    section: str  # of the server's capabilities, and of its entry in the policy
    pin: Callable[[Json, Cleaner], Pin]


_LISTS: dict[Kind, _List] = {
    "tools": _List("tools/list", "name", "tools", pin_of),
    "prompts": _List("prompts/list", "name", "prompts", pin_of_prompt),
    "resources": _List("resources/list", "uri", "resources", pin_of_resource),
    "templates": _List("resources/templates/list", "uri_template", "resources", pin_of_resource),
}
_Definitions = Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_LISTED)]


class _Page(msgspec.Struct, rename="camel"):
    tools: _Definitions = []
    prompts: _Definitions = []
    resources: _Definitions = []
    templates: _Definitions = msgspec.field(default=[], name="resourceTemplates")
    next_cursor: str | None = None


class _Names(msgspec.Struct, rename="camel"):
    name: object = None
    uri: object = None
    uri_template: object = None


class _Greeting(msgspec.Struct):
    capabilities: dict[str, object] = {}
    instructions: str | None = None


@dataclass
class Listing:
    pins: dict[Kind, dict[str, Pin]] = field(default_factory=lambda: {kind: {} for kind in KINDS})
    unusable: dict[str, str] = field(default_factory=dict)  # why each item is left out, by a name that is safe to show
    left_out: dict[Kind, dict[str, str]] = field(default_factory=dict)  # the same for definitions, by their own names
    notes: dict[str, list[str]] = field(default_factory=dict)  # what was changed, and in which definitions
    tasks: set[str] = field(default_factory=set)  # the tools that must be called as tasks
    completes: bool = False  # whether the server has the `completions` capability

    def add(self, kind: Kind, name: str, pin: Pin, cleaner: Cleaner) -> None:
        self.pins[kind][name] = pin
        for note in dict.fromkeys(cleaner.notes):
            self.notes.setdefault(note, []).append(name)


def is_listed(entry: Server, kind: Kind, name: str) -> bool:
    if kind == "instructions":
        return True
    return bool(first_match(getattr(entry, _LISTS[kind].section), name))


async def _definitions(peer: Peer, kind: Kind) -> AsyncIterator[msgspec.Raw]:
    """Yield the definitions from every page of a list.

    In the protocol an empty cursor is a cursor. But some servers end a list with one, and then refuse it or start over.
    """
    params: dict[str, str] = {}
    first: list[msgspec.Raw] = []
    count = 0
    while True:
        try:
            page = msgspec.json.decode(await peer.request(_LISTS[kind].method, params), type=_Page)
        except Rejected:
            if params.get("cursor") == "":
                return
            raise
        definitions = getattr(page, kind)
        if not params:
            first = definitions
        elif params["cursor"] == "" and (definitions == first or (not definitions and page.next_cursor == "")):
            return
        count += max(1, len(definitions))
        if count > MAX_LISTED:
            raise Failure(f"it has over {MAX_LISTED} {kind}")
        for raw in definitions:
            yield raw
        if page.next_cursor is None:
            return
        params = {"cursor": page.next_cursor}


async def _add_definitions(listing: Listing, peer: Peer, entry: Server, kind: Kind, secrets: Sequence[str]) -> None:
    async for raw in _definitions(peer, kind):
        name = getattr(msgspec.json.decode(raw, type=_Names), _LISTS[kind].key)
        if not isinstance(name, str):
            listing.unusable[f"one of its {kind}"] = "it has no name"
        elif is_listed(entry, kind, name):
            shown = redact(name, secrets)
            try:
                if len(raw) > MAX_DEFINITION:
                    raise Failure(f"its definition has over {MAX_DEFINITION} bytes")
                if shown != name or (kind != "tools" and clean(name, MAX_NAME) != name):  # a URI is shown as it is
                    raise Failure("its name is too long, or has a secret or an invisible character")
                definition = msgspec.json.decode(raw, type=Json)
                cleaner = Cleaner(secrets)
                listing.add(kind, name, _LISTS[kind].pin(definition, cleaner), cleaner)
                if kind == "tools" and _member(definition.get("execution"), "taskSupport") == "required":
                    listing.tasks.add(name)
            except (Failure, msgspec.ValidationError) as failure:
                listing.unusable[one_line(shown[:100])] = str(failure)
                listing.left_out.setdefault(kind, {})[name] = str(failure)


def _member(value: object, key: str) -> object:
    return value.get(key) if isinstance(value, dict) else None


async def read(peer: Peer, entry: Server, raw_greeting: msgspec.Raw, secrets: Sequence[str]) -> Listing:
    greeting = msgspec.json.decode(raw_greeting, type=_Greeting)
    capabilities = greeting.capabilities
    listing = Listing(completes="completions" in capabilities)
    if greeting.instructions:
        cleaner = Cleaner(secrets)
        listing.add("instructions", INSTRUCTIONS, pin_of_instructions(greeting.instructions, cleaner), cleaner)
    if entry.resources and _member(capabilities.get("resources"), "subscribe"):
        listing.unusable["subscribing to resources"] = "a client must read one again to see a change"
    other_kinds = [kind for kind in _LISTS if kind != "tools" and _LISTS[kind].section in capabilities]
    if "tools" in capabilities or not other_kinds:
        await _add_definitions(listing, peer, entry, "tools", secrets)
    for kind in other_kinds:
        try:
            if getattr(entry, _LISTS[kind].section):
                await _add_definitions(listing, peer, entry, kind, secrets)
        except Gone:
            raise
        except (Failure, msgspec.DecodeError) as failure:  # the server's tools still work
            if not (kind == "templates" and isinstance(failure, Rejected) and failure.code == METHOD_NOT_FOUND):
                listing.unusable[f"the list of {kind}"] = one_line(redact(str(failure), secrets)[:200])
    return listing
