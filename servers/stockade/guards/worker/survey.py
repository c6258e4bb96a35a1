"""The one answer to "is this path guarded?": the policy's rules, with all that the watcher has found on the disk."""

from collections.abc import Iterable

from stockade.calls.frames import SURVEY, unpack
from stockade.guards.facts import Facts, Found, with_facts
from stockade.guards.git_directories import read_small
from stockade.guards.setup import GuardSetup
from stockade_policy.files import Files
from stockade_policy.paths import join

_MAX_POINTER_BYTES = 5000  # enough for `gitdir: ` and the longest path


class Survey:
    """A worker's view of the survey, as it was when the current call began."""

    def __init__(self, setup: GuardSetup) -> None:
        self.setup = setup
        self._packed = b""
        self._found = Found(Facts())
        self._files = setup.files

    def _catch_up(self) -> None:
        if (packed := SURVEY.get()) is not self._packed:
            found = unpack(packed, Found)
            if found.facts != self._found.facts:  # rebuilding `files` discards its cached decisions
                self._files = with_facts(self.setup.files, found.facts)
            self._packed, self._found = packed, found

    @property
    def found(self) -> Found:
        self._catch_up()
        return self._found

    @property
    def facts(self) -> Facts:
        return self.found.facts

    @property
    def files(self) -> Files:
        self._catch_up()
        return self._files


def git_pointers(roots: Iterable[str]) -> dict[str, bytes]:
    """Return the start of the `.git` file of each root that has one."""
    found = {root: read_small(join(root, ".git"))[:_MAX_POINTER_BYTES] for root in roots}
    return {root: text for root, text in found.items() if text}
