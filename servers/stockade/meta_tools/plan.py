"""`read_result`, which every `tools.mode` has. `search_mode.py` and `code_mode.py` add to it."""

import asyncio
from collections.abc import Sequence

from stockade.calls.arguments import Arguments
from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.tool import Reply, Tool
from stockade.meta_tools.tools import TOOLS, Read
from stockade.monitor.gate import Gate
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.service import Call, Deadline, Plan, Service
from stockade.monitor.state import results
from stockade_policy.decision import allow
from stockade_policy.policy import Policy

GRACE_SECONDS = 30  # added to the gate's deadline, so that a script can report its own timeout first


class MetaTools(Service):
    name = "meta_tools"
    tools = TOOLS
    for_every_user = True
    shown: tuple[str, ...] = ()  # if set, the client is shown these tools in place of all others
    keeps_own_results = False  # whether a reply of its own can carry a handle
    gate: Gate

    def __init__(self, policy: Policy, launcher: Launcher, others: Sequence[Service]) -> None:
        super().__init__(policy, launcher)
        self._services_keeping_results = [service for service in others if service.keeps_results]
        names = list(self.shown)
        if self.keeps_own_results or self._services_keeping_results:
            names.append("read_result")
        self.tools = {name: TOOLS[name] for name in names}

    def offers(self, tool: Tool) -> bool:
        """Offer only `read_result`, and only if some reply could carry a handle for it."""
        if tool.name != "read_result":
            return False
        keeping = ((service, each) for service in self._services_keeping_results for each in service.tools.values())
        return self.keeps_own_results or any(self.gate.allows(service, each) for service, each in keeping)

    def uses_grants(self, tool: Tool) -> bool:
        return False

    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        seconds = self.policy.document.limits.timeouts.long + GRACE_SECONDS
        return Plan(allow("tools.mode"), Deadline(seconds, "limits.timeouts.long"))

    async def run(self, tool: Tool, arguments: Arguments, call: Call) -> Reply:
        assert isinstance(arguments, Read)
        text = self.gate.results.get(arguments.handle)
        if arguments.pattern:
            return await asyncio.to_thread(
                results.search, text, arguments.pattern, arguments.offset, MAX_REPLY_CHARS.get()
            )
        return results.page(text, arguments.offset, MAX_REPLY_CHARS.get())

    async def close(self) -> None:
        self.gate.results.prune()
