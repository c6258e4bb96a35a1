"""What `stockade changes`, `undo`, `forget` and `doctor` ask of a worker. No MCP client can ask for these steps."""

from msgspec import Struct

from stockade.calls.step import NOTHING, Step
from stockade.calls.tool import Approval


class Query(Struct, frozen=True):
    folders: tuple[str, ...]  # only changes that touch one of these
    ids: tuple[str, ...] = ()  # only changes whose ids start with one of these; they are listed with every path
    since: float = 0
    most: int = -1  # the most changes to list, or -1 for all
    with_work_trees: bool = False  # also the other work trees of those folders' repositories
    by_path: bool = False  # list a change to a repository only if it touches index entries in those folders
    with_expired: bool = False  # also list changes that have expired but have not been removed yet


class Line(Struct, frozen=True, omit_defaults=True):
    action: str
    path: str
    files: int | None = None  # the number of files, for a folder that was added or deleted whole
    to: str = ""


class Change(Struct):
    id: str
    time: float
    tool: str
    label: str
    number: int  # orders the changes, whatever the clock said
    root: str = ""  # the folder that paths are shown relative to
    paths: list[Line] = []
    more_paths: int = 0
    git: list[str] = []
    not_kept: list[str] = []
    undoes: list[str] = []
    undone_by: str = ""
    not_undoable: str = ""  # why the change cannot be undone, or ""
    # The remaining fields describe a write to a database.
    database: str = ""
    statement: str = ""
    parameters: list[str | None] = []
    tables: dict[str, dict[str, int]] = {}  # how many rows were inserted, updated and deleted
    rows: list[str] = []
    more_rows: int = 0
    staying: list[str] = []  # after an undo


class Listing(Struct, frozen=True):
    changes: list[Change]  # newest first
    dropped: int  # how many changes were dropped because the history was full
    gap: float  # the time of the newest change that the history no longer has


class Patch(Struct, frozen=True):
    text: bytes
    left_out: list[str]


class Undo(Struct, frozen=True):
    numbers: tuple[int, ...]  # newest first
    only: tuple[str, ...]  # if any, only what lies at or below these paths
    approval: Approval
    act: bool  # False for a dry run
    left: dict[str, str] = {}  # the paths that the undo of newer changes in another history has left, and why


class Forget(Struct, frozen=True):
    numbers: tuple[int, ...]
    before: float  # what was set aside as damaged before this time goes too
    act: bool  # False for a dry run


class Health(Struct, frozen=True):
    changes: int
    weight: int  # in bytes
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
FORGET = Step("forget", Forget, int, "destroys")  # returns how many bytes this frees
CHECK = Step("check the history", NOTHING, Health, "destroys")
