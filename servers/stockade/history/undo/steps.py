"""What `stockade changes`, `undo`, `forget` and `doctor` ask of a worker. No client can."""

from msgspec import Struct

from stockade.calls.step import NOTHING, Step
from stockade.calls.tool import Approval


class Query(Struct, frozen=True):
    folders: tuple[str, ...]  # only changes that touch one of these
    ids: tuple[str, ...] = ()  # or their starts; these are listed with every path
    since: float = 0
    most: int = -1
    with_work_trees: bool = False  # also the other work trees of those folders' repositories
    by_path: bool = False  # of changes to a repository, only those to index entries in those folders
    with_expired: bool = False  # which are still to be removed


class Line(Struct, frozen=True, omit_defaults=True):
    action: str
    path: str
    files: int | None = None  # in a folder that came or went whole
    to: str = ""


class Change(Struct):
    id: str
    time: float
    tool: str
    label: str
    number: int  # puts it in order, whatever the clock said
    root: str = ""  # where short paths start
    paths: list[Line] = []
    more_paths: int = 0
    git: list[str] = []
    not_kept: list[str] = []
    undoes: list[str] = []
    undone_by: str = ""
    not_undoable: str = ""  # why
    # The rest is of a write to a database.
    database: str = ""
    statement: str = ""
    parameters: list[str | None] = []
    tables: dict[str, dict[str, int]] = {}  # how many rows were inserted, updated and deleted
    rows: list[str] = []
    more_rows: int = 0
    staying: list[str] = []  # after an undo


class Listing(Struct, frozen=True):
    changes: list[Change]  # newest first
    dropped: int  # since the history was full
    gap: float  # the time of the newest change that it no longer has


class Patch(Struct, frozen=True):
    text: bytes
    left_out: list[str]


class Undo(Struct, frozen=True):
    numbers: tuple[int, ...]  # newest first
    only: tuple[str, ...]  # if any, only what lies at or below these paths
    approval: Approval
    act: bool
    left: dict[str, str] = {}  # by the undo of newer changes in another history


class Forget(Struct, frozen=True):
    numbers: tuple[int, ...]
    before: float  # what was set aside as damaged before this time goes too
    act: bool


class Health(Struct, frozen=True):
    changes: int
    weight: int
    faults: list[str]  # each with how to mend it
    warnings: list[str]


class Outcome(Struct, frozen=True):
    paths: list[Line]
    git: list[str]
    left: dict[str, str]  # what stays as it is, and why
    notice: str = ""


LIST = Step("list changes", Query, Listing, "reads")
PATCH = Step("patch", list[int], Patch, "reads")  # takes the changes' numbers, newest first
UNDO = Step("undo", Undo, Outcome, "destroys", needs_survey=True)
FORGET = Step("forget", Forget, int, "destroys")  # gives the bytes that this frees
CHECK = Step("check the history", NOTHING, Health, "destroys")
