"""`search_tools`, `call_tool`, `execute_code` and `read_result`."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from stockade.calls.schema import definition
from stockade.calls.text import fit
from stockade.calls.tool import Approval, Arguments, Natural, Reply, Tool, table
from stockade.meta_tools import results
from stockade.meta_tools.code import InnerCall, Script
from stockade.meta_tools.search import rank
from stockade.meta_tools.signatures import function_name, signature
from stockade.monitor.service import Service
from stockade_policy.decision import Decision, allow
from stockade_policy.policy import Policy

FOUND = {"names": 50, "descriptions": 8, "full": 5}


class Search(Arguments):
    query: Annotated[str, Meta(max_length=500)]
    detail: Literal["names", "descriptions", "full"] = "full"


class Call(Arguments):
    name: str
    arguments: dict[str, Any] = {}  # noqa: RUF012


class Code(Arguments):
    code: Annotated[str, Meta(max_length=200_000)]


class Read(Arguments):
    handle: str
    offset: Annotated[Natural, Meta(description="In characters.")] = 0
    pattern: Annotated[str, Meta(max_length=1000, description="RE2. Gives the matching lines, with their offsets.")] = (
        ""
    )


# fmt: off
TOOLS = table(
    Tool("search_tools", "Find tools by keywords. `full` detail gives their arguments.", Search),
    Tool("call_tool", "Call a tool that search_tools found.", Call, effect="destroys", open_world=True),
    Tool("execute_code", "Run Python that calls the tools from search_tools as async functions, such as "
         "`text = await read_text_file(path='a')`. Only what it prints, and its last expression, come back. A refusal "
         "raises PermissionError. It has asyncio.gather, json, re, math and datetime, but no files or network.",
         Code, effect="destroys", open_world=True, asks=True),
    Tool("read_result", "Page through or search the whole of a reply that was cut and gave a handle.", Read),
)
# fmt: on
SHOWN = {"search": ("search_tools", "call_tool"), "code": ("search_tools", "execute_code")}


class MetaTools(Service):
    """The gate makes this one itself. It unwraps `call_tool` before any service sees it."""

    name = "meta_tools"
    tools = TOOLS

    def __init__(
        self,
        policy: Policy,
        reachable: Callable[[], Awaitable[list[Tool]]],
        inner: Callable[[], InnerCall],
        *,
        stores: bool,
    ) -> None:
        super().__init__(policy, policy)
        self._reachable, self._inner, self.results = reachable, inner, results.Results()
        self._mode = policy.document.tools.mode
        self.tools = {name: TOOLS[name] for name in (*SHOWN.get(self._mode, ()), *["read_result"] * stores)}

    def offers(self, tool: Tool) -> bool:
        return tool.name == "read_result"

    def decide(self, tool: Tool, arguments: Arguments) -> Decision:
        return allow("tools.mode")

    def deadline(self, tool: Tool, arguments: Arguments) -> tuple[float, str]:
        return (
            self.policy.document.limits.timeouts.long + 30,
            "limits.timeouts.long",
        )  # a script reports its own timeout

    async def run(self, tool: Tool, arguments: Arguments, approval: Approval) -> Reply:
        room = self.policy.document.limits.output_chars
        if isinstance(arguments, Read):
            text = self.results.get(arguments.handle)
            if arguments.pattern:
                return await asyncio.to_thread(results.search, text, arguments.pattern, arguments.offset, room)
            return results.page(text, arguments.offset, room)
        tools = {found.name: found for found in await self._reachable()}
        if isinstance(arguments, Code):
            reply = await Script(self.policy, tools, self._inner()).run(arguments.code)
            return replace(reply, whole=reply.whole or (reply.text if len(reply.text) > room else ""))
        assert isinstance(arguments, Search)
        found = await asyncio.to_thread(
            rank, list(map(definition, tools.values())), arguments.query, FOUND[arguments.detail]
        )
        shown, cut = fit((self._show(each, tools, arguments.detail) for each in found), room)
        nothing = "No tool matches. Try other words, or an empty query with detail: names."
        return Reply("\n".join(shown) or nothing, "Cut (limits.output_chars). Ask for less detail." * cut)

    def _show(self, found: dict[str, Any], tools: dict[str, Tool], detail: str) -> str:
        tool = tools[found["name"]]
        name = function_name(tool.name, tools) if self._mode == "code" else tool.name
        if detail != "full":
            return name if detail == "names" else f"{name}: {' '.join(tool.description.split())[:300]}"
        if self._mode == "code":
            return signature(name, found, tool.returns)
        return json.dumps({key: found[key] for key in ("name", "description", "inputSchema")}, ensure_ascii=False)

    async def close(self) -> None:
        self.results.prune()
