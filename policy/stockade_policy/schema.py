"""A JSON Schema of the policy file, made from its model. Like the reader, it accepts what people type."""

from typing import Any

import msgspec
from msgspec import inspect

from stockade_policy.model import Document

Json = dict[str, Any]
_SCALAR = {"type": ["string", "number", "boolean"]}  # YAML's guesses do not count where text is expected


def json_schema() -> Json:
    top = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Stockade policy"}
    return top | _schema(inspect.type_info(Document)) | {"required": ["version"]}


def _schema(kind: inspect.Type) -> Json:
    match kind:
        case inspect.Metadata():
            return _schema(kind.type)
        case inspect.UnionType():
            members = [_schema(member) for member in kind.types if not isinstance(member, inspect.NoneType)]
            return members[0] if len(members) == 1 else {"anyOf": members}
        case inspect.StructType():
            # No key is required here, since a file that is extended may give it.
            properties = {field.encode_name: _schema(field.type) | _default(field) for field in kind.fields}
            return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
        case inspect.DictType():
            return {"type": ["object", "null"], "additionalProperties": _schema(kind.value_type)}
        case inspect.VarTupleType():
            item = _schema(kind.item_type)
            return {"anyOf": [{"type": ["array", "null"], "items": item}, item]}
        case inspect.LiteralType():
            return {"enum": list(kind.values)}
        case inspect.BoolType():
            return {"enum": [True, False, "yes", "no", "on", "off"]}
        case inspect.IntType() | inspect.FloatType():
            return {"type": ["number", "string"]}  # 10s, 1 GB, ${NAME}
        case inspect.StrType():
            return _SCALAR
    return {}


def _default(field: inspect.Field) -> Json:
    if not isinstance(field.default, str | int | float | tuple) or field.default in ("", ()):
        return {}
    return {"default": msgspec.to_builtins(field.default)}
