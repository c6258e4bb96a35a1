"""A third party's definitions: cleaned, capped, and pinned."""

import difflib
import hashlib
import json
import os
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from stockade.calls.text import printable
from stockade.calls.tool import Failure
from stockade.wrapped.cleaning import MAX_DESCRIPTION, MAX_TEXT, Cleaner, Json

Kind = Literal["instructions", "tools", "prompts", "resources", "templates"]
KINDS: tuple[Kind, ...] = ("instructions", "tools", "prompts", "resources", "templates")
INSTRUCTIONS = "instructions"  # the name under which a server's instructions are pinned

FORMAT = 2  # 1 has no instructions, and nothing under `details`
MAX_INSTRUCTIONS = 10_000


class Pin(msgspec.Struct, omit_defaults=True):
    sha256: str  # of the definition as the server gave it
    description: str
    schema: Json  # of the arguments; for a resource, its name and type
    details: Json = {}  # whatever else is shown: titles, an output schema, a resource's annotations

    def holds_for(self, now: "Pin") -> bool:
        """Return whether all that is shown from this pin is still what the server says."""
        return self.sha256 == now.sha256 and all(now.details.get(key) == value for key, value in self.details.items())


class Pins(msgspec.Struct):
    """The pins file. Each table is keyed by the server, and then by the name or the URI."""

    version: int = FORMAT
    servers: dict[str, dict[str, Pin]] = {}  # their tools
    prompts: dict[str, dict[str, Pin]] = {}
    resources: dict[str, dict[str, Pin]] = {}
    templates: dict[str, dict[str, Pin]] = {}
    instructions: dict[str, dict[str, Pin]] = {}

    def table(self, kind: Kind) -> dict[str, dict[str, Pin]]:
        return self.servers if kind == "tools" else getattr(self, kind)

    def of(self, kind: Kind, server: str) -> dict[str, Pin]:
        return self.table(kind).setdefault(server, {})


class Annotations(msgspec.Struct):
    """The annotations of a resource or of a content block."""

    audience: Annotated[list[Literal["user", "assistant"]], msgspec.Meta(max_length=10)] | None = None
    priority: float | None = None

    def shown(self) -> Json:
        audience = {} if self.audience is None else {"audience": self.audience}
        return audience | ({} if self.priority is None else {"priority": min(max(self.priority, 0.0), 1.0)})


class _PromptArgument(msgspec.Struct):
    name: str
    title: str | None = None
    description: str | None = None
    required: bool | None = None


class _Prompt(msgspec.Struct):
    description: str | None = None
    arguments: list[_PromptArgument] | None = None


class _Resource(msgspec.Struct, rename="camel"):
    """The fields of a resource that are pinned. Its size and time of change are no part of what a person agreed to."""

    name: str
    description: str | None = None
    mime_type: str | None = None


def _details(definition: Json, cleaner: Cleaner, title: object = None) -> Json:
    """Return the details that every kind of definition can have, and note the fields that are left out."""
    for field in ("icons", "_meta", "size"):
        if definition.get(field):
            cleaner.notes.append(f"`{field}` is left out")
    title = definition.get("title") or title
    return {"title": cleaner.text(title, MAX_TEXT)} if title and isinstance(title, str) else {}


def pin_of(definition: Json, cleaner: Cleaner | None = None) -> Pin:
    """Return the pin of a tool. Raise `Failure` if the tool cannot be offered."""
    cleaner = cleaner or Cleaner()
    given = definition.get("inputSchema")
    description = definition.get("description") or ""
    if not isinstance(given, dict) or not isinstance(description, str):
        raise Failure("its definition is malformed")
    schema = cleaner.input_schema(given)
    hints = definition.get("annotations")
    hints = hints if isinstance(hints, dict) else {}
    if hints.keys() - {"title"}:
        cleaner.notes.append("The annotations are replaced by what `read_only` says")
    details = _details(definition, cleaner, hints.get("title"))
    if definition.get("outputSchema"):
        output_schema = cleaner.output_schema(definition["outputSchema"])
        if output_schema:
            details["outputSchema"] = output_schema
    return Pin(_digest(definition), cleaner.text(description, MAX_DESCRIPTION), schema, details)


def pin_of_prompt(definition: Json, cleaner: Cleaner) -> Pin:
    prompt = msgspec.convert(definition, _Prompt)
    arguments = prompt.arguments or []
    schema = {
        "properties": {each.name: {"description": each.description or ""} for each in arguments},
        "required": [each.name for each in arguments if each.required],
    }
    pin = pin_of({"description": prompt.description, "inputSchema": schema}, cleaner)
    pin.details = _details(definition, cleaner)
    if titles := {each.name: cleaner.text(each.title, MAX_TEXT) for each in arguments if each.title}:
        pin.details["argumentTitles"] = titles
    return pin


def pin_of_resource(definition: Json, cleaner: Cleaner) -> Pin:
    resource = msgspec.convert(definition, _Resource)
    mime_type = resource.mime_type and cleaner.text(resource.mime_type, MAX_TEXT)
    shown = {"name": cleaner.text(resource.name, MAX_TEXT), "mimeType": mime_type}
    details = _details(definition, cleaner)
    if given := definition.get("annotations"):
        if annotations := msgspec.convert(given, Annotations).shown():
            details["annotations"] = annotations
        if "lastModified" in given:
            cleaner.notes.append("`lastModified` is left out")
    return Pin(_digest(resource), cleaner.text(resource.description or "", MAX_DESCRIPTION), shown, details)


def pin_of_instructions(text: str, cleaner: Cleaner) -> Pin:
    return Pin(_digest(text), cleaner.text(text, MAX_INSTRUCTIONS), {})


def _digest(definition: object) -> str:
    return hashlib.sha256(msgspec.json.encode(definition, order="sorted")).hexdigest()


def _lines(pin: Pin) -> list[str]:
    parts = [json.dumps(part, indent=1, ensure_ascii=False) for part in (pin.schema, pin.details) if part]
    return [line for text in (pin.description, *parts) for line in text.splitlines()]


def difference(old: Pin | None, new: Pin) -> str:
    old_lines = _lines(old) if old else []
    diff = list(difflib.unified_diff(old_lines, _lines(new), lineterm=""))
    hunks = "\n".join(diff[2:])  # the first two lines name the files
    return printable(hunks) or "The change is in a part that the model does not see."


def read_pins(path: str) -> Pins:
    try:
        with open(path, encoding="utf-8-sig") as file:
            pins = msgspec.json.decode(file.read(), type=Pins)
    except FileNotFoundError:
        return Pins()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise Failure(f"{path} cannot be read: {error}. Delete it, and run `stockade policy pin`.") from None
    if not 1 <= pins.version <= FORMAT:
        raise Failure(f"{path} has format {pins.version}. Upgrade Stockade.")
    return pins


def layered_pins(paths: Sequence[str]) -> Pins:
    """Merge the pins of a policy and of the files that it extends. An earlier file's pin wins."""
    pins = Pins()
    for layer in map(read_pins, reversed(paths)):
        for kind in KINDS:
            for server, pinned in layer.table(kind).items():
                pins.of(kind, server).update(pinned)
    return pins


def without_inherited(pins: Pins, inherited: Pins) -> Pins:
    """Return the pins that differ from the inherited ones, so that a later change to the baseline takes effect."""
    own = Pins()
    for kind in KINDS:
        for server, pinned in pins.table(kind).items():
            given = inherited.of(kind, server)
            own.of(kind, server).update({name: pin for name, pin in pinned.items() if given.get(name) != pin})
    return own


def write_pins(path: str, pins: Pins) -> None:
    temporary = f"{path}.{os.urandom(4).hex()}"
    with open(temporary, "xb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(pins)) + b"\n")
    os.rename(temporary, path)
