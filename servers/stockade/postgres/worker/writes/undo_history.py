"""What earlier undos have done."""

from collections import defaultdict

from stockade.postgres.history.records import Image, Layout, StoredWrite


class UndoHistory:
    def __init__(self, undoes: list[tuple[int, int]]) -> None:
        self._undoes = dict(undoes)
        self._is_back: dict[int, dict[int, bool]] = defaultdict(dict)  # by first write, and by row
        self._aims: dict[tuple[str, Image], set[Image]] = defaultdict(set)

    def add(self, undo: StoredWrite) -> None:
        """Record an undo. Undos must be added oldest first."""
        self._undoes[undo.number] = undo.undoes
        first, goes_back = self._origin(undo.number)
        for number, row in enumerate(undo.rows.rows):
            if row.before or row.after:
                self._is_back[first][number] = goes_back
            if row.aimed and row.after:
                self._aims[str(undo.rows.layouts[row.table]), row.after].add(row.aimed)

    def _origin(self, number: int) -> tuple[int, bool]:
        """Return the write at the start of a chain of undos, and whether `number` undoes rather than redoes it."""
        goes_back = False
        while number in self._undoes:
            number, goes_back = self._undoes[number], not goes_back
        return number, goes_back

    def restored(self, number: int) -> set[int]:
        """Return the rows of write or undo `number` that a later undo has already reversed."""
        first, goes_back = self._origin(number)
        return {row for row, is_back in self._is_back[first].items() if is_back != goes_back}

    def _aims_of(self, layout: Layout, image: Image) -> set[Image]:
        found: set[Image] = set()
        waiting = {image}
        while waiting:
            found |= waiting
            waiting = {aim for each in waiting for aim in self._aims.get((str(layout), each), ())} - found
        return found

    def same(self, layout: Layout, first: Image | None, second: Image | None) -> bool:
        """Return whether two images count as equal. A row that an undo left slightly off its aim equals that aim."""
        if first is None or second is None or first == second:
            return first == second
        return not self._aims_of(layout, first).isdisjoint(self._aims_of(layout, second))
