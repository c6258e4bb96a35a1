"""A tool is one row in its server's table. Every call ends in a `Reply`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stockade_policy.decision import Decision
from stockade_policy.files import MAX_PATH

PathText = Annotated[str, Meta(min_length=1, max_length=MAX_PATH)]
Natural = Annotated[int, Meta(ge=0, le=1 << 53)]


class Arguments(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Foreign(Arguments):
    values: dict[str, Any]


class Media(Struct, frozen=True):
    data: bytes
    mime_type: str
    uri: str


class Reply(Struct, frozen=True):
    text: str = ""
    notice: str = ""  # a second block: what was cut or left out, and how to get it
    failed: bool = False
    denial: Decision | None = None  # without `failed`, only a part of the call was refused
    media: Media | None = None
    question: Decision | None = None  # nothing was done: the person must agree to this first
    warning: str = ""  # for the person, on stderr
    whole: str = ""  # the text before it was cut, where no second call could give the rest


class Approval(Struct, frozen=True):
    """What the person has agreed to. The gate makes it; nothing in a call's arguments can."""

    questions: tuple[str, ...] = ()
    wanted: str = ""  # the rule under which a tool that `previews` must ask


class Failure(Exception):
    """An expected error. Its message is for the model, and says what to do next."""


class Denied(Exception):
    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.refusal)
        self.decision = decision


class Unconfirmed(Exception):
    def __init__(self, decision: Decision) -> None:
        self.decision = decision


def require(decision: Decision) -> Decision:
    if decision.denied:
        raise Denied(decision)
    return decision


def refused(decision: Decision) -> Reply:
    return Reply(decision.refusal, failed=True, denial=decision)


# A handler that changes something makes all its checks first and returns the change as a function.
# `policy explain` runs the same handler and leaves that function uncalled.
Effect = Callable[[], Reply]


class Tool(Struct, frozen=True):
    name: str
    description: str
    arguments: type[Arguments]
    handler: Callable[[Any, Any], Reply | Effect] | None = None  # the front's copy may have none
    effect: Literal["reads", "adds", "destroys"] = "reads"
    tier: Literal["quick", "long"] = "quick"
    idempotent: bool = False
    open_world: bool = False
    output: Literal["plain", "text", "media"] = "plain"  # what `structuredContent` repeats
    same_as: str | None = None  # a rule on either name holds for both
    previews: bool = False  # under `tools.confirm`, it words the question itself
    omit: tuple[str, ...] = ()  # arguments that this policy gives no use, left out of the schema
    schema: dict[str, Any] | None = None  # a third party's, in place of one made from `arguments`
    asks: bool = False  # it may put questions to the client while it runs
    returns: Literal["str", "list[dict]", "dict"] = "str"  # in code mode; all but the first are the reply's JSON

    @property
    def mutates(self) -> bool:
        return self.effect != "reads"


def table(*tools: Tool) -> dict[str, Tool]:
    return {tool.name: tool for tool in tools}
