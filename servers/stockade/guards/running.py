"""The record of a program that writes in place: what was guarded before it started.

The monitor keeps it in `programs/running` until the program's work has been checked.
"""

from msgspec import Struct

from stockade.guards.facts import Found
from stockade_policy.files import Files

RUNNING = "running"


class Record(Struct, frozen=True):
    files: Files  # the file rules that apply to the program
    before: Found
    started: int  # nanoseconds since 1970
    version: int = 1
