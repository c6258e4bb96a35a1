"""The sandbox, tools, limits, log, history and remotes of a policy, under the ceiling."""

import os
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from stockade_policy import remotes
from stockade_policy.ceiling.comparison import Comparison, Section, covers
from stockade_policy.loading.reader import Where
from stockade_policy.model import Audit, Document, Git, History, Remote

_MODES = ("direct", "search", "code")  # each adds tools to the one before
_CREDENTIALS = ("token_env", "username", "ssh_key")


def covers_remote(wide: Remote, narrow: Remote) -> bool:
    place = remotes.parse(narrow.url)
    deep = replace(place, path=place.path.replace("**", "*/" * 64 + "*"))  # only `**` matches this
    return remotes.matches(remotes.parse(wide.url), deep)


class Settings(Comparison):
    def apply(self, document: Document) -> Document:
        top = self._top
        self._require(document.sandbox or not top.sandbox, ("sandbox",), "turning the sandbox off")
        self._check_remotes(document.git or Git())
        self._check_filters(document.git or Git())
        tools = document.tools
        is_within = not self._says(("tools", "mode")) or _MODES.index(tools.mode) <= _MODES.index(top.tools.mode)
        self._require(is_within, ("tools", "mode"), "this mode")
        return replace(
            document,
            tools=replace(tools, deny=(*top.tools.deny, *tools.deny), confirm=(*top.tools.confirm, *tools.confirm)),
            limits=self._maxima(document.limits, top.limits, ("limits",)),
            audit=self._audit(document.audit),
            history=self._history(document.history),
        )

    def _maxima(self, mine: Section, theirs: Section, where: Where) -> Section:
        values = {}
        for name in mine.__struct_fields__:
            pair, here = (getattr(mine, name), getattr(theirs, name)), (*where, name)
            is_section = isinstance(pair[0], Struct)
            values[name] = self._maxima(*pair, here) if is_section else self._at_most(*pair, here, here)
        return replace(mine, **values)

    def _records(self, mine: Section, theirs: Section, key: str, holds: Mapping[str, bool]) -> Section:
        """The ceiling's defaults count here too. A policy may keep more."""
        values = {
            name: self._held(getattr(mine, name), getattr(theirs, name), is_within, (key, name))
            for name, is_within in holds.items()
        }
        return replace(mine, **values)

    def _audit(self, mine: Audit) -> Audit:
        theirs = self._top.audit
        holds = {
            "path": theirs.path in (None, mine.path),
            "arguments": mine.arguments == theirs.arguments,
            "max_bytes": mine.max_bytes >= theirs.max_bytes,
            "keep": mine.keep >= theirs.keep,
            "keep_for": mine.keep_for >= theirs.keep_for,
            "max_total": mine.max_total >= theirs.max_total,
            "syslog": mine.syslog or not theirs.syslog,
        }
        return self._records(mine, theirs, "audit", holds)

    def check_log(self, path: str) -> None:
        """Also for the default place, where a link could lead to /dev/null."""
        is_file = os.path.isfile(path) or not os.path.exists(path)
        is_chosen = path == self._top.audit.path and path.startswith("/dev/")
        self._require(is_file or is_chosen, ("audit", "path"), f"a log that is no file ({path})")

    def _history(self, given: History | bool) -> History | bool:
        if self._top.history is False:
            return given
        self._require(given, ("history",), "turning the history off")
        mine, theirs = (each if isinstance(each, History) else History() for each in (given, self._top.history))
        holds = {
            "keep": mine.keep >= theirs.keep,
            "max_bytes": mine.max_bytes >= theirs.max_bytes,
            "full": mine.full in ("confirm", theirs.full),
        }
        return self._records(mine, theirs, "history", holds)

    def _check_filters(self, git: Git) -> None:
        bound = ("git", "filters")
        for index, name in enumerate(git.filters if self._says(bound) else ()):
            self._require(name in (self._top.git or Git()).filters, (*bound, index), f"the filter '{name}'", bound)

    def _check_remotes(self, git: Git) -> None:
        bound = ("git", "remotes")
        listed = (self._top.git or Git()).remotes
        for index, rule in enumerate(git.remotes if self._says(bound) else ()):
            where = (*bound, index)
            wider = {number: each for number, each in enumerate(listed) if covers_remote(each, rule)}
            self._require(wider, where, "this remote", bound)
            for key in _CREDENTIALS:
                first, value = min(wider), getattr(rule, key)
                wider = {n: each for n, each in wider.items() if not value or getattr(each, key) in (None, value)}
                self._require(wider, (*where, key), "this credential", (*bound, first, key))
            for number, branch in enumerate(rule.push):
                allowed = any(covers(glob, branch) for each in wider.values() for glob in each.push)
                self._require(allowed, (*where, "push", number), f"a push of '{branch}'", (*bound, min(wider)))
            for number, each in enumerate(listed if rule.force == "confirm" and rule.push else ()):
                overlaps = each.push and (covers_remote(each, rule) or covers_remote(rule, each))
                self._require(each.force == "confirm" or not overlaps, (*where, "force"), "forcing", (*bound, number))
