"""One directory's entries."""

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.text import fit, one_line, size
from stockade.calls.tool import Reply
from stockade.filesystem.arguments import ListSizes, OnePath
from stockade.filesystem.worker.walk import Entry, is_dir, visible
from stockade.filesystem.worker.workspace import Workspace


def _entries(space: Workspace, path: str) -> list[Entry]:
    place = space.locate(path, "read")
    return visible(space.files, space.open_directory(place), place.path)


def _lines(entries: list[Entry]) -> list[str]:
    lines = [("[DIR] " if entry.is_dir(follow_symlinks=False) else "[FILE] ") + entry.name for entry in entries]
    return lines if "".join(lines).isprintable() else [one_line(line) for line in lines]


def _reply(lines: list[str], chars: int, footer: str = "") -> Reply:
    text = "\n".join(lines) + footer
    if len(text) <= chars:
        return Reply(text)
    kept, _ = fit(lines, chars - len(footer))
    notice = f"Cut: {len(kept)} of {len(lines)} entries are shown. Find the others with search_files and a pattern."
    return Reply("\n".join(kept) + footer, notice, cut="part")


def list_directory(space: Workspace, args: OnePath) -> Reply:
    return _reply(_lines(_entries(space, args.path)), MAX_REPLY_CHARS.get())


def _size(entry: Entry) -> int:
    try:
        return entry.stat(follow_symlinks=False).st_size
    except FileNotFoundError:
        return 0


def list_directory_with_sizes(space: Workspace, args: ListSizes) -> Reply:
    entries = _entries(space, args.path)
    sizes = {entry.name: _size(entry) for entry in entries if not is_dir(entry)}
    if args.sort_by == "size":
        entries.sort(key=lambda entry: -sizes.get(entry.name, 0))
    else:
        entries.sort(key=lambda entry: entry.name.lower())
    lines = [
        f"{line.ljust(37)} {size(sizes[entry.name]).rjust(10)}" if entry.name in sizes else f"{line.ljust(36)} "
        for entry, line in zip(entries, _lines(entries), strict=True)
    ]
    totals = f"Total: {len(sizes)} files, {len(entries) - len(sizes)} directories"
    footer = f"\n\n{totals}\nCombined size: {size(sum(sizes.values()))}"
    return _reply(lines, MAX_REPLY_CHARS.get(), footer)
