"""Writing and editing files, and making directories."""

import os
import stat
from contextlib import suppress

from stockade.calls.text import fit, one_line, size
from stockade.calls.tool import Effect, Failure, Reply, require
from stockade.filesystem.arguments import Edit, OnePath, Write
from stockade.filesystem.worker import edits
from stockade.filesystem.worker.atomic import copy_content, replacing
from stockade.filesystem.worker.diff import unified
from stockade.filesystem.worker.read import refuse_binary
from stockade.filesystem.worker.workspace import STEP, Place, Workspace, expect
from stockade_policy.files import decide_path
from stockade_policy.model import MB

MAX_EDIT = 16 * MB


def need_parent(place: Place) -> None:
    if place.missing:
        parent = one_line(os.path.dirname(place.path))
        raise Failure(f"The directory {parent} does not exist. Make it with create_directory.")


def _replaceable(place: Place) -> None:
    need_parent(place)
    if place.status:
        expect(place.path, place.status, stat.S_IFREG)
        if not place.status.st_mode & 0o222:  # a rename would not notice
            raise Failure(f"Permission denied: {one_line(place.path)} is marked read-only.")


def write_file(space: Workspace, args: Write) -> Effect:
    place = space.locate(args.path, "write")
    _replaceable(place)

    def write() -> Reply:
        with replacing(place) as file:
            if args.append and place.status:
                copy_content(space.open_file(place)[0], file.fileno())
            file.write(args.content.encode())
        return Reply(f"Successfully wrote to {args.path}")

    return write


def edit_file(space: Workspace, args: Edit) -> Reply | Effect:
    place = space.locate(args.path, "read" if args.dry_run else "write")
    fd, status = space.open_file(place)
    if status.st_size > MAX_EDIT:
        raise Failure(f"The file has {size(status.st_size)}; edit_file takes up to {size(MAX_EDIT)}.")
    data = os.pread(fd, status.st_size, 0)
    refuse_binary(place.path, data)
    old = data.decode(errors="surrogateescape")
    new = edits.apply(old, args.edits, MAX_EDIT)
    reply = _fenced(one_line(place.path), old, new, space.limits.output_chars)
    if args.dry_run or new == old:
        return reply
    _replaceable(place)

    def write() -> Reply:
        with replacing(place) as file:
            file.write(new.encode(errors="surrogateescape"))
        return reply

    return write


def _fenced(path: str, old: str, new: str, chars: int) -> Reply:
    header = [f"Index: {path}", "=" * 67, f"--- {path}\toriginal", f"+++ {path}\tmodified"]
    lines, more = fit((*header, *unified(old, new)), chars - 40)
    diff = "\n".join(lines)
    fence = "```"
    while fence in diff and len(fence) < 15:
        fence += "`"
    notice = "Cut: the diff is longer. Every edit matched; read the file to see the rest." if more else ""
    return Reply(f"{fence}diff\n{diff}\n{fence}\n\n", notice)


def create_directory(space: Workspace, args: OnePath) -> Effect:
    place = space.locate(args.path, "write")
    require(decide_path(space.files, place.path, "write", is_dir=True))
    if place.status:
        expect(place.path, place.status, stat.S_IFDIR)

    def make() -> Reply:
        folder = os.dup(place.folder)
        try:
            for name in (*place.missing, place.name):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                inner = os.open(name, STEP, dir_fd=folder)
                os.close(folder)
                folder = inner
        finally:
            os.close(folder)
        return Reply(f"Successfully created directory {args.path}")

    return make
