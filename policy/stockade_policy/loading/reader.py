"""YAML text to the model's types, with a position for every error.

The model says what each value is, so YAML's own guesses (`no`, `1.10`) never apply.
"""

import os
from collections.abc import Mapping
from typing import Any

import yaml
from msgspec import inspect

from stockade_policy import remotes, scalars
from stockade_policy.model import MB, Document, Path
from stockade_policy.scalars import BadValue, suggest

MAX_VALUES = 100_000  # aliases can multiply a small file
MAX_DEPTH = 32
MAX_FILES = 16

_SHAPES: dict[type, type] = {yaml.MappingNode: inspect.StructType, yaml.SequenceNode: inspect.VarTupleType}
_PLAIN: dict[type, inspect.Type] = {
    yaml.MappingNode: inspect.type_info(dict[str, Any]),
    yaml.SequenceNode: inspect.type_info(tuple[Any, ...]),
    yaml.ScalarNode: inspect.type_info(str),
}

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


def _place(mark: Any) -> str:
    return f"{mark.name}:{mark.line + 1}:{mark.column + 1}"


def _base(node: yaml.Node) -> str:
    """Where the relative paths of the node's file start."""
    folder = os.path.dirname(os.path.abspath(os.path.expanduser(node.start_mark.name)))
    return os.path.dirname(folder) if os.path.basename(folder) == ".stockade" else folder


def _bytes(path: str, name: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MB + 1)
    except OSError as error:
        raise PolicyError(name, f"cannot read the policy: {error.strerror}", "Name a readable file.") from None
    if len(data) > MB:
        raise PolicyError(name, "the policy is larger than 1 MB", "Use broader patterns in place of long lists.")
    return data


def _compose(data: bytes, name: str) -> yaml.Node:
    try:
        composer = _Composer(data)
        composer.name = name
        root = composer.get_single_node()
    except yaml.MarkedYAMLError as error:
        mend = "Indent with spaces, close each bracket and quote, and quote a value that starts with * or !"
        problem = ", ".join(filter(None, (error.context, error.problem)))
        place = _place(error.problem_mark) if error.problem_mark else name
        raise PolicyError(place, problem, f"{mend} or holds ${{...}}.") from None
    except yaml.reader.ReaderError as error:
        line, column = data.count(b"\n", 0, error.position), error.position - data.rfind(b"\n", 0, error.position)
        place = f"{name}:{line + 1}:{column}"
        raise PolicyError(place, f"not UTF-8 text ({error.reason})", "Save the file as UTF-8.") from None
    if root is None:
        raise PolicyError(f"{name}:1:1", "the file is empty", "Start it with `version: 1`.")
    return root


class Reader:
    """Reads a file and those that it extends, and remembers where each value stood for the checks that come later."""

    def __init__(self, name: str, user: str = "", known: Mapping[str, bytes] | None = None) -> None:
        """`known` has the files as they were read before, so that each user gets the same policy."""
        self._name, self._known, self._variables = name, known or {}, {"user": user}
        self._marks: dict[Where, yaml.Mark] = {}
        self._values = 0
        self.files: dict[str, bytes] = {}  # by absolute path, the named one first
        self.writable: list[str] = []  # by the model or any server, so a link in one of these is not trusted
        self.out_of_service: dict[str, str] = {}  # where an unset variable spares the rest of the policy

    def error(self, where: Where, problem: str, mend: str) -> PolicyError:
        mark = next((self._marks[where[:n]] for n in range(len(where), -1, -1) if where[:n] in self._marks), None)
        key = ".".join(part for part in where if isinstance(part, str))
        return PolicyError(_place(mark) if mark else self._name, f"{key}: {problem}" if key else problem, mend)

    def origin(self, where: Where) -> str:
        return self._marks[where].name if where in self._marks else self._name

    def read(self) -> Document:
        document: Document = self._convert(self._layers(self._name, ()), inspect.type_info(Document), ())
        return document

    def _layers(self, name: str, above: tuple[str, ...]) -> list[yaml.Node]:
        """What the file extends, and then the file."""
        path = os.path.abspath(os.path.expanduser(name))
        if path in above or len(self.files) >= MAX_FILES:
            raise PolicyError(name, f"`extends` leads in a circle, or to over {MAX_FILES} files", "Remove one.")
        if path in self.files:
            return []
        self.files[path] = self._known.get(path) or _bytes(path, name)
        root = _compose(self.files[path], name)
        named = [value for key, value in root.value if key.value == "extends"] if root.tag.endswith(":map") else []
        bases = self._convert(named, inspect.type_info(tuple[Path, ...]), ("extends",)) if named else ()
        return [*(layer for base in bases for layer in self._layers(base, (*above, path))), root]

    def _convert(self, nodes: list[yaml.Node], kind: inspect.Type, where: Where, form: str = "") -> Any:
        """`nodes` are one key's values in several files. Lists add up, and the last single value wins."""
        self._marks[where] = (node := nodes[-1]).start_mark
        try:
            self._count()
            match kind:
                case inspect.Metadata():
                    return self._convert(nodes, kind.type, where, (kind.extra or {}).get("form", ""))
                case inspect.UnionType():
                    shape = _SHAPES.get(type(node), inspect.LiteralType)
                    member = next((member for member in kind.types if isinstance(member, shape)), kind.types[0])
                    return self._convert(nodes if len(kind.types) == 2 else [node], member, where)
                case inspect.AnyType():
                    return self._convert([node], _PLAIN[type(node)], where)
                case inspect.StructType():
                    return self._struct(nodes, kind, where)
                case inspect.DictType():
                    keys = self._keys(nodes, where).items()
                    return {name: self._convert(values, kind.value_type, (*where, name)) for name, (_, values) in keys}
                case inspect.VarTupleType():
                    whole = where[0] == "servers" and where[-1] == "command"  # two command lines do not add up
                    items = enumerate(item for each in nodes[-whole:] for item in self._items(each))
                    return tuple(self._convert([item], kind.item_type, (*where, i)) for i, item in items)
            return self._scalar(node, kind, form)
        except BadValue as bad:
            if isinstance(bad, scalars.Unset) and (
                form == "url" or (where[0] == "servers" and isinstance(kind, inspect.StrType))
            ):
                self.out_of_service[".".join(map(str, where if form == "url" else where[:2]))] = (
                    f"{bad.problem}. {bad.mend}"
                )
                return ""
            raise self.error(where, bad.problem, bad.mend) from None

    def _count(self) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise BadValue(f"the policy has over {MAX_VALUES} values", "Use fewer aliases or broader patterns.")

    def _struct(self, nodes: list[yaml.Node], kind: inspect.StructType, where: Where) -> Any:
        fields = {field.encode_name: field for field in kind.fields}
        values = {}
        for name, (key, value) in self._keys(nodes, where).items():
            if name not in fields:
                self._marks[where] = key.start_mark
                raise BadValue(f"unknown key '{name}'", suggest(name, fields))
            values[fields[name].name] = self._convert(value, fields[name].type, (*where, name))
        for name, field in fields.items():
            if field.required and field.name not in values:
                raise BadValue(f"the key '{name}' is missing", f"Add `{name}: {1 if name == 'version' else '...'}`.")
        return kind.cls(**values)

    def _keys(self, nodes: list[yaml.Node], where: Where) -> dict[str, tuple[yaml.Node, list[yaml.Node]]]:
        found: dict[str, tuple[yaml.Node, list[yaml.Node]]] = {}
        for node in nodes:
            self._marks[where] = node.start_mark
            for name, (key, value) in self._pairs(node, where).items():
                found.setdefault(name, (key, []))[1].append(value)
        return found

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
        text = scalars.expand(node.value, self._variables)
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
            return scalars.path(location.path, _base(node))
        if form == "path" and any(_embeds_user(name) for name in node.value.split("/")):
            raise BadValue("one user's path could be another's", "Let ${user} be a whole folder's name.")
        if form == "endpoint":
            scalars.endpoints(text)
        if form == "regex":
            scalars.regex(text)
        if form == "variable" and (text == "~" or text.startswith("~/")):
            return os.path.expanduser(text)
        return scalars.path(text, _base(node)) if form == "path" else text


def _embeds_user(name: str) -> bool:
    """Whether the variable `${user}` is only a part of a folder's name."""
    return name != "${user}" and "${user}" in name.replace("$${user}", "")


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
