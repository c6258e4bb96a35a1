"""From a tool's argument type: the schema that clients see, and the strict check of a call."""

from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from stockade.calls.arguments import Arguments, ThirdPartyArguments
from stockade.calls.tool import Failure, Tool
from stockade_policy.scalars import suggest

Json = dict[str, Any]

_PRIMITIVES = {
    inspect.StrType: "string",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.BoolType: "boolean",
}
_OUTPUT = {"text": {"type": "string"}, "media": {"type": "array", "items": {"type": "object"}}}
_MORE_NAMES = ("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")
_type_info = cache(inspect.type_info)


def definition(tool: Tool) -> Json:
    annotations = {"readOnlyHint": not tool.mutates, "openWorldHint": tool.open_world}
    if tool.mutates:
        annotations |= {"destructiveHint": tool.effect == "destroys", "idempotentHint": tool.idempotent}
    schema = dict(tool.schema or _schema(_type_info(tool.arguments)))
    schema["properties"] = {name: kind for name, kind in schema["properties"].items() if name not in tool.omit}
    found = {"name": tool.name, "description": tool.description, "inputSchema": schema}
    if tool.output != "plain":
        properties = {"content": _OUTPUT[tool.output], "notice": {"type": "string"}}
        found["outputSchema"] = {"type": "object", "properties": properties, "required": ["content"]}
    return found | {"annotations": annotations}


def _schema(kind: inspect.Type) -> Json:
    """Flat, with no references or unions, which some clients reject."""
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


def validate(tool: Tool, raw: Json) -> Arguments:
    if tool.schema:
        return _third_party(tool.name, tool.schema, raw)
    try:
        return msgspec.convert(raw, tool.arguments)
    except msgspec.ValidationError:
        pass
    try:
        return msgspec.convert(_tidy(raw, _type_info(tool.arguments)), tool.arguments)
    except msgspec.ValidationError as error:
        raise Failure(f"Invalid arguments for {tool.name}: {str(error).replace('`$.', '`')}.") from None


def _unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise Failure(f"Unknown argument '{name[:100]}', so nothing was done. {suggest(name, known)}")


def _third_party(name: str, schema: Json, raw: Json) -> ThirdPartyArguments:
    """Only the names: to check values we would have to run the third party's own patterns."""
    if not any(schema.get(key) not in (None, False) for key in _MORE_NAMES):
        _unknown(raw, schema["properties"])
    if missing := [key for key in schema.get("required", ()) if key not in raw]:
        raise Failure(f"Invalid arguments for {name}: `{missing[0]}` is missing.")
    return ThirdPartyArguments(raw)


def _tidy(value: Any, kind: inspect.Type) -> Any:
    """Accept null for an optional argument and 2.0 for 2. Name the right spelling for an unknown one."""
    match kind, value:
        case inspect.Metadata(), _:
            return _tidy(value, kind.type)
        case inspect.UnionType(), _:
            return _tidy(value, kind.types[0])
        case inspect.StructType(), dict():
            fields = {field.encode_name: field for field in kind.fields}
            _unknown(value, fields)
            given = {name: item for name, item in value.items() if item is not None or fields[name].required}
            return {name: _tidy(item, fields[name].type) for name, item in given.items()}
        case inspect.VarTupleType(), str():
            raise Failure('Invalid arguments: a string stands where a list is expected, such as ["pytest", "-q"].')
        case inspect.VarTupleType(), list():
            return [_tidy(item, kind.item_type) for item in value]
        case inspect.IntType(), float() if value.is_integer():
            return int(value)
    return value
