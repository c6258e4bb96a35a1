"""The filesystem server's table of tools, and the worker that serves it."""

from functools import partial

from stockade.calls.tool import Tool, table
from stockade.filesystem import arguments as a
from stockade.filesystem.worker import listing, read, search, transfer, tree, write
from stockade.filesystem.worker.workspace import Setup, Workspace
from stockade.worker import loop

_tool = partial(Tool, output="text")

# fmt: off
TOOLS = table(
    _tool("read_text_file", "Read a text file, or some of its lines.",
          a.ReadText, read.read_text_file, same_as="read_file"),
    _tool("read_file", "The old name of read_text_file.",
          a.ReadText, read.read_text_file, same_as="read_text_file"),
    _tool("read_media_file", "Read an image or an audio file.",
          a.OnePath, read.read_media_file, output="media"),
    _tool("read_multiple_files", "Read several text files. One that fails does not stop the others.",
          a.ReadMany, read.read_multiple_files),
    _tool("write_file", "Create or replace a text file, atomically. Its directory must exist.",
          a.Write, write.write_file, "destroys"),
    _tool("edit_file", "Replace pieces of text in a file and return the diff. All edits apply, in order, or none.",
          a.Edit, write.edit_file, "destroys"),
    _tool("create_directory", "Create a directory and its parents. It may already exist.",
          a.OnePath, write.create_directory, "adds", idempotent=True),
    _tool("list_directory", "List a directory as [FILE] and [DIR] lines.",
          a.OnePath, listing.list_directory),
    _tool("list_directory_with_sizes", "List a directory with file sizes and totals.",
          a.ListSizes, listing.list_directory_with_sizes),
    _tool("directory_tree", "List a directory recursively, as JSON of {name, type, children}.",
          a.Tree, tree.directory_tree, tier="long", returns="list[dict]"),
    _tool("move_file", "Move or rename a file, link or directory. The destination must not exist.",
          a.Transfer, transfer.move_file, "destroys", "long"),
    _tool("copy_file", "Copy a file or directory. The destination must not exist.",
          a.Transfer, transfer.copy_file, "adds", "long"),
    _tool("delete_file", "Delete a file, link or directory for good.",
          a.Delete, transfer.delete_file, "destroys", "long", idempotent=True),
    _tool("search_files", "Find files and directories whose path matches a glob.",
          a.SearchFiles, search.search_files, tier="long"),
    _tool("search_text", "Find matching lines in a file or directory. Skips binary and git-ignored files.",
          a.SearchText, search.search_text, tier="long"),
    _tool("get_file_info", "Give the size, times, type and permissions of a file or directory.",
          a.OnePath, read.get_file_info),
    _tool("list_allowed_directories", "List the directories that can be used. Relative paths start at the first.",
          a.Nothing, read.list_allowed_directories),
)
# fmt: on


def main() -> None:
    loop.serve(TOOLS, Setup, lambda setup, _: Workspace(setup))
