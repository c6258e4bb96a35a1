"""`tools.mode: search`: the client is shown `search_tools` and `call_tool` in place of all the others."""

import asyncio
import json
from typing import Any

from stockade.calls.arguments import Arguments
from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.schema import definition
from stockade.calls.text import fit
from stockade.calls.tool import Reply, Tool
from stockade.meta_tools.plan import MetaTools
from stockade.meta_tools.search import Index
from stockade.meta_tools.tools import Search
from stockade.monitor.service import Call

MAX_RESULTS = {"names": 50, "descriptions": 8, "full": 5}  # by the level of detail


class SearchMode(MetaTools):
    """The gate unwraps `call_tool` before any service sees it."""

    shown: tuple[str, ...] = ("search_tools", "call_tool")
    _indexed: tuple[list[Tool], Index] | None = None  # the tools that were last searched, and their index

    async def run(self, tool: Tool, arguments: Arguments, call: Call) -> Reply:
        if not isinstance(arguments, Search):
            return await super().run(tool, arguments, call)
        tools = await self._allowed_tools()
        found = await asyncio.to_thread(self._rank, list(tools.values()), arguments)
        shown, cut = fit((self._show(each, tools, arguments.detail) for each in found), MAX_REPLY_CHARS.get())
        nothing = "No tool matches. Try other words, or an empty query with detail: names."
        notice = "Cut (limits.output_chars). Ask for less detail." if cut else ""
        return Reply("\n".join(shown) or nothing, notice, cut="part" if cut else "")

    def _rank(self, tools: list[Tool], search: Search) -> list[dict[str, Any]]:
        indexed = self._indexed
        if not indexed or indexed[0] != tools:
            indexed = self._indexed = tools, Index([definition(tool) for tool in tools])
        return indexed[1].rank(search.query, MAX_RESULTS[search.detail])

    async def _allowed_tools(self) -> dict[str, Tool]:
        await self.gate.refresh()
        return {tool.name: tool for tool in self.gate.allowed()}

    def _show(self, found: dict[str, Any], tools: dict[str, Tool], detail: str) -> str:
        tool = tools[found["name"]]
        name = self._name(tool, tools)
        if detail == "full":
            return self._full_description(name, found, tool)
        return name if detail == "names" else f"{name}: {' '.join(tool.description.split())[:300]}"

    def _name(self, tool: Tool, tools: dict[str, Tool]) -> str:
        """Return the name by which the model calls the tool."""
        return tool.name

    def _full_description(self, name: str, found: dict[str, Any], tool: Tool) -> str:
        shown = {key: found[key] for key in ("name", "description", "inputSchema")}
        if tool.output_schema:
            shown["outputSchema"] = tool.output_schema
        return json.dumps(shown, ensure_ascii=False)
