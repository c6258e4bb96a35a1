"""Marking a key or a login that the agent has written, as the file lands. Such a file is no secret from the agent."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from stockade.calls.text import one_line, some_of
from stockade.guards.secret_files import check_for
from stockade.guards.worker.examining import MARK, mark_if_secret
from stockade.guards.worker.links import in_dependency_folder
from stockade.history.worker.entries import Entry
from stockade_policy.files import Files


class Authorship:
    def __init__(self, files: Files, is_own: Callable[[bytes], bool] | None = None) -> None:
        self._is_own = is_own
        self._files = files
        self._unmarked: list[str] = []

    def mark(self, path: str, place: str) -> bytes:
        """Mark the content for `path`, which now lies at `place`, if it holds a secret. Return the mark, or b""."""
        check = check_for(path)
        if not check or in_dependency_folder(self._files, path):
            return b""
        try:
            return mark_if_secret(place, check, self._is_own)
        except OSError:
            self._unmarked.append(path)
            return b""

    def mark_arrivals(self, entries: Iterable[Entry], slot_of: Callable[[str], str]) -> None:
        for entry in entries:
            if entry.after and entry.after.kind == "file":
                mark = self.mark(entry.path, slot_of(entry.path))
                if mark and entry.after.attributes is not None:
                    attributes = dict(entry.after.attributes) | {MARK: mark}
                    entry.after = replace(entry.after, attributes=tuple(sorted(attributes.items())))

    @property
    def notice(self) -> str:
        if not self._unmarked:
            return ""
        return (
            f"These hold a key or a login, and are hidden from now on: {some_of(map(one_line, self._unmarked))}. "
            "Their file system cannot record that you wrote them. The user can list them under files.except."
        )
