"""What the changes that an undo does not cover have done to its paths."""

from functools import cached_property

from stockade.history.undo.worker import versions
from stockade.history.undo.worker.versions import Version
from stockade.history.worker.entries import is_folder
from stockade.history.worker.store import History, StoredEntry
from stockade_policy.paths import below, join, upwards


class OtherChanges:
    """The history is read only when it is first needed."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.covered: set[int] = set()  # the numbers of the changes that have been taken back so far

    @cached_property
    def _departures(self) -> dict[str, list[StoredEntry]]:
        """The recorded moves, and deletions of folders, by path and oldest first."""
        found: dict[str, list[StoredEntry]] = {}
        for (number,) in self._history.run("SELECT DISTINCT change FROM entries WHERE new IS NULL ORDER BY change"):
            for stored in self._history.stored(number):
                entry = stored.entry
                if entry.moved_to or (is_folder(entry.before) and not is_folder(entry.after)):
                    found.setdefault(entry.path, []).append(stored)
        return found

    def moved_since(self, path: str, number: int) -> str:
        """Return where a change after `number`, which the undo does not cover, has moved the path, or ""."""
        for above in upwards(path):
            for stored in self._departures.get(above, ()):
                if stored.entry.moved_to and stored.change > number and stored.change not in self.covered:
                    return join(stored.entry.moved_to, below(path, above))
        return ""

    def last_folder_at(self, path: str) -> Version | None:
        folders = [stored for stored in self._departures.get(path, ()) if is_folder(stored.entry.before)]
        return versions.before(self._history, folders[-1]) if folders else None
