"""What the monitor asks of the workers around a program."""

from msgspec import Struct

from stockade.calls.tool import step
from stockade.history.steps import Layer, Setup
from stockade_policy.files import Files

# A `Toolchains` gives its hidden paths, and whether each is a folder.
SCAN_TOOLCHAIN = step("scan a toolchain", "reads", needs_survey=False)
REFRESH_STORES = step("refresh the stores", "destroys", needs_survey=False)  # of a `Layer`
UNCOVERED = step("check the hidden paths", "reads", needs_survey=False)  # those of a `Layer` that it no longer hides
FILL = step("fill the copies", "destroys", needs_survey=False)  # a `Filling` gives a `Filled`
GATHER = step("gather the changes", "destroys", needs_survey=False)  # from the copies of a `Layer`; gives that anew
SHARE = step("share files", "destroys")  # a `Sharing` gives a `Shared`

# For a live layer.
FEED = step("feed a layer", "destroys")  # a `Feeding` gives a `Fed`
PENDING = step("look for changes", "reads", needs_survey=False)  # gives the size of what has not landed
UNLANDED = step("name the changes", "reads", needs_survey=False)  # gives the names of what has not landed
# Files that are open for writing will never land. Gives their paths.
HOLD_BACK = step("hold back open files", "destroys", needs_survey=False)
COLLECT = step("collect changes", "destroys", needs_survey=False)  # copies them to a `Layer`, and gives that
# What was collected last is no longer pending. Gives the paths that did not land, and so must be fed.
LANDED = step("note a landing", "destroys", needs_survey=False)


class Toolchains(Struct, frozen=True):
    files: Files  # as the program meets them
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
