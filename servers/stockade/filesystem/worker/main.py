"""The filesystem worker."""

from msgspec import msgpack

from stockade.calls.tool import Approval, table
from stockade.filesystem.tools import SAVE, TOOLS, Setup
from stockade.filesystem.worker import listing, read, search, transfer, tree, write
from stockade.filesystem.worker.workspace import Workspace
from stockade.guards.facts import POINTERS
from stockade.guards.worker.survey import Survey, git_pointers
from stockade.history.worker.store import History
from stockade.worker import loop
from stockade_policy.files import decide_path

_NO_APPROVAL = Approval()

HANDLERS: dict[str, loop.Handler] = {
    "read_text_file": read.read_text_file,
    "read_file": read.read_text_file,
    "read_media_file": read.read_media_file,
    "read_multiple_files": read.read_multiple_files,
    "write_file": write.write_file,
    "edit_file": write.edit_file,
    "create_directory": write.create_directory,
    "list_directory": listing.list_directory,
    "list_directory_with_sizes": listing.list_directory_with_sizes,
    "directory_tree": tree.directory_tree,
    "move_file": transfer.move_file,
    "copy_file": transfer.copy_file,
    "delete_file": transfer.delete_file,
    "search_files": search.search_files,
    "search_text": search.search_text,
    "get_file_info": read.get_file_info,
    SAVE.name: write.save,
}


def _start(setup: Setup) -> loop.Opener:
    survey = Survey(setup.guards)
    for root in setup.guards.files.roots[:1]:  # warms the policy's caches while the monitor is still starting
        decide_path(setup.guards.files, root, "write")
    history = History(setup.history)
    decode = msgpack.Decoder(Approval | None).decode
    return lambda order: Workspace(survey, setup.limits, history, decode(order.job) or _NO_APPROVAL)


def main() -> None:
    pointers = POINTERS.handled_by(lambda space, _: git_pointers(space.files.roots))
    loop.serve(Setup, _start, tools=TOOLS | table(SAVE), handlers=HANDLERS, steps=[pointers])
