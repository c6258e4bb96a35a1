"""Checks a policy's sandbox, tools, limits, log, history and remotes against the ceiling."""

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
        ceiling = self._ceiling_document
        self._require(document.sandbox or not ceiling.sandbox, ("sandbox",), "turning the sandbox off")
        self._check_remotes(document.git or Git())
        self._check_filters(document.git or Git())
        tools = document.tools
        if self._ceiling_sets(("tools", "mode")):
            self._require(_MODES.index(tools.mode) <= _MODES.index(ceiling.tools.mode), ("tools", "mode"), "this mode")
        return replace(
            document,
            tools=replace(
                tools, deny=(*ceiling.tools.deny, *tools.deny), confirm=(*ceiling.tools.confirm, *tools.confirm)
            ),
            limits=self._cap_section(document.limits, ceiling.limits, ("limits",)),
            audit=self._audit(document.audit),
            history=self._history(document.history),
        )

    def _cap_section(self, requested: Section, permitted: Section, where: Where) -> Section:
        """Cap every number in a section and its subsections by the ceiling's."""
        values = {}
        for name in requested.__struct_fields__:
            value, limit = getattr(requested, name), getattr(permitted, name)
            key = (*where, name)
            if isinstance(value, Struct):
                values[name] = self._cap_section(value, limit, key)
            else:
                values[name] = self._at_most(value, limit, key, key)
        return replace(requested, **values)

    def _apply_retention(self, requested: Section, permitted: Section, key: str, holds: Mapping[str, bool]) -> Section:
        """Apply the ceiling to `audit` or `history`. `holds` says for each key whether the policy's value is allowed.

        A policy may keep more than the ceiling asks, never less. Here the ceiling's defaults are limits too.
        """
        values = {
            name: self._within_or_capped(getattr(requested, name), getattr(permitted, name), is_within, (key, name))
            for name, is_within in holds.items()
        }
        return replace(requested, **values)

    def _audit(self, requested: Audit) -> Audit:
        permitted = self._ceiling_document.audit
        holds = {
            "path": permitted.path in (None, requested.path),
            "arguments": requested.arguments == permitted.arguments,
            "max_bytes": requested.max_bytes >= permitted.max_bytes,
            "keep": requested.keep >= permitted.keep,
            "keep_for": requested.keep_for >= permitted.keep_for,
            "max_total": requested.max_total >= permitted.max_total,
            "syslog": requested.syslog or not permitted.syslog,
        }
        return self._apply_retention(requested, permitted, "audit", holds)

    def check_log(self, path: str) -> None:
        """Require the audit log to be a regular file. Even at its default path, a link could lead to /dev/null."""
        is_file = os.path.isfile(path) or not os.path.exists(path)
        is_ceilings_device = path == self._ceiling_document.audit.path and path.startswith("/dev/")
        self._require(is_file or is_ceilings_device, ("audit", "path"), f"a log that is no file ({path})")

    def _history(self, given: History | bool) -> History | bool:
        if self._ceiling_document.history is False:
            return given
        self._require(given, ("history",), "turning the history off")
        ceiling_history = self._ceiling_document.history
        requested = given if isinstance(given, History) else History()
        permitted = ceiling_history if isinstance(ceiling_history, History) else History()
        holds = {
            "keep": requested.keep >= permitted.keep,
            "max_bytes": requested.max_bytes >= permitted.max_bytes,
            "full": requested.full in ("confirm", permitted.full),
        }
        return self._apply_retention(requested, permitted, "history", holds)

    def _check_filters(self, git: Git) -> None:
        bound = ("git", "filters")
        if not self._ceiling_sets(bound):
            return
        listed = (self._ceiling_document.git or Git()).filters
        for index, name in enumerate(git.filters):
            self._require(name in listed, (*bound, index), f"the filter '{name}'", bound)

    def _check_remotes(self, git: Git) -> None:
        bound = ("git", "remotes")
        listed = (self._ceiling_document.git or Git()).remotes
        if not self._ceiling_sets(bound):
            return
        for index, rule in enumerate(git.remotes):
            where = (*bound, index)
            covering = {number: each for number, each in enumerate(listed) if covers_remote(each, rule)}
            self._require(covering, where, "this remote", bound)
            for key in _CREDENTIALS:
                first, value = min(covering), getattr(rule, key)
                covering = {n: each for n, each in covering.items() if not value or getattr(each, key) in (None, value)}
                self._require(covering, (*where, key), "this credential", (*bound, first, key))
            for number, branch in enumerate(rule.push):
                allowed = any(covers(glob, branch) for each in covering.values() for glob in each.push)
                self._require(allowed, (*where, "push", number), f"a push of '{branch}'", (*bound, min(covering)))
            if rule.force == "confirm" and rule.push:
                for number, each in enumerate(listed):
                    overlaps = each.push and (covers_remote(each, rule) or covers_remote(rule, each))
                    is_allowed = each.force == "confirm" or not overlaps
                    self._require(is_allowed, (*where, "force"), "forcing", (*bound, number))
