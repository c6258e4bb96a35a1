"""The calls that reach a remote. Their sandbox has one endpoint and its credentials, and no work tree."""

import asyncio
import dataclasses
from functools import partial
from weakref import WeakValueDictionary

from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.frames import pack
from stockade.calls.requests import ReachLfsServer
from stockade.calls.text import lines_of, redact
from stockade.calls.tool import Reply, Tool
from stockade.git import arguments as a
from stockade.git.job import Job, Located, RemoteTarget
from stockade.git.person import PersonalConfig
from stockade.git.remotes import lfs_servers
from stockade.git.remotes.access import prepare
from stockade.git.remotes.resolving import Destination, Remotes
from stockade.git.sandboxes import WORKER, Sandboxes
from stockade.git.tools import FETCH_OBJECTS
from stockade.monitor.sandboxes.pool import Pool, Worker
from stockade.monitor.sandboxes.specs import with_paths
from stockade_sandbox.spec import SandboxSpec


class NetworkCalls:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes
        self._policy = sandboxes.policy
        self._repository_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def remotes(self, located: Located) -> Remotes:
        person = PersonalConfig(self._policy, self._sandboxes.personal_settings(located), located.remotes)
        return Remotes(person, located, self._sandboxes.readers)

    async def destination(self, arguments: a.Fetch | a.Push, located: Located) -> Destination:
        """Raises unless the policy allows the call."""
        branch = arguments.branch if isinstance(arguments, a.Push) else None
        return await self.remotes(located).resolve(arguments.remote or located.default_remote, branch)

    async def reach(
        self, tool: Tool, arguments: a.Fetch | a.Push, job: Job, located: Located
    ) -> tuple[Reply, RemoteTarget]:
        destination = await self.destination(arguments, located)
        branch = arguments.branch if isinstance(arguments, a.Push) else None
        reply, target = await self._call(tool, arguments, job, located, destination, branch)
        return reply, replace(target, notice=reply.notice)

    async def fetch_objects(self, located: Located, remote: str, ids: tuple[str, ...]) -> Reply:
        destination = await self.remotes(located).resolve(remote, None)
        reply, _ = await self._call(FETCH_OBJECTS.tool, FETCH_OBJECTS.arguments(ids), Job(), located, destination, None)
        return reply

    async def _call(
        self, tool: Tool, arguments: Arguments, job: Job, located: Located, destination: Destination, branch: str | None
    ) -> tuple[Reply, RemoteTarget]:
        """Run the tool in a fresh sandbox that can reach only this remote. `branch` is None unless it is a push."""
        sandboxes = self._sandboxes
        async with self._repository_locks.setdefault(located.layout.common_dir, asyncio.Lock()):
            access = await prepare(destination, sandboxes.territory(), push=branch is not None)
            spec = sandboxes.repository_spec(located.layout)
            spec = dataclasses.replace(
                with_paths(self._policy, spec, access.read, access.write),
                network=access.endpoints,
                proxies={access.http.endpoint: access.http.proxy} if access.http else {},
                unix_sockets=access.uses_agent,
            )
            target = RemoteTarget(
                destination.name,
                access.url,
                destination.rule_name,
                may_force=destination.rule.force == "confirm",
                options=access.options,
                tracked=destination.tracked,
                has_agent=access.uses_agent,
                lfs_url=lfs_servers.default_url(destination),
                lfs_settings=self.remotes(located).lfs_settings(destination.name),
            )
            network_job = Job(
                pack(located),
                job.approval,
                job.env | access.env,
                tuple(access.settings),
                target,
                reaches_remote=True,
                checked_commit=job.checked_commit,
            )
            servers = lfs_servers.LfsServers(destination, branch, access.http)
            reply = await self._in_fresh_worker(tool, arguments, network_job, spec, servers)
        notice = lines_of(redact(reply.notice, servers.secrets), destination.person.notice)
        return replace(reply, text=redact(reply.text, servers.secrets), notice=notice), target

    async def _in_fresh_worker(
        self, tool: Tool, arguments: Arguments, job: Job, spec: SandboxSpec, servers: lfs_servers.LfsServers
    ) -> Reply:
        def spawn() -> Worker:
            worker = self._sandboxes.launcher.worker(WORKER, spec, self._sandboxes.setup())
            worker.always_allowed = {ReachLfsServer: partial(servers.answer, worker.network)}
            return worker

        pool = Pool(spawn)
        try:
            return await pool.call(tool, arguments, job)
        finally:
            await pool.retire()
