"""What the monitor asks a worker before and after a program runs."""

from msgspec import Struct

from stockade.calls.tool import step
from stockade_policy.files import Files

SCAN = step("scan", "reads")  # a `Scan` gives a `Found`
SWEEP = step("sweep", "destroys")  # a `Sweep` gives a sentence for each thing that was done, or could not be


class Scan(Struct, frozen=True):
    files: Files  # as the program meets them
    toolchain: tuple[str, ...]  # what else it reads
    write: bool


class Sweep(Struct, frozen=True):
    record: str  # the path of the program's record
    quarantine: str
    died: int = 0  # if Stockade was killed: a time by which the program had ended, in nanoseconds since 1970
