"""`tools.mode: code`: the client is shown `search_tools` and `execute_code`, and a script calls the others."""

from typing import Any

from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.caller import ScriptCaller
from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.tool import Reply, Tool
from stockade.meta_tools.code import Script
from stockade.meta_tools.search_mode import SearchMode
from stockade.meta_tools.signatures import function_name, signature
from stockade.meta_tools.tools import Code
from stockade.monitor.service import Call


class CodeMode(SearchMode):
    shown = ("search_tools", "execute_code")
    keeps_own_results = True

    async def run(self, tool: Tool, arguments: Arguments, call: Call) -> Reply:
        if not isinstance(arguments, Code):
            return await super().run(tool, arguments, call)
        room = MAX_REPLY_CHARS.get()
        tools = await self._allowed_tools()
        caller = ScriptCaller(call.caller)

        async def call_tool(name: str, raw: dict[str, Any]) -> Reply:
            return await self.gate.in_force().call(name, raw, caller, inner=True)

        reply = await Script(self.policy, tools, call_tool).run(arguments.code)
        if len(reply.text) > room and not reply.whole:
            return replace(reply, whole=reply.text)
        return reply

    def _name(self, tool: Tool, tools: dict[str, Tool]) -> str:
        return function_name(tool.name, tools)

    def _full_description(self, name: str, found: dict[str, Any], tool: Tool) -> str:
        return signature(name, found, tool.returns, tool.output_schema)
