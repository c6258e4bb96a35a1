"""Reading a configuration file, and changing one value in it so that every other byte stays."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stockade.calls.tool import Failure

Keys = tuple[str, ...]

_BOM = "\ufeff"
_SPACE = re.compile(r"(?:[\s\ufeff]+|//[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_decode = json.JSONDecoder().raw_decode
MAX_DEPTH = 100
GONE = object()


@dataclass
class _Node:
    start: int
    end: int
    value: Any
    members: dict[str, "_Node"] = field(default_factory=dict)
    key_start: int = 0  # of a member


def _skip(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def _node(text: str, at: int, depth: int = 0) -> _Node:
    """JSON as editors allow it: with comments and trailing commas."""
    start = _skip(text, at)
    if not text.startswith(("{", "["), start):
        value, end = _decode(text, start)
        return _Node(start, end, value)
    if depth > MAX_DEPTH:
        raise json.JSONDecodeError(f"Nested over {MAX_DEPTH} levels", text, start)
    if text.startswith("{", start):
        return _object(text, start, depth)
    return _array(text, start, depth)


def _array(text: str, start: int, depth: int) -> _Node:
    values = []
    at = _skip(text, start + 1)
    while not text.startswith("]", at):
        item = _node(text, at, depth + 1)
        values.append(item.value)
        at = _after_item(text, item, "]")
    return _Node(start, at + 1, values)


def _object(text: str, start: int, depth: int) -> _Node:
    members = {}
    at = _skip(text, start + 1)
    while not text.startswith("}", at):
        key = _node(text, at, depth + 1)
        if not isinstance(key.value, str):
            raise json.JSONDecodeError("Expecting a quoted key and ':'", text, at)
        at = _skip(text, key.end)
        if not text.startswith(":", at):
            raise json.JSONDecodeError("Expecting a quoted key and ':'", text, at)
        member = _node(text, at + 1, depth + 1)
        member.key_start = key.start
        members[key.value] = member
        at = _after_item(text, member, "}")
    values = {name: member.value for name, member in members.items()}
    return _Node(start, at + 1, values, members)


def _after_item(text: str, item: _Node, closer: str) -> int:
    """Where the next item starts, or the closing bracket."""
    at = _skip(text, item.end)
    if text.startswith(",", at):
        return _skip(text, at + 1)
    if not text.startswith(closer, at):
        raise json.JSONDecodeError(f"Expecting ',' or '{closer}'", text, at)
    return at


def read(text: str, toml: bool) -> Any:
    try:
        if toml:
            return _read_toml(text)
        if _skip(text, 0) == len(text):
            return {}
        root = _node(text, 0)
        end = _skip(text, root.end)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
        return root.value
    except ValueError as error:
        raise Failure(f"it is not valid {'TOML' if toml else 'JSON'}: {error}") from None


def _read_toml(text: str) -> Any:
    import tomlkit  # slow to import, and only Codex has TOML

    try:
        return tomlkit.parse(text.removeprefix(_BOM)).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        raise ValueError(error) from None


def _comments(source: str, comment: str) -> str:
    """The comments in `source`, each on a line. Strings are matched too, so that none is taken for a comment."""
    found = re.findall(rf""""(?:[^"\\]|\\.)*"|'[^'\n]*'|({comment})""", source, re.DOTALL)
    return "".join(f"{text}\n" for text in found if text)


def put(text: str, toml: bool, keys: Keys, value: object) -> str:
    """What leads to the last key is made if it is missing. A value of `GONE` removes the key."""
    if toml:
        return _put_toml(text, keys, value)
    if _skip(text, 0) == len(text):
        text += "\n{}\n" if text.strip(_BOM) else "{}\n"
    return _put_json(text, keys, value)


def _put_toml(text: str, keys: Keys, value: object) -> str:
    import tomlkit
    from tomlkit.items import Array, InlineTable

    bom = _BOM if text.startswith(_BOM) else ""
    document = tomlkit.parse(text.removeprefix(bom))
    *parents, name = keys
    table: Any = document
    for key in parents:
        if key not in table:
            table[key] = tomlkit.inline_table() if isinstance(table, InlineTable) else tomlkit.table()
        table = table[key]

    old = table.get(name)
    if value is GONE:
        del table[name]
    elif isinstance(value, dict):
        inline = tomlkit.inline_table()
        inline.update(value)
        table[name] = inline
    elif isinstance(value, list) and isinstance(old, Array):
        comments = _comments(old.as_string(), r"#[^\r\n]*")
        items = ", ".join(json.dumps(item, ensure_ascii=False) for item in value)
        table[name] = tomlkit.array(f"[{comments}{items}]")
    else:
        table[name] = value

    changed = bom + document.as_string()
    only_crlf = "\r\n" in text and text.count("\r\n") == text.count("\n")
    if only_crlf:
        return re.sub(r"(?<!\r)\n", "\r\n", changed)
    return changed


def _put_json(text: str, keys: Keys, value: object) -> str:
    *parents, name = keys
    node = _node(text, 0)
    for key in parents:
        if key not in node.members or not isinstance(node.members[key].value, dict):
            return _put_json(text, keys[:-1], {name: value})
        node = node.members[key]
    if value is GONE:
        return _without_member(text, node, name)

    encoded = json.dumps(value, ensure_ascii=False)
    if old := node.members.get(name):
        comments = _comments(text[old.start : old.end], r"//[^\r\n]*|/\*.*?\*/")
        if "\r\n" in text:
            comments = comments.replace("\n", "\r\n")
        return text[: old.start] + comments + encoded + text[old.end :]
    if not node.members:
        return f"{text[: node.start + 1]}{json.dumps(name)}: {encoded}{text[node.start + 1 :]}"

    # A new member goes last, indented like the first.
    end = max(member.end for member in node.members.values())
    indent = re.match(r"[ \t]*(\r?\n[ \t]*)", text[node.start + 1 : end])
    separator = indent[1] if indent else " "
    return f"{text[:end]},{separator}{json.dumps(name)}: {encoded}{text[end:]}"


def _without_member(text: str, node: _Node, name: str) -> str:
    """One comma goes with it: the one after it, or else the one before."""
    member = node.members[name]
    following = _skip(text, member.end)
    if text.startswith(",", following):
        return text[: member.key_start] + text[member.end : following] + text[following + 1 :].lstrip()
    earlier = [other.end for other in node.members.values() if other.end < member.start]
    if not earlier:
        return text[: member.key_start] + text[member.end :]
    comma = _skip(text, max(earlier))
    between = text[comma + 1 : member.key_start]
    return text[:comma] + (between if between.strip() else "") + text[member.end :]


def value_at(document: Any, keys: Keys) -> Any:
    """None if the keys lead nowhere."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def table_at(document: Any, keys: Keys) -> dict[str, Any]:
    value = value_at(document, keys)
    return value if isinstance(value, dict) else {}


def list_at(document: Any, keys: Keys) -> list[Any]:
    value = value_at(document, keys)
    return value if isinstance(value, list) else []


def entries(document: Any) -> Iterator[tuple[Keys, dict[str, Any]]]:
    """Each server of any of the clients, with the keys that lead to it."""
    tables: list[Keys] = [("mcpServers",), ("servers",), ("mcp", "servers"), ("mcp_servers",), ("context_servers",)]
    tables += [("projects", project, "mcpServers") for project in table_at(document, ("projects",))]
    for keys in tables:
        for name, entry in table_at(document, keys).items():
            if isinstance(entry, dict):
                yield (*keys, name), entry
