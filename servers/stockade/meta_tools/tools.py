"""The table of tools that find, call and read the others."""

from typing import Annotated, Literal

from msgspec import Meta

from stockade.calls.arguments import Arguments, Content, Natural, Text, Value
from stockade.calls.tool import Tool, table


class Search(Arguments):
    query: Annotated[Text, Meta(max_length=500)]
    detail: Literal["names", "descriptions", "full"] = "full"


class Forwarded(Arguments):
    name: Text
    arguments: dict[str, Value] = {}  # noqa: RUF012


class Code(Arguments):
    code: Annotated[Content, Meta(max_length=200_000)]


Pattern = Annotated[Text, Meta(max_length=1000, description="RE2. Gives the matching lines, with their offsets.")]


class Read(Arguments):
    handle: Text
    offset: Annotated[Natural, Meta(description="In characters.")] = 0
    pattern: Pattern = ""


# fmt: off
TOOLS = table(
    Tool("search_tools", "Find tools by keywords. `full` detail gives their arguments.", Search, "reads"),
    Tool("call_tool", "Call a tool that search_tools found.", Forwarded, "destroys", open_world=True, forwards=True),
    Tool("execute_code", "Run Python that calls the tools from search_tools as async functions, such as "
         "`text = await read_text_file(path='a')`. Only what it prints, and its last expression, come back. A refusal "
         "raises PermissionError. It has asyncio.gather, json, re, math and datetime, but no files or network.",
         Code, "destroys", open_world=True, asks=True),
    Tool("read_result", "Page through or search the whole of a reply that was cut and gave a handle.", Read, "reads"),
)
# fmt: on
