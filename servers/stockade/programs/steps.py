"""What the monitor asks of the workers around a program."""

from msgspec import Struct

from stockade.calls.step import NOTHING, Step
from stockade.history.steps import Layer, Setup
from stockade_policy.files import Files


class Toolchains(Struct, frozen=True):
    files: bytes  # packed `Files`  # as the program meets them
    folders: tuple[str, ...]
    stores: tuple[str, ...]  # among those


class Filling(Struct, frozen=True):
    layer: Layer
    most_bytes: int  # of each copy


class Filled(Struct):
    size: int = 0
    unreadable: set[str] = set()
    too_large: list[str] = []  # stores of which the person's part was left out


class Sharing(Struct, frozen=True):
    files: Files  # as the program meets them
    paths: tuple[str, ...]
    rule: str


class Shared(Struct, frozen=True):
    files: tuple[str, ...] = ()  # those that exist, with their companions
    databases: tuple[str, ...] = ()  # those of SQLite that keep a write-ahead log


class LiveSetup(Struct, frozen=True):
    changes: Setup
    layer: Layer
    files: Files  # as its programs meet them
    views: dict[str, int]  # for each overlay, a descriptor of what the programs see there
    channel: int | None  # on which the overlays can be made to forget what they have looked up
    bound: tuple[str, ...]  # files that they get as they are


class Feeding(Struct, frozen=True):
    changed: set[str]
    arrived: set[str]  # folders that were made or moved there, so all in them is new at its path
    lost_track: bool


class Fed(Struct, frozen=True):
    overwritten: list[str]  # the program's version gave way
    contested: set[str]  # it has its own version open, which can no longer land


# Gives the hidden paths, and whether each is a folder.
SCAN_TOOLCHAIN = Step("scan a toolchain", Toolchains, dict[str, bool], "reads")
REFRESH_STORES = Step("refresh the stores", Layer, NOTHING, "destroys")
UNCOVERED = Step("check the hidden paths", Layer, list[str], "reads")  # gives those that the layer no longer hides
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
