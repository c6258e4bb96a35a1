"""A tool as a typed Python function."""

import keyword
import zlib
from collections.abc import Container
from typing import Any

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "object": "dict", "array": "list"}


def function_name(tool: str, others: Container[str]) -> str:
    name = tool.replace("-", "_")
    if name != tool and name in others:  # `a-b` must not take the place of `a_b`
        return f"{name}_{zlib.crc32(tool.encode()):x}"
    return name


def _type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "Any"
    choices = schema.get("enum")
    if isinstance(choices, list):
        return f"Literal{choices!r}"
    properties = schema.get("properties")
    if isinstance(properties, dict) and properties:
        return "{" + ", ".join(f"{name!r}: {_type(kind)}" for name, kind in properties.items()) + "}"
    plain = _TYPES.get(str(schema.get("type")), "Any")
    return f"list[{_type(schema.get('items'))}]" if plain == "list" else plain


def signature(
    function: str, definition: dict[str, Any], returns: str, output_schema: dict[str, Any] | None = None
) -> str:
    schema = definition["inputSchema"]
    required = schema.get("required", [])
    properties = schema["properties"]

    parameters = ["*"] if properties else []
    for name, kind in properties.items():
        default = "" if name in required else " = ..."
        parameters.append(f"{name}: {_type(kind)}{default}")

    lines = [f"async def {function}({', '.join(parameters)}) -> {returns}", definition["description"]]
    for name, kind in properties.items():
        if isinstance(kind, dict) and "description" in kind:
            lines.append(f"{name}: {kind['description']}")
    for name in properties:
        if not name.isidentifier() or keyword.iskeyword(name):
            lines.append(f"Pass {name} as **{{{name!r}: ...}}.")
    if output_schema:
        lines.append(
            f"Its data is {_type(output_schema)}. The text ends in a line with that as JSON, "
            "unless the text is itself that JSON or its only value."
        )
    return "\n    ".join(lines)
