"""Which sandbox each git call gets, and what it is told."""

import dataclasses
import os

from msgspec.structs import replace

from stockade.calls.frames import pack
from stockade.calls.requests import Sign
from stockade.calls.text import encodable
from stockade.git import offer
from stockade.git.job import Layout, Located, Setup, Signing
from stockade.git.signing.program import Signer
from stockade.git.territory import Territory
from stockade.git.tools import LOCATE
from stockade.guards import git_settings
from stockade.guards.git_inputs import Setting
from stockade.monitor import host_programs
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.pool import NO_REQUESTS, Allowed
from stockade.monitor.sandboxes.specs import files_spec, with_paths
from stockade_policy.paths import join
from stockade_sandbox import runtime
from stockade_sandbox.spec import SandboxSpec

WORKER = "stockade.git.worker.main"

_FIXED = ("hooks", "config", "config.worktree")
_PASSED_ON = ("TZ", "EMAIL", "GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL")


class Sandboxes:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.policy = launcher.policy
        self.section = self.policy.git
        self.readers = launcher.pool(WORKER, self.reader_spec, self.setup)
        self.env = {name: encodable(os.environ[name]) for name in _PASSED_ON if name in os.environ}

    async def refresh(self) -> None:
        if not self.launcher.git:
            host_programs.program("git", self.policy.writable)  # says how to install it
        await self.launcher.refresh(self.readers, exact=True)
        git_settings.require_readable(self.launcher.view)

    async def locate(self, repo_path: str) -> Located:
        """For a change."""
        located = await self.readers.step(LOCATE, repo_path)
        if located.signing:
            located = replace(located, config=self._signer(located, located.signing).configured(located.config))
        return located

    def own_settings(self, located: Located) -> list[Setting]:
        """The person's git configuration, as it holds in one repository."""
        return git_settings.holding(self.launcher.view.git_settings, located.conditions)

    def _signer(self, located: Located, signing: Signing) -> Signer:
        return Signer(self.policy, self.own_settings(located), signing, located.facts)

    def signing(self, located: Located) -> Allowed:
        return {Sign: self._signer(located, located.signing).answer} if located.signing else NO_REQUESTS

    def territory(self) -> Territory:
        return Territory(self.policy.files, self.launcher.view.external_git_dirs)

    def repository_spec(self, layout: Layout) -> SandboxSpec:
        """One repository's git directories, with their hooks and configuration read-only.

        A worker has named these paths. Each must lie in the grants, and the launch refuses one that is not real.
        """
        territory = self.territory()
        ours, _ = runtime.installation()
        whole = files_spec(self.policy, write=True)
        git_dirs = {layout.git_dir, layout.common_dir}
        write = [path for path in git_dirs if territory.holds(path, "write")]
        fixed = [join(folder, name) for folder in write for name in _FIXED]
        read = [path for path in fixed if os.path.exists(path) and not os.path.islink(path)]
        read += [path for path in layout.alternates if territory.holds(path, "read")]
        read += [path for path in whole.read if path in ours]
        return dataclasses.replace(
            whole, read=tuple(read), write=tuple(write), data=runtime.account("/tmp"), tmp_bytes=self._tmp_bytes
        )

    @property
    def _tmp_bytes(self) -> int:
        return self.policy.document.limits.memory  # git-lfs cleans through a file

    def reader_spec(self) -> SandboxSpec:
        spec = with_paths(self.policy, files_spec(self.policy, write=False), read=self.launcher.view.external_git_dirs)
        return dataclasses.replace(spec, tmp_bytes=self._tmp_bytes)

    def setup(self) -> Setup:
        view = self.launcher.view
        personal = pack(git_settings.for_workers(view))
        limits = self.policy.document.limits
        return Setup(
            self.launcher.guard_setup(),
            self.launcher.history.setup,
            limits,
            self.section.filters,
            view.external_git_dirs,
            personal,
            self.section.protected_branches,
            offer.usable(self.policy),
        )
