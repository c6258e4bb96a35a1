"""The filesystem server's table of tools. `worker/main.py` has the handlers of those that look at files."""

from functools import partial

from msgspec import Struct

from stockade.calls.tool import Tool, table
from stockade.filesystem import arguments as a
from stockade.guards.setup import GuardSetup
from stockade.history.steps import HistorySetup
from stockade_policy.model import Limits

_tool = partial(Tool, output="text")

# fmt: off
TOOLS = table(
    _tool("read_text_file", "Read a text file, or some of its lines.",
          a.ReadText, "reads", same_as="read_file"),
    _tool("read_file", "The old name of read_text_file.",
          a.ReadText, "reads", same_as="read_text_file"),
    _tool("read_media_file", "Read an image or an audio file.",
          a.OnePath, "reads", output="media"),
    _tool("read_multiple_files", "Read several text files. One that fails does not stop the others.",
          a.ReadMany, "reads"),
    _tool("write_file", "Create or replace a text file, atomically. Its directory must exist.",
          a.Write, "destroys"),
    _tool("edit_file", "Replace pieces of text in a file and return the diff. All edits apply, in order, or none.",
          a.Edit, "destroys"),
    _tool("create_directory", "Create a directory and its parents. It may already exist.",
          a.OnePath, "adds", idempotent=True),
    _tool("list_directory", "List a directory as [FILE] and [DIR] lines.",
          a.OnePath, "reads"),
    _tool("list_directory_with_sizes", "List a directory with file sizes and totals.",
          a.ListSizes, "reads"),
    _tool("directory_tree", "List a directory recursively, as JSON of {name, type, children}.",
          a.Tree, "reads", tier="long", returns="list[dict]"),
    _tool("move_file", "Move or rename a file, link or directory. The destination must not exist.",
          a.Move, "destroys", "long"),
    _tool("copy_file", "Copy a file or directory. The destination must not exist.",
          a.Copy, "adds", "long"),
    _tool("delete_file", "Delete a file, link or directory for good.",
          a.Delete, "destroys", "long", idempotent=True),
    _tool("search_files", "Find files and directories whose path matches a glob.",
          a.SearchFiles, "reads", tier="long"),
    _tool("search_text", "Find matching lines in a file or directory. Skips binary and git-ignored files.",
          a.SearchText, "reads", tier="long"),
    _tool("get_file_info", "Give the size, times, type and permissions of a file or directory.",
          a.OnePath, "reads"),
    _tool("list_allowed_directories", "List the directories that can be used. Relative paths start at the first.",
          a.Nothing, "reads"),
)
# fmt: on
# Saves a file for another server. The worker asks the monitor for pieces of the content until one is empty.
SAVE = Tool("save", "", a.OnePath, "adds")


class Setup(Struct, frozen=True):
    guards: GuardSetup
    history: HistorySetup
    limits: Limits
