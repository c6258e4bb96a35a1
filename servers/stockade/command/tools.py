"""The command server's table of tools."""

from typing import Annotated

from msgspec import Meta, Struct

from stockade.calls.arguments import Arguments, Content, SourcePath, Text
from stockade.calls.step import Step
from stockade.calls.tool import Tool, table
from stockade.guards.facts import Facts
from stockade_policy.model import Program


class Run(Arguments):
    command: Annotated[
        tuple[Annotated[Text, Meta(max_length=100_000)], ...],
        Meta(min_length=1, max_length=1000, description='The program and its arguments, such as ["pytest", "-q"].'),
    ]
    directory: Annotated[SourcePath, Meta(description="By default, the first allowed directory.")] | None = None
    stdin: Content = ""
    timeout: Annotated[float, Meta(gt=0, description="Seconds. It can only shorten the policy's limit.")] | None = None
    background: Annotated[bool, Meta(description="Return a job at once, for a server or a long run.")] = False


class OneJob(Arguments):
    job: Annotated[Text, Meta(max_length=100)]


class JobOutput(OneJob):
    wait: Annotated[float, Meta(ge=0, description="The most seconds to wait for its end.")] = 0


TOOLS = table(
    Tool(
        "run_command",
        "Run an allowed program, with no shell. Gives its exit_code, stdout and stderr.",
        Run,
        "destroys",
        tier="long",
        returns="dict",
    ),
    Tool(
        "job_output", "Get a job's new output, and its exit_code once it has ended.", JobOutput, "reads", returns="dict"
    ),
    Tool("stop_job", "End a job, and get its last output.", OneJob, "destroys", idempotent=True, returns="dict"),
    Tool("list_commands", "List the programs and arguments that run_command allows.", Arguments, "reads"),
)


class Names(Struct, frozen=True):
    """What a command names on the disk."""

    key: str  # of the program's rule
    program: str
    directory: str
    paths: tuple[str, ...]  # among its arguments
    rule: Program


class Resolved(Struct, frozen=True):
    directory: str
    executable: str


class Indexes(Struct, frozen=True):
    work_trees: list[str]
    hidden: list[str]
    folder: str  # for the copies

    def copy(self, number: int) -> str:
        return f"{self.folder}/index{number}"


class FilteredGit(Struct, frozen=True):
    """The work trees that get a stand-in for their `.git`."""

    tops: list[str]  # a work tree, and then its submodules
    files: list[str]  # each `.git` that the sandbox has as a file, and not as a folder
    facts: Facts
    personal: bytes  # the person's git settings, packed
    external_git_dirs: dict[str, str]
    folder: str  # for the stand-ins
    cache: str  # for the parts that the next command can use again; on the same file system


RESOLVE = Step("resolve", Names, Resolved, "reads", needs_survey=True)
# Gives the path of each index that was copied.
COPY_INDEXES = Step("copy indexes", Indexes, list[str], "reads", needs_survey=True)
# Gives each path, and what to show in its place.
FILTER_GIT = Step("filter a repository", FilteredGit, dict[str, str], "reads", needs_survey=True)
