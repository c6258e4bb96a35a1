"""The filesystem server as the front sees it."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, nullcontext

from stockade.calls.tool import Approval, Arguments, Reply, Tool
from stockade.filesystem import arguments as a
from stockade.filesystem.tools import TOOLS
from stockade.filesystem.worker.workspace import Setup, Workspace
from stockade.guards import hooks
from stockade.monitor.pool import Pool, Worker
from stockade.monitor.service import Service, files_spec
from stockade.worker.loop import perform
from stockade_policy.decision import Decision, allow, deny
from stockade_policy.files import Access, Files, decide_path
from stockade_policy.policy import Policy
from stockade_sandbox.spec import SandboxSpec

_NO_DIRECTORY = (
    "The user can name one on the command line or under `files` in a policy. "
    "The client's roots are used only with --trust-roots."
)


class Filesystem(Service):
    name = "filesystem"
    tools = TOOLS

    def __init__(self, policy: Policy, rules: Policy) -> None:
        super().__init__(policy, rules)
        files, hooks_path = rules.files, ""
        if writable := [grant.path for grant in files.grants if grant.write]:
            # A repository may begin above a grant, where the worker cannot look.
            hooks_path = hooks.user_setting()
            folders = [folder for path in writable for folder in hooks.hook_folders(path, files.home, hooks_path)]
            files = hooks.with_hook_folders(files, folders + [hooks_path] * os.path.isabs(hooks_path))
        self._setup = Setup(files, policy.document.limits, hooks_path, rules.checked)
        self._pool = Pool(self._spawn, [grant.path for grant in policy.files.grants])
        self._writing = asyncio.Lock()

    def _spawn(self) -> Worker:
        document, grants = self.policy.document, files_spec(self.policy, write=True)
        return Worker("stockade.filesystem.tools", grants, self._setup, document.limits, confined=document.sandbox)

    def offers(self, tool: Tool) -> bool:
        if tool.name == "delete_file" and self.rules.source is None:
            return False
        return tool.arguments is a.Nothing or any(g.write or not tool.mutates for g in self.rules.files.grants)

    def decide(self, tool: Tool, arguments: Arguments) -> Decision:
        files = self._setup.files
        if not files.grants:
            return deny("files", "no directory is granted", _NO_DIRECTORY)
        if tool.name == "delete_file" and self.rules.source is None:
            return deny("no-policy", "delete_file is offered only under a policy file", "Use move_file.")
        decision = allow("files")
        for path, access in _paths(tool, arguments):
            if (decision := decide_path(files, files.absolute(path), access)).denied:
                break
        return decision

    def turn(self, tool: Tool, arguments: Arguments) -> AbstractAsyncContextManager[object]:
        # One lock, not one per path: links give a file many names, and a move is decided on a whole tree.
        return self._writing if tool.mutates else nullcontext()

    async def rehearse(self, tool: Tool, arguments: Arguments) -> Reply:
        if isinstance(arguments, a.OnePath) and not tool.mutates:  # the verdict does not need the search
            tool, arguments = TOOLS["get_file_info"], a.OnePath(path=arguments.path)
        return perform(tool, arguments, Workspace(self._setup), act=False)

    async def run(self, tool: Tool, arguments: Arguments, approval: Approval) -> Reply:
        return await self._pool.call(tool, arguments)

    def sandboxes(self) -> Iterator[tuple[str, SandboxSpec, Files | None]]:
        yield self.name, files_spec(self.policy, write=True), None

    def warm(self) -> None:
        self._pool.warm()

    async def close(self) -> None:
        await self._pool.retire()


def _paths(tool: Tool, arguments: Arguments) -> list[tuple[str, Access]]:
    """`read_multiple_files` has none here: the worker refuses its paths one by one."""
    if isinstance(arguments, a.Transfer):
        return [
            (arguments.source, "read" if tool.name == "copy_file" else "write"),
            (arguments.destination, "write"),
        ]
    if isinstance(arguments, a.OnePath):
        dry_run = isinstance(arguments, a.Edit) and arguments.dry_run
        return [(arguments.path, "write" if tool.mutates and not dry_run else "read")]
    return []
