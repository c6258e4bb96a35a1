"""The arguments of the git tools. The schemas that clients see come from these types."""

from typing import Annotated, Literal

from msgspec import Meta

from stockade.calls.arguments import Arguments, InnerPath, Natural, Path, Text

Word = Annotated[Text, Meta(min_length=1, max_length=1000)]
Optional = Annotated[Text, Meta(max_length=1000)]
Revision = Annotated[Optional, Meta(description="A branch, tag or commit.")]
Paths = Annotated[tuple[InnerPath, ...], Meta(max_length=1000, description="Only these files or directories.")]
SomePaths = Annotated[tuple[InnerPath, ...], Meta(min_length=1, max_length=1000)]
Message = Annotated[Text, Meta(max_length=100_000)]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]
Date = Annotated[Optional, Meta(description="Such as 2024-01-15T14:30:25, yesterday or 2 weeks ago.")]


class InRepo(Arguments):
    repo_path: Path


class Diff(InRepo, kw_only=True):
    context_lines: Count = 3
    paths: Paths = ()
    stat: Annotated[bool, Meta(description="Counts for each file, in place of the patch.")] = False


class DiffTarget(Diff):
    target: Annotated[Word, Meta(description="A commit to compare the work tree with, or a..b or a...b.")]


class Show(InRepo):
    revision: Annotated[Text, Meta(min_length=1, max_length=5000, description="A commit, or REV:PATH.")]
    paths: Paths = ()
    offset: Annotated[Natural, Meta(description="With REV:PATH, lines to skip.")] = 0


class Log(InRepo):
    max_count: Count = 10
    start_timestamp: Date = ""
    end_timestamp: Date = ""
    revision: Annotated[Optional, Meta(description="Where to start, or a..b. HEAD by default.")] = ""
    skip: Count = 0
    paths: Paths = ()
    stat: Annotated[bool, Meta(description="Add counts for each file.")] = False


class Blame(InRepo):
    path: InnerPath
    revision: Revision = ""
    start_line: Count = 0
    end_line: Count = 0


class Branches(InRepo):
    branch_type: Literal["local", "remote", "all"]
    contains: Revision = ""
    not_contains: Revision = ""


class Add(InRepo):
    files: SomePaths


class Commit(InRepo):
    message: Message


class Checkout(InRepo):
    branch_name: Word


class CreateBranch(Checkout):
    base_branch: Revision = ""


class Merge(InRepo):
    branch: Word
    message: Message = ""
    ff_only: bool = False


class Stash(InRepo):
    action: Literal["push", "pop", "apply", "list"] = "push"
    message: Optional = ""
    index: Annotated[Count, Meta(description="Which stash to pop or apply; 0 is the latest.")] = 0


class Restore(InRepo):
    paths: SomePaths
    source: Annotated[Optional, Meta(description="A commit to take them from, in place of the index.")] = ""
    staged: Annotated[bool, Meta(description="Unstage them, and leave the work tree alone.")] = False


class Fetch(InRepo):
    remote: Annotated[Optional, Meta(description="A remote's name. By default the branch's own, or origin.")] = ""


class Push(InRepo):
    remote: Annotated[Word, Meta(description="A remote's name.")]
    branch: Annotated[Word, Meta(description="A local branch. It gets the same name on the remote.")]
    force: Annotated[bool, Meta(description="Ask the person to allow a push that drops commits.")] = False
