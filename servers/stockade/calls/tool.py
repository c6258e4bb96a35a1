"""A tool is one row in its server's table. Every call ends in a `Reply`."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from stockade.calls.arguments import Arguments
from stockade_policy.decision import Decision


class Media(Struct, frozen=True):
    data: bytes
    mime_type: str
    uri: str


class Changed(Struct, frozen=True):
    """What a call changed, for the audit log."""

    change: str = ""  # its id in the history
    paths: tuple[str, ...] = ()  # the first few
    count: int = 0  # of all paths
    commits: tuple[str, ...] = ()  # where branches now are
    rows: dict[str, dict[str, int]] = {}  # how many were inserted, updated and deleted, by table


class Unreached(Struct, frozen=True):
    """The endpoints that the relay refused to a program which then carried on, for the audit log."""

    rule: str
    endpoints: tuple[str, ...]


class ServerError(Struct, frozen=True):
    """The rest of a third party's JSON-RPC error, whose message is the reply's text."""

    code: int
    data: Any = None


# Whether a limit has cut the reply short, and if so, the unit in which the tool's paging argument counts.
# "part" means that no argument fetches the rest. Leaving out a hidden or ignored file does not count as a cut.
Cut = Literal["", "part", "rows", "lines", "bytes", "characters", "matches", "tables", "commits", "blame"]


class Reply(Struct, frozen=True, omit_defaults=True):
    text: str = ""
    notice: str = ""  # a second block: what was cut or left out, and how to get it
    failed: bool = False
    denial: Decision | None = None  # without `failed`, only a part of the call was refused
    media: Media | None = None
    question: Decision | None = None  # nothing was done: the person must agree to this first
    warning: str = ""  # for the person, on stderr
    whole: str = ""  # the text before it was cut, where no second call could give the rest
    unknown: str = ""  # for `policy explain`: what only a real call can tell
    changed: Changed | None = None
    exit_code: int | None = None  # of a program
    data: bytes = b""  # what a step found out, for the monitor
    unreached: Unreached | None = None
    timed_out: bool = False
    parts: tuple[dict[str, Any], ...] = ()  # a third party's messages or contents, as the protocol has them
    blocks: tuple[dict[str, Any], ...] | None = None  # a third party's content, unless that is only `text`
    server_error: ServerError | None = None
    structured: dict[str, Any] | None = None  # a third party's `structuredContent`
    cut: Cut = ""  # for scripts; `notice` says the same to a model
    handle: str = ""  # the id under which the gate has stored `whole`

    @property
    def is_unfinished(self) -> bool:
        """Whether the call has failed, or waits for the person. Either way, no later step of the call may run."""
        return self.failed or self.question is not None


class Approval(Struct, frozen=True):
    """What the person has agreed to, and what to record. The gate makes it; nothing in a call's arguments can."""

    questions: tuple[str, ...] = ()
    wanted: str = ""  # the rule under which a tool that `previews` must ask
    change: str = ""  # the id that the history gives to what this call changes
    tool: str = ""
    label: str = ""  # the call's words, without paths or content


class Failure(Exception):
    """An expected error. Its message is for the model, and says what to do next."""


class UnknownTool(Exception):
    pass


class StepFailed(Failure):
    """A worker's step has failed or refused, and the call ends with its reply."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.text)
        self.reply = reply


class Denied(Exception):
    """The call stops here: it is refused, or the person must first be asked."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.refusal)
        self.decision = decision


def require(decision: Decision) -> Decision:
    if decision.denied:
        raise Denied(decision)
    return decision


def refused(decision: Decision) -> Reply:
    return Reply(decision.refusal, failed=True, denial=decision)


def reply_for(error: Denied | Failure) -> Reply:
    if isinstance(error, Denied):
        return refused(error.decision)
    return error.reply if isinstance(error, StepFailed) else Reply(str(error), failed=True)


# A handler that changes something makes all its checks first and returns the change as a function.
# `policy explain` runs the same handler and leaves that function uncalled.
Effect = Callable[[], Reply]


class Tool(Struct, frozen=True):
    name: str
    description: str
    arguments: type[Arguments]
    effect: Literal["reads", "adds", "destroys"]
    tier: Literal["quick", "long"] = "quick"
    idempotent: bool = False
    open_world: bool = False
    output: Literal["plain", "text", "media"] = "plain"  # what `structuredContent` repeats
    same_as: str | None = None  # a rule on either name holds for both
    bound_by: tuple[str, ...] = ()  # what denies or confirms one of these names holds for this tool too
    previews: bool = False  # under `tools.confirm`, it words the question itself
    logged_whole: tuple[str, ...] = ()  # arguments that the audit log does not shorten
    omit: tuple[str, ...] = ()  # arguments, or choices such as `action=drop`, that this policy gives no use
    schema: dict[str, Any] | None = None  # a third party's, in place of one made from `arguments`
    title: str = ""  # a third party's
    output_schema: dict[str, Any] | None = None  # a third party's
    forwards: bool = False  # it only forwards to the tool and the arguments that its `name` and `arguments` give
    asks: bool = False  # it may put questions to the client while it runs
    needs_survey: bool = True  # its worker decides on paths in the grants
    returns: Literal["str", "list[dict]", "dict"] = "str"  # in code mode; all but the first are the reply's JSON

    @property
    def mutates(self) -> bool:
        return self.effect != "reads"


def table(*tools: Tool) -> dict[str, Tool]:
    return {tool.name: tool for tool in tools}
