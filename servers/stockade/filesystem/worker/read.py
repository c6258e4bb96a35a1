"""Reading files, in memory that depends on the reply and not on the file."""

import os
import stat
import time

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.text import one_line, size
from stockade.calls.tool import Denied, Failure, Media, Reply
from stockade.filesystem.arguments import OnePath, ReadMany, ReadText
from stockade.filesystem.worker.encoding import SNIFF_BYTES, UTF8, Encoding, encoding_of
from stockade.filesystem.worker.workspace import Workspace, describe
from stockade.guards.birth_time import birth_time_ns

BLOCK = 1 << 18

_MIME_TYPES = {
    ".png": "image/png",
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".bmp": "image/bmp",
    ".avif": "image/avif",
    ".svg": "image/svg+xml",
    ".mp3": "audio/mpeg",
    ".wav": "audio/wav",
    ".ogg": "audio/ogg",
    ".flac": "audio/flac",
    ".m4a": "audio/mp4",
}


def read_text_file(space: Workspace, args: ReadText) -> Reply:
    return _read(space, args, MAX_REPLY_CHARS.get())


def _read(space: Workspace, args: ReadText, chars: int) -> Reply:
    if bool(args.head) + bool(args.tail) + bool(args.offset or args.limit or args.byte_offset) > 1:
        raise Failure("Give only one of head, tail, and offset with limit.")
    place = space.locate(args.path, "read")
    fd, status = space.open_file(place)
    first = os.pread(fd, SNIFF_BYTES, 0)
    encoding = encoding_of(place.path, first)
    end = status.st_size
    max_bytes = 4 * chars + 8  # enough for `chars` of the widest characters
    if args.tail:
        start = _start_of_last_lines(fd, encoding, end, args.tail, max_bytes)
        text, notice = _decode(encoding, os.pread(fd, end - start, start), final=True)
        text = _without_line_end(text)
        if len(text) > chars:
            text = text[-chars:].partition("\n")[2] or text[-chars:]
            notice = f"Cut: only the last {len(text)} characters fit. Read earlier parts with offset and limit."
            return Reply(text, notice, cut="part")
        return Reply(text, notice)

    start = max(len(encoding.mark), encoding.align(args.byte_offset))
    start = _after_lines(fd, encoding, start, args.offset, end)
    if start >= end > len(encoding.mark):
        return Reply("", "The offset is past the end of the file.")
    stop = min(end, start + max_bytes)
    if lines := args.head or args.limit:
        stop = _after_lines(fd, encoding, start, lines, stop)
    data = first[start:stop] if stop <= len(first) else os.pread(fd, stop - start, start)
    text, notice = _decode(encoding, data, final=stop == end)
    text = _without_line_end(text) if args.head else text
    if len(text) > chars:
        text = text[: text.rfind("\n", 0, chars) + 1 or chars]
        rest = _continuation(args, encoding, start, data, text)
        notice = f"Cut: the file has {size(end)}. Continue with {rest}. {notice}"
        return Reply(text, notice.rstrip(), cut="lines" if text.endswith("\n") else "bytes")
    return Reply(text, notice)


def _continuation(args: ReadText, encoding: Encoding, start: int, data: bytes, shown: str) -> str:
    """Return the arguments with which the model can read on after the text that was shown."""
    if shown.endswith("\n"):
        same_start = f"byteOffset: {args.byte_offset} and " if args.byte_offset else ""
        return same_start + "offset: " + str(args.offset + shown.count("\n"))
    if encoding is UTF8:
        used = data.decode(errors="surrogateescape")[: len(shown)].encode(errors="surrogateescape")
    else:  # a broken unit is as long as its replacement
        used = shown.encode(encoding.codec)
    return f"byteOffset: {start + len(used)}"


def _decode(encoding: Encoding, data: bytes, *, final: bool) -> tuple[str, str]:
    text = encoding.decode(data, final=final)
    if "\ufffd" in text and text.count("\ufffd") > data.count("\ufffd".encode(encoding.codec)):
        return text, f"Bytes that are not {encoding.name} are shown as \ufffd."
    return text, ""


def _without_line_end(text: str) -> str:
    return text[:-2] if text.endswith("\r\n") else text.removesuffix("\n")


def _after_lines(fd: int, encoding: Encoding, position: int, lines: int, end: int) -> int:
    """Return the position after so many more lines, or where the search ended."""
    while lines and position < end and (block := os.pread(fd, min(BLOCK, end - position), position)):
        units = encoding.units(block)
        if (found := units.count("\n")) >= lines:
            rest = units.split("\n", lines)[-1]
            return position + encoding.length(units[: len(units) - len(rest)])
        lines -= found
        position += len(block)
    return position


def _start_of_last_lines(fd: int, encoding: Encoding, end: int, lines: int, max_bytes: int) -> int:
    """Return where the last `lines` lines start, looking back at most `max_bytes` bytes."""
    start = max(len(encoding.mark), encoding.align(end - max_bytes))
    units = encoding.units(os.pread(fd, end - start, start))
    parts = units.removesuffix("\n").rsplit("\n", min(lines, max_bytes))
    return start + encoding.length(parts[0]) + encoding.unit if len(parts) > lines else start


def read_multiple_files(space: Workspace, args: ReadMany) -> Reply:
    parts: list[str] = []
    notices: list[str] = []
    denial = None
    is_cut = False
    room = MAX_REPLY_CHARS.get()
    for index, path in enumerate(args.paths):
        name = one_line(path)
        # Later files keep some room, so that one large file does not crowd them all out.
        room_for_later = min(room // 2, sum(len(other) + 2000 for other in args.paths[index + 1 : index + 50]))
        try:
            space.release()
            reply = _read(space, ReadText(path=path), max(1, room - room_for_later - len(name) - 8))
            part = f"{name}:\n{reply.text}\n"
        except (Denied, Failure, OSError) as error:
            if isinstance(error, Denied):
                denial = error.decision
            cause = describe(error, path) if isinstance(error, OSError) else one_line(str(error))
            reply = Reply()
            part = f"{name}: Error - {cause}"
        room -= len(part) + 5
        is_cut = is_cut or bool(reply.cut) or room < 0
        if room < 0:
            notices.append(f"Cut: {len(args.paths) - index} files, from {name} on, did not fit. Ask for them again.")
            break
        parts.append(part)
        if reply.notice:
            notices.append(f"{name}: {reply.notice.replace('Continue', 'Call read_text_file')}")
    return Reply("\n---\n".join(parts), "\n".join(notices), denial=denial, cut="part" if is_cut else "")


def read_media_file(space: Workspace, args: OnePath) -> Reply:
    from urllib.parse import quote

    place = space.locate(args.path, "read")
    fd, status = space.open_file(place)
    max_bytes = space.limits.media_bytes
    if status.st_size > max_bytes:
        raise Failure(f"The file has {size(status.st_size)}, and limits.media_bytes allows {size(max_bytes)}.")
    mime_type = _MIME_TYPES.get(os.path.splitext(place.name)[1].lower(), "application/octet-stream")
    return Reply(media=Media(os.pread(fd, status.st_size, 0), mime_type, f"file://{quote(os.fsencode(place.path))}"))


def get_file_info(space: Workspace, args: OnePath) -> Reply:
    place = space.locate(args.path, "read")
    status = place.existing()

    def when(seconds: float) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(seconds))

    facts = {
        "size": status.st_size,
        "created": when((birth_time_ns(place.name, place.folder) or status.st_ctime_ns) // 10**9),
        "modified": when(status.st_mtime),
        "accessed": when(status.st_atime),
        "isDirectory": str(place.is_dir).lower(),
        "isFile": str(stat.S_ISREG(status.st_mode)).lower(),
        "permissions": f"{status.st_mode & 0o777:03o}",
    }
    return Reply("\n".join(f"{name}: {value}" for name, value in facts.items()))
