"""The steps that the monitor asks of workers before, during and after a program's run."""

from functools import lru_cache

from msgspec import Struct

from stockade.calls.frames import pack, unpack
from stockade.calls.step import NOTHING, Step
from stockade.history.steps import Layer, Setup
from stockade_policy.files import Files


def pack_rules(own: Files, of_policy: Files) -> bytes:
    """Pack a program's file rules. They are long, and mostly the policy's own, which a worker has already."""
    return b"" if own is of_policy else pack(own)


def unpack_rules(packed: bytes, of_policy: Files) -> Files:
    return _unpacked(packed) if packed else of_policy


@lru_cache(maxsize=16)
def _unpacked(files: bytes) -> Files:
    """Unpack file rules. The result is cached, so that their patterns are compiled only once."""
    return unpack(files, Files)


class Toolchains(Struct, frozen=True):
    files: bytes  # the program's own rules, from `pack_rules`
    folders: tuple[str, ...]
    stores: tuple[str, ...]  # those of the folders that are stores


class Filling(Struct, frozen=True):
    layer: Layer
    most_bytes: int  # of each copy


class Filled(Struct):
    size: int = 0
    unreadable: set[str] = set()
    too_large: list[str] = []  # stores of which the person's part was left out


class Sharing(Struct, frozen=True):
    files: Files  # the program's own file rules
    paths: tuple[str, ...]
    rule: str


class Shared(Struct, frozen=True):
    files: tuple[str, ...] = ()  # those that exist, with their companions
    databases: tuple[str, ...] = ()  # the SQLite databases among them that keep a write-ahead log


class LiveSetup(Struct, frozen=True):
    changes: Setup
    layer: Layer
    files: Files  # the programs' own file rules
    views: dict[str, int]  # for each overlay, a descriptor of what the programs see there
    channel: int | None  # on which the overlays can be made to forget what they have looked up
    bound: tuple[str, ...]  # shared files, which bypass the layer


class Feeding(Struct, frozen=True):
    changed: set[str]
    arrived: set[str]  # folders that were made or moved there, so everything in them is new at its path
    lost_track: bool


class Fed(Struct, frozen=True):
    overwritten: list[str]  # paths at which the host's version replaced the program's
    contested: set[str]  # paths at which the program has its own version open, which can no longer land


# Gives the hidden paths, and whether each is a folder.
SCAN_TOOLCHAIN = Step("scan a toolchain", Toolchains, dict[str, bool], "reads")
REFRESH_STORES = Step("refresh the stores", Layer, NOTHING, "destroys")
UNCOVERED = Step("check the hidden paths", Layer, list[str], "reads")  # gives the paths that are no longer hidden
CHANGED_NAMES = Step("name the changes", Layer, list[str], "reads")  # for the reply, when they are not to land
FILL = Step("fill the copies", Filling, Filled, "destroys")
GATHER = Step("gather the changes", Layer, Layer, "destroys")  # from the layer's copies into its upper folders
SHARE = Step("share files", Sharing, Shared, "destroys", needs_survey=True)

# For a live layer. "Pending" is what its programs have written, and has not landed.
FEED = Step("feed a layer", Feeding, Fed, "destroys", needs_survey=True)
OWN_BYTES = Step("measure a live layer", NOTHING, int, "reads")
PENDING_BYTES = Step("measure what is pending", NOTHING, int, "reads")
PENDING_NAMES = Step("name what is pending", NOTHING, list[str], "reads")
# Files that are open for writing will never land. Gives their paths.
HOLD_BACK = Step("hold back open files", NOTHING, set[str], "destroys")
COLLECT = Step("collect changes", Layer, Layer, "destroys")  # copies what is pending into another layer
# What was collected last is no longer pending. Gives the paths that did not land, and so must be fed.
LANDED = Step("note a landing", NOTHING, list[str], "destroys")
