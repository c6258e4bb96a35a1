"""YAML text to the model's types, with a position for every error.

The model says what each value is, so YAML's own guesses (`no`, `1.10`) never apply.
"""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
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
_UNTYPED: dict[type, inspect.Type] = {
    yaml.MappingNode: inspect.type_info(dict[str, Any]),
    yaml.SequenceNode: inspect.type_info(tuple[Any, ...]),
    yaml.ScalarNode: inspect.type_info(str),
}
_DOCUMENT = inspect.type_info(Document)
_NUMBER_FORMS: dict[str, Callable[[str], float]] = {"size": scalars.size, "seconds": scalars.seconds}

Where = tuple[str | int, ...]


class PolicyError(Exception):
    def __init__(self, place: str, problem: str, fix: str) -> None:
        super().__init__(f"{place}: {problem}\n  {fix}")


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


def _base_folder(node: yaml.Node) -> str:
    """Return the folder at which relative paths start, for the file that the node is in."""
    folder = os.path.dirname(os.path.abspath(os.path.expanduser(node.start_mark.name)))
    return os.path.dirname(folder) if os.path.basename(folder) == ".stockade" else folder


def _read_policy_file(path: str, name: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MB + 1)
    except OSError as error:
        raise PolicyError(name, f"cannot read the policy: {error.strerror}", "Name a readable file.") from None
    if len(data) > MB:
        raise PolicyError(name, "the policy is larger than 1 MB", "Use broader patterns in place of long lists.")
    return data


@lru_cache(maxsize=2 * MAX_FILES)  # an HTTP server reads the same files for each user
def _compose(data: bytes, name: str) -> yaml.Node:
    try:
        composer = _Composer(data)
        composer.name = name
        root = composer.get_single_node()
    except yaml.MarkedYAMLError as error:
        fix = "Indent with spaces, close each bracket and quote, and quote a value that starts with * or !"
        problem = ", ".join(filter(None, (error.context, error.problem)))
        place = _place(error.problem_mark) if error.problem_mark else name
        raise PolicyError(place, problem, f"{fix} or holds ${{...}}.") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        column = error.position - data.rfind(b"\n", 0, error.position)
        place = f"{name}:{line}:{column}"
        raise PolicyError(place, f"not UTF-8 text ({error.reason})", "Save the file as UTF-8.") from None
    if root is None:
        raise PolicyError(f"{name}:1:1", "the file is empty", "Start it with `version: 1`.")
    return root


class Reader:
    """Reads a file and those that it extends, and remembers where each value stood for the checks that come later."""

    def __init__(self, name: str, user: str = "", known: Mapping[str, bytes] | None = None) -> None:
        """`known` has the files' contents from an earlier read, so that every HTTP user gets the same policy."""
        self._name = name
        self._known = known or {}
        self._variables = {"user": user}
        self._marks: dict[Where, yaml.Mark] = {}
        self._value_count = 0
        self.files: dict[str, bytes] = {}  # by absolute path, the named one first
        self.only_user: str | None = None  # the other entries under `http.users` are then skipped
        self.write_grants: list[str] = []  # of the model and of every server
        # Those, and our folders that keep what programs wrote; links in them are not trusted.
        self.writable: list[str] = []
        # Each part that is unusable while the rest still works, with the reason.
        self.out_of_service: dict[str, str] = {}

    def error(self, where: Where, problem: str, fix: str) -> PolicyError:
        if key := ".".join(part for part in where if isinstance(part, str)):
            problem = f"{key}: {problem}"
        return PolicyError(self.place(where), problem, fix)

    def place(self, where: Where) -> str:
        """The position of the value, or else of the closest section around it."""
        for length in range(len(where), -1, -1):
            if mark := self._marks.get(where[:length]):
                return _place(mark)
        return self._name

    def has(self, where: Where) -> bool:
        """Whether a file sets this key, rather than leaving it to its default."""
        return where in self._marks

    def is_inherited(self, where: Where) -> bool:
        return self.origin(where) != self._name

    def origin(self, where: Where) -> str:
        return self._marks[where].name if where in self._marks else self._name

    def read(self) -> Document:
        document: Document = self._convert(self._roots_with_extended(self._name, ()), _DOCUMENT, ())
        return document

    def _roots_with_extended(self, name: str, extended_by: tuple[str, ...]) -> list[yaml.Node]:
        """Return the YAML roots of the files that this file extends, and then its own.

        `extended_by` are the files that extend it.
        """
        path = os.path.abspath(os.path.expanduser(name))
        if path in extended_by or len(self.files) >= MAX_FILES:
            raise PolicyError(name, f"`extends` leads in a circle, or to over {MAX_FILES} files", "Remove one.")
        if path in self.files:
            return []
        self.files[path] = self._known.get(path) or _read_policy_file(path, name)
        root = _compose(self.files[path], name)
        layers = []
        for base in self._extended_files(root):
            layers += self._roots_with_extended(base, (*extended_by, path))
        return [*layers, root]

    def _extended_files(self, root: yaml.Node) -> tuple[str, ...]:
        if not root.tag.endswith(":map"):
            return ()
        nodes = [value for key, value in root.value if key.value == "extends"]
        if not nodes:
            return ()
        paths: tuple[str, ...] = self._convert(nodes, inspect.type_info(tuple[Path, ...]), ("extends",))
        return paths

    def _convert(self, nodes: list[yaml.Node], kind: inspect.Type, where: Where, form: str = "") -> Any:
        """Convert one key's value to the type `kind`.

        `nodes` are its values in each file that sets it. Lists are concatenated, and the last single value wins.
        """
        node = nodes[-1]
        self._marks[where] = node.start_mark
        try:
            self._count_value()
            match kind:
                case inspect.Metadata():
                    return self._convert(nodes, kind.type, where, (kind.extra or {}).get("form", ""))
                case inspect.UnionType():
                    return self._union(nodes, kind, where)
                case inspect.AnyType():
                    return self._convert([node], _UNTYPED[type(node)], where)
                case inspect.StructType():
                    return self._struct(nodes, kind, where)
                case inspect.DictType():
                    return self._dict(nodes, kind, where)
                case inspect.VarTupleType():
                    return self._tuple(nodes, kind, where)
            return self._scalar(node, kind, form, where)
        except BadValue as bad:
            part = _optional_part(kind, where, form)
            if part and isinstance(bad, scalars.UnsetVariable):
                self.out_of_service[".".join(map(str, part))] = f"{bad.problem}. {bad.fix}"
                return ""
            raise self.error(where, bad.problem, bad.fix) from None

    def _union(self, nodes: list[yaml.Node], kind: inspect.UnionType, where: Where) -> Any:
        """Convert to the member of the union that fits the shape of the last value."""
        last = nodes[-1]
        shape = _SHAPES.get(type(last), inspect.LiteralType)
        member = next((member for member in kind.types if isinstance(member, shape)), kind.types[0])
        boolean_member = next((member for member in kind.types if isinstance(member, inspect.BoolType)), None)
        if boolean_member:
            if isinstance(last, yaml.ScalarNode) and scalars.is_boolean(self._expand(last.value, where)):
                member = boolean_member
            # A section adds to earlier sections, but not to an earlier `false`.
            nodes = [node for node in nodes[:-1] if isinstance(node, yaml.MappingNode)] + [last]
        elif len(kind.types) != 2:  # not just `X | None`, so earlier files may have chosen another member
            nodes = [last]
        return self._convert(nodes, member, where)

    def _dict(self, nodes: list[yaml.Node], kind: inspect.DictType, where: Where) -> dict[str, Any]:
        converted = {}
        for name, (_, values) in self._keys(nodes, where).items():
            if where != ("http", "users") or self.only_user in (None, name):
                converted[name] = self._convert(values, kind.value_type, (*where, name))
        return converted

    def _tuple(self, nodes: list[yaml.Node], kind: inspect.VarTupleType, where: Where) -> tuple[Any, ...]:
        if where[0] == "servers" and where[-1] == "command":  # two command lines do not add up
            nodes = nodes[-1:]
        converted: list[Any] = []
        for node in nodes:
            for item in self._items(node):
                index = len(converted)
                converted.append(self._convert([item], kind.item_type, (*where, index)))
        return tuple(converted)

    def _count_value(self) -> None:
        self._value_count += 1
        if self._value_count > MAX_VALUES:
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
                example = "1" if name == "version" else "..."
                raise BadValue(f"the key '{name}' is missing", f"Add `{name}: {example}`.")
        return kind.cls(**values)

    def _keys(self, nodes: list[yaml.Node], where: Where) -> dict[str, tuple[yaml.Node, list[yaml.Node]]]:
        """For each name, its first key node and its value in each file."""
        found: dict[str, tuple[yaml.Node, list[yaml.Node]]] = {}
        first_spelling: dict[str, str] = {}
        for node in nodes:
            self._marks[where] = node.start_mark
            for spelt, (key, value) in self._pairs(node, where).items():
                name = first_spelling.setdefault(spelt.lower(), spelt) if _holds_headers(where) else spelt
                _, values = found.setdefault(name, (key, []))
                values.append(value)
        return found

    def _pairs(self, node: yaml.Node, where: Where, depth: int = 0) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if _is_null(node):
            return {}
        if not isinstance(node, yaml.MappingNode) or depth > MAX_DEPTH:
            raise BadValue("expected keys with values", "Write `key: value` lines, indented under their section.")
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._count_value()
            if key.tag == "tag:yaml.org,2002:merge":
                for other in self._items(value):
                    merged = self._pairs(other, where, depth + 1) | merged
            elif not isinstance(key, yaml.ScalarNode):
                self._marks[where] = key.start_mark
                raise BadValue("a key must be plain text", "Put the key in quotes.")
            elif key.value in own:
                self._marks[where] = key.start_mark
                first_key, _ = own[key.value]
                line = first_key.start_mark.line + 1
                raise BadValue(f"the key '{key.value}' is repeated", f"Merge it with the one on line {line}.")
            else:
                own[key.value] = key, value
        return merged | own

    def _items(self, node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.SequenceNode):
            return list(node.value)
        if _is_null(node) and node.value == "~":
            raise BadValue("a lone ~ could mean nothing or your home", "Write [] for nothing, or [~/] for home.")
        return [] if _is_null(node) else [node]

    def _expand(self, text: str, where: Where) -> str:
        return scalars.expand(text, self._variables)

    def _scalar(self, node: yaml.Node, kind: inspect.Type, form: str, where: Where) -> object:
        if not isinstance(node, yaml.ScalarNode):
            raise BadValue("expected a single value", "Put it in quotes if it holds a bracket or a colon.")
        if _is_null(node) and not node.value:
            raise BadValue("the value is missing", "Give a value, or remove the line.")
        text = self._expand(node.value, where)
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
                return _number(text, form, kind.ge)
        return _text(text, form, node)


def _number(text: str, form: str, minimum: float | None) -> float:
    parse = _NUMBER_FORMS.get(form, scalars.integer)
    number = parse(text)
    if number <= 0 or number < (minimum or 0):
        least = f"at least {minimum}" if minimum else "more than 0"
        unit = " bytes" if form == "size" else ""
        raise BadValue(f"'{text}' is too small", f"Give {least}{unit}.")
    return number


def _text(text: str, form: str, node: yaml.ScalarNode) -> str:
    """Check that the text has its form, and make a path absolute."""
    match form:
        case "path":
            if any(_embeds_user(name) for name in node.value.split("/")):
                raise BadValue("one user's path could be another's", "Let ${user} be a whole folder's name.")
            return scalars.path(text, _base_folder(node))
        case "remote":
            location = remotes.parse(text)
            if location.scheme == "file":
                return scalars.path(location.path, _base_folder(node))
        case "endpoint":
            scalars.endpoints(text)
        case "regex":
            scalars.regex(text)
        case "variable":
            if text == "~" or text.startswith("~/"):
                return os.path.expanduser(text)
    return text


def _optional_part(kind: inspect.Type, where: Where, form: str) -> Where | None:
    """Return the login or server that an unset variable here puts out of service.

    None if an unset variable is an error.
    """
    if form == "url":
        return where
    if where[:1] == ("servers",) and isinstance(kind, inspect.StrType):
        return where[:2]
    if where[:2] == ("http", "groups") and where[3:4] == ("servers",):
        return where[:5]
    return None


def _holds_headers(where: Where) -> bool:
    """Whether this key holds a server's headers, or those that a group sets for a server. Header names ignore case."""
    inner = where[3:] if where[:2] == ("http", "groups") else where
    return inner[:1] == ("servers",) and inner[2:] == ("headers",)


def _embeds_user(name: str) -> bool:
    """Whether the variable `${user}` is only a part of a folder's name."""
    return name != "${user}" and "${user}" in name.replace("$${user}", "")


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
