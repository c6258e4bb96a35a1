"""`search_tools`, `call_tool`, `execute_code` and `read_result`."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.caller import Caller, Inner
from stockade.calls.reply_size import ROOM
from stockade.calls.schema import definition
from stockade.calls.text import fit
from stockade.calls.tool import Reply, Tool
from stockade.meta_tools.code import Script
from stockade.meta_tools.search import rank
from stockade.meta_tools.signatures import function_name, signature
from stockade.meta_tools.tools import TOOLS, Code, Read, Search
from stockade.monitor.gate import Gate
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.service import Call, Deadline, Plan, Service
from stockade.monitor.state import results
from stockade_policy.decision import allow
from stockade_policy.policy import Policy

FOUND = {"names": 50, "descriptions": 8, "full": 5}
SHOWN = {"search": ("search_tools", "call_tool"), "code": ("search_tools", "execute_code")}
REPORTING_SECONDS = 30  # a script reports its own timeout


class MetaTools(Service):
    """The gate unwraps `call_tool` before any service sees it."""

    name = "meta_tools"
    tools = TOOLS
    for_every_user = True
    gate: Gate

    def __init__(self, policy: Policy, launcher: Launcher, others: Sequence[Service]) -> None:
        super().__init__(policy, launcher)
        self._mode = policy.document.tools.mode
        self._keepers = [service for service in others if service.keeps_results]
        names = list(SHOWN.get(self._mode, ()))
        if self._mode == "code" or self._keepers:
            names.append("read_result")
        self.tools = {name: TOOLS[name] for name in names}

    def offers(self, tool: Tool) -> bool:
        """`read_result` alone, and only if some reply could carry a handle for it."""
        if tool.name != "read_result":
            return False
        keeping = ((service, each) for service in self._keepers for each in service.tools.values())
        return self._mode == "code" or any(self.gate.allows(service, each) for service, each in keeping)

    def uses_grants(self, tool: Tool) -> bool:
        return False

    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        seconds = self.policy.document.limits.timeouts.long + REPORTING_SECONDS
        return Plan(allow("tools.mode"), Deadline(seconds, "limits.timeouts.long"))

    async def run(self, tool: Tool, arguments: Arguments, call: Call) -> Reply:
        room = ROOM.get()
        if isinstance(arguments, Read):
            text = self.gate.results.get(arguments.handle)
            if arguments.pattern:
                return await asyncio.to_thread(results.search, text, arguments.pattern, arguments.offset, room)
            return results.page(text, arguments.offset, room)
        await self.gate.refresh()
        tools = {found.name: found for found in self.gate.allowed()}
        if isinstance(arguments, Code):
            return await self._execute(arguments.code, tools, room, Inner(call.caller))
        assert isinstance(arguments, Search)
        definitions = list(map(definition, tools.values()))
        found = await asyncio.to_thread(rank, definitions, arguments.query, FOUND[arguments.detail])
        shown, cut = fit((self._show(each, tools, arguments.detail) for each in found), room)
        nothing = "No tool matches. Try other words, or an empty query with detail: names."
        notice = "Cut (limits.output_chars). Ask for less detail." if cut else ""
        return Reply("\n".join(shown) or nothing, notice, cut="part" if cut else "")

    async def _execute(self, code: str, tools: dict[str, Tool], room: int, caller: Caller) -> Reply:
        async def call(name: str, raw: dict[str, Any]) -> Reply:
            return await self.gate.in_force().call(name, raw, caller, inner=True)

        reply = await Script(self.policy, tools, call).run(code)
        if len(reply.text) > room and not reply.whole:
            return replace(reply, whole=reply.text)
        return reply

    def _show(self, found: dict[str, Any], tools: dict[str, Tool], detail: str) -> str:
        tool = tools[found["name"]]
        name = function_name(tool.name, tools) if self._mode == "code" else tool.name
        if detail != "full":
            return name if detail == "names" else f"{name}: {' '.join(tool.description.split())[:300]}"
        if self._mode == "code":
            return signature(name, found, tool.returns, tool.output_schema)
        shown = {key: found[key] for key in ("name", "description", "inputSchema")}
        return json.dumps(
            shown | ({"outputSchema": tool.output_schema} if tool.output_schema else {}), ensure_ascii=False
        )

    async def close(self) -> None:
        self.gate.results.prune()
