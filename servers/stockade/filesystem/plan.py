"""The filesystem server as the monitor sees it."""

from stockade.calls.arguments import Arguments
from stockade.calls.tool import Approval, Reply, Tool
from stockade.filesystem import arguments as a
from stockade.filesystem.tools import SAVE, TOOLS, Setup
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.pool import AllowedRequests
from stockade.monitor.sandboxes.specs import files_spec
from stockade.monitor.service import Call, Plan, Sample, Service
from stockade_policy.decision import allow, deny
from stockade_policy.policy import Policy
from stockade_sandbox.spec import SandboxSpec

WORKER = "stockade.filesystem.worker.main"

_NO_DIRECTORY = (
    "The user can name one on the command line or under `files` in a policy. "
    "The client's roots are used only with --trust-roots."
)
_DECIDED_BY_PATHS = Plan()


class Filesystem(Service):
    name = "filesystem"
    tools = TOOLS

    def __init__(self, policy: Policy, launcher: Launcher) -> None:
        super().__init__(policy, launcher)
        self._pool = launcher.pool(WORKER, self._spec, self._setup, records=bool(policy.files.write_roots))

    def _spec(self) -> SandboxSpec:
        return files_spec(self.policy, write=True)

    def _setup(self) -> Setup:
        return Setup(self.launcher.guard_setup(), self.launcher.history.setup, self.policy.document.limits)

    def offers(self, tool: Tool) -> bool:
        if tool.name == "delete_file" and self.policy.source is None:
            return False
        files = self.policy.files
        if tool.arguments is a.Nothing:
            return True
        return bool(files.write_roots if tool.mutates else files.roots)

    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        if not self.policy.files.grants:
            return Plan(deny("files", "no directory is granted", _NO_DIRECTORY))
        if tool.name == "delete_file" and self.policy.source is None:
            return Plan(deny("no-policy", "delete_file is offered only under a policy file", "Use move_file."))
        if isinstance(arguments, (a.Nothing, a.ReadMany)):  # the worker decides on each path of a `ReadMany` separately
            return Plan(allow("files"))
        return _DECIDED_BY_PATHS

    async def rehearse(self, tool: Tool, arguments: Arguments) -> Reply:
        if isinstance(arguments, a.Nothing):
            return Reply()
        # the verdict depends only on the path, so skip the real reading
        if isinstance(arguments, a.OnePath) and not tool.mutates:
            tool = TOOLS["get_file_info"]
            arguments = a.OnePath(path=arguments.path)
        await self.launcher.refresh(self._pool, exact=True)
        return await self._pool.call(tool, arguments, act=False)

    async def run(self, tool: Tool, arguments: Arguments, call: Call) -> Reply:
        if isinstance(arguments, a.Nothing):
            return self._allowed_directories()
        await self.launcher.refresh(self._pool, exact=tool.mutates)
        return await self._pool.call(tool, arguments, call.approval if tool.mutates else None)

    def _allowed_directories(self) -> Reply:
        files = self.policy.files
        read_only = ", ".join(grant.path for grant in files.grants if not grant.write)
        return Reply("\n".join(["Allowed directories:", *files.roots]), f"Read-only: {read_only}" if read_only else "")

    async def save(self, path: str, approval: Approval, allowed: AllowedRequests, *, act: bool) -> Reply:
        """Save a new file for another server. The gate has checked `path` among that server's arguments."""
        await self.launcher.refresh(self._pool, exact=True)
        return await self._pool.call(SAVE, a.OnePath(path=path), approval, act=act, allowed=allowed)

    async def samples(self) -> list[Sample]:
        return [Sample(self.name, self._spec(), self.policy)]

    def warm(self) -> None:
        self._pool.warm()

    async def close(self) -> None:
        await self._pool.retire()
