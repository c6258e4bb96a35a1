"""What earlier undos have done."""

from collections import defaultdict

from stockade.postgres.history.records import Image, Kept, Layout


class Past:
    def __init__(self) -> None:
        self._undos: dict[int, list[Kept]] = defaultdict(list)  # by what they undo
        self._aims: dict[tuple[str, Image], set[Image]] = defaultdict(set)

    def add(self, undo: Kept) -> None:
        self._undos[undo.undoes].append(undo)
        for row in undo.rows.rows:
            if row.aimed and row.after:
                self._aims[str(undo.rows.layouts[row.table]), row.after].add(row.aimed)

    def restored(self, number: int) -> set[int]:
        """Those of a write's rows that are back by an undo which was not itself taken back."""
        found: set[int] = set()
        for undo in self._undos.get(number, ()):
            found |= {n for n, row in enumerate(undo.rows.rows) if row.before or row.after} - self.restored(undo.number)
        return found

    def _origins(self, layout: Layout, image: Image) -> set[Image]:
        found: set[Image] = set()
        waiting = {image}
        while waiting:
            found |= waiting
            waiting = {aim for each in waiting for aim in self._aims.get((str(layout), each), ())} - found
        return found

    def same(self, layout: Layout, first: Image | None, second: Image | None) -> bool:
        """An undo can leave a row a little different from its aim, and it then still counts as the same."""
        if first is None or second is None or first == second:
            return first == second
        return not self._origins(layout, first).isdisjoint(self._origins(layout, second))
