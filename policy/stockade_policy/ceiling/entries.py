"""Checks the keys that programs, hooks and servers have in common against the ceiling's entry for them."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from stockade_policy import scalars
from stockade_policy.ceiling.comparison import Comparison, covers
from stockade_policy.ceiling.files import sections_with_paths
from stockade_policy.ceiling.templates import ANY_VALUE, fits
from stockade_policy.files import Files, Grant
from stockade_policy.loading.reader import Where
from stockade_policy.model import GIT_VIEWS, Hooks, Program, Server
from stockade_policy.paths import within, within_any

Entry = TypeVar("Entry", Program, Hooks, Server)

COMMAND_LINE_KEYS = ("exact", "flags", "options", "arguments")
# For each key, its values from the most restrictive to the most permissive.
_RANKED_VALUES: dict[str, tuple[object, ...]] = {
    "write": (False, "staged", True),
    "git": GIT_VIEWS,
    "sampling": ("deny", "confirm"),
    **dict.fromkeys(("run", "cache", "unix_sockets", "in_place"), (False, True)),
}
_NAME_KEYS = ("ports", "tools", "prompts", "resources", "read_only")
_PATTERN_KEYS = ("unprotect", "reveal", "shared")
_FOLDER_KEYS = ("read", "stores", "path")
_NUMBER_KEYS = ("memory", "scratch", "timeout")
_KEYS_CHECKED_SEPARATELY = (*COMMAND_LINE_KEYS, "network", "env", "headers")


def _covers_endpoint(wide: tuple[str, int], narrow: tuple[str, int]) -> bool:
    wide_host, wide_port = wide
    narrow_host, narrow_port = narrow
    if wide_port not in (0, narrow_port):  # 0 means every port
        return False
    if wide_host == "public":
        # Granting an IP address or localhost by name would reach private addresses, which `public` does not allow.
        return not re.fullmatch(r"[\d.]+|0x.*|.*:.*|(.*\.)?localhost", narrow_host)
    return narrow_host != "public" and covers(wide_host, narrow_host)


def _covers_pattern(wide: str, narrow: str) -> bool:
    """Whether one path pattern covers another. `*` does not match a slash, and a folder covers all that it holds."""
    if wide == narrow:
        return True
    wide_names = wide.rstrip("/").split("/")
    narrow_names = narrow.rstrip("/").split("/")
    if len(narrow_names) < len(wide_names) or ".." in narrow_names or "**" in narrow_names[: len(wide_names)]:
        return False
    return all(map(covers, wide_names, narrow_names))


def covers_folder(wide: str, narrow: str) -> bool:
    """Whether `narrow` lies within `wide`. A relative folder, which `path` allows, starts at the program's grant."""
    if wide.startswith("/") != narrow.startswith("/"):
        return False
    resolve = os.path.realpath if wide.startswith("/") else os.path.normpath
    return within(resolve(narrow), resolve(wide))


def _grants(server: Server) -> Files:
    return Files(
        (
            *(Grant(os.path.realpath(path), write=True) for path in server.write),
            *(Grant(os.path.realpath(path), write=False) for path in server.read),
        )
    )


def _is_within(key: str, value: Any, entry: Entry) -> bool:
    limit = getattr(entry, key)
    if isinstance(entry, Server) and key in ("read", "write"):
        grants = map(_grants(entry).grant_for, map(os.path.realpath, value))
        return all(grant and (grant.write or key == "read") for grant in grants)
    if key in _RANKED_VALUES:
        return _RANKED_VALUES[key].index(value) <= _RANKED_VALUES[key].index(limit)
    if key in _NUMBER_KEYS:
        return value is not None and bool(value <= limit)
    for keys, includes in ((_NAME_KEYS, covers), (_PATTERN_KEYS, _covers_pattern), (_FOLDER_KEYS, covers_folder)):
        if key in keys:
            return all(any(includes(str(wide), str(item)) for wide in limit) for item in value)
    return bool(value == limit)


def with_read_only_folders(server: Server, entry: Server) -> Server:
    """Add the ceiling entry's `read` folders that lie inside the server's write grants, so that they stay read-only."""
    written = list(map(os.path.realpath, server.write))
    inner = [path for path in entry.read if path not in server.read and within_any(os.path.realpath(path), written)]
    return replace(server, read=(*server.read, *inner))


class Entries(Comparison):
    def _apply_entry(self, requested: Entry, permitted: Entry, where: Where, bound: Where) -> Entry:
        """Apply the ceiling's entry to the policy's.

        Only the keys that are written in the ceiling's entry are limits.
        """
        self._check_endpoints(requested.network, (*where, "network"), permitted, bound)
        limits = self._ceiling_document.limits
        if requested.memory:
            self._at_most(requested.memory, limits.memory, (*where, "memory"), ("limits", "memory"))
        if requested.timeout:
            for tier in ("long", "job"):
                limit = getattr(limits.timeouts, tier)
                self._at_most(requested.timeout, limit, (*where, "timeout"), ("limits", "timeouts", tier))
        values = {}
        for key in requested.__struct_fields__:
            if key not in _KEYS_CHECKED_SEPARATELY and self._ceiling_sets((*bound, key)):
                value, limit = getattr(requested, key), getattr(permitted, key)
                values[key] = self._within_or_capped(
                    value, limit, _is_within(key, value, permitted), (*where, key), (*bound, key)
                )
        key = "headers" if isinstance(requested, Server) and requested.url is not None else "env"
        values[key] = self._variables(getattr(requested, key), getattr(permitted, key), (*where, key), (*bound, key))
        return replace(requested, **values)

    def _variables(
        self, requested: Mapping[str, str], permitted: Mapping[str, str], where: Where, bound: Where
    ) -> dict[str, str]:
        """Check variables or headers against the ceiling's, and add those to which the ceiling gives a fixed value.

        If the ceiling has this key, a policy may set only the names under it, and only to values that fit its
        templates.
        """
        has_unset_variable = ".".join(map(str, where[:-1])) in self._reader.out_of_service
        if self._ceiling_sets(bound):
            for name, value in requested.items():
                is_within = name in permitted and (fits(permitted[name], value) or (has_unset_variable and not value))
                self._require(is_within, (*where, name), f"setting {name} so", bound)
        return {name: value for name, value in permitted.items() if ANY_VALUE not in value} | dict(requested)

    def _check_endpoints(self, texts: Sequence[str], where: Where, entry: Any, bound: Where) -> None:
        """Check endpoints against the entry's `network`. If it has none, use every `network` list in the ceiling."""
        if self._ceiling_sets((*bound, "network")):
            lists = {(*bound, "network"): entry.network}
        else:
            lists = {
                (*place, "network"): getattr(section, "network", ())
                for place, section in sections_with_paths(self._ceiling_document)
            }
        places = list(filter(self._ceiling_sets, lists))
        if not places:
            return
        listed = [endpoint for place in places for text in lists[place] for endpoint in scalars.endpoints(text)]
        for index, text in enumerate(texts):
            wanted = scalars.endpoints(text)
            is_listed = all(any(_covers_endpoint(wide, narrow) for wide in listed) for narrow in wanted)
            self._require(is_listed, (*where, index), f"reaching {text}", places[0])
