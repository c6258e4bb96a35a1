"""The base class for comparing a policy's values with the ceiling's.

In this package, `where` is the position of a key in the policy, and `bound` is that of the ceiling's key which limits
it.
"""

import re
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from stockade_policy.ceiling.reading import Ceiling
from stockade_policy.loading.reader import Reader, Where

Section = TypeVar("Section", bound=Struct)


def covers(wide: str, narrow: str) -> bool:
    """Whether the glob `wide` matches every name that the glob `narrow` does. False if that is not certain."""
    if wide == narrow:
        return True
    masked = re.sub(r"\[.+\]|[*?]", "\0", narrow)
    if not fnmatchcase(masked, wide):
        return False
    # `?` and `[...]` match the one-character mask, but not all that the masked wildcard could stand for.
    return masked == narrow or set(wide).isdisjoint("?[")


class Comparison:
    def __init__(self, ceiling: Ceiling, reader: Reader) -> None:
        self._ceiling = ceiling
        self._ceiling_document = ceiling.document
        self._ceiling_sets = ceiling.reader.has
        self._reader = reader

    def _require(self, holds: object, where: Where, what: str, bound: Where = ()) -> None:
        """Raise an error that says `what` goes beyond the ceiling, unless the condition `holds`."""
        if not holds:
            raise self._ceiling.exceeded(self._reader, where, what, bound or where)

    def _within_or_capped(
        self, requested: Any, permitted: Any, is_within: bool, where: Where, bound: Where = ()
    ) -> Any:
        """Return the policy's value if it is within the ceiling.

        If a default exceeds the ceiling, the ceiling's value is used. If a written value does, that is an error.
        """
        self._require(is_within or not self._reader.has(where), where, "this value", bound)
        return requested if is_within else permitted

    def _at_most(self, requested: Any, permitted: Any, where: Where, bound: Where) -> Any:
        if not self._ceiling_sets(bound):
            return requested
        is_within = requested is not None and requested <= permitted
        return self._within_or_capped(requested, permitted, is_within, where, bound)

    def _cap_keys(self, requested: Section, permitted: Section, where: Where, bound: Where, *keys: str) -> Section:
        """Return the policy's section with each of these numeric keys capped by the ceiling's."""
        values = {
            key: self._at_most(getattr(requested, key), getattr(permitted, key), (*where, key), (*bound, key))
            for key in keys
        }
        return replace(requested, **values)
