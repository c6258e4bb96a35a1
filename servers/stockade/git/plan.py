"""The git server as the monitor sees it: the turns and the steps of each call."""

from collections.abc import Mapping

from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.frames import pack, unpack
from stockade.calls.text import lines_of
from stockade.calls.tool import Approval, Reply, Tool
from stockade.git import arguments as a
from stockade.git import offer
from stockade.git.hooks.events import Occasion
from stockade.git.hooks.outcome import Ran
from stockade.git.hooks.running import Hooks
from stockade.git.hooks.steps import CHECK_COMMIT, CHECK_PUSH, CHECK_SEQUENCE, START_MERGE, Update
from stockade.git.job import Job, Located
from stockade.git.layers import Changes
from stockade.git.remotes import team
from stockade.git.remotes.calls import NetworkCalls
from stockade.git.sandboxes import Sandboxes
from stockade.git.tools import FINISH_PULL, HOOKS, TOOLS
from stockade.history.recovery import changing
from stockade.history.steps import part_of
from stockade.monitor.locks.turns import NO_TURN, Turn
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.service import Call, Plan, Sample, Service
from stockade_policy.policy import Policy

_UNKNOWN = {
    "git_push": "whether the push would drop commits or send a hidden file",
    "git_pull": "whether the new commits change a hidden or protected file",
}
_MERGE_UNDER_WAY = "The merge is staged and still under way. Finish it with git_commit and a `message`."


def _events_of(tool: Tool, arguments: a.InRepo, reply: Reply) -> tuple[str, ...]:
    """Those for which the person's own git would have run hooks, in a call that has succeeded."""
    if reply.data:
        return unpack(reply.data, Occasion).events
    if isinstance(arguments, a.WorkTree) and arguments.action != "add":
        return ()
    return HOOKS.get(tool.name, ())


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
        # Git opens files by name, so nothing may move while it works. Nor does it meet what a running program has made.
        roots = tuple(policy.files.roots)
        self._no_programs = Turn("program", roots, exclusive=False)
        self._no_changes = Turn("change", roots, exclusive=False)

    def offers(self, tool: Tool) -> bool:
        return offer.offers(self.policy, tool)

    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        if refusal := offer.refusal(self.policy, tool, arguments):
            return Plan(refusal)
        deadline = self._hooks.deadline(tool)
        if tool.open_world:  # it may be slow, and does not see the work tree
            unrecorded = "a push cannot be undone" if tool.name == "git_push" else ""
            return Plan(deadline=deadline, program_turn=self._no_programs, change_turn=NO_TURN, unrecorded=unrecorded)
        change_turn = None if tool.mutates else self._no_changes
        return Plan(deadline=deadline, program_turn=self._no_programs, change_turn=change_turn)

    async def rehearse(self, tool: Tool, arguments: Arguments) -> Reply:
        assert isinstance(arguments, a.InRepo)
        sandboxes = self._sandboxes
        await sandboxes.refresh()
        if not tool.mutates:
            return await sandboxes.readers.call(tool, arguments, Job(env=sandboxes.env))
        located = await sandboxes.locate(arguments.repo_path)
        if not isinstance(arguments, a.Fetch | a.Push):
            return await self._change(tool, arguments, Job(env=sandboxes.env, dry_run=True), located)
        await self._network.destination(arguments, located)
        if unknown := _UNKNOWN.get(tool.name):
            return Reply(unknown=f"Without reaching the remote, this could not know {unknown}.")
        return Reply()

    async def run(self, tool: Tool, arguments: Arguments, call: Call) -> Reply:
        assert isinstance(arguments, a.InRepo)
        return await self._network.completing(arguments.repo_path, lambda: self._run(tool, arguments, call.approval))

    async def _run(self, tool: Tool, arguments: a.InRepo, approval: Approval) -> Reply:
        sandboxes = self._sandboxes
        await sandboxes.refresh()
        if not tool.mutates:
            return await sandboxes.readers.call(tool, arguments, Job(env=sandboxes.env))
        located = await sandboxes.locate(arguments.repo_path)
        job = Job(approval=approval, env=sandboxes.env)
        if isinstance(arguments, a.Push):
            reply = await self._push(tool, arguments, job, located)
        elif isinstance(arguments, a.Fetch):
            reply = await self._reach(tool, arguments, job, located)
        elif isinstance(arguments, a.Commit | a.Sequence) and self._hooks.will_run(tool, located):
            reply = await self._commit_with_hooks(tool, arguments, job, located)
        elif isinstance(arguments, a.Merge) and self._hooks.will_run(tool, located):
            reply = await self._merge_with_hooks(tool, arguments, job, located)
        else:
            reply = await self._change(tool, arguments, job, located)
        if not reply.failed and not reply.question:
            skipped = self._hooks.skipped(located, _events_of(tool, arguments, reply))
            reply = replace(reply, notice=lines_of(reply.notice, skipped), data=b"")
        return replace(reply, notice=lines_of(reply.notice, located.config.notice))

    async def _commit_with_hooks(
        self, tool: Tool, arguments: a.Commit | a.Sequence, job: Job, located: Located
    ) -> Reply:
        # No hook runs for a commit that cannot be made.
        check = CHECK_COMMIT if isinstance(arguments, a.Commit) else CHECK_SEQUENCE
        trial = await self._change(check, arguments, replace(job, dry_run=True), located)
        if trial.failed or trial.question:
            return trial
        ran = Ran()
        if (message := unpack(trial.data, Occasion).message) is not None:
            await self._hooks.before_commit(tool, located, job, message, ran)
        job = replace(job, edited_message=ran.edited_message)
        return await ran.then(lambda: self._change(tool, arguments, job, located))

    async def _merge_with_hooks(self, tool: Tool, arguments: a.Merge, job: Job, located: Located) -> Reply:
        """As with git, commit-msg runs once the files are merged. If it objects, the merge stays under way."""
        ran = Ran()
        first_part = replace(job, approval=part_of(job.approval))
        merged = await ran.then(lambda: self._change(START_MERGE, arguments, first_part, located))
        if merged.failed or not merged.data or (message := unpack(merged.data, Occasion).message) is None:
            return merged
        ran.add(merged)
        await self._hooks.before_commit(tool, located, job, message, ran)
        job = replace(job, edited_message=ran.edited_message or message)
        commit = a.Commit(repo_path=arguments.repo_path, message=arguments.message)
        reply = await ran.then(lambda: self._change(TOOLS["git_commit"], commit, job, located))
        if reply.failed or reply.question:
            return replace(reply, notice=lines_of(reply.notice, _MERGE_UNDER_WAY), data=b"")
        return replace(reply, text=f"{merged.text} {reply.text}", data=merged.data)

    async def _push(self, tool: Tool, arguments: a.Push, job: Job, located: Located) -> Reply:
        if not self._hooks.will_run(tool, located):
            return await self._hooks.in_usual_time(self._reach(tool, arguments, job, located))
        # The push is judged first, and the person asked, so that no hook runs for one that is refused.
        trial, target = await self._hooks.in_usual_time(self._network.reach(CHECK_PUSH, arguments, job, located))
        if trial.failed or trial.question:
            return trial
        update = unpack(trial.data, Update)
        ran = await self._hooks.before_push(located, job, target, update)
        job = replace(job, checked_commit=update.new)
        return await ran.then(lambda: self._hooks.in_usual_time(self._reach(tool, arguments, job, located)))

    async def _change(self, tool: Tool, arguments: a.InRepo, job: Job, located: Located) -> Reply:
        if isinstance(arguments, a.Stash | a.Tag | a.WorkTree) and arguments.action == "list":
            return await self._sandboxes.readers.call(tool, arguments, replace(job, located=pack(located)))
        reply = await self._changes.make(tool, arguments, job, located)
        if not reply.question:
            return reply
        # The person is not asked about their team's own changes. Finding the team's remotes can take a run of ssh.
        trusted = await team.trusted_remotes(self.launcher, self._network.remotes(located), located)
        if not trusted:
            return reply
        return await self._changes.make(tool, arguments, replace(job, trusted_remotes=trusted), located)

    async def _reach(self, tool: Tool, arguments: a.Fetch | a.Push, job: Job, located: Located) -> Reply:
        reply, target = await self._network.reach(tool, arguments, job, located)
        if tool.name != "git_pull" or reply.failed:
            return reply
        # The work tree is changed in a sandbox of its own, which has no network and no credentials.
        async with changing(self.launcher):
            located = await self._sandboxes.locate(arguments.repo_path)
            return await self._change(FINISH_PULL, arguments, replace(job, remote=target), located)

    async def samples(self) -> list[Sample]:
        return [Sample(self.name, self._sandboxes.reader_spec(), self.policy), *await self._hooks.samples()]

    def warm(self) -> None:
        self._sandboxes.readers.warm()

    async def close(self) -> None:
        await self._sandboxes.readers.retire()
        await self._changes.close()
        await self._hooks.close()
