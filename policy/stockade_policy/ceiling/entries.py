"""The keys that programs, hooks and servers have in common, under the ceiling's entry for one."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from stockade_policy import scalars
from stockade_policy.ceiling.comparison import Comparison, covers
from stockade_policy.ceiling.files import holders
from stockade_policy.ceiling.templates import ANY_VALUE, fits
from stockade_policy.files import Files, Grant
from stockade_policy.loading.reader import Where
from stockade_policy.model import GIT_VIEWS, Hooks, Program, Server
from stockade_policy.paths import within, within_any

Entry = TypeVar("Entry", Program, Hooks, Server)

GRAMMAR = ("exact", "flags", "options", "arguments")
# From the least to the most that each allows.
_ORDERS: dict[str, tuple[object, ...]] = {
    "write": (False, "staged", True),
    "git": GIT_VIEWS,
    "sampling": ("deny", "confirm"),
    **dict.fromkeys(("run", "cache", "unix_sockets", "in_place"), (False, True)),
}
_NAMES = ("ports", "tools", "prompts", "resources", "read_only")
_PATTERNS = ("unprotect", "reveal", "shared")
_FOLDERS = ("read", "stores", "path")
_NUMBERS = ("memory", "scratch", "timeout")
_CHECKED_APART = (*GRAMMAR, "network", "env", "headers")


def _covers_endpoint(wide: tuple[str, int], narrow: tuple[str, int]) -> bool:
    if wide[1] not in (0, narrow[1]):
        return False
    if wide[0] == "public":  # an address or a local name that is granted by itself may be a private one
        return not re.fullmatch(r"[\d.]+|0x.*|.*:.*|(.*\.)?localhost", narrow[0])
    return narrow[0] != "public" and covers(wide[0], narrow[0])


def _covers_pattern(wide: str, narrow: str) -> bool:
    """In a path, `*` does not match a slash. A folder covers what it holds."""
    above, below = (text.rstrip("/").split("/") for text in (wide, narrow))
    if wide == narrow or len(below) < len(above) or ".." in below or "**" in below[: len(above)]:
        return wide == narrow
    return all(map(covers, above, below))


def covers_folder(wide: str, narrow: str) -> bool:
    """A relative one, as `path` may have, starts at the program's grant."""
    if wide.startswith("/") != narrow.startswith("/"):
        return False
    resolve = os.path.realpath if wide.startswith("/") else os.path.normpath
    return within(resolve(narrow), resolve(wide))


def _grants(server: Server) -> Files:
    return Files(
        (
            *(Grant(os.path.realpath(path), True) for path in server.write),
            *(Grant(os.path.realpath(path), False) for path in server.read),
        )
    )


def _is_within(key: str, value: Any, entry: Entry) -> bool:
    most = getattr(entry, key)
    if isinstance(entry, Server) and key in ("read", "write"):
        grants = map(_grants(entry).grant_for, map(os.path.realpath, value))
        return all(grant and (grant.write or key == "read") for grant in grants)
    if key in _ORDERS:
        return _ORDERS[key].index(value) <= _ORDERS[key].index(most)
    if key in _NUMBERS:
        return value is not None and bool(value <= most)
    for keys, includes in ((_NAMES, covers), (_PATTERNS, _covers_pattern), (_FOLDERS, covers_folder)):
        if key in keys:
            return all(any(includes(str(wide), str(item)) for wide in most) for item in value)
    return bool(value == most)


def with_read_only_folders(server: Server, entry: Server) -> Server:
    """What the entry only lets it read stays so, also inside a folder that it writes."""
    written = list(map(os.path.realpath, server.write))
    inner = [path for path in entry.read if path not in server.read and within_any(os.path.realpath(path), written)]
    return replace(server, read=(*server.read, *inner))


class Entries(Comparison):
    def _entry(self, mine: Entry, theirs: Entry, where: Where, bound: Where) -> Entry:
        """Only the keys that the ceiling's entry has are bounds."""
        self._check_endpoints(mine.network, (*where, "network"), theirs, bound)
        limits = self._top.limits
        if mine.memory:
            self._at_most(mine.memory, limits.memory, (*where, "memory"), ("limits", "memory"))
        for tier in ("long", "job") if mine.timeout else ():
            most = getattr(limits.timeouts, tier)
            self._at_most(mine.timeout, most, (*where, "timeout"), ("limits", "timeouts", tier))
        values = {}
        for key in mine.__struct_fields__:
            if key not in _CHECKED_APART and self._says((*bound, key)):
                value, most = getattr(mine, key), getattr(theirs, key)
                values[key] = self._held(value, most, _is_within(key, value, theirs), (*where, key), (*bound, key))
        key = "headers" if isinstance(mine, Server) and mine.url is not None else "env"
        values[key] = self._variables(getattr(mine, key), getattr(theirs, key), (*where, key), (*bound, key))
        return replace(mine, **values)

    def _variables(
        self, mine: Mapping[str, str], theirs: Mapping[str, str], where: Where, bound: Where
    ) -> dict[str, str]:
        """Only the ceiling's names. Each value that it spells out is set, and no other."""
        has_unset_variable = ".".join(map(str, where[:-1])) in self._reader.out_of_service
        for name, value in mine.items() if self._says(bound) else ():
            is_within = name in theirs and (fits(theirs[name], value) or (has_unset_variable and not value))
            self._require(is_within, (*where, name), f"setting {name} so", bound)
        return {name: value for name, value in theirs.items() if ANY_VALUE not in value} | dict(mine)

    def _check_endpoints(self, texts: Sequence[str], where: Where, entry: Any, bound: Where) -> None:
        """Against the entry's own list, or else against all that the ceiling lists anywhere."""
        lists = {(*place, "network"): getattr(holder, "network", ()) for place, holder in holders(self._top)}
        lists = {(*bound, "network"): entry.network} if self._says((*bound, "network")) else lists
        places = list(filter(self._says, lists))
        listed = [endpoint for place in places for text in lists[place] for endpoint in scalars.endpoints(text)]
        for index, text in enumerate(texts if places else ()):
            wanted = scalars.endpoints(text)
            is_listed = all(any(_covers_endpoint(wide, narrow) for wide in listed) for narrow in wanted)
            self._require(is_listed, (*where, index), f"reaching {text}", places[0])
