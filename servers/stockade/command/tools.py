"""The command server's table of tools."""

from typing import Annotated

from msgspec import Meta

from stockade.calls.tool import Arguments, PathText, Tool, table


class Run(Arguments):
    command: Annotated[
        tuple[Annotated[str, Meta(max_length=100_000)], ...],
        Meta(min_length=1, max_length=1000, description='The program and its arguments, such as ["pytest", "-q"].'),
    ]
    directory: Annotated[PathText, Meta(description="By default, the first allowed directory.")] | None = None
    stdin: str = ""
    timeout: Annotated[float, Meta(gt=0, description="Seconds. It can only shorten the policy's limit.")] | None = None


TOOLS = table(
    Tool(
        "run_command",
        "Run an allowed program, with no shell. Gives its exit_code, stdout and stderr.",
        Run,
        effect="destroys",
        returns="dict",
    ),
    Tool("list_commands", "List the programs and arguments that run_command allows.", Arguments),
)
