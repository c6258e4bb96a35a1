"""The catalogue of tools: which service owns each tool, and which tools the policy lets a client see.

This file only shapes listings. `gate.py` decides on each call, whether or not its tool was listed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from stockade.calls.schema import parse_strings, validate
from stockade.calls.tool import Failure, Tool
from stockade.monitor import checks
from stockade.monitor.service import Service
from stockade_policy.decision import Decision
from stockade_policy.policy import Policy

SomeService = TypeVar("SomeService", bound=Service)


class ToolEntry(NamedTuple):
    service: Service
    tool: Tool


class Catalogue:
    def __init__(self, policy: Policy, services: Sequence[Service], shown: Sequence[str] = ()) -> None:
        """If two tools share a name, the earlier service's wins. If `shown` names tools, only those are listed."""
        self.policy = policy
        self.services = services
        self.tools: dict[str, ToolEntry] = {}
        for service in services:
            for name, tool in service.tools.items():
                self.tools.setdefault(name, ToolEntry(service, tool))
        self.decisions_by_name = {name: self.decide_by_name(*entry) for name, entry in self.tools.items()}
        self._shown = shown

    def service(self, kind: type[SomeService]) -> SomeService | None:
        return next((service for service in self.services if isinstance(service, kind)), None)

    def decide_by_name(self, service: Service, tool: Tool) -> Decision:
        return checks.decide_by_tool_name(self.policy, tool, for_every_user=service.for_every_user)

    def is_denied_by_name(self, service: Service, tool: Tool) -> bool:
        return self.decide_by_name(service, tool).denied

    def allows(self, service: Service, tool: Tool) -> bool:
        return service.offers(tool) and not self.is_denied_by_name(service, tool)

    def allowed(self) -> list[Tool]:
        return [
            tool
            for name, (service, tool) in self.tools.items()
            if service.offers(tool) and not self.decisions_by_name[name].denied
        ]

    def offered(self) -> list[Tool]:
        """Return the tools that the client sees in `tools/list`."""
        if self._shown:
            return [self.tools[name].tool for name in self._shown]
        return self.allowed()

    def may_ask(self, name: str) -> bool:
        """Return whether a call of this tool might put a question to the client."""
        if name not in self.tools:
            return False
        tool = self.tools[name].tool
        return tool.mutates or tool.asks or self.decisions_by_name[name].effect == "confirm"

    async def refresh(self) -> None:
        """Have each service find out which of its tools it can offer now."""
        for service in self.services:
            await service.refresh()

    def unwrap(self, name: str, raw: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the name and arguments of the real call inside a forwarding tool, such as `call_tool`.

        The rules then apply to the real tool, so forwarding a call cannot get round them.
        """
        while name in self.tools and self.tools[name].tool.forwards:
            tool = self.tools[name].tool
            try:
                forwarded: Any = validate(tool, parse_strings(tool, raw))
            except Failure:  # the gate then rejects the call for the forwarding tool's invalid arguments
                break
            name = forwarded.name
            raw = forwarded.arguments
        return name, raw
