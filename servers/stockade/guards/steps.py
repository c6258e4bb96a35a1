"""What the monitor asks of the watcher, and of the worker that looks after a program that wrote in place."""

from msgspec import Struct

from stockade.calls.step import NOTHING, Step
from stockade.guards.setup import GuardSetup
from stockade_policy.patterns import Patterns


class WatcherSetup(Struct, frozen=True):
    guards: GuardSetup
    queue: int | None  # the descriptor on which the kernel reports changes
    revealed: Patterns = Patterns()  # paths revealed to any program; the hidden folders that hold them are surveyed too
    outer_git_paths: tuple[str, ...] = ()  # of the repositories that hold a grant and lie outside it


class Update(Struct):
    """What has changed since the previous update."""

    found: bytes = b""  # a packed `Found`, or empty if it has not changed
    changed: set[str] = set()
    arrived: set[str] = set()  # the changed paths that are folders which were created or moved there
    moved: set[str] = set()  # the folders that were moved from there or to there
    changed_elsewhere: set[str] = set()  # the old paths of folders that were written to after they had left the survey
    appeared: dict[str, bool] = {}  # hidden paths that were made or replaced, also if they have gone; true for a folder
    aliases: dict[str, str] = {}  # a name that a hidden path was renamed from or to, and that hidden path
    lost_track: bool = False  # events may have been missed, so any path may have changed
    must_poll: bool = False  # an empty queue does not show that nothing has changed


class Sweep(Struct, frozen=True):
    record: str  # the path of the program's record
    quarantine: str
    died: int = 0  # if Stockade was killed: a time by which the program had ended, in nanoseconds since 1970


UPDATE = Step("update the survey", NOTHING, Update, "reads")
SWEEP = Step("sweep", Sweep, list[str], "destroys")  # gives a sentence for each thing that was done, or could not be
