"""What the monitor asks a worker before and after a program runs."""

from msgspec import Struct

from stockade.calls.tool import step
from stockade.guards.facts import Found
from stockade_policy.files import Files

SCAN = step("scan", "reads")  # a `Scan` gives a `Found`
RECHECK = step("scan again", "reads")  # a `Recheck` gives the paths that the sandbox does not guard
SWEEP = step("sweep", "destroys")  # a `Sweep` gives a sentence for each thing that was done, or could not be


class Scan(Struct, frozen=True):
    files: Files  # as the program meets them
    toolchain: tuple[str, ...]  # what else it reads
    write: bool
    stores: tuple[str, ...] = ()  # among those


class Recheck(Struct, frozen=True):
    scan: Scan
    before: Found
    mounted: list[str]  # those of its paths that a mount guards, which goes when the path is replaced
    started: int  # nanoseconds since 1970


class Sweep(Struct, frozen=True):
    record: str  # the path of the program's record
    quarantine: str
    died: int = 0  # if Stockade was killed: a time by which the program had ended, in nanoseconds since 1970
