"""What the call path needs from a server."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import ClassVar

from stockade.calls.tool import Approval, Arguments, Reply, Tool
from stockade_policy.decision import Decision
from stockade_policy.files import Files
from stockade_policy.paths import within
from stockade_policy.policy import Policy
from stockade_sandbox import runtime
from stockade_sandbox.bwrap import SYSTEM_PATH, trace
from stockade_sandbox.spec import SandboxSpec


class Service(ABC):
    name: ClassVar[str]
    tools: Mapping[str, Tool]

    def __init__(self, policy: Policy, rules: Policy) -> None:
        """`policy` shapes the sandbox and `rules` the checks. They differ only when a layer is tested alone."""
        self.policy, self.rules = policy, rules

    @abstractmethod
    def offers(self, tool: Tool) -> bool:
        """False if the policy could never allow the tool."""

    @abstractmethod
    def decide(self, tool: Tool, arguments: Arguments) -> Decision:
        """The verdict that needs no I/O. The worker decides again on what it really opens."""

    @abstractmethod
    async def run(self, tool: Tool, arguments: Arguments, approval: Approval) -> Reply: ...

    async def rehearse(self, tool: Tool, arguments: Arguments) -> Reply:
        """Make the worker's checks, and change nothing."""
        return Reply()

    def sandboxes(self) -> Iterator[tuple[str, SandboxSpec, Files | None]]:
        """Each kind that it starts, by name, with the file rules that the kernel keeps there."""
        return iter(())

    def warm(self) -> None:  # noqa: B027
        """Start what the first call will need."""

    async def refresh(self) -> None:  # noqa: B027
        """Find out which tools can be offered now."""

    async def close(self) -> None:  # noqa: B027
        """Stop its sandboxes. A later call starts new ones."""

    def deadline(self, tool: Tool, arguments: Arguments) -> tuple[float, str]:
        """The seconds that a call gets, and the key that sets them."""
        return getattr(self.policy.document.limits.timeouts, tool.tier), f"limits.timeouts.{tool.tier}"

    def turn(self, tool: Tool, arguments: Arguments) -> AbstractAsyncContextManager[object]:
        """Held while the call runs, for calls that must not overlap."""
        return nullcontext()


def bare_spec(policy: Policy) -> SandboxSpec:
    """The interpreter and our code."""
    (ours, links), limits = runtime.installation(), policy.document.limits
    return SandboxSpec(
        limits.memory, limits.processes, ours, links=links, env={"PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8"}
    )


def files_spec(policy: Policy, *, write: bool) -> SandboxSpec:
    """The bare sandbox, and the policy's directories."""
    files, bare = policy.files, bare_spec(policy)
    ours = bare.read
    present = [grant for grant in files.grants if os.path.isdir(grant.path)]
    writable = [g.path for g in present if write and g.write and not any(within(g.path, path) for path in ours)]
    # Only directories: a mount on a lone file vanishes when an editor replaces it.
    guarded = [os.path.join(path, ".stockade") for path in writable]
    folders = map(os.path.dirname, policy.sources)
    guarded += [os.path.realpath(folder) for folder in folders if os.path.basename(folder) == ".stockade"]
    guarded = [p for p in guarded if os.path.isdir(p) and not os.path.islink(p) and files.grant_for(p)]
    return replace(
        bare,
        read=(*ours, *guarded, *(grant.path for grant in present if grant.path not in writable)),
        write=tuple(writable),
        links=(*bare.links, *trace(spelt for spelt, _ in files.aliases)[1]),
    )


def with_paths(grants: SandboxSpec, read: Iterable[str] = (), write: Iterable[str] = ()) -> SandboxSpec:
    """Add those of the paths that exist, and the links that lead to them."""
    (readable, links), (writable, more) = (trace(filter(os.path.exists, paths)) for paths in (read, write))
    return replace(
        grants, read=(*grants.read, *readable), write=(*grants.write, *writable), links=(*grants.links, *links, *more)
    )
