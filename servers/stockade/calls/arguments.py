"""The types of a tool's arguments.

Each string has a role, from which the gate derives its checks, locks and redaction.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

from stockade_policy.files import MAX_PATH

_PATH = Meta(min_length=1, max_length=MAX_PATH)

# A path that the tool changes, if it is a changing tool. Otherwise the tool reads it.
Path = Annotated[str, _PATH, Meta(extra={"role": "path"})]
# A path that is only read, even by a changing tool.
SourcePath = Annotated[str, _PATH, Meta(extra={"role": "source path"})]
# A path that only the worker can decide on: it is relative to another argument, or denying it does not fail the whole
# call.
InnerPath = Annotated[str, _PATH, Meta(extra={"role": "inner path"})]
# Content, such as a file's text. It never enters the audit log.
Content = Annotated[str, Meta(extra={"role": "content"})]
# Neither a path nor content: a name, a pattern, a statement.
Text = Annotated[str, Meta(extra={"role": "text"})]
Value = Annotated[Any, Meta(extra={"role": "text"})]

Natural = Annotated[int, Meta(ge=0, le=1 << 53)]


class Arguments(Struct, kw_only=True, forbid_unknown_fields=True):
    @property
    def only_previews(self) -> bool:
        """Whether this call of a changing tool changes nothing."""
        return False


class ThirdPartyArguments(Arguments):
    """All that is known of them is a schema, which says nothing about paths or content."""

    values: dict[str, Value]


class Packed(Arguments):
    """For a step that the monitor asks of a worker, and no client can."""

    data: bytes = b""
