"""A tool as a typed Python function."""

import re
from typing import Any

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "object": "dict", "array": "list"}


def function_name(tool: str) -> str:
    return re.sub(r"\W", "_", tool)


def _type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "Any"
    if isinstance(choices := schema.get("enum"), list):
        return f"Literal{choices!r}"
    if isinstance(properties := schema.get("properties"), dict) and properties:
        return "{" + ", ".join(f"{name!r}: {_type(kind)}" for name, kind in properties.items()) + "}"
    plain = _TYPES.get(str(schema.get("type")), "Any")
    return f"list[{_type(schema.get('items'))}]" if plain == "list" else plain


def signature(definition: dict[str, Any], returns: str) -> str:
    schema = definition["inputSchema"]
    required, properties = schema.get("required", []), schema["properties"]
    parameters = ", ".join(
        f"{name}: {_type(kind)}" + " = ..." * (name not in required) for name, kind in properties.items()
    )
    lines = [f"async def {function_name(definition['name'])}({'*, ' * bool(parameters)}{parameters}) -> {returns}"]
    lines += [definition["description"]]
    for name, kind in properties.items():
        lines += [f"{name}: {kind['description']}"] if isinstance(kind, dict) and "description" in kind else []
    return "\n    ".join(lines)
