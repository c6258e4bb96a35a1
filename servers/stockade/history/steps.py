"""What the monitor tells the workers that change files, and what it asks of them."""

import os
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from stockade.calls.step import NOTHING, Step
from stockade.calls.tool import Approval, Reply
from stockade.guards.facts import Facts
from stockade.guards.setup import GuardSetup
from stockade_policy.files import Files
from stockade_policy.model import History
from stockade_policy.paths import below, join, within

# In a history's folder.
DATABASE = "changes.sqlite"
CONTENTS = "contents"
INCOMING = "incoming"
DAMAGED = "damaged"
LAYERS = "layers"
STORES = "stores"
SEQUENCE = "sequence"
LANDING_JOURNAL = "landing.jsonl"
KEPT_IN_FORMAT_1 = "kept"

FULL_RULE = "history.full"

# In place of a tool's name.
UNDO = "undo"
RECOVERY = "recovery"


class HistorySetup(Struct, frozen=True):
    folder: str
    roots: tuple[str, ...]
    settings: History | None  # None if it is off: a change is then kept only until it has landed
    identities: dict[str, str] = {}  # each root, by a name that stays the same when it is renamed
    first_identities: dict[str, str] = {}  # with the paths that a history of format 1 has for them


class Recovered(Struct, frozen=True):
    said: list[str] = []
    to_take_back: int = 0  # the number of a change of which only a part could land
    is_elsewhere: bool = False  # it was cut off in another folder that had this name, so nothing was done


class Setup(Struct, frozen=True):
    guards: GuardSetup
    history: HistorySetup
    external_git_dirs: dict[str, str] = {}


class Store(Struct, frozen=True):
    path: str  # the person's own
    kept: str  # what earlier programs have added to it
    layer: str  # what this one adds


class Copy(Struct, frozen=True):
    """Where no overlay can be made, a program works in this."""

    folder: str
    sources: tuple[str, ...]  # the later ones lie on top
    emptied: frozenset[str]  # paths in it that only give a mount its place


class Layer(Struct, frozen=True):
    folder: str
    grants: dict[str, str]  # each that it covers, and the part of `folder` that takes its changes
    hidden: tuple[str, ...]  # paths that the program must not see
    started: int  # nanoseconds since 1970, by the clock of the grants' file system
    stores: tuple[Store, ...] = ()
    copies: dict[str, Copy] = {}  # of grants and stores, until their changes have been gathered
    edited: frozenset[str] = frozenset()  # gathered files that began as the host's; an overlay marks those itself
    not_copied: frozenset[str] = frozenset()  # paths that its copies lack, since they cannot be read
    covered_at: int = 0  # when its hidden paths were covered, by its own file system's clock
    arrived: frozenset[str] = frozenset()  # folders that someone else has made or moved there since
    displaced: frozenset[tuple[int, int]] = frozenset()  # the size and time of its files that gave way to someone's


class LayerLanding(Struct, frozen=True):
    layer: Layer
    files: Files  # as the program met them
    facts: Facts  # from before it ran
    approval: Approval
    most_bytes: int
    hook: str = ""  # the name of the git hook, if the program was one


def part_of(approval: Approval) -> Approval:
    """For one of several changes that a call makes. They are taken back together."""
    return replace(approval, change=f"{call_of(approval.change)}.{os.urandom(3).hex()}")


def call_of(change: str) -> str:
    """The id that all the changes of one call start with."""
    return change.partition(".")[0]


def renamed(path: str, folders: Mapping[str, str]) -> str:
    """What a path is called now that some folders have new names."""
    old = max((folder for folder in folders if within(path, folder)), key=len, default=None)
    return path if old is None else join(folders[old], below(path, old))


PREPARE = Step("prepare a layer", Layer, str, "destroys")  # gives why none can be made, or nothing
MEASURE = Step("measure a layer", Layer, int, "reads")  # in bytes
LAND = Step("land a layer", LayerLanding, Reply, "destroys", needs_survey=True)
KEEP = Step("keep the stores", Layer, str, "destroys")  # gives why that failed, or nothing
DISCARD = Step("discard a layer", Layer, list[str], "destroys")  # gives the names of what was in it
RECOVER = Step("recover", NOTHING, Recovered, "destroys")
