"""What the gate needs from a server: a plan for each call, and a way to carry it out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

from msgspec import Struct

from stockade.calls.arguments import Arguments
from stockade.calls.caller import Caller
from stockade.calls.tool import Approval, Reply, Tool
from stockade.guards.facts import Found
from stockade.monitor.asking.consent import Consent
from stockade.monitor.locks.turns import Turn
from stockade.monitor.sandboxes.launcher import Launcher
from stockade_policy.decision import Decision
from stockade_policy.policy import Policy
from stockade_sandbox.spec import SandboxSpec


class Deadline(NamedTuple):
    seconds: float
    key: str  # the policy key that sets this deadline


class Plan(Struct, frozen=True):
    """What a server adds to the checks and locks that follow from a tool's argument types."""

    decision: Decision | None = None  # None: the paths among the arguments decide
    deadline: Deadline | None = None  # None: the timeout of the tool's tier
    program_turn: Turn | None = None  # keeps the call apart from programs that write in place
    change_turn: Turn | None = None  # None: a call that writes to a path gets the write grants to itself
    unrecorded: str = ""  # if set, why the history cannot record the call's changes and gets only a note


class Call(NamedTuple):
    """What the gate hands to a server, beside the tool and its arguments."""

    consent: Consent
    caller: Caller
    log_ending: Callable[[Reply], None]  # for work that goes on after the reply; the log gets a second line

    @property
    def approval(self) -> Approval:
        return self.consent.approval


class Sample(NamedTuple):
    """One kind of sandbox that a server starts, for `stockade attack` to look at."""

    name: str
    spec: SandboxSpec
    policy: Policy
    found: Found | None = None  # what the kernel guards there


class Service(ABC):
    name: ClassVar[str]
    tools: Mapping[str, Tool]
    keeps_results: ClassVar[bool] = False  # whether to store a reply that is cut, since the call cannot be repeated
    # The most long calls at one time. It is below the number of workers, so that a quick call finds one free.
    long_calls: ClassVar[int] = 6
    for_every_user: ClassVar[bool] = False  # whether its tools are exempt from an HTTP user's list of tools

    def __init__(self, policy: Policy, launcher: Launcher) -> None:
        self.policy = policy
        self.launcher = launcher

    @abstractmethod
    def offers(self, tool: Tool) -> bool:
        """False if the policy could never allow the tool."""

    def uses_grants(self, tool: Tool) -> bool:
        """Whether the tool must see what running jobs have written."""
        return True

    @abstractmethod
    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        """Plan the call without looking into the grants. The worker decides again on what it really opens."""

    @abstractmethod
    async def run(self, tool: Tool, arguments: Arguments, call: Call) -> Reply: ...

    async def rehearse(self, tool: Tool, arguments: Arguments) -> Reply:
        """Make the worker's checks, and change nothing."""
        return Reply()

    async def samples(self) -> list[Sample]:
        return []

    @property
    def has_jobs(self) -> bool:
        """Whether background work is running that `close` would end."""
        return False

    def warm(self) -> None:  # noqa: B027
        """Start what the first call will need."""

    async def refresh(self) -> None:  # noqa: B027
        """Find out which tools can be offered now."""

    def hand_over(self, successor: "Service | None") -> None:  # noqa: B027
        """Pass whatever outlasts a call to the same service under the new policy, if there is one."""

    async def close(self) -> None:  # noqa: B027
        """Stop the service's sandboxes. A later call starts new ones."""
