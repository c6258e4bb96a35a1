"""The record of a program that writes in place: what was guarded before it started.

The monitor keeps it in `programs/running` until the program's work has been checked. If guarded links are among what it
names, it then stays in `programs/ended` for a minute.
"""

from msgspec import Struct

from stockade.guards.facts import Found
from stockade_policy.files import Files

RUNNING = "running"
ENDED = "ended"


class Record(Struct, frozen=True):
    files: Files  # as the program meets them
    before: Found
    started: int  # nanoseconds since 1970
    version: int = 1
