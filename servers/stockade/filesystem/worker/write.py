"""Writing and editing files, and making directories."""

import codecs
import os
import stat
from collections.abc import Callable

from msgspec.structs import replace

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.requests import TakeRows
from stockade.calls.text import fit, lines_of, one_line, size
from stockade.calls.tool import Effect, Failure, Reply, require
from stockade.filesystem.arguments import Edit, OnePath, Write
from stockade.filesystem.worker import edits
from stockade.filesystem.worker.diff import unified
from stockade.filesystem.worker.encoding import UTF8, encoding_of
from stockade.filesystem.worker.workspace import Place, Workspace, refuse_head, require_file_type
from stockade.guards.git_directories import names_head, read_small
from stockade.history.rights import take_over_owner
from stockade.history.worker import attributes, disk
from stockade.history.worker.entries import Entry, State, state_from
from stockade.history.worker.in_use import require_no_open_database
from stockade.history.worker.landing import Landed, lacking_notice
from stockade.history.worker.stage import ChangedMeanwhile
from stockade.worker.loop import ask_monitor
from stockade_policy.files import decide_path
from stockade_policy.model import MB
from stockade_policy.paths import join

MAX_EDIT_BYTES = 16 * MB
ATTEMPTS = 10  # of an edit or an append, while someone else keeps saving the file

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def landed_reply(text: str, landed: Landed, notice: str = "") -> Reply:
    return Reply(text, lines_of(notice, lacking_notice(landed.lacking), landed.notice), changed=landed.changed)


def require_parent(place: Place) -> None:
    if place.missing:
        parent = one_line(os.path.dirname(place.path))
        raise Failure(f"The directory {parent} does not exist. Make it with create_directory.")


def _require_replaceable(place: Place) -> None:
    require_parent(place)
    if place.status:
        require_file_type(place.path, place.status, stat.S_IFREG)
        if not place.status.st_mode & 0o222:  # replacing the file by a rename would ignore its mode
            raise Failure(f"Permission denied: {one_line(place.path)} is marked read-only.")


def _refuse_head(place: Place, holder: str) -> None:
    if names_head(place.path):
        refuse_head(place.path, read_small(holder))


def _replace(space: Workspace, place: Place, data: bytes, *, after: int | None = None) -> Landed:
    """Write a new file and swap it into place. With `after`, the new file starts with that open file's content."""
    with space.landing() as landing:
        holder = landing.reserve(os.path.dirname(place.path))
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        fd = os.open(disk.name_of(holder), flags, 0o600 if place.status else 0o666, dir_fd=place.folder)
        try:
            if after is not None:
                disk.copy_content(after, fd)
            disk.write_all(fd, data)
            _refuse_head(place, holder)
            old = place.status and state_from(place.status)
            new = State("file", 0)
            if place.status and old:
                xattrs = attributes.read_in(place.folder, place.name)
                attributes.apply(fd, xattrs, take_over_owner(fd, place.status))
                # If the new file cannot get that owner and those attributes, the landing moves its content into the old
                # one.
                new = State("file", old.mode & 0o777, is_foreign=old.is_foreign, attributes=xattrs)
        finally:
            os.close(fd)
        return landing.land([Entry(place.path, old, new)], {place.path: holder})


def _retry_if_changed(first: Effect, prepare: Callable[[], Reply | Effect]) -> Effect:
    """Return an effect that runs `first`, and prepares the change anew whenever the file has changed meanwhile."""

    def effect() -> Reply:
        result: Reply | Effect = first
        for _ in range(ATTEMPTS - 1):
            try:
                return result if isinstance(result, Reply) else result()
            except ChangedMeanwhile:
                result = prepare()
        return result if isinstance(result, Reply) else result()

    return effect


def write_file(space: Workspace, args: Write) -> Effect:
    write = _prepare_write(space, args)
    return _retry_if_changed(write, lambda: _prepare_write(space, args)) if args.append else write


def _prepare_write(space: Workspace, args: Write) -> Effect:
    place = space.locate(args.path, "write")
    _require_replaceable(place)
    data = args.content.encode()
    text = f"Successfully wrote to {args.path}"
    if not (args.append and place.status):
        return lambda: landed_reply(text, _replace(space, place, data))
    require_no_open_database(place.path)
    fd, status = space.open_file(place)
    if os.pread(fd, 4, 0).startswith(_WIDE_MARKS):
        raise Failure(
            f"{one_line(place.path)} is UTF-16 or UTF-32, so UTF-8 cannot be added to it. Nothing was written."
        )
    if status.st_nlink > 1:  # copy, since another name of the file could be guarded, or outside the grants
        return lambda: landed_reply(text, _replace(space, place, data, after=fd))
    return lambda: landed_reply(text, _append(space, place, fd, data))


def _append(space: Workspace, place: Place, reading: int, data: bytes) -> Landed:
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    fd = space.keep(os.open(place.name, flags, dir_fd=place.folder))
    status = os.fstat(fd)
    if not os.path.samestat(status, os.fstat(reading)) or status.st_nlink != 1:
        raise ChangedMeanwhile(place.path)
    if names_head(place.path):
        refuse_head(place.path, read_small(place.path) + data)
    with space.landing() as landing:
        return landing.append(fd, place.path, state_from(status), data)


def save(space: Workspace, args: OnePath) -> Effect:
    """Create a file whose content comes from the monitor in pieces, for a database export."""
    place = space.locate(args.path, "write")
    require_parent(place)
    if place.status:
        raise Failure(f"{one_line(place.path)} exists already. Choose a new name.")

    def receive() -> Reply:
        with space.landing() as landing:
            holder = landing.reserve(os.path.dirname(place.path))
            fd = os.open(disk.name_of(holder), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=place.folder)
            with open(fd, "wb") as file:
                while piece := ask_monitor(TakeRows()):
                    file.write(piece)
                file.flush()
                _refuse_head(place, holder)
                status = os.fstat(fd)
            landed = landing.land([Entry(place.path, None, state_from(status))], {place.path: holder})
        return landed_reply(f"{one_line(place.path)} ({size(status.st_size)})", landed)

    return receive


def edit_file(space: Workspace, args: Edit) -> Reply | Effect:
    result = _prepare_edit(space, args)
    return result if isinstance(result, Reply) else _retry_if_changed(result, lambda: _prepare_edit(space, args))


def _prepare_edit(space: Workspace, args: Edit) -> Reply | Effect:
    place = space.locate(args.path, "read" if args.dry_run else "write")
    fd, status = space.open_file(place)
    if status.st_size > MAX_EDIT_BYTES:
        raise Failure(f"The file has {size(status.st_size)}; edit_file takes up to {size(MAX_EDIT_BYTES)}.")
    data = os.pread(fd, status.st_size, 0)
    encoding = encoding_of(place.path, data)
    errors = "surrogateescape" if encoding is UTF8 else "strict"
    try:
        old = data.removeprefix(encoding.mark).decode(encoding.codec, errors)
    except UnicodeDecodeError:
        raise Failure(f"{one_line(place.path)} has bytes that are not {encoding.name}. Nothing was changed.") from None
    new = edits.apply(old, args.edits, MAX_EDIT_BYTES)
    reply = _diff_reply(one_line(place.path), old, new, MAX_REPLY_CHARS.get())
    if args.dry_run or new == old:
        return reply
    _require_replaceable(place)
    edited = encoding.mark + new.encode(encoding.codec, errors)
    return lambda: replace(landed_reply(reply.text, _replace(space, place, edited), reply.notice), cut=reply.cut)


def _diff_reply(path: str, old: str, new: str, chars: int) -> Reply:
    header = [f"Index: {path}", "=" * 67, f"--- {path}\toriginal", f"+++ {path}\tmodified"]
    lines, more = fit((*header, *unified(old, new)), chars - 40)
    diff = "\n".join(lines)
    fence = "```"
    while fence in diff and len(fence) < 15:
        fence += "`"
    notice = "Cut: the diff is longer. Every edit matched; read the file to see the rest." if more else ""
    return Reply(f"{fence}diff\n{diff}\n{fence}\n\n", notice, cut="part" if more else "")


def create_directory(space: Workspace, args: OnePath) -> Reply | Effect:
    place = space.locate(args.path, "write")
    require(decide_path(space.files, place.path, "write", is_dir=True))
    text = f"Successfully created directory {args.path}"
    if place.status:
        require_file_type(place.path, place.status, stat.S_IFDIR)
        return Reply(text)

    def make() -> Reply:
        names = (*place.missing, place.name)
        parent = place.path.rsplit("/", len(names))[0] or "/"
        top = join(parent, names[0])
        entries = []
        with space.landing() as landing:
            holder = landing.reserve(parent)
            for count in range(1, len(names) + 1):
                rest = "/".join(names[1:count])
                with disk.parent_of(join(holder, rest)) as folder:
                    os.mkdir(disk.name_of(join(holder, rest)), dir_fd=folder)
                entries.append(Entry(join(top, rest), None, disk.state_of(join(holder, rest))))
            return landed_reply(text, landing.land(entries, {top: holder}))

    return make
