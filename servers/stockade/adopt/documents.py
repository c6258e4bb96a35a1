"""Reading a configuration file, and changing one value in it so that every other byte stays."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array

from stockade.calls.tool import Failure

Keys = tuple[str, ...]

_SPACE = re.compile(r"(?:[\s\ufeff]+|//[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_decode = json.JSONDecoder().raw_decode
MAX_DEPTH = 100


@dataclass
class _Node:
    start: int
    end: int = 0
    value: Any = None
    members: dict[str, "_Node"] = field(default_factory=dict)


def _skip(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def _node(text: str, at: int, depth: int = 0) -> _Node:
    """JSON as editors allow it: with comments and trailing commas."""
    node = _Node(at := _skip(text, at))
    if not (closer := {"{": "}", "[": "]"}.get(text[at : at + 1])):
        node.value, node.end = _decode(text, at)
        return node
    if depth > MAX_DEPTH:
        raise json.JSONDecodeError(f"Nested over {MAX_DEPTH} levels", text, at)
    node.value, at = {} if closer == "}" else [], _skip(text, at + 1)
    while not text.startswith(closer, at):
        item = _node(text, at, depth + 1)
        if closer == "]":
            node.value.append(item.value)
        elif isinstance(name := item.value, str) and text.startswith(":", at := _skip(text, item.end)):
            item = node.members[name] = _node(text, at + 1, depth + 1)
            node.value[name] = item.value
        else:
            raise json.JSONDecodeError("Expecting a quoted key and ':'", text, at)
        if text.startswith(",", at := _skip(text, item.end)):
            at = _skip(text, at + 1)
        elif not text.startswith(closer, at):
            raise json.JSONDecodeError(f"Expecting ',' or '{closer}'", text, at)
    node.end = at + 1
    return node


def read(text: str, toml: bool) -> Any:
    try:
        if toml:
            return tomlkit.parse(text.removeprefix("\ufeff")).unwrap()
        if _skip(text, 0) == len(text):
            return {}
        if (end := _skip(text, (root := _node(text, 0)).end)) < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
        return root.value
    except (ValueError, TOMLKitError) as error:
        raise Failure(f"it is not valid {'TOML' if toml else 'JSON'}: {error}") from None


def _comments(source: str, comment: str) -> str:
    """Those inside a value that is replaced, each on a line."""
    found = re.findall(rf""""(?:[^"\\]|\\.)*"|'[^'\n]*'|({comment})""", source, re.DOTALL)
    return "".join(f"{text}\n" for text in found if text)


def put(text: str, toml: bool, keys: Keys, value: object) -> str:
    """The object that holds the last key must exist, and not be empty."""
    if toml:
        mark = text[: text.startswith("\ufeff")]
        place: Any = (document := tomlkit.parse(text.removeprefix(mark)))
        for key in keys[:-1]:
            place = place[key]
        if isinstance(value, dict):
            value, members = tomlkit.inline_table(), value
            value.update(members)
        if isinstance(value, list) and isinstance(was := place.get(keys[-1]), Array):
            kept = _comments(was.as_string(), r"#[^\r\n]*")
            value = tomlkit.array(f"[{kept}{json.dumps(value, ensure_ascii=False)[1:]}")
        place[keys[-1]] = value
        changed = mark + document.as_string()
        return re.sub(r"(?<!\r)\n", "\r\n", changed) if text.count("\r\n") == text.count("\n") > 0 else changed
    node, spelt = _node(text, 0), json.dumps(value, ensure_ascii=False)
    for key in keys[:-1]:
        node = node.members[key]
    if old := node.members.get(keys[-1]):
        kept = _comments(text[old.start : old.end], r"//[^\r\n]*|/\*.*?\*/")
        kept = kept.replace("\n", "\r\n") if "\r\n" in text else kept
        return text[: old.start] + kept + spelt + text[old.end :]
    last = max(node.members.values(), key=lambda member: member.end)
    indent = re.match(r"[ \t]*(\r?\n[ \t]*)", text[node.start + 1 : last.end])
    return f"{text[: last.end]},{indent[1] if indent else ' '}{json.dumps(keys[-1])}: {spelt}{text[last.end :]}"


def entries(document: Any) -> Iterator[tuple[Keys, dict[str, Any]]]:
    """Each server of any of the clients, with the keys that lead to it."""

    def members(value: Any) -> dict[str, Any]:
        return value if isinstance(value, dict) else {}

    tables: list[Keys] = [("mcpServers",), ("servers",), ("mcp", "servers"), ("mcp_servers",)]
    tables += [("projects", project, "mcpServers") for project in members(members(document).get("projects"))]
    for keys in tables:
        place = document
        for key in keys:
            place = members(place).get(key)
        yield from (((*keys, name), entry) for name, entry in members(place).items() if isinstance(entry, dict))
