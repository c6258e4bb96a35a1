"""The arguments of the filesystem tools. The schemas that clients see come from these types."""

from typing import Annotated, Literal

from msgspec import Meta

from stockade.calls.arguments import Arguments, Content, InnerPath, Natural, Path, SourcePath, Text

Glob = Annotated[Text, Meta(min_length=1, max_length=1000, extra={"example": '"**/*.log"'})]
Globs = Annotated[tuple[Glob, ...], Meta(max_length=200, description="Globs to leave out.")]


class Nothing(Arguments):
    pass


class OnePath(Arguments, rename="camel"):
    path: Path


class ReadText(OnePath):
    head: Annotated[Natural, Meta(description="Only the first N lines.")] = 0
    tail: Annotated[Natural, Meta(description="Only the last N lines.")] = 0
    offset: Annotated[Natural, Meta(description="Lines to skip.")] = 0
    limit: Annotated[Natural, Meta(description="Lines to read after the offset.")] = 0
    byte_offset: Annotated[Natural, Meta(description="Bytes to skip first, to continue in a long line.")] = 0


class ReadMany(Arguments):
    paths: Annotated[tuple[InnerPath, ...], Meta(min_length=1, max_length=1000)]


class Write(OnePath):
    content: Content
    append: Annotated[bool, Meta(description="Add to the end instead of replacing.")] = False


class Change(Arguments, rename="camel"):
    old_text: Annotated[Content, Meta(description="Text that occurs exactly once.")]
    new_text: Content
    replace_all: Annotated[bool, Meta(description="Replace every occurrence.")] = False


class Edit(OnePath):
    edits: Annotated[tuple[Change, ...], Meta(max_length=1000)]
    dry_run: Annotated[bool, Meta(description="Show the diff and change nothing.")] = False

    @property
    def only_previews(self) -> bool:
        return self.dry_run


class ListSizes(OnePath):
    sort_by: Literal["name", "size"] = "name"


class Tree(OnePath):
    exclude_patterns: Globs = ()
    depth: Annotated[Natural, Meta(description="Levels to show; all by default.")] = 0


class Move(Arguments):
    source: Path
    destination: Path


class Copy(Arguments):
    source: SourcePath
    destination: Path


class Delete(OnePath):
    recursive: Annotated[bool, Meta(description="Needed for a directory that is not empty.")] = False


class SearchFiles(OnePath):
    pattern: Annotated[Glob, Meta(description="Relative to path: *.py is one level, **/*.py is all.")]
    exclude_patterns: Globs = ()


class SearchText(OnePath):
    pattern: Annotated[Text, Meta(min_length=1, max_length=10_000, description="An RE2 regular expression.")]
    glob: Annotated[Glob, Meta(description="Only files that match, such as *.py.")] | None = None
    context: Annotated[int, Meta(ge=0, le=100, description="Lines to show around each match.")] = 0
    ignore_case: bool = False
    include_ignored: bool = False
