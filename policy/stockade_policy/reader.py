"""YAML text to the model's types, with a position for every error.

The model says what each value is, so YAML's own guesses (`no`, `1.10`) never apply.
"""

import os
from typing import Any

import yaml
from msgspec import inspect

from stockade_policy import remotes, scalars
from stockade_policy.model import Document
from stockade_policy.scalars import BadValue, suggest

MAX_VALUES = 100_000  # aliases can multiply a small file
MAX_DEPTH = 32

_SHAPES: dict[type, type] = {yaml.MappingNode: inspect.StructType, yaml.SequenceNode: inspect.VarTupleType}

Where = tuple[str | int, ...]


class PolicyError(Exception):
    def __init__(self, place: str, problem: str, mend: str) -> None:
        super().__init__(f"{place}: {problem}\n  {mend}")


class _Composer(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise yaml.MarkedYAMLError(None, None, "YAML reads a leading ! as a tag", event.start_mark)
        if self.depth >= MAX_DEPTH:
            raise yaml.MarkedYAMLError(None, None, f"nested over {MAX_DEPTH} levels deep", event.start_mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class Reader:
    """Reads one file, and remembers where each value stood for the checks that come later."""

    def __init__(self, name: str, base: str) -> None:
        self._name, self._base = name, base
        self._marks: dict[Where, yaml.Mark] = {}
        self._values = 0
        self.out_of_service: dict[str, str] = {}  # where an unset variable spares the rest of the policy

    def error(self, where: Where, problem: str, mend: str) -> PolicyError:
        mark = next((self._marks[where[:n]] for n in range(len(where), -1, -1) if where[:n] in self._marks), None)
        key = ".".join(part for part in where if isinstance(part, str))
        return PolicyError(self._place(mark), f"{key}: {problem}" if key else problem, mend)

    def _place(self, mark: Any) -> str:
        return f"{self._name}:{mark.line + 1}:{mark.column + 1}" if mark else self._name

    def read(self, data: bytes) -> Document:
        try:
            root = yaml.compose(data, _Composer)
        except yaml.MarkedYAMLError as error:
            mend = "Indent with spaces, close each bracket and quote, and quote a value that starts with * or !"
            problem = ", ".join(filter(None, (error.context, error.problem)))
            raise PolicyError(self._place(error.problem_mark), problem, f"{mend} or holds ${{...}}.") from None
        except yaml.reader.ReaderError as error:
            line, column = (
                data.count(b"\n", 0, error.position),
                error.position - data.rfind(b"\n", 0, error.position),
            )
            place = f"{self._name}:{line + 1}:{column}"
            raise PolicyError(place, f"not UTF-8 text ({error.reason})", "Save the file as UTF-8.") from None
        if root is None:
            raise PolicyError(f"{self._name}:1:1", "the file is empty", "Start it with `version: 1`.")
        document: Document = self._convert(root, inspect.type_info(Document), ())
        return document

    def _convert(self, node: yaml.Node, kind: inspect.Type, where: Where, form: str = "") -> Any:
        self._marks[where] = node.start_mark
        try:
            self._count()
            match kind:
                case inspect.Metadata():
                    return self._convert(node, kind.type, where, (kind.extra or {}).get("form", ""))
                case inspect.UnionType():
                    shape = _SHAPES.get(type(node), inspect.LiteralType)
                    member = next((member for member in kind.types if isinstance(member, shape)), kind.types[0])
                    return self._convert(node, member, where)
                case inspect.StructType():
                    return self._struct(node, kind, where)
                case inspect.DictType():
                    pairs = self._pairs(node, where).items()
                    return {name: self._convert(value, kind.value_type, (*where, name)) for name, (_, value) in pairs}
                case inspect.VarTupleType():
                    items = enumerate(self._items(node))
                    return tuple(self._convert(item, kind.item_type, (*where, i)) for i, item in items)
            return self._scalar(node, kind, form)
        except BadValue as bad:
            if isinstance(bad, scalars.Unset) and form == "url":
                self.out_of_service[".".join(map(str, where))] = f"{bad.problem}. {bad.mend}"
                return ""
            raise self.error(where, bad.problem, bad.mend) from None

    def _count(self) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise BadValue(f"the policy has over {MAX_VALUES} values", "Use fewer aliases or broader patterns.")

    def _struct(self, node: yaml.Node, kind: inspect.StructType, where: Where) -> Any:
        fields = {field.encode_name: field for field in kind.fields}
        values = {}
        for name, (key, value) in self._pairs(node, where).items():
            if name not in fields:
                self._marks[where] = key.start_mark
                raise BadValue(f"unknown key '{name}'", suggest(name, fields))
            values[fields[name].name] = self._convert(value, fields[name].type, (*where, name))
        for name, field in fields.items():
            if field.required and field.name not in values:
                raise BadValue(f"the key '{name}' is missing", f"Add `{name}: {1 if name == 'version' else '...'}`.")
        return kind.cls(**values)

    def _pairs(self, node: yaml.Node, where: Where, depth: int = 0) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if _is_null(node):
            return {}
        if not isinstance(node, yaml.MappingNode) or depth > MAX_DEPTH:
            raise BadValue("expected keys with values", "Write `key: value` lines, indented under their section.")
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._count()
            if key.tag == "tag:yaml.org,2002:merge":
                for other in self._items(value):
                    merged = self._pairs(other, where, depth + 1) | merged
            elif not isinstance(key, yaml.ScalarNode) or key.value in own:
                self._marks[where] = key.start_mark
                if not isinstance(key, yaml.ScalarNode):
                    raise BadValue("a key must be plain text", "Put the key in quotes.")
                first = own[key.value][0].start_mark.line + 1
                raise BadValue(f"the key '{key.value}' is repeated", f"Merge it with the one on line {first}.")
            else:
                own[key.value] = key, value
        return merged | own

    def _items(self, node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.SequenceNode):
            return list(node.value)
        if _is_null(node) and node.value == "~":
            raise BadValue("a lone ~ could mean nothing or your home", "Write [] for nothing, or [~/] for home.")
        return [] if _is_null(node) else [node]

    def _scalar(self, node: yaml.Node, kind: inspect.Type, form: str) -> object:
        if not isinstance(node, yaml.ScalarNode):
            raise BadValue("expected a single value", "Put it in quotes if it holds a bracket or a colon.")
        if _is_null(node) and not node.value:
            raise BadValue("the value is missing", "Give a value, or remove the line.")
        text = scalars.expand(node.value)
        if "\0" in text or text != text.encode(errors="replace").decode():
            raise BadValue("the value is not plain UTF-8 text", "Remove the NUL or the broken character.")
        match kind:
            case inspect.LiteralType():
                choices = {str(value): value for value in kind.values}
                if text not in choices:
                    raise BadValue(f"'{text}' is not supported", suggest(text, choices))
                return choices[text]
            case inspect.BoolType():
                return scalars.boolean(text)
            case inspect.IntType() | inspect.FloatType():
                number = {"size": scalars.size, "seconds": scalars.seconds}.get(form, scalars.integer)(text)
                if number <= 0 or number < (kind.ge or 0):
                    least = f"at least {kind.ge}" if kind.ge else "more than 0"
                    raise BadValue(f"'{text}' is too small", f"Give {least}{' bytes' * (form == 'size')}.")
                return number
        if form == "remote" and (location := remotes.parse(text)).scheme == "file":
            return scalars.path(location.path, self._base)
        if form == "endpoint":
            scalars.endpoints(text)
        if form == "regex":
            scalars.regex(text)
        if form == "variable" and (text == "~" or text.startswith("~/")):
            return os.path.expanduser(text)
        return scalars.path(text, self._base) if form == "path" else text


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
