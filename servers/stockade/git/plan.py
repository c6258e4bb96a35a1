"""The git server as the front sees it: which sandbox each call gets, and what it is told."""

import asyncio
import dataclasses
import os
from collections.abc import Iterator
from weakref import WeakValueDictionary

from msgspec.structs import replace

from stockade.calls.text import encodable, redact
from stockade.calls.tool import Approval, Arguments, Failure, Reply, Tool
from stockade.git import arguments as a
from stockade.git import configuration, remote, remote_access
from stockade.git.configuration import Configuration
from stockade.git.job import Job, Layout, RemoteTarget, Setup
from stockade.git.tools import FAST_FORWARD, HOOKS, SIGNING, TOOLS
from stockade.git.worker.discovery import Territory
from stockade.monitor import host
from stockade.monitor.pool import Pool, Worker
from stockade.monitor.service import Service, files_spec, with_paths
from stockade_policy.decision import Decision, deny
from stockade_policy.files import Files, decide_path
from stockade_policy.model import Git as GitSection
from stockade_policy.paths import join, within
from stockade_policy.policy import Policy
from stockade_sandbox import runtime
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.spec import SandboxSpec

MAX_REMEMBERED = 64
_FIXED = ("hooks", "config", "config.worktree")
_PASSED_ON = ("TZ", "EMAIL", "GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL")


class Git(Service):
    name = "git"
    tools = TOOLS

    def __init__(self, policy: Policy, rules: Policy) -> None:
        super().__init__(policy, rules)
        self._section = rules.document.git or GitSection()
        self._mountable, self._territory = Territory(policy.files), Territory(rules.files)
        self._readers = Pool(lambda: self._worker(self._reader_grants()), [grant.path for grant in policy.files.grants])
        self._remembered: dict[Layout, Configuration] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._env = {name: encodable(os.environ[name]) for name in _PASSED_ON if name in os.environ}

    def offers(self, tool: Tool) -> bool:
        if tool.name == "git_restore" and self.rules.source is None:
            return False
        if tool.open_world and not any(rule.push or tool.name != "git_push" for rule in self._section.remotes):
            return False
        return any(grant.write or not tool.mutates for grant in self.rules.files.grants)

    def decide(self, tool: Tool, arguments: Arguments) -> Decision:
        assert isinstance(arguments, a.InRepo)
        files = self.rules.files
        if not files.grants:
            return deny("files", "no repository is granted", "The user can name one with -r, or in a policy.")
        if tool.name == "git_restore" and self.rules.source is None:
            return deny("no-policy", "git_restore is offered only under a policy file", "Use git_stash.")
        return decide_path(files, files.absolute(arguments.repo_path), "write" if tool.mutates else "read", True)

    async def rehearse(self, tool: Tool, arguments: Arguments) -> Reply:
        job, found = await self._locate(tool, arguments, Approval())
        if tool.open_world:  # the rest depends on the remote's state
            await self._destination(arguments, found)
            return Reply()
        return await self._readers.call(tool, arguments, job, act=False)

    async def run(self, tool: Tool, arguments: Arguments, approval: Approval) -> Reply:
        job, found = await self._locate(tool, arguments, approval)
        if not tool.mutates:
            return _noting(await self._readers.call(tool, arguments, job), found.notice)
        async with self._locks.setdefault(job.layout.common_dir, asyncio.Lock()):
            if tool.open_world:
                reply = await self._reach(tool, arguments, job, found)
            else:
                reply = await self._change(tool, arguments, job, found)
        hooks = [name for name in HOOKS.get(tool.name, ()) if os.access(join(found.hooks, name), os.X_OK)]
        skipped = f"Hooks never run here. Skipped: {', '.join(hooks)}." if hooks and not reply.failed else ""
        return _noting(reply, skipped, found.notice)

    async def _locate(self, tool: Tool, arguments: Arguments, approval: Approval) -> tuple[Job, Configuration]:
        assert isinstance(arguments, a.InRepo)
        if "\0" in arguments.repo_path:
            raise Failure("A path cannot hold a NUL character.")
        layout, folder = self._territory.find(arguments.repo_path, "write" if tool.mutates else "read")
        found = self._remembered.pop(layout, None)
        if tool.mutates or not found or not found.current:
            found = await configuration.read(layout, self._territory, self._section.filters)
        self._remembered[layout] = found
        if len(self._remembered) > MAX_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        return Job(layout, found.for_worker, folder, approval, self._env), found

    async def _change(self, tool: Tool, arguments: Arguments, job: Job, found: Configuration) -> Reply:
        grants = self._repository_grants(job.layout, work_tree=True)
        if tool.name in SIGNING and found.signs and not job.config.cannot_sign:
            agent = os.environ["SSH_AUTH_SOCK"]
            grants = dataclasses.replace(with_paths(grants, read=[agent]), unix_sockets=True)
            job = replace(job, env={**job.env, "SSH_AUTH_SOCK": agent})
        return await self._once(tool, arguments, job, grants)

    async def _destination(self, arguments: Arguments, found: Configuration) -> remote.Destination:
        assert isinstance(arguments, a.Fetch | a.Push)
        branch = arguments.branch if isinstance(arguments, a.Push) else None
        return await remote.resolve(self.rules, found, arguments.remote or remote.default_name(found), branch)

    async def _reach(self, tool: Tool, arguments: Arguments, job: Job, found: Configuration) -> Reply:
        where = await self._destination(arguments, found)
        push, relayed = tool.name == "git_push", self.policy.document.sandbox
        way = await remote_access.prepare(where, self._territory, push=push, relayed=relayed)
        grants = with_paths(self._repository_grants(job.layout, work_tree=False), way.read, way.write)
        grants = dataclasses.replace(grants, network=way.endpoints, unix_sockets="SSH_AUTH_SOCK" in way.env)
        link = RemoteTarget(where.name, way.url, where.rule_name, where.rule.force == "confirm", way.options)
        outbound = replace(job, env=job.env | way.env, secret_settings=tuple(way.settings), link=link)
        reply = await self._once(tool, arguments, outbound, grants)
        reply = replace(reply, text=redact(reply.text, way.secrets), notice=redact(reply.notice, way.secrets))
        if tool.name != "git_pull" or reply.failed:
            return reply
        # The work tree is changed in a sandbox of its own, which has no network and no credentials.
        return await self._change(FAST_FORWARD, arguments, replace(job, link=link), found)

    def _repository_grants(self, layout: Layout, *, work_tree: bool) -> SandboxSpec:
        """One repository's part of the grants, with its hooks and configuration read-only."""
        ours, whole = runtime.installation()[0], files_spec(self.policy, write=True)
        folders = {layout.git_dir, layout.common_dir, *[layout.top] * work_tree}
        writable = [folder for folder in folders if self._mountable.holds(folder, "write")]
        fixed = [join(folder, name) for folder in (layout.common_dir, layout.git_dir) for name in _FIXED]
        read = [path for path in fixed if writable and os.path.exists(path) and os.path.realpath(path) == path]
        read = [path for path in (*read, *layout.alternates) if self._mountable.holds(path, "read")]
        read += [path for path in whole.read if path in ours or (work_tree and within(path, layout.top))]
        writable += [path for path in whole.write if work_tree and within(path, layout.top)]
        return dataclasses.replace(whole, read=tuple(read), write=tuple(writable), data=runtime.account("/tmp"))

    def sandboxes(self) -> Iterator[tuple[str, SandboxSpec, Files | None]]:
        yield self.name, self._reader_grants(), None

    def _reader_grants(self) -> SandboxSpec:
        return with_paths(files_spec(self.policy, write=False), read=self._mountable.external_git_dirs)

    def _worker(self, grants: SandboxSpec) -> Worker:
        document = self.policy.document
        try:
            setup = Setup(host.program("git"), self.rules.files, document.limits, self.rules.checked)
        except Failure as failure:
            raise SandboxError(str(failure)) from None
        grants = dataclasses.replace(grants, tmp_bytes=document.limits.memory)  # git-lfs cleans through a file
        return Worker("stockade.git.tools", grants, setup, document.limits, confined=document.sandbox)

    async def _once(self, tool: Tool, arguments: Arguments, job: Job, grants: SandboxSpec) -> Reply:
        fresh = Pool(lambda: self._worker(grants))
        try:
            return await fresh.call(tool, arguments, job)
        finally:
            await fresh.retire()

    def warm(self) -> None:
        self._readers.warm()

    async def close(self) -> None:
        await self._readers.retire()


def _noting(reply: Reply, *notices: str) -> Reply:
    return replace(reply, notice="\n".join(filter(None, (reply.notice, *notices)))) if any(notices) else reply
