"""Values that were cut, in code mode. A script cannot read a notice, so it gets a part only if it asked for a page."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import fields

from stockade.calls.text import lines_of
from stockade.calls.tool import Cut, Reply, Tool

_NOTICE_LINES = 8  # a traceback is shown only up to 30 lines


class _Paging(NamedTuple):
    arguments: tuple[str, ...]  # giving any of these asks for a page
    loop: str = ""  # example code that fetches every page
    remark: str = ""


_ROWS = """\
rows = []
while page := await FUNCTION(**arguments, offset=len(rows)):
    rows += page"""

_LINES = """\
lines = []
while page := await FUNCTION(**arguments, offset=len(lines)):
    lines += page.removesuffix("\\n").split("\\n")"""

_BYTES = """\
text = ""
while page := await FUNCTION(**arguments, byteOffset=len(text.encode())):
    text += page"""

_CHARACTERS = """\
text = ""
while page := await FUNCTION(**arguments, offset=len(text)):
    text += page"""

_TABLES = """\
lines = []
while (page := await FUNCTION(**arguments, offset=len(lines))) != "No tables found":
    lines += page.split("\\n")"""

_COMMITS = """\
import re
commits = []
while True:
    page = await FUNCTION(**arguments, skip=len(commits))
    found = re.split(r"\\nCommit: (?=[0-9a-f]{40,64}\\nAuthor: .*\\nDate: .*\\nMessage: )", page)[1:]
    if not found:
        break
    commits += found"""

_BLAME = """\
lines = []
try:
    while True:
        lines += (await FUNCTION(**arguments, start_line=len(lines) + 1)).split("\\n")
except RuntimeError as error:
    if "has only" not in str(error):
        raise"""

_PAGING: dict[Cut, _Paging] = {
    "rows": _Paging(("offset",), _ROWS),
    "lines": _Paging(("offset", "byteOffset"), _LINES, "Leave out any head."),
    "bytes": _Paging(("byteOffset",), _BYTES, "Leave out head and offset. It counts plain UTF-8, with no BOM."),
    "characters": _Paging(("offset",), _CHARACTERS),
    "matches": _Paging(("offset",)),
    "tables": _Paging(("offset",), _TABLES),
    "commits": _Paging(("skip",), _COMMITS, "It goes on past max_count."),
    "blame": _Paging(("start_line",), _BLAME, "Leave out any end_line."),
}


def _paging(tool: Tool, cut: Cut) -> _Paging | None:
    """Return how the tool pages, or None.

    A named query's own parameter can take the name `offset`, and so prevent it.
    """
    if cut == "rows" and not any(field.name == "offset" for field in fields(tool.arguments)):
        return None
    return _PAGING.get(cut)


def is_page(tool: Tool, arguments: Collection[str], reply: Reply) -> bool:
    paging = _paging(tool, reply.cut)
    return paging is not None and any(name in arguments for name in paging.arguments)


def without_paging(arguments: dict[str, object]) -> dict[str, object]:
    """Return the arguments that all pages of one value have in common."""
    names = {name for paging in _PAGING.values() for name in paging.arguments}
    return {name: value for name, value in arguments.items() if name not in names}


def explanation(function: str, tool: Tool, reply: Reply) -> str:
    """Tell the model what was cut, and how to get all of it."""
    ran = ""
    if tool.mutates or reply.handle:
        ending = "" if reply.exit_code is None else f" with exit code {reply.exit_code}"
        ran = f"The call itself ran{ending}, and what it changed stands. Do not repeat it to get the rest."
    notice = "\n".join(reply.notice.split("\n")[:_NOTICE_LINES])
    return lines_of(
        f"The value of {function} was cut, so it is not returned.", ran, notice, _how_to_get_all(function, tool, reply)
    )


def _how_to_get_all(function: str, tool: Tool, reply: Reply) -> str:
    if reply.handle:
        loop = _CHARACTERS.replace("FUNCTION(**arguments", f'read_result(handle="{reply.handle}"')
        return f"This gets all that was kept, as text:\n{loop}"
    paging = _paging(tool, reply.cut)
    if not paging:
        return "It has no pages. Ask for it in smaller parts, or the user can raise the limit."
    advice = f"Pass {paging.arguments[0]} to get one page."
    if paging.loop:
        advice += f" This gets them all, with the call's other arguments in the dict `arguments`. {paging.remark}"
    return lines_of(advice.rstrip(), paging.loop.replace("FUNCTION", function))
