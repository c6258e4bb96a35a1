"""The monitor's handle on the history of a set of write grants. Only workers look inside the history's folder."""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from stockade.calls.frames import pack
from stockade.calls.requests import Rename
from stockade.calls.tool import Denied
from stockade.history import holder_rename, layer_folders, removal
from stockade.history.descriptions import (
    Description,
    StoredHistory,
    histories_folder,
    overlapping,
    read_descriptions,
)
from stockade.history.identity import identity_of, is_replaced
from stockade.history.steps import (
    LAYERS,
    SEQUENCE,
    HistorySetup,
)
from stockade.monitor.locks import liveness
from stockade_policy.decision import deny
from stockade_policy.paths import join
from stockade_policy.policy import Policy
from stockade_policy.programs import files_for_undo
from stockade_sandbox.spec import SandboxSpec

_MTIME_RESOLUTION_NS = 20 * 10**6  # two changes to a folder within this time can leave it with the same mtime


def _folder_for(policy: Policy, roots: Iterable[str]) -> str:
    # Without a write grant, the folder holds only layers that are thrown away, and is named by the read grants.
    owner = ascii((policy.user, sorted(roots), [] if policy.files.write_roots else sorted(policy.files.roots)))
    return join(histories_folder(policy), hashlib.sha256(owner.encode()).hexdigest()[:24])


class HistoryFolder:
    def __init__(self, policy: Policy, found: StoredHistory | None = None) -> None:
        """Use the history `found`, or else the one of the policy's write grants.

        The folder's name is derived from the grants' identities and not their paths, so it survives a rename.
        """
        self._policy = policy
        self._roots = tuple(policy.files.write_roots)
        self._found = found
        stored_identities = found.about.identities if found else {}
        self._bind(stored_identities or self._present_identities())
        self._fd: int | None = None
        self._scratch_fd: int | None = None
        self.scratch_version = 0  # grows each time that someone has removed the scratch folder
        self._neighbours: list[StoredHistory] = []
        self._listed_mtime: int | None = (
            None  # the mtime of the folder of all histories when the neighbours were listed
        )

    def _present_identities(self) -> dict[str, str]:
        return {identity_of(root): root for root in self._roots}

    def _bind(self, identities: dict[str, str]) -> None:
        self.path = self._found.folder if self._found else _folder_for(self._policy, identities)
        self.scratch = self.path  # contains the layers and the stores; `open` may choose another folder
        self.setup = HistorySetup(self.path, self._roots, self._policy.history, identities)

    @property
    def layers(self) -> str:
        return join(self.scratch, LAYERS)

    def follow_replaced_roots(self) -> None:
        """Follow the grants' paths if other folders have taken them.

        A server switches to the history of the new folders. A history that was `found` is reassigned to them.
        """
        if any(is_replaced(root, identity) for identity, root in self.setup.identities.items()):
            self.close()
            self._listed_mtime = None
            self._bind(self._present_identities())
            self.open()

    def open(self) -> None:
        """Create the history's folders if needed, and hold them so that no other process removes them as abandoned."""
        if not self._found:
            self.follow_replaced_roots()
        if self._scratch_fd is not None:
            if _is_still_at(self._scratch_fd, self.scratch) and os.path.isdir(self.layers):
                return
            self.scratch_version += 1
        self.close()
        try:
            self._rename_format_1_folder()
            for folder in (self._policy.state_folder, histories_folder(self._policy), self.path):
                os.makedirs(folder, 0o700, exist_ok=True)
            self.scratch = layer_folders.choose(self._policy, self.path)
            self._scratch_fd = os.open(self.scratch, os.O_RDONLY | os.O_DIRECTORY)
            liveness.hold(self._scratch_fd)  # systemd's cleaning of temporary folders respects this
            os.makedirs(self.layers, 0o700, exist_ok=True)
            self._fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            liveness.hold(self._fd)
            self._write_description()
            with suppress(OSError):  # without the link, the clock orders the changes of different histories
                counter = join(histories_folder(self._policy), SEQUENCE)
                Path(counter).touch(0o600)
                os.link(counter, join(self.path, SEQUENCE))
        except OSError as error:
            self.close()
            reason = f"{self.path} cannot be written: {error.strerror}"
            raise Denied(deny("history", reason, "The user can mend that, or set XDG_STATE_HOME.")) from None

    def _rename_format_1_folder(self) -> None:
        """Give a history of format 1, which was named by its grants' paths, its present name.

        If the folder cannot be renamed now, it can still be found by those paths.
        """
        if os.path.lexists(self.path):
            return
        for old, about in read_descriptions([_folder_for(self._policy, self._roots)]):
            if about.identities in ({}, self.setup.identities):
                with suppress(OSError), liveness.claim_folder(old):
                    os.rename(old, self.path)
                    os.rename(f"{old}.json", f"{self.path}.json")

    def _write_description(self) -> None:
        """Write the description beside the history's folder, unless it is up to date."""
        policy = self._policy
        earlier = next((about for _, about in read_descriptions([self.path])), None)
        earlier_settings = earlier.settings if earlier else None
        earlier_identities = earlier.first_identities if earlier else {}
        keeps = [settings.keep for settings in (policy.history, earlier_settings) if settings]
        was_off = earlier.was_off if earlier else 0
        if earlier and policy.history and not earlier.settings:
            was_off = time.time()
        about = Description(
            self._found.about.files if self._found else files_for_undo(policy.files, policy.document),
            policy.user,
            policy.history,
            identities=self.setup.identities,
            first_identities=earlier_identities or self.setup.identities,
            was_off=was_off,
            longest_keep=max([earlier.longest_keep if earlier else 0, *keeps]),
        )
        self.setup = structs.replace(self.setup, first_identities=about.first_identities)
        if not earlier or pack(earlier) != pack(about):
            draft = Path(f"{self.path}.{os.getpid()}")
            with draft.open("wb") as file:
                file.write(pack(about))
                file.flush()
                os.fsync(file.fileno())  # if a crash lost the description, the history would not be found
            draft.replace(f"{self.path}.json")

    def neighbours(self) -> list[StoredHistory]:
        """Return the other histories whose write grants overlap this policy's grants."""
        with suppress(OSError):
            mtime = os.lstat(histories_folder(self._policy)).st_mtime_ns
            if mtime != self._listed_mtime:
                self._listed_mtime = mtime if time.time_ns() - mtime > _MTIME_RESOLUTION_NS else None
                if self._fd is not None and not any(
                    read_descriptions([self.path])
                ):  # someone has removed our description
                    self._write_description()
                others = set(overlapping(self._policy, self._policy.files.roots)) - {self.path}
                self._neighbours = list(read_descriptions(sorted(others)))
        return self._neighbours

    def close(self) -> None:
        for fd in (self._fd, self._scratch_fd):
            if fd is not None:
                os.close(fd)
        self._fd = self._scratch_fd = None

    def mounted_in(self, spec: SandboxSpec) -> SandboxSpec:
        """Return the sandbox spec with write access to the history and its layers."""
        self.open()
        return replace(spec, write=(*spec.write, self.path, self.scratch), tells_owners_apart=True)

    async def rename(self, request: Rename) -> bool:
        return await holder_rename.rename(self._policy, request, self.setup, self.scratch)

    async def remove(self, path: str) -> bool:
        return await removal.remove(self._policy, path)

    async def remove_records(self) -> None:
        await removal.remove_records(self._policy, self.path)

    async def remove_copies(self) -> None:
        """Remove the copies kept for later programs, since a copy can hold a file that the grants no longer have."""
        await removal.remove_layers(self._policy, self.path, copies_after=0)

    async def remove_whole(self) -> None:
        await removal.remove_history(self._policy, self.path)

    async def remove_abandoned(self) -> None:
        await removal.remove_abandoned(self._policy)


def _is_still_at(fd: int, path: str) -> bool:
    """Return whether the path still leads to the open folder.

    In a temporary folder, another user can take a name that has become free.
    """
    with suppress(OSError):
        return os.path.samestat(os.fstat(fd), os.lstat(path))
    return False
