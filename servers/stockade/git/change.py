"""The steps of one git call that changes something: check it, run the hooks, make the change.

If the change makes a commit or a tag, its worker asks the monitor for the signature with a `Sign` request.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec.structs import replace

from stockade.calls.text import lines_of
from stockade.calls.tool import Approval, Denied, Failure, Reply, Tool, reply_for
from stockade.git import arguments as a
from stockade.git.details import Update, details_of
from stockade.git.hooks.report import Report
from stockade.git.hooks.running import Hooks
from stockade.git.hooks.steps import CHECK_COMMIT, CHECK_PUSH, CHECK_SEQUENCE, START_MERGE
from stockade.git.job import Job, Located, RemoteTarget
from stockade.git.layers import Changes
from stockade.git.remotes import trust
from stockade.git.remotes.calls import NetworkCalls
from stockade.git.sandboxes import Sandboxes
from stockade.git.tools import FINISH_PULL, HOOK_EVENTS, TOOLS
from stockade.history.recovery import turn_for_changes
from stockade.history.steps import part_of

Step = Callable[[], Awaitable[Reply | None]]  # a step that returns a reply ends the call

_MERGE_UNDER_WAY = "The merge is staged and still under way. Finish it with git_commit and a `message`."


class Parts(NamedTuple):
    """The parts of the git server that all calls share."""

    sandboxes: Sandboxes
    changes: Changes
    network: NetworkCalls
    hooks: Hooks


class Change:
    def __init__(self, parts: Parts, tool: Tool, arguments: a.InRepo, located: Located, approval: Approval) -> None:
        self._sandboxes, self._changes, self._network, self._hooks = parts
        self._tool = tool
        self._arguments = arguments
        self._located = located
        self._job = Job(approval=approval, env=self._sandboxes.env)
        self._report = Report()
        # What earlier steps leave for later ones.
        self._message: str | None = None  # the commit's message, if a commit is to be made
        self._remote: RemoteTarget | None = None
        self._update: Update | None = None
        self._merge_reply = Reply()

    def _steps(self) -> list[Step]:
        has_hooks = self._hooks.will_run(self._tool, self._located)
        match self._tool.name:
            case "git_commit" | "git_sequence" if has_hooks:
                return [self._check_commit, self._run_commit_hooks, self._change]
            case "git_merge" if has_hooks:
                return [self._start_merge, self._run_commit_hooks, self._commit_merge]
            case "git_push" if has_hooks:
                return [self._check_push, self._run_pre_push, self._push]
            case "git_push":
                return [self._push]
            case "git_fetch":
                return [self._fetch]
            case "git_pull":
                return [self._start_pull, self._finish_pull]
            case _:
                return [self._change]

    async def run(self) -> Reply:
        reply = self._report.added_to(await self._take_steps())
        if not reply.is_unfinished:
            skipped = self._hooks.skipped_notice(self._located, self._events(reply))
            reply = replace(reply, notice=lines_of(reply.notice, skipped))
        elif self._merge_reply.text:
            reply = replace(reply, notice=lines_of(reply.notice, _MERGE_UNDER_WAY), data=b"")
        return replace(reply, notice=lines_of(reply.notice, self._located.config.notice))

    async def _take_steps(self) -> Reply:
        try:
            for step in self._steps():
                if reply := await step():
                    return reply
        except (Denied, Failure) as error:
            if self._report.is_empty:
                raise
            return reply_for(error)  # the reply must still tell what the hooks did
        raise AssertionError("the last step always replies")

    async def rehearse(self) -> Reply:
        return await self._in_layer(self._tool, self._arguments, replace(self._job, dry_run=True))

    async def _change(self) -> Reply:
        return await self._in_layer(self._tool, self._arguments, self._job)

    async def _check_commit(self) -> Reply | None:
        """Try the commit in a dry run, so that no hook runs for a commit that cannot be made."""
        check = CHECK_COMMIT if isinstance(self._arguments, a.Commit) else CHECK_SEQUENCE
        trial = await self._in_layer(check, self._arguments, replace(self._job, dry_run=True))
        self._message = details_of(trial).message
        return trial if trial.is_unfinished else None

    async def _run_commit_hooks(self) -> Reply | None:
        if self._message is not None:
            await self._hooks.before_commit(self._tool, self._located, self._job, self._message, self._report)
            self._job = replace(self._job, edited_message=self._report.edited_message)
        return self._report.ending

    async def _start_merge(self) -> Reply | None:
        """Merge the files, but make no commit yet.

        As in git, commit-msg runs after the files are merged. If that hook fails, the merge stays under way.
        """
        first_part = replace(self._job, approval=part_of(self._job.approval))
        merged = await self._in_layer(START_MERGE, self._arguments, first_part)
        self._message = details_of(merged).message
        if merged.failed or self._message is None:  # a fast-forward needs no commit
            return merged
        self._merge_reply = merged
        self._report.add(merged)
        return None

    async def _commit_merge(self) -> Reply:
        assert isinstance(self._arguments, a.Merge) and self._message is not None
        commit = a.Commit(repo_path=self._arguments.repo_path, message=self._arguments.message)
        job = replace(self._job, edited_message=self._job.edited_message or self._message)
        reply = await self._in_layer(TOOLS["git_commit"], commit, job)
        if reply.is_unfinished:
            return reply
        return replace(reply, text=f"{self._merge_reply.text} {reply.text}", data=self._merge_reply.data)

    async def _check_push(self) -> Reply | None:
        """Judge the push and ask the person first, so that no hook runs for a push that is refused."""
        async with self._hooks.usual_time_limit():
            trial = await self._reach_remote(CHECK_PUSH)
        self._update = details_of(trial).update
        return trial if trial.is_unfinished else None

    async def _run_pre_push(self) -> Reply | None:
        assert self._remote and self._update
        await self._hooks.before_push(self._located, self._job, self._remote, self._update, self._report)
        self._job = replace(self._job, checked_commit=self._update.new)
        return self._report.ending

    async def _push(self) -> Reply:
        async with self._hooks.usual_time_limit():
            return await self._reach_remote(self._tool)

    async def _fetch(self) -> Reply:
        return await self._reach_remote(self._tool)

    async def _start_pull(self) -> Reply | None:
        fetched = await self._reach_remote(self._tool)
        return fetched if fetched.failed else None

    async def _finish_pull(self) -> Reply:
        """Update the work tree in a separate sandbox, which has no network and no credentials."""
        async with turn_for_changes(self._sandboxes.launcher):
            self._located = await self._sandboxes.locate(self._arguments.repo_path)
            return await self._in_layer(FINISH_PULL, self._arguments, replace(self._job, remote=self._remote))

    async def _reach_remote(self, tool: Tool) -> Reply:
        assert isinstance(self._arguments, a.Fetch | a.Push)
        reply, self._remote = await self._network.reach(tool, self._arguments, self._job, self._located)
        return reply

    async def _in_layer(self, tool: Tool, arguments: a.InRepo, job: Job) -> Reply:
        located = self._located
        reply = await self._changes.make(tool, arguments, job, located)
        if not reply.question:
            return reply
        # The person is not asked about changes that come from a trusted remote. Finding those remotes can take a run
        # of ssh, so it is done only now.
        trusted = await trust.trusted_remotes(self._sandboxes.launcher, self._network.remotes(located), located)
        if not trusted:
            return reply
        return await self._changes.make(tool, arguments, replace(job, trusted_remotes=trusted), located)

    def _events(self, reply: Reply) -> tuple[str, ...]:
        """Return the events for which the person's own git would have run hooks, given that the call succeeded."""
        if (events := details_of(reply).events) is not None:
            return events
        if isinstance(self._arguments, a.WorkTree) and self._arguments.action != "add":
            return ()
        return HOOK_EVENTS.get(self._tool.name, ())
