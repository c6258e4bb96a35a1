"""From a tool's argument type: the schema that clients see, and the strict check of a call."""

import re
from collections.abc import Collection, Iterable
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import inspect

from stockade.calls.arguments import Arguments, ThirdPartyArguments
from stockade.calls.tool import Failure, Tool
from stockade_policy.scalars import suggest

Json = dict[str, Any]

NOTICE_FIELD = "stockadeNotice"  # in a third party's `structuredContent`

_PRIMITIVES = {
    inspect.StrType: "string",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.BoolType: "boolean",
}
_OUTPUT = {"text": {"type": "string"}, "media": {"type": "array", "items": {"type": "object"}}}
_KEYWORDS_ALLOWING_MORE_NAMES = ("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")
_type_info = cache(inspect.type_info)

# The limits on a message, which hold for the JSON inside its strings too.
MAX_DEPTH = 64
MAX_VALUES = 100_000
_ARGUMENT_DEPTH = 3  # an argument lies in the message, its params and their arguments
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def definition(tool: Tool) -> Json:
    annotations = {"readOnlyHint": not tool.mutates, "openWorldHint": tool.open_world}
    if tool.mutates:
        annotations |= {"destructiveHint": tool.effect == "destroys", "idempotentHint": tool.idempotent}
    schema = dict(tool.schema or _arguments_schema(tool.arguments))
    schema["properties"] = _without(schema["properties"], tool.omit)
    found = {"name": tool.name, "description": tool.description, "inputSchema": schema}
    if tool.output != "plain":
        properties = {"content": _OUTPUT[tool.output], "notice": {"type": "string"}}
        found["outputSchema"] = {"type": "object", "properties": properties, "required": ["content"]}
    if tool.output_schema:
        found["outputSchema"] = _allowing_notice(tool.output_schema)
    if tool.title:
        found["title"] = tool.title
    return found | {"annotations": annotations}


def _allowing_notice(schema: Json) -> Json:
    """Return a third party's output schema, extended if necessary so that it allows our notice field."""
    if all(schema.get(key, True) in (True, {}) for key in ("additionalProperties", "unevaluatedProperties")):
        return schema
    return schema | {"properties": schema.get("properties", {}) | {NOTICE_FIELD: {"type": "string"}}}


def _without(properties: Json, omit: Collection[str]) -> Json:
    """Remove arguments from a schema's properties. An entry `name=choice` removes only that choice."""
    kept = {name: kind for name, kind in properties.items() if name not in omit}
    for text in omit:
        name, equals, choice = text.partition("=")
        if equals:
            kept[name] = kept[name] | {"enum": [other for other in kept[name]["enum"] if other != choice]}
    return kept


@lru_cache(maxsize=1024)
def _arguments_schema(arguments: type[Arguments]) -> Json:
    return _schema(_type_info(arguments))


def _schema(kind: inspect.Type) -> Json:
    """Return the JSON Schema of a type. It has no references or unions, which some clients reject."""
    match kind:
        case inspect.Metadata():
            return _schema(kind.type) | (kind.extra_json_schema or {})
        case inspect.UnionType():
            return _schema(kind.types[0])
        case inspect.StructType():
            properties = {field.encode_name: _schema(field.type) | _default(field) for field in kind.fields}
            required = [field.encode_name for field in kind.fields if field.required]
            return {
                "type": "object",
                "properties": properties,
                "required": required,
                "additionalProperties": False,
            }
        case inspect.VarTupleType():
            return {"type": "array", "items": _schema(kind.item_type)}
        case inspect.DictType():
            return {"type": "object"}
        case inspect.AnyType():
            return {}
        case inspect.LiteralType():
            return {"type": "string", "enum": list(kind.values)}
    return {"type": _PRIMITIVES[type(kind)]}


def _default(field: inspect.Field) -> Json:
    return {"default": field.default} if field.default and field.default is not msgspec.NODEFAULT else {}


def parse_strings(tool: Tool, raw: Json) -> Json:
    """Decode list and object arguments that were sent as JSON strings, so the checks and the log see their contents."""
    if tool.schema or not (kinds := _container_arguments(tool.arguments)):
        return raw
    # A tool that forwards to itself would get fresh limits each round.
    if tool.forwards and raw.get("name") == tool.name:
        return raw
    parser = _StringParser(tool.name)
    return {name: parser.parse(name, value, kinds[name]) if name in kinds else value for name, value in raw.items()}


def _unwrapped(kind: inspect.Type) -> inspect.Type:
    match kind:
        case inspect.Metadata():
            return _unwrapped(kind.type)
        case inspect.UnionType():
            return _unwrapped(kind.types[0])
    return kind


def _is_container(kind: inspect.Type) -> bool:
    return isinstance(_unwrapped(kind), (inspect.VarTupleType, inspect.DictType, inspect.StructType))


@lru_cache(maxsize=1024)
def _container_arguments(arguments: type[Arguments]) -> dict[str, inspect.Type]:
    kind = _type_info(arguments)
    assert isinstance(kind, inspect.StructType)
    return {field.encode_name: field.type for field in kind.fields if _is_container(field.type)}


class _StringParser:
    """Decodes the JSON strings of one call. Together they may hold at most MAX_VALUES values."""

    def __init__(self, tool: str) -> None:
        self._tool = tool
        self._value_count = 0

    def parse(self, name: str, value: Any, kind: inspect.Type, depth: int = _ARGUMENT_DEPTH) -> Any:
        bare = _unwrapped(kind)
        if isinstance(value, str):
            value = self._decode(name, value.encode(errors="surrogatepass"), depth)
            wanted, word = (list, "a list") if isinstance(bare, inspect.VarTupleType) else (dict, "an object")
            if not isinstance(value, wanted):
                raise self._invalid(name, f"must be {word}, such as {_example(kind)}")
        if isinstance(bare, inspect.VarTupleType) and isinstance(value, list) and _is_container(bare.item_type):
            return [self.parse(f"{name}[{n}]", item, bare.item_type, depth + 1) for n, item in enumerate(value)]
        return value

    def _decode(self, name: str, data: bytes, depth: int) -> Any:
        """Decode JSON, or return None if it is invalid.

        Its size and depth are first estimated from its punctuation, since decoding a huge value could exhaust memory.
        """
        too_many = self._invalid(name, f"takes the call over {MAX_VALUES} values")
        unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        if unescaped.count(b'"') > 4 * MAX_VALUES:  # a key and its value have two quotes each
            raise too_many
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        brackets = outside_strings.translate(None, _NOT_BRACKETS)
        self._value_count += max(outside_strings.count(b","), len(brackets) // 2)
        if self._value_count > MAX_VALUES:
            raise too_many
        depths = accumulate((1 if byte in b"[{" else -1 for byte in brackets), initial=depth)
        if max(depths) > MAX_DEPTH:
            raise self._invalid(name, f"nests the call over {MAX_DEPTH} levels deep")
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    def _invalid(self, name: str, problem: str) -> Failure:
        return Failure(f"Invalid arguments for {self._tool}: `{name}` {problem}.")


def _example(kind: inspect.Type) -> str:
    """Return an example as JSON: the one in the argument's type or description, or else one of the right shape."""
    match kind:
        case inspect.Metadata():
            extra = kind.extra or {}
            if "example" in extra:
                return str(extra["example"])
            if found := re.search(r"such as (\[.*\])", (kind.extra_json_schema or {}).get("description", "")):
                return found[1]
            return '"src/main.py"' if "path" in extra.get("role", "") else _example(kind.type)
        case inspect.UnionType():
            return _example(kind.types[0])
        case inspect.VarTupleType():
            return f"[{_example(kind.item_type)}]"
        case inspect.StructType():
            pairs = [f'"{field.encode_name}": {_example(field.type)}' for field in kind.fields if field.required]
            return "{" + ", ".join(pairs) + "}"
        case inspect.DictType():
            return '{"path": "src/main.py"}'
    return '"text"'


def validate(tool: Tool, raw: Json) -> Arguments:
    if tool.schema:
        return _validate_third_party(tool.name, tool.schema, raw)
    try:
        return msgspec.convert(raw, tool.arguments)
    except msgspec.ValidationError:
        pass
    try:
        return msgspec.convert(_normalise(raw, _type_info(tool.arguments)), tool.arguments)
    except msgspec.ValidationError as error:
        raise Failure(f"Invalid arguments for {tool.name}: {str(error).replace('`$.', '`')}.") from None


def _reject_unknown_names(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise Failure(f"Unknown argument '{name[:100]}', so nothing was done. {suggest(name, known)}")


def _validate_third_party(name: str, schema: Json, raw: Json) -> ThirdPartyArguments:
    """Check only the names of a third party's arguments.

    To check values, the monitor would have to run its untrusted patterns.
    """
    is_closed = schema["properties"] or schema.get("additionalProperties") is False
    if is_closed and not any(schema.get(key) not in (None, False) for key in _KEYWORDS_ALLOWING_MORE_NAMES):
        _reject_unknown_names(raw, schema["properties"])
    # Some list an argument as required although they give it a default.
    optional = [key for key, kind in schema["properties"].items() if isinstance(kind, dict) and "default" in kind]
    if missing := [key for key in schema.get("required", ()) if key not in raw and key not in optional]:
        raise Failure(f"Invalid arguments for {name}: `{missing[0]}` is missing.")
    return ThirdPartyArguments(raw)


def _normalise(value: Any, kind: inspect.Type) -> Any:
    """Accept null for an optional argument and 2.0 for 2. Name the right spelling for an unknown one."""
    match kind, value:
        case inspect.Metadata(), _:
            return _normalise(value, kind.type)
        case inspect.UnionType(), _:
            return _normalise(value, kind.types[0])
        case inspect.StructType(), dict():
            fields = {field.encode_name: field for field in kind.fields}
            _reject_unknown_names(value, fields)
            given = {name: item for name, item in value.items() if item is not None or fields[name].required}
            return {name: _normalise(item, fields[name].type) for name, item in given.items()}
        case inspect.VarTupleType(), list():
            return [_normalise(item, kind.item_type) for item in value]
        case inspect.IntType(), float() if value.is_integer():
            return int(value)
    return value
