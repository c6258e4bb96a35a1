"""The sandboxes of git's workers, and the setup that each worker is given."""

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
from stockade.monitor.sandboxes.pool import NO_REQUESTS, AllowedRequests
from stockade.monitor.sandboxes.specs import files_spec, with_paths
from stockade_policy.paths import join
from stockade_sandbox import runtime
from stockade_sandbox.spec import SandboxSpec

WORKER = "stockade.git.worker.main"

_READ_ONLY_IN_GIT_DIR = ("hooks", "config", "config.worktree")
_PASSED_VARIABLES = ("TZ", "EMAIL", "GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL")


class Sandboxes:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.policy = launcher.policy
        self.section = self.policy.git
        self.readers = launcher.pool(WORKER, self.reader_spec, self.setup)
        self.env = {name: encodable(os.environ[name]) for name in _PASSED_VARIABLES if name in os.environ}

    async def refresh(self) -> None:
        if not self.launcher.git:
            host_programs.system_program("git", self.policy.writable)  # raises a failure that says how to install git
        await self.launcher.refresh(self.readers, exact=True)
        git_settings.require_readable(self.launcher.view)

    async def locate(self, repo_path: str) -> Located:
        """Have a read-only worker find the repository for a change, and add the settings for signing."""
        located = await self.readers.step(LOCATE, repo_path)
        if located.signing:
            located = replace(located, config=self._signer(located, located.signing).configured(located.config))
        return located

    def personal_settings(self, located: Located) -> list[Setting]:
        """Return the person's git settings that apply to this repository."""
        return git_settings.applicable(self.launcher.view.git_settings, located.conditions)

    def _signer(self, located: Located, signing: Signing) -> Signer:
        return Signer(self.policy, self.personal_settings(located), signing, located.facts)

    def signing(self, located: Located) -> AllowedRequests:
        """Return the requests that the change's worker may make: `Sign` if signing is on, and otherwise none."""
        return {Sign: self._signer(located, located.signing).answer} if located.signing else NO_REQUESTS

    def territory(self) -> Territory:
        return Territory(self.policy.files, self.launcher.view.external_git_dirs)

    def repository_spec(self, layout: Layout) -> SandboxSpec:
        """Return a spec that mounts one repository's git directories, with their hooks and configuration read-only.

        A worker reported these paths, so they are not trusted. Each must lie in the grants, and the launch refuses a
        path that leads through a link.
        """
        territory = self.territory()
        installation, _ = runtime.installation()
        all_grants = files_spec(self.policy, write=True)
        git_dirs = {layout.git_dir, layout.common_dir}
        write = [path for path in git_dirs if territory.allows(path, "write")]
        read_only = [join(folder, name) for folder in write for name in _READ_ONLY_IN_GIT_DIR]
        read = [path for path in read_only if os.path.exists(path) and not os.path.islink(path)]
        read += [path for path in layout.alternates if territory.allows(path, "read")]
        read += [path for path in all_grants.read if path in installation]
        return dataclasses.replace(
            all_grants, read=tuple(read), write=tuple(write), data=runtime.account("/tmp"), tmp_bytes=self._tmp_bytes
        )

    @property
    def _tmp_bytes(self) -> int:
        return self.policy.document.limits.memory  # git-lfs's clean filter writes a temporary copy of each file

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
            offer.usable_tools(self.policy),
            has_private_tmp=self.policy.document.sandbox,
        )
