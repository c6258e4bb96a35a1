"""What one server offers the model: its pinned definitions that the policy lists, as rows of the gate's table."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from stockade.calls.arguments import ThirdPartyArguments
from stockade.calls.tool import Tool
from stockade.monitor.offering import PROMPT
from stockade.wrapped.connection import Connection
from stockade.wrapped.definitions import INSTRUCTIONS, KINDS, Kind, Pin, Pins
from stockade.wrapped.listing import MAX_NAME, is_listed
from stockade_policy import scalars
from stockade_policy.arguments import PinnedTool, check_rules_match
from stockade_policy.decision import first_match

# Prefixes of the tool rows that stand behind resources and completions. These rows are not listed as tools.
RESOURCES = "resources/of/"
COMPLETE = "completions/"  # followed by the name of a prompt's or a resource's row

MAX_LINKS = 1000

_EVERYTHING = re.compile(r"([^:/]*:)?[/?]*\*[/*?]*|[\w+.-]+\*+")  # such as `*` and `repo://*`
_URI_SCHEMA = {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]}
_COMPLETE_SCHEMA = {"properties": {"of": {}, "argument": {}, "context": {}}, "required": ["of", "argument"]}


class Definition(NamedTuple):
    kind: Kind
    name: str  # the server's own name for it, without our prefix


def _prefix(connection: Connection) -> str:
    return f"{connection.name}_" if connection.entry.prefix is None else connection.entry.prefix


def offered_name(connection: Connection, name: str) -> str:
    return _as_tool_name(_prefix(connection) + name)


def _as_tool_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:59]


def _default_names(connection: Connection, name: str, kind: str = "") -> tuple[str, ...]:
    """Return the names under the default prefix, so that choosing another prefix cannot escape a shared denial."""
    default = f"{connection.name}_{name}"
    return default, _as_tool_name(default), kind + _as_tool_name(default)


def _has_dot_dot(uri: str) -> bool:
    return ".." in re.split(r"[/\\]", unquote(uri))


def fits_template(template: str, uri: str) -> bool:
    """Return whether the URI matches the template, and has no `..`.

    A plain variable stands for one name in a path. One with an operator, such as `{+path}`, stands for any text.
    """
    pattern = ""
    for piece in re.split(r"(\{[^{}]*\})", template):
        if not piece.startswith("{") or not piece.endswith("}"):
            pattern += re.escape(piece)
        else:
            pattern += "[^/?#]+" if re.fullmatch(r"\{[\w,-]+\}", piece) else ".*"
    return not _has_dot_dot(uri) and bool(scalars.regex(pattern)(uri))


class Offers:
    def __init__(self, connection: Connection, pins: Pins) -> None:
        self.connection = connection
        entry = connection.entry
        self.pins = {
            kind: {name: pin for name, pin in pins.of(kind, connection.name).items() if is_listed(entry, kind, name)}
            for kind in KINDS
        }
        # The names of the arguments that the policy limits.
        self.limits = {name for kinds in entry.arguments.values() for name, kind in kinds.items() if kind != "text"}
        self.broad_resources = list(filter(_EVERYTHING.fullmatch, entry.resources))
        self._links: dict[str, None] = {}  # the URIs that the server's replies have linked to, the latest last
        with_arguments = [Definition(kind, name) for kind in ("tools", "prompts") for name in self.pins[kind]]
        self.misspelt = check_rules_match(
            connection.name, entry.arguments, [self.limited(each) for each in with_arguments]
        )

    def pin(self, definition: Definition) -> Pin:
        return self.pins[definition.kind][definition.name]

    def limited(self, definition: Definition) -> PinnedTool:
        names = definition.name, offered_name(self.connection, definition.name)
        return PinnedTool(names, self.pin(definition).schema["properties"])

    def limited_arguments(self, definition: Definition) -> set[str]:
        rules, names = self.connection.entry.arguments, self.limited(definition).names
        return {name for glob, kinds in rules.items() if first_match([glob], *names) for name in kinds}

    @property
    def instructions(self) -> str:
        """The pinned instructions, under a line that says which server they are from."""
        prefix = offered_name(self.connection, "")
        names = f" The names of its tools and prompts start with {prefix} here." if prefix else ""
        text = self.pins["instructions"][INSTRUCTIONS].description
        return f"These instructions are from the server '{self.connection.name}'.{names}\n\n{text}"

    def rows(self) -> Iterator[tuple[Tool, Definition | None]]:
        """Yield each tool row with its definition. The rows for resources have none: each call's URI chooses one."""
        entry = self.connection.entry
        for name, pin in self.pins["tools"].items():
            offered = offered_name(self.connection, name)
            tool = Tool(
                offered,
                pin.description,
                ThirdPartyArguments,
                "reads" if first_match(entry.read_only, name, offered) else "destroys",
                open_world=True,
                schema=pin.schema,
                title=pin.details.get("title", ""),
                output_schema=pin.details.get("outputSchema"),
                bound_by=_default_names(self.connection, name),
                asks=entry.sampling == "confirm",
            )
            yield tool, Definition("tools", name)
        # A prompt often does what the tool of its name does, so a rule on that tool holds for it too.
        for name, pin in self.pins["prompts"].items():
            offered = offered_name(self.connection, name)
            tool = Tool(
                PROMPT + offered,
                pin.description,
                ThirdPartyArguments,
                "reads",
                same_as=offered,
                schema=pin.schema,
                bound_by=_default_names(self.connection, name, PROMPT),
            )
            yield tool, Definition("prompts", name)
            yield _completion_row(tool), Definition("prompts", name)
        if entry.resources and any(self.pins.values()):
            rule_name = offered_name(self.connection, "read_resource")
            name = RESOURCES + self.connection.name
            default = _default_names(self.connection, "read_resource")
            tool = Tool(name, "", ThirdPartyArguments, "reads", same_as=rule_name, bound_by=default, schema=_URI_SCHEMA)
            yield tool, None
            yield _completion_row(tool), None

    def note_links(self, uris: list[str]) -> None:
        """Remember the URIs that a reply links to, which can then be read without a pin.

        A link could lead round a limit on an argument. So if there are such limits, a glob that matches everything does
        not count.
        """
        entry, key = self.connection.entry, self.connection.key
        trusted_globs = [glob for glob in entry.resources if not self.limits or glob not in self.broad_resources]
        for uri in uris[-MAX_LINKS:]:
            if len(uri) > MAX_NAME or _has_dot_dot(uri):
                continue
            if first_match(trusted_globs, uri):
                self._links.pop(uri, None)
                self._links[uri] = None
            elif first_match(entry.resources, uri) and not self.resource(uri):
                self.connection.reports.warn_once(
                    f"has limited arguments, so its links are not followed. List those that may be in {key}.resources"
                )
        while len(self._links) > MAX_LINKS:
            del self._links[next(iter(self._links))]

    def has_linked(self, uri: str) -> bool:
        return uri in self._links

    def resource(self, uri: str) -> Definition | None:
        if uri in self.pins["resources"]:
            return Definition("resources", uri)
        if is_listed(self.connection.entry, "resources", uri):
            for template in self.pins["templates"]:
                if fits_template(template, uri):
                    return Definition("templates", template)
        return None

    def is_unchanged(self, definition: Definition, current: dict[Kind, dict[str, Pin]]) -> bool:
        pinned = self.pins[definition.kind].get(definition.name)
        now = current[definition.kind].get(definition.name)
        return bool(pinned and now and pinned.holds_for(now))


def _completion_row(row: Tool) -> Tool:
    name = COMPLETE + row.name
    return Tool(
        name, "", ThirdPartyArguments, "reads", same_as=row.same_as, bound_by=row.bound_by, schema=_COMPLETE_SCHEMA
    )
