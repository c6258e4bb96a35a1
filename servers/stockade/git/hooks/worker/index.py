"""An index's entries as plain values, and the names of the scratch files that hold them."""

from typing import NamedTuple

from msgspec import Struct

from stockade.git.worker.formats import nul_list
from stockade.git.worker.repository import Repository

FIRST_INDEX = "first-index"  # the index as it was before the hook ran
STAGED = "staged.json"
CONTENTS = "contents"  # one file for each blob that was staged, under the id that the stand-in gave it

SUBMODULE = "160000"
LINK = "120000"
BLOB_MODES = ("100644", "100755", LINK)
UNMERGED = "unmerged"  # in place of a mode


class Entry(NamedTuple):
    mode: str
    id: str


class Staged(Struct, frozen=True):
    path: str
    before: Entry | None
    after: Entry | None


def entries(repo: Repository) -> dict[str, Entry]:
    """Return the entries that a commit would hold, which excludes those of `git add --intent-to-add`."""
    words = ("diff-index", "--cached", "--raw", "-z", "--no-abbrev", "--no-renames", "--ita-invisible-in-index")
    fields = repo.run_fields(*words, "--ignore-submodules=none", repo.empty_tree())
    found = {}
    for record, path in zip(fields[0::2], fields[1::2], strict=True):
        _, mode, _, object_id, letter = record.split()
        found[path] = Entry(UNMERGED, "") if letter == "U" else Entry(mode, object_id)
    return found


def put(repo: Repository, changes: dict[str, Entry | None]) -> None:
    """Set entries of the index. A value of None removes the path."""
    if changes:
        removal = Entry("0", "0" * len(repo.empty_tree()))
        records = [f"{' '.join(removal)}\t{path}" for path in changes]
        records += [f"{' '.join(entry)}\t{path}" for path, entry in changes.items() if entry]
        repo.run("update-index", "-z", "--index-info", stdin=nul_list(records))
