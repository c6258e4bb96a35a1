"""The command server's table of tools."""

from typing import Annotated

from msgspec import Meta, Struct

from stockade.calls.arguments import Arguments, Content, SourcePath, Text
from stockade.calls.tool import Tool, step, table


class Run(Arguments):
    command: Annotated[
        tuple[Annotated[Text, Meta(max_length=100_000)], ...],
        Meta(min_length=1, max_length=1000, description='The program and its arguments, such as ["pytest", "-q"].'),
    ]
    directory: Annotated[SourcePath, Meta(description="By default, the first allowed directory.")] | None = None
    stdin: Content = ""
    timeout: Annotated[float, Meta(gt=0, description="Seconds. It can only shorten the policy's limit.")] | None = None


TOOLS = table(
    Tool(
        "run_command",
        "Run an allowed program, with no shell. Gives its exit_code, stdout and stderr.",
        Run,
        "destroys",
        tier="long",
        returns="dict",
    ),
    Tool("list_commands", "List the programs and arguments that run_command allows.", Arguments, "reads"),
)

RESOLVE = step("resolve", "reads")  # a `Names` gives a `Resolved`


class Names(Struct, frozen=True):
    """What a command names on the disk."""

    key: str  # of the program's rule
    program: str
    directory: str
    paths: tuple[str, ...]  # among its arguments
    search: tuple[str, ...]  # the rule's `path`
    reveal: tuple[str, ...]
    shows_git: bool


class Resolved(Struct, frozen=True):
    directory: str
    executable: str
