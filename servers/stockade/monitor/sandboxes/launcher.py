"""Starting the workers that look into the grants, and telling them what the person's own files make guarded."""

import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property

from stockade.calls.frames import pack
from stockade.calls.requests import Rename
from stockade.guards import host
from stockade.guards.facts import POINTERS
from stockade.guards.setup import GuardSetup
from stockade.guards.stamp import unchanged
from stockade.guards.watcher import Watcher
from stockade.history.descriptions import StoredHistory
from stockade.history.location import HistoryFolder
from stockade.history.steps import Setup
from stockade.monitor.locks.turns import Locks, Turn
from stockade.monitor.sandboxes.mounts import GrantMounts
from stockade.monitor.sandboxes.pool import Pool, Worker
from stockade.monitor.state.shared import shared_state
from stockade.programs.unlanded import LandingRequests
from stockade_policy.policy import Policy
from stockade_sandbox.bwrap import SYSTEM_PATH
from stockade_sandbox.links import trusted_program
from stockade_sandbox.spec import SandboxSpec

MAX_VIEW_AGE_SECONDS = 1.0  # how old the view of the person's own files may be, for a call that does not need it exact


class Launcher:
    def __init__(self, policy: Policy, locks: Locks | None = None, history: StoredHistory | None = None) -> None:
        self.policy = policy
        self.locks = locks or Locks(policy.state_folder, shared_state(policy))
        self.programs_folder = os.path.join(policy.state_folder, "programs")
        self.unlanded = LandingRequests(self.programs_folder)
        self.history = HistoryFolder(policy, history)
        self.change_turn = Turn("change", tuple(policy.files.write_roots), exclusive=True)
        self._pointers: dict[str, bytes] | None = None
        self.mounts = GrantMounts(policy.files.roots)
        self._view_version = 0
        self._view_checked_at = 0.0
        self.watcher = Watcher(policy, self.programs_folder, self.guard_setup, self._version)

    def _version(self) -> int:
        """Return a number that grows when the view or the mounts change. Workers are then replaced."""
        return self._view_version + self.mounts.version()

    @cached_property
    def git(self) -> str:
        """The path of a trusted git, or an empty string if none is installed."""
        return trusted_program("git", SYSTEM_PATH.split(":"), self.policy.writable) or ""

    @cached_property
    def view(self) -> host.HostView:
        return host.read_host(self.policy, self.git, {})

    def guard_setup(self) -> GuardSetup:
        return GuardSetup(self.policy.files, pack(self.view.facts), self.git, self.programs_folder)

    def changes_setup(self) -> Setup:
        return Setup(self.guard_setup(), self.history.setup, self.view.external_git_dirs)

    def worker(
        self, module: str, spec: SandboxSpec, setup: object, inherited: Sequence[int] = (), *, records: bool = False
    ) -> Worker:
        """Start a worker. With `records`, it gets the history, and may have holders renamed into and out of it."""
        document = self.policy.document
        spec = self.history.mounted_in(spec) if records else spec
        worker = Worker(module, spec, setup, document.limits, confined=document.sandbox, inherited=inherited)
        if records:
            worker.always_allowed = {Rename: self.history.rename}
        return worker

    def pool(
        self,
        module: str,
        spec: Callable[[], SandboxSpec],
        setup: Callable[[], object],
        *,
        records: bool = False,
        also_mounted: Sequence[str] = (),
    ) -> Pool:
        """Make a pool of workers that look into the grants. They are replaced when the view or a mounted folder is."""

        def spawn() -> Worker:
            if records:
                self.history.open()  # this may choose another folder, which `setup` must name
            return self.worker(module, spec(), setup(), records=records)

        def version() -> int:
            return self._version() + (self.history.scratch_version if records else 0)

        mounted = [*self.policy.files.roots, *also_mounted]
        if records:
            mounted.append(self.history.path)
        return Pool(spawn, mounted, version, self.watcher)

    async def refresh(self, pool: Pool, *, exact: bool, will_survey: bool = True) -> None:
        """Update the view of the person's own files before a call on `pool`. Unless `exact`, it may be a second old.

        With `will_survey`, the watcher starts beside the pool's first worker and not after it.
        """
        if self._pointers is None:
            if will_survey:
                self.watcher.warm(pool)
            pointers = await pool.step(POINTERS, None)
            self._pointers = {root: pointers[root] for root in self.policy.files.roots if root in pointers}
            if self._pointers:
                self._rebuild_view()
        now = time.monotonic()
        if exact or now - self._view_checked_at > MAX_VIEW_AGE_SECONDS:
            self._view_checked_at = now
            if not unchanged(self.view.consulted):
                self._rebuild_view()

    def _rebuild_view(self) -> None:
        view = host.read_host(self.policy, self.git, self._pointers or {})
        if view != self.view:
            self._view_version += 1
        self.view = view
