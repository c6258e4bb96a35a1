"""Adding keys and items to a policy's text. Its comments and layout stay as they are."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from stockade.calls.tool import Failure

_WIDE = 1 << 20


def merged(old: Any, new: Any) -> Any:
    """As `extends` does it: sections and lists add up."""
    if old is None:
        return new
    if isinstance(new, dict) and isinstance(old, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    if isinstance(new, list):
        return [*old, *new] if isinstance(old, list) else [old, *new]
    return new


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)


_Dumper.add_representer(list, _Dumper.represent_list)


def as_yaml(change: dict[str, Any]) -> str:
    """In ASCII, with a line for each key, so that no name can pose as another line."""
    return yaml.dump(change, Dumper=_Dumper, default_flow_style=False, sort_keys=False, width=_WIDE)


def _end(node: yaml.Node) -> int:
    """Where its last value ends. A block's own end lies after the comments that follow it."""
    if not isinstance(node, yaml.CollectionNode) or node.flow_style:
        return int(node.end_mark.index)
    if isinstance(node, yaml.MappingNode):  # the value may be an alias, whose position is its anchor's
        key, value = node.value[-1]
        return max(_end(key), _end(value))
    return max(map(_end, node.value))


class _Editor:
    def __init__(self, text: str) -> None:
        self.text = text
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._is_json = text.lstrip("\ufeff \r\n").startswith("{")

    def _flow(self, value: object) -> str:
        if self._is_json:
            return json.dumps(value, ensure_ascii=False)
        return yaml.dump([value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=_WIDE).strip()[1:-1]

    def _put(self, start: int, end: int, text: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]

    def _add_lines(self, after: int, column: int, lines: str) -> None:
        if not self.text.endswith("\n"):
            self.text += self._newline
        place = self.text.index("\n", after - 1) + 1
        self._put(place, place, "".join(" " * column + line + self._newline for line in lines.splitlines()))

    def _add_in_brackets(self, node: yaml.CollectionNode, entry: str) -> None:
        place = node.start_mark.index + 1
        if node.value:
            last = node.value[-1]
            place = _end(last[1] if isinstance(last, tuple) else last)
            entry = f", {entry}"
        self._put(place, place, entry)

    def _add_key(self, section: yaml.MappingNode, key: str, value: object) -> None:
        if section.flow_style:
            self._add_in_brackets(section, f"{self._flow(key)}: {self._flow(value)}")
        else:
            self._add_lines(_end(section), section.value[0][0].start_mark.column, as_yaml({key: value}))

    def _add_items(self, node: yaml.Node, items: list[object]) -> None:
        if not isinstance(node, yaml.SequenceNode):  # one value stands for a list
            alone = yaml.safe_load(yaml.serialize(node))
            self._put(node.start_mark.index, _end(node), self._flow([alone, *items]))
        elif node.flow_style:
            self._add_in_brackets(node, ", ".join(map(self._flow, items)))
        else:
            self._add_lines(_end(node), node.start_mark.column, "\n".join(f"- {self._flow(item)}" for item in items))

    def add(self, keys: tuple[str, ...], value: Any) -> None:
        section: Any = yaml.compose(self.text, yaml.SafeLoader)
        for depth, key in enumerate(keys):
            rest = value
            for inner in reversed(keys[depth + 1 :]):
                rest = {inner: rest}
            pair = next((pair for pair in section.value if pair[0].value == key), None)
            if pair is None:
                return self._add_key(section, key, rest)
            name, node = pair
            is_null = node.tag.endswith(":null")
            if isinstance(rest, dict) and not section.flow_style and (is_null or not node.value):
                self._add_lines(_end(node), name.start_mark.column + 2, as_yaml(rest))
                return self._put(name.end_mark.index, _end(node), ":")
            if is_null:
                return self._put(name.end_mark.index, _end(node), f": {self._flow(rest)}")
            section = node
        return self._add_items(section, value)


def _leaves(change: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    for key, value in change.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def with_change(text: str, change: dict[str, Any]) -> str:
    """The change holds only new keys and new items."""
    editor = _Editor(text)
    try:
        for keys, value in _leaves(change):
            editor.add(keys, value)
        # An edit of what an anchor shares would also grant something elsewhere.
        if yaml.safe_load(editor.text) == merged(yaml.safe_load(text), change):
            return editor.text
    except (yaml.YAMLError, ValueError):
        pass
    raise Failure("its layout is too unusual to edit, or an anchor shares the part that would change")
