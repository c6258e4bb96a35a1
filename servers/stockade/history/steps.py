"""What the monitor tells the workers that change files, and what it asks of them."""

import os
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from stockade.calls.step import NOTHING, Step
from stockade.calls.tool import Approval, Reply
from stockade.guards.facts import Facts
from stockade.guards.setup import GuardSetup
from stockade_policy.model import History
from stockade_policy.paths import below, join, within

# The names of the files and folders in a history's folder.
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

# Recorded in place of a tool's name, for the changes that Stockade makes itself.
UNDO = "undo"
RECOVERY = "recovery"


class HistorySetup(Struct, frozen=True):
    folder: str
    roots: tuple[str, ...]
    settings: History | None  # None if the history is off: a change is then kept only until it has landed
    identities: dict[str, str] = {}  # the path of each root, by its `identity_of`
    first_identities: dict[str, str] = {}  # likewise, with the paths that a history of format 1 recorded


class Recovered(Struct, frozen=True):
    said: list[str] = []  # sentences for the person
    to_take_back: int = 0  # the number of a change of which only a part could land
    is_elsewhere: bool = False  # the change was cut off in another folder that had this path, so nothing was done


class Setup(Struct, frozen=True):
    guards: GuardSetup
    history: HistorySetup
    external_git_dirs: dict[str, str] = {}


class Store(Struct, frozen=True):
    path: str  # the person's own folder
    kept: str  # the folder with what earlier programs have added to the store
    layer: str  # the folder with what this program adds


class Copy(Struct, frozen=True):
    """A copy of a folder, in which a program works where no overlay can be made."""

    folder: str
    sources: tuple[str, ...]  # later sources lie on top of earlier ones
    emptied: frozenset[str]  # paths in the copy that serve only as mount points


class Layer(Struct, frozen=True):
    folder: str
    grants: dict[str, str]  # for each grant that the layer covers, the part of `folder` that takes its changes
    hidden: tuple[str, ...]  # paths that the program must not see
    started: int  # nanoseconds since 1970, by the clock of the grants' file system
    stores: tuple[Store, ...] = ()
    copies: dict[str, Copy] = {}  # of grants and stores, until their changes have been gathered
    edited: frozenset[str] = frozenset()  # gathered files that began as the host's; an overlay marks those itself
    not_copied: frozenset[str] = frozenset()  # paths that the copies lack, since they cannot be read
    covered_at: int = 0  # when the hidden paths were covered, by the clock of the layer's file system
    # Folders that someone else has made in the grants, or moved there, since the start.
    arrived: frozenset[str] = frozenset()
    # The size and mtime of each of the program's files that gave way to someone else's.
    displaced: frozenset[tuple[int, int]] = frozenset()


class LayerLanding(Struct, frozen=True):
    layer: Layer
    files: bytes  # the program's own rules, from `pack_rules`
    facts: Facts  # the survey from before the program ran
    approval: Approval
    most_bytes: int
    hook: str = ""  # the name of the git hook, if the program was one


def part_of(approval: Approval) -> Approval:
    """Return the approval with a new id, for one of several changes that a call makes. They are taken back together."""
    return replace(approval, change=f"{call_of(approval.change)}.{os.urandom(3).hex()}")


def call_of(change: str) -> str:
    """Return the id that all the changes of one call start with."""
    return change.partition(".")[0]


def renamed(path: str, folders: Mapping[str, str]) -> str:
    """Return the path's present name. `folders` has the new path of each renamed folder, by its old path."""
    old = max((folder for folder in folders if within(path, folder)), key=len, default=None)
    return path if old is None else join(folders[old], below(path, old))


PREPARE = Step("prepare a layer", Layer, str, "destroys")  # returns why no layer can be made, or ""
MEASURE = Step("measure a layer", Layer, int, "reads")  # in bytes
LAND = Step("land a layer", LayerLanding, Reply, "destroys", needs_survey=True)
KEEP = Step("keep the stores", Layer, str, "destroys")  # returns why that failed, or ""
DISCARD = Step("discard a layer", Layer, NOTHING, "destroys")
RECOVER = Step("recover", NOTHING, Recovered, "destroys")
