"""A tool as a typed Python function."""

import keyword
import zlib
from collections.abc import Container
from typing import Any

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "object": "dict", "array": "list"}


def function_name(tool: str, others: Container[str]) -> str:
    name = tool.replace("-", "_")
    return f"{name}_{zlib.crc32(tool.encode()):x}" if name != tool and name in others else name


def _type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "Any"
    if isinstance(choices := schema.get("enum"), list):
        return f"Literal{choices!r}"
    if isinstance(properties := schema.get("properties"), dict) and properties:
        return "{" + ", ".join(f"{name!r}: {_type(kind)}" for name, kind in properties.items()) + "}"
    plain = _TYPES.get(str(schema.get("type")), "Any")
    return f"list[{_type(schema.get('items'))}]" if plain == "list" else plain


def signature(function: str, definition: dict[str, Any], returns: str) -> str:
    schema = definition["inputSchema"]
    required, properties = schema.get("required", []), schema["properties"]
    parameters = ", ".join(
        f"{name}: {_type(kind)}" + " = ..." * (name not in required) for name, kind in properties.items()
    )
    lines = [f"async def {function}({'*, ' * bool(parameters)}{parameters}) -> {returns}"]
    lines += [definition["description"]]
    for name, kind in properties.items():
        lines += [f"{name}: {kind['description']}"] if isinstance(kind, dict) and "description" in kind else []
    odd = [name for name in properties if not name.isidentifier() or keyword.iskeyword(name)]
    lines += [f"Pass {name} as **{{{name!r}: ...}}." for name in odd]
    return "\n    ".join(lines)
