"""The git server as the monitor sees it: which sandbox each call gets, and what it is told."""

import asyncio
import dataclasses
import os
from weakref import WeakValueDictionary

from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.frames import pack
from stockade.calls.text import encodable, lines_of, redact
from stockade.calls.tool import Approval, Reply, Tool
from stockade.git import arguments as a
from stockade.git import remote_access, settings
from stockade.git.job import Job, Layout, Located, RemoteTarget, Setup
from stockade.git.person import Person
from stockade.git.remote import Destination, Remotes
from stockade.git.signing import with_signing
from stockade.git.territory import Territory
from stockade.git.tools import FAST_FORWARD, HOOKS, LOCATE, SIGNING, TOOLS
from stockade.monitor import host
from stockade.monitor.launcher import Launcher
from stockade.monitor.locks import NO_TURN, Turn
from stockade.monitor.pool import Pool
from stockade.monitor.recovery import changing
from stockade.monitor.service import Plan, Sample, Service
from stockade.monitor.specs import files_spec, with_paths
from stockade_policy.decision import deny
from stockade_policy.model import Git as GitSection
from stockade_policy.paths import join, within
from stockade_policy.policy import Policy
from stockade_sandbox import runtime
from stockade_sandbox.links import follow
from stockade_sandbox.spec import SandboxSpec

WORKER = "stockade.git.worker.main"

_FIXED = ("hooks", "config", "config.worktree")
_PASSED_ON = ("TZ", "EMAIL", "GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL")
_UNKNOWN = {
    "git_push": "whether the push would drop commits or send a hidden file",
    "git_pull": "whether the new commits change a hidden or protected file",
}


class Git(Service):
    name = "git"
    tools = TOOLS

    def __init__(self, policy: Policy, launcher: Launcher) -> None:
        super().__init__(policy, launcher)
        self._section = policy.document.git or GitSection()
        self._readers = launcher.pool(WORKER, self._reader_spec, self._setup)
        self._env = {name: encodable(os.environ[name]) for name in _PASSED_ON if name in os.environ}
        self._network_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # Git opens files by name, so nothing may move while it works. Nor does it meet what a running program has made.
        roots = tuple(policy.files.roots)
        self._no_programs = Turn("program", roots, exclusive=False)
        self._no_changes = Turn("change", roots, exclusive=False)

    def offers(self, tool: Tool) -> bool:
        if tool.name == "git_restore" and self.policy.source is None:
            return False
        if tool.open_world and not any(rule.push or tool.name != "git_push" for rule in self._section.remotes):
            return False
        return bool(self.policy.files.write_roots if tool.mutates else self.policy.files.roots)

    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        if not self.policy.files.grants:
            return Plan(deny("files", "no repository is granted", "The user can name one with -r, or in a policy."))
        if tool.name == "git_restore" and self.policy.source is None:
            return Plan(deny("no-policy", "git_restore is offered only under a policy file", "Use git_stash."))
        if tool.open_world:  # it may be slow, and does not see the work tree
            unrecorded = "a push cannot be undone" if tool.name == "git_push" else ""
            return Plan(program_turn=self._no_programs, change_turn=NO_TURN, unrecorded=unrecorded)
        return Plan(program_turn=self._no_programs, change_turn=None if tool.mutates else self._no_changes)

    async def _refresh(self) -> None:
        if not self.launcher.git:
            host.program("git", self.policy.writable)  # says how to install it
        await self.launcher.refresh(self._readers, exact=True)
        settings.require_readable(self.launcher.view)

    async def _locate(self, arguments: Arguments) -> Located:
        assert isinstance(arguments, a.InRepo)
        located = await self._readers.step(LOCATE, arguments.repo_path, Located)
        if located.signing:
            located = replace(located, config=with_signing(self.policy, located.config, located.signing))
        return located

    async def rehearse(self, tool: Tool, arguments: Arguments) -> Reply:
        await self._refresh()
        if not tool.mutates:
            return await self._readers.call(tool, arguments, Job(env=self._env))
        located = await self._locate(arguments)
        if not tool.open_world:
            return await self._readers.call(tool, arguments, Job(pack(located), env=self._env), act=False)
        await self._destination(arguments, located)
        if unknown := _UNKNOWN.get(tool.name):
            return Reply(unknown=f"Without reaching the remote, this could not know {unknown}.")
        return Reply()

    async def run(self, tool: Tool, arguments: Arguments, approval: Approval) -> Reply:
        await self._refresh()
        if not tool.mutates:
            return await self._readers.call(tool, arguments, Job(env=self._env))
        located = await self._locate(arguments)
        job = Job(approval=approval, env=self._env)
        if tool.open_world:
            async with self._network_turns.setdefault(located.layout.common_dir, asyncio.Lock()):
                reply = await self._reach(tool, arguments, job, located)
        else:
            reply = await self._change(tool, arguments, job, located)
        skipped = "" if reply.failed else self._skipped_hooks(tool, located)
        return replace(reply, notice=lines_of(reply.notice, skipped, located.config.notice))

    def _skipped_hooks(self, tool: Tool, located: Located) -> str:
        def exists(name: str) -> bool:
            route = follow(join(located.hooks_folder, name), self.policy.writable)
            return name in located.hooks or (not route.stopped and os.access(route.end, os.X_OK))

        names = list(filter(exists, HOOKS.get(tool.name, ())))
        return f"Hooks never run here. Skipped: {', '.join(names)}." if names else ""

    async def _change(self, tool: Tool, arguments: Arguments, job: Job, located: Located) -> Reply:
        spec = self.launcher.history.mounted_in(self._repository_spec(located.layout, work_tree=True))
        if tool.name in SIGNING and located.signing and not located.config.cannot_sign:
            agent = os.environ["SSH_AUTH_SOCK"]
            spec = dataclasses.replace(with_paths(self.policy, spec, read=[agent]), unix_sockets=True)
            job = replace(job, env={**job.env, "SSH_AUTH_SOCK": agent})
        return await self._once(tool, arguments, replace(job, located=pack(located)), spec)

    async def _destination(self, arguments: Arguments, located: Located) -> Destination:
        assert isinstance(arguments, a.Fetch | a.Push)
        person = Person(self.policy, settings.holding(self.launcher.view.git_settings, located.conditions))
        branch = arguments.branch if isinstance(arguments, a.Push) else None
        return await Remotes(person, located, self._readers).resolve(arguments.remote or located.default_remote, branch)

    async def _reach(self, tool: Tool, arguments: Arguments, job: Job, located: Located) -> Reply:
        where = await self._destination(arguments, located)
        access = await remote_access.prepare(where, self._territory(), push=tool.name == "git_push")
        spec = with_paths(
            self.policy, self._repository_spec(located.layout, work_tree=False), access.read, access.write
        )
        spec = dataclasses.replace(spec, network=access.endpoints, unix_sockets="SSH_AUTH_SOCK" in access.env)
        may_force = where.rule.force == "confirm"
        target = RemoteTarget(where.name, access.url, where.rule_name, may_force, access.options, where.tracked)
        outbound = Job(
            pack(located), job.approval, job.env | access.env, tuple(access.settings), target, reaches_remote=True
        )
        reply = await self._once(tool, arguments, outbound, spec)
        notice = lines_of(redact(reply.notice, access.secrets), where.person.notice)
        reply = replace(reply, text=redact(reply.text, access.secrets), notice=notice)
        if tool.name != "git_pull" or reply.failed:
            return reply
        # The work tree is changed in a sandbox of its own, which has no network and no credentials.
        async with changing(self.launcher):
            return await self._change(
                FAST_FORWARD, arguments, replace(job, remote=target), await self._locate(arguments)
            )

    def _territory(self) -> Territory:
        return Territory(self.policy.files, self.launcher.view.external_git_dirs)

    def _repository_spec(self, layout: Layout, *, work_tree: bool) -> SandboxSpec:
        """One repository's part of the grants, with its hooks and configuration read-only.

        A worker has named these paths. Each must lie in the grants, and the launch refuses one that is not real.
        """
        territory = self._territory()
        ours, _ = runtime.installation()
        whole = files_spec(self.policy, write=True)
        git_dirs = {layout.git_dir, layout.common_dir}
        write = [path for path in git_dirs if territory.holds(path, "write")]
        fixed = [join(folder, name) for folder in write for name in _FIXED]
        read = [path for path in fixed if os.path.exists(path) and not os.path.islink(path)]
        read += [path for path in layout.alternates if territory.holds(path, "read")]
        read += [path for path in whole.read if path in ours]
        if work_tree and territory.holds(layout.top, "write"):
            write += [layout.top, *(path for path in whole.write if within(path, layout.top))]
            read += [path for path in whole.read if within(path, layout.top)]
        return dataclasses.replace(
            whole, read=tuple(read), write=tuple(write), data=runtime.account("/tmp"), tmp_bytes=self._tmp_bytes
        )

    @property
    def _tmp_bytes(self) -> int:
        return self.policy.document.limits.memory  # git-lfs cleans through a file

    def _reader_spec(self) -> SandboxSpec:
        spec = with_paths(self.policy, files_spec(self.policy, write=False), read=self.launcher.view.external_git_dirs)
        return dataclasses.replace(spec, tmp_bytes=self._tmp_bytes)

    def _setup(self) -> Setup:
        view = self.launcher.view
        personal = pack(settings.for_workers(view))
        limits = self.policy.document.limits
        return Setup(
            self.launcher.guard_setup(),
            self.launcher.history.setup,
            limits,
            self._section.filters,
            view.external_git_dirs,
            personal,
        )

    async def _once(self, tool: Tool, arguments: Arguments, job: Job, spec: SandboxSpec) -> Reply:
        fresh = Pool(lambda: self.launcher.worker(WORKER, spec, self._setup()))
        try:
            return await fresh.call(tool, arguments, job)
        finally:
            await fresh.retire()

    async def samples(self) -> list[Sample]:
        return [Sample(self.name, self._reader_spec(), self.policy)]

    def warm(self) -> None:
        self._readers.warm()

    async def close(self) -> None:
        await self._readers.retire()
