"""The git server in the monitor: each call's plan and turns. `change.py` has the steps of a call that writes."""

from collections.abc import Mapping

from stockade.calls.arguments import Arguments
from stockade.calls.tool import Approval, Reply, StepFailed, Tool
from stockade.git import arguments as a
from stockade.git import offer
from stockade.git.change import Change, Parts
from stockade.git.details import details_of
from stockade.git.hooks.running import Hooks
from stockade.git.job import Job, Located
from stockade.git.layers import Changes
from stockade.git.remotes.calls import NetworkCalls
from stockade.git.remotes.partial_clone import Backfill, still_missing
from stockade.git.sandboxes import Sandboxes
from stockade.git.tools import TOOLS
from stockade.monitor.locks.turns import NO_TURN, Turn
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.service import Call, Plan, Sample, Service
from stockade_policy.policy import Policy

_UNKNOWN_IN_DRY_RUN = {
    "git_push": "whether the push would drop commits or send a hidden file",
    "git_pull": "whether the new commits change a hidden or protected file",
}


def _only_reads(tool: Tool, arguments: Arguments) -> bool:
    return not tool.mutates or (isinstance(arguments, a.Stash | a.Tag | a.WorkTree) and arguments.action == "list")


class Git(Service):
    name = "git"
    tools: Mapping[str, Tool] = TOOLS

    def __init__(self, policy: Policy, launcher: Launcher) -> None:
        super().__init__(policy, launcher)
        self.tools = offer.tools(policy)
        self._sandboxes = Sandboxes(launcher)
        self._network = NetworkCalls(self._sandboxes)
        self._changes = Changes(self._sandboxes)
        self._hooks = Hooks(self._changes)
        self._parts = Parts(self._sandboxes, self._changes, self._network, self._hooks)
        # Git opens files by name, so no change may move a file while git works. Git must not see the unchecked output
        # of a program that is still writing in place, either.
        roots = tuple(policy.files.roots)
        self._no_programs = Turn("program", roots, exclusive=False)
        self._no_changes = Turn("change", roots, exclusive=False)

    def offers(self, tool: Tool) -> bool:
        return offer.offers(self.policy, tool)

    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        if refusal := offer.refusal(self.policy, tool, arguments):
            return Plan(refusal)
        deadline = self._hooks.deadline(tool)
        if (
            tool.open_world
        ):  # a fetch or push may be slow and does not see the work tree, so it takes no turn for changes
            unrecorded = "a push cannot be undone" if tool.name == "git_push" else ""
            return Plan(deadline=deadline, program_turn=self._no_programs, change_turn=NO_TURN, unrecorded=unrecorded)
        change_turn = self._no_changes if _only_reads(tool, arguments) else None
        return Plan(deadline=deadline, program_turn=self._no_programs, change_turn=change_turn)

    async def rehearse(self, tool: Tool, arguments: Arguments) -> Reply:
        assert isinstance(arguments, a.InRepo)
        if _only_reads(tool, arguments):
            return await self._read(tool, arguments)
        located = await self._locate(arguments)
        if not isinstance(arguments, a.Fetch | a.Push):
            return await Change(self._parts, tool, arguments, located, Approval()).rehearse()
        await self._network.destination(arguments, located)
        if unknown := _UNKNOWN_IN_DRY_RUN.get(tool.name):
            return Reply(unknown=f"Without reaching the remote, this could not know {unknown}.")
        return Reply()

    async def run(self, tool: Tool, arguments: Arguments, call: Call) -> Reply:
        """Run the call. If it fails because a partial clone lacks objects, fetch those and run it again."""
        assert isinstance(arguments, a.InRepo)
        backfill = Backfill(self._sandboxes, self._network, arguments.repo_path)
        reply = await self._attempt(tool, arguments, call.approval)
        while missing := details_of(reply).missing:
            if problem := await backfill.fetch(missing):
                return still_missing(reply, problem)
            reply = await self._attempt(tool, arguments, call.approval)
        return reply

    async def _attempt(self, tool: Tool, arguments: a.InRepo, approval: Approval) -> Reply:
        try:
            if _only_reads(tool, arguments):
                return await self._read(tool, arguments)
            return await Change(self._parts, tool, arguments, await self._locate(arguments), approval).run()
        except StepFailed as failed:
            return failed.reply

    async def _read(self, tool: Tool, arguments: a.InRepo) -> Reply:
        await self._sandboxes.refresh()
        return await self._sandboxes.readers.call(tool, arguments, Job(env=self._sandboxes.env))

    async def _locate(self, arguments: a.InRepo) -> Located:
        await self._sandboxes.refresh()
        return await self._sandboxes.locate(arguments.repo_path)

    async def samples(self) -> list[Sample]:
        return [Sample(self.name, self._sandboxes.reader_spec(), self.policy), *await self._hooks.samples()]

    def warm(self) -> None:
        self._sandboxes.readers.warm()

    async def close(self) -> None:
        await self._sandboxes.readers.retire()
        await self._changes.close()
        await self._hooks.close()
