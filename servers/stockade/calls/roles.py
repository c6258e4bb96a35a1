"""Reading from a tool's argument types which values are paths and which are content."""

from collections.abc import Iterator
from functools import lru_cache

from msgspec import Struct, inspect

from stockade.calls.arguments import Arguments, ThirdPartyArguments
from stockade.calls.tool import Tool
from stockade_policy.files import Access

_USUAL_NAMES_OF_CONTENT = frozenset({"content", "oldText", "newText", "stdin", "code"})


class _Field(Struct, frozen=True):
    attributes: tuple[str, ...]  # from the top of the arguments
    name: str  # as a client spells it
    role: str


@lru_cache(maxsize=1024)
def _fields(arguments: type[Arguments]) -> tuple[_Field, ...]:
    return tuple(_walk(inspect.type_info(arguments), attributes=(), name="", role=""))


def _walk(kind: inspect.Type, attributes: tuple[str, ...], name: str, role: str) -> Iterator[_Field]:
    match kind:
        case inspect.Metadata():
            yield from _walk(kind.type, attributes, name, (kind.extra or {}).get("role", role))
        case inspect.UnionType():
            for member in kind.types:
                yield from _walk(member, attributes, name, role)
        case inspect.VarTupleType():
            yield from _walk(kind.item_type, attributes, name, role)
        case inspect.DictType():
            yield from _walk(kind.value_type, attributes, name, role)
        case inspect.StructType():
            for field in kind.fields:
                yield from _walk(field.type, (*attributes, field.name), field.encode_name, "")
        case inspect.IntType() | inspect.FloatType() | inspect.BoolType() | inspect.LiteralType() | inspect.NoneType():
            pass
        case _ if role:
            yield _Field(attributes, name, role)
        case _:
            raise TypeError(f"The argument `{name}` has no role. Give it a type from stockade.calls.arguments.")


def _strings_at(value: object, attributes: tuple[str, ...]) -> list[str]:
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple):
        return [text for item in value for text in _strings_at(item, attributes)]
    if attributes and value is not None:
        return _strings_at(getattr(value, attributes[0]), attributes[1:])
    return [value] if isinstance(value, str) else []


def paths(tool: Tool, arguments: Arguments) -> list[tuple[str, Access]]:
    """Return the paths among the arguments that the gate can decide on, each with the access that the call needs."""
    changes = tool.mutates and not arguments.only_previews
    found: list[tuple[str, Access]] = []
    for field in _fields(tool.arguments):
        if field.role in ("path", "source path"):
            access: Access = "write" if changes and field.role == "path" else "read"
            for path in _strings_at(arguments, field.attributes):
                found.append((path, access))
    return found


def content_names(tool: Tool) -> frozenset[str]:
    """Return the names of the arguments that hold content. For a third party's tool, these are the usual names."""
    return _USUAL_NAMES_OF_CONTENT if tool.arguments is ThirdPartyArguments else _content_names(tool.arguments)


@lru_cache(maxsize=1024)
def _content_names(arguments: type[Arguments]) -> frozenset[str]:
    return frozenset(field.name for field in _fields(arguments) if field.role == "content")


def words(tool: Tool, arguments: Arguments) -> Iterator[str]:
    """Yield the text arguments, which describe what a call does.

    Paths are left out: they show in what the call changed.
    """
    for field in _fields(tool.arguments):
        if field.role == "text" and tool.arguments is not ThirdPartyArguments:
            yield from _strings_at(arguments, field.attributes)
