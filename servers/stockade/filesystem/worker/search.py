"""Finding files by name and by content."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing

from msgspec.structs import replace

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.text import fit, lines_of, one_line
from stockade.calls.tool import Failure, Reply
from stockade.filesystem.arguments import SearchFiles, SearchText
from stockade.filesystem.worker import globs, grep
from stockade.filesystem.worker.encoding import Binary
from stockade.filesystem.worker.ignore import Ignores, some_paths
from stockade.filesystem.worker.walk import Entry, Walk, is_dir
from stockade.filesystem.worker.workspace import Place, Workspace, open_regular
from stockade_policy.paths import below, join, upwards

MAX_IGNORED_MATCHES = 20  # the most matches from ignored folders that a search for names shows


def _reply(space: Workspace, lines: Iterator[str], narrow: str, left_out: Callable[[], str]) -> Reply:
    """Take as many lines as fit. `left_out` is called after that, for its notice. `narrow` names what to narrow."""
    with closing(lines):  # type: ignore[type-var]
        kept, more = fit(lines, MAX_REPLY_CHARS.get())
    cut = f"Cut after {len(kept)} lines. For the rest, narrow the {narrow}." if more else ""
    text = "\n".join(kept) if kept or more else "No matches found"
    return Reply(text, lines_of(cut, left_out()), cut="part" if more else "")


def search_files(space: Workspace, args: SearchFiles) -> Reply:
    place = space.locate(args.path, "read")
    search = _NameSearch(space, place, args)
    reply = _reply(space, search.lines(), "path or the pattern", search.left_out)
    return replace(reply, cut="part") if search.shows_only_some else reply


class _NameSearch:
    """Finds the project's own matches, and then those in ignored folders if they are few."""

    def __init__(self, space: Workspace, place: Place, args: SearchFiles) -> None:
        self._args = args
        self._wanted = globs.matcher([args.pattern])
        self._excluded = globs.matcher(args.exclude_patterns)
        self._may_hold_match = globs.may_hold_match(args.pattern)
        self._top = space.open_directory(place)
        self._path = place.path
        self._prefix_length = (
            len(join(place.path, "x")) - 1
        )  # the length of the prefix to remove to make a path relative
        self._ignores = Ignores(space, place.path, globs.names_folder(args.pattern))
        self._walk = Walk(space.files, self._select)
        self._ignored_top: dict[str, str] = {}  # for each folder in or at an ignored folder, that ignored folder
        self._found: dict[str, list[str]] = {}  # the matches not yet shown, by their ignored folder
        self.shows_only_some = False  # of the matches in ignored folders

    def _select(self, fd: int, path: str, entries: list[Entry]) -> list[Entry]:
        if path != self._path and not self._may_hold_match(path[self._prefix_length :]):
            return []
        if self._args.exclude_patterns:
            entries = [entry for entry in entries if not self._excluded(join(path, entry.name)[self._prefix_length :])]
        wanted = self._wanted
        prefix = f"{path}/"[self._prefix_length :] if path != self._path else ""
        entries = [entry for entry in entries if entry.is_dir(follow_symlinks=False) or wanted(prefix + entry.name)]
        folders = [entry for entry in entries if is_dir(entry)]
        if top := self._ignored_top.get(path):
            if len(self._found.get(top, ())) > MAX_IGNORED_MATCHES:
                return []
            self._ignored_top.update((join(path, entry.name), top) for entry in folders)
        elif folders:
            for name in self._ignores.ignored_names(fd, path, folders):
                self._ignored_top[join(path, name)] = join(path, name)
        return entries

    def lines(self) -> Iterator[str]:
        pattern = self._args.pattern
        levels = None if "**" in pattern or "!" in pattern else pattern.count("/") + 1
        wanted, prefix_length = self._wanted, self._prefix_length
        any_own = False
        for _, folder, entry in self._walk.entries(self._top, self._path, levels):
            path = f"{folder.rstrip('/')}/{entry.name}"
            if not wanted(path[prefix_length:]):
                continue
            if top := self._ignored_top.get(folder):
                self._found.setdefault(top, []).append(path)
            else:
                any_own = True
                yield one_line(path)
        paths = [path for found in self._found.values() for path in found]
        if len(paths) <= MAX_IGNORED_MATCHES or not any_own:
            yield from map(one_line, paths[:MAX_IGNORED_MATCHES])
            self.shows_only_some = len(paths) > MAX_IGNORED_MATCHES
            shown = set(paths[:MAX_IGNORED_MATCHES])
            self._found = {top: found for top, found in self._found.items() if not shown.issuperset(found)}

    def left_out(self) -> str:
        if not self._found:
            return self._walk.notice
        ignored = (
            f"Left out matches in ignored or dependency folders: {some_paths(self._found)}. "
            "To search one, give it as path or name it in the pattern."
        )
        return lines_of(ignored, self._walk.notice)


def search_text(space: Workspace, args: SearchText) -> Reply:
    place = space.locate(args.path, "read")
    finder = grep.Finder(args)
    if not place.is_dir:
        fd, _ = space.open_file(place)
        return _reply(space, grep.matches(fd, place.path, finder, args.context), "pattern", lambda: "")
    search = _TextSearch(space, place, args, finder)
    return _reply(space, search.lines(), "path, the glob or the pattern", search.left_out)


class _TextSearch:
    """Searches the project's own files, and in a second round the ignored ones if the call is about those."""

    def __init__(self, space: Workspace, place: Place, args: SearchText, finder: grep.Finder) -> None:
        self._args = args
        self._finder = finder
        glob = args.glob or "*"
        self._by_name = globs.is_plain(glob)  # whether the glob names one file or folder
        patterns = [glob, f"{glob.rstrip('/')}/**"] if self._by_name else [glob]
        self._wanted = globs.matcher(patterns, anywhere=True) if args.glob else None
        self._may_hold_match = globs.may_hold_match(glob)
        self._top = space.open_directory(place)
        self._path = place.path
        self._ignores = Ignores(space, place.path, globs.names_folder(patterns[-1]))
        self._walk = Walk(space.files, self._select)
        self._searched = 0
        self._binary: list[str] = []
        self._ignored_files: set[str] = set()
        self._ignored_folders: set[str] = set()
        self._second_round: set[str] | None = None  # the ignored paths that the second round searches

    def _select(self, fd: int, path: str, entries: list[Entry]) -> list[Entry]:
        if self._wanted:
            entries = [entry for entry in entries if self._fits_glob(path, entry)]
        if self._second_round is not None:
            if self._is_in_second_round(path):
                return entries
            return [entry for entry in entries if self._leads_to_second_round(path, entry)]
        ignored = self._ignores.ignored_names(fd, path, entries)
        if not ignored:
            return entries
        for entry in entries:
            if entry.name in ignored:
                skipped = self._ignored_folders if is_dir(entry) else self._ignored_files
                skipped.add(join(path, entry.name))
        return [entry for entry in entries if entry.name not in ignored]

    def _fits_glob(self, folder: str, entry: Entry) -> bool:
        assert self._wanted
        path = below(join(folder, entry.name), self._path)
        return self._may_hold_match(path) if is_dir(entry) else bool(self._wanted(path))

    def _is_in_second_round(self, path: str) -> bool:
        assert self._second_round is not None
        return not self._second_round.isdisjoint(upwards(path))

    def _leads_to_second_round(self, folder: str, entry: Entry) -> bool:
        path = join(folder, entry.name)
        return self._is_in_second_round(path) or (is_dir(entry) and path not in self._ignored_folders)

    def lines(self) -> Iterator[str]:
        yield from self._round()
        if self._args.include_ignored:
            self._second_round = self._ignored_files | self._ignored_folders
        elif self._by_name or not self._searched:  # such as in a folder of nothing but logs
            self._second_round = set(self._ignored_files)
        if self._second_round:
            self._ignored_files -= self._second_round
            self._ignored_folders -= self._second_round
            yield from self._round()

    def _round(self) -> Iterator[str]:
        for folder, path, entry in self._walk.entries(self._top, self._path):
            if not entry.is_file(follow_symlinks=False):
                continue
            path = join(path, entry.name)
            try:
                fd, _ = open_regular(folder, entry.name, path)
            except (OSError, Failure):
                self._walk.skipped.append(path)
                continue
            try:
                yield from grep.matches(fd, path, self._finder, self._args.context)
                self._searched += 1
            except Binary:
                self._binary.append(path)
            finally:
                os.close(fd)

    def left_out(self) -> str:
        notices = []
        if ignored := self._ignored_folders | self._ignored_files:
            advice = "Set includeIgnored, or give one as path."
            if self._args.include_ignored:
                advice = "They come after the project's own files."
            notices.append(f"Skipped ignored or dependency paths: {some_paths(ignored)}. {advice}")
        if self._binary:
            files = "file" if len(self._binary) == 1 else "files"
            notices.append(f"Skipped {len(self._binary)} binary {files}.")
        return lines_of(*notices, self._walk.notice)
