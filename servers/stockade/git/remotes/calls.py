"""The calls that reach a remote. Their sandbox has one endpoint and its credentials, and no work tree."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from functools import partial
from weakref import WeakValueDictionary

from msgspec.structs import replace

from stockade.calls.arguments import Arguments, Packed
from stockade.calls.frames import pack, unpack
from stockade.calls.requests import ReachLfsServer
from stockade.calls.text import lines_of, one_line, redact
from stockade.calls.tool import Denied, Failure, Reply, StepFailed, Tool
from stockade.git import arguments as a
from stockade.git.job import Job, Located, Missing, RemoteTarget
from stockade.git.person import Person
from stockade.git.remotes import lfs_servers
from stockade.git.remotes.access import prepare
from stockade.git.remotes.resolving import Destination, Remotes
from stockade.git.sandboxes import WORKER, Sandboxes
from stockade.git.tools import FETCH_OBJECTS, TOOLS
from stockade.monitor import checks
from stockade.monitor.sandboxes.pool import Pool, Worker
from stockade.monitor.sandboxes.specs import with_paths
from stockade_sandbox.spec import SandboxSpec

MAX_FETCHES = 10  # for one call


class NetworkCalls:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes
        self._policy = sandboxes.policy
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def remotes(self, located: Located) -> Remotes:
        person = Person(self._policy, self._sandboxes.own_settings(located), located.remotes)
        return Remotes(person, located, self._sandboxes.readers)

    async def destination(self, arguments: a.Fetch | a.Push, located: Located) -> Destination:
        """Raises unless the policy allows the call."""
        branch = arguments.branch if isinstance(arguments, a.Push) else None
        return await self.remotes(located).resolve(arguments.remote or located.default_remote, branch)

    async def reach(
        self, tool: Tool, arguments: a.Fetch | a.Push, job: Job, located: Located
    ) -> tuple[Reply, RemoteTarget]:
        where = await self.destination(arguments, located)
        branch = arguments.branch if isinstance(arguments, a.Push) else None
        reply, target = await self._call(tool, arguments, job, located, where, branch)
        return reply, replace(target, notice=reply.notice)

    async def _call(
        self, tool: Tool, arguments: Arguments, job: Job, located: Located, where: Destination, branch: str | None
    ) -> tuple[Reply, RemoteTarget]:
        """`branch` is that of a push."""
        sandboxes = self._sandboxes
        async with self._turns.setdefault(located.layout.common_dir, asyncio.Lock()):
            access = await prepare(where, sandboxes.territory(), push=branch is not None)
            spec = sandboxes.repository_spec(located.layout)
            spec = dataclasses.replace(
                with_paths(self._policy, spec, access.read, access.write),
                network=access.endpoints,
                proxies={access.http.endpoint: access.http.proxy} if access.http else {},
                unix_sockets=access.uses_agent,
            )
            target = RemoteTarget(
                where.name,
                access.url,
                where.rule_name,
                may_force=where.rule.force == "confirm",
                options=access.options,
                tracked=where.tracked,
                has_agent=access.uses_agent,
                lfs_url=lfs_servers.own_url(where),
                lfs_settings=self.remotes(located).lfs_settings(where.name),
            )
            outbound = Job(
                pack(located),
                job.approval,
                job.env | access.env,
                tuple(access.settings),
                target,
                reaches_remote=True,
                checked_commit=job.checked_commit,
            )
            servers = lfs_servers.LfsServers(where, branch, access.http)
            reply = await self._in_fresh_worker(tool, arguments, outbound, spec, servers)
        notice = lines_of(redact(reply.notice, servers.secrets), where.person.notice)
        return replace(reply, text=redact(reply.text, servers.secrets), notice=notice), target

    async def _in_fresh_worker(
        self, tool: Tool, arguments: Arguments, job: Job, spec: SandboxSpec, servers: lfs_servers.LfsServers
    ) -> Reply:
        def spawn() -> Worker:
            worker = self._sandboxes.launcher.worker(WORKER, spec, self._sandboxes.setup())
            worker.always_allowed = {ReachLfsServer: partial(servers.answer, worker.relay)}
            return worker

        pool = Pool(spawn)
        try:
            return await pool.call(tool, arguments, job)
        finally:
            await pool.retire()

    async def completing(self, repo_path: str, call: Callable[[], Awaitable[Reply]]) -> Reply:
        """Make a call. While it fails for objects that a partial clone lacks, fetch those and make it again."""
        fetched: set[str] = set()
        reply = await _attempt(call)
        for _ in range(MAX_FETCHES):
            if not (reply.failed and reply.data):
                return reply
            missing = unpack(reply.data, Missing)
            if fetched.issuperset(missing.ids):
                return _still_missing(reply, "The remote did not send them.")
            if problem := await self._fetch_missing(repo_path, missing):
                return _still_missing(reply, problem)
            fetched.update(missing.ids)
            reply = await _attempt(call)
        if reply.failed and reply.data:
            return _still_missing(reply, f"{MAX_FETCHES} fetches were not enough. Call again, or ask for less.")
        return reply

    async def _fetch_missing(self, repo_path: str, missing: Missing) -> str:
        """Gives why it could not be done."""
        by_name = checks.by_name(self._policy, TOOLS["git_fetch"], for_every_user=False)
        if by_name.effect != "allow":
            return f"They were not fetched, since git_fetch is not freely allowed ({by_name.rule})."
        problem = ""
        for name in missing.promisors:
            try:
                located = await self._sandboxes.locate(repo_path)
                where = await self.remotes(located).resolve(name, None)
                wanted = Packed(data=pack(missing.ids))
                reply, _ = await self._call(FETCH_OBJECTS, wanted, Job(), located, where, None)
            except (Denied, Failure) as error:
                reply = Reply(str(error), failed=True)
            if not reply.failed:
                return ""
            problem = problem or lines_of(
                f"They could not be fetched from {one_line(name)}: {reply.text}", reply.notice
            )
        return problem


async def _attempt(call: Callable[[], Awaitable[Reply]]) -> Reply:
    try:
        return await call()
    except StepFailed as failed:
        return failed.reply


def _still_missing(reply: Reply, why: str) -> Reply:
    advice = "The user's own git fetches them when it runs the same command."
    return replace(reply, text=f"{reply.text} {advice}\n{why}", data=b"")
