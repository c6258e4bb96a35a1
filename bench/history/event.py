"""One thing that happened to the project, as seen from outside."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from history.state import State
from promise.disk import differences

PERSON = "person"


@dataclass(eq=False)
class Event:
    tool: str  # or PERSON, "undo" or "recovery"
    start: float
    end: float
    before: State
    after: State
    failed: bool = False
    move: tuple = ()  # the source and the destination of `move_file`

    @cached_property
    def keys(self):
        return differences(self.before.values, self.after.values)

    @property
    def since(self):
        """For `--since`."""
        return datetime.fromtimestamp(self.start).astimezone().isoformat()

    def ids_in(self, changes):
        """Of the changes that `stockade changes --json` dates within it."""
        return [change["id"] for change in changes if self.start <= time_of(change) <= self.end]


def time_of(change):
    return datetime.fromisoformat(change["time"]).timestamp()
