"""The programs, hooks and third-party servers of a policy, under the ceiling."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from stockade_policy import commands, scalars
from stockade_policy.ceiling.comparison import Comparison, covers
from stockade_policy.ceiling.files import holders
from stockade_policy.ceiling.reading import Ceiling
from stockade_policy.decision import allow
from stockade_policy.loading.reader import Where
from stockade_policy.model import GIT_VIEWS, Command, Document, Git, Hooks, Program, Server

ANY = "*"  # as the name of a program or server: each that is not listed
Entry = TypeVar("Entry", Program, Hooks, Server)

_GRAMMAR = ("exact", "flags", "options", "arguments")
# From the least to the most that each allows.
_ORDERS: dict[str, tuple[object, ...]] = {
    "write": (False, "staged", True),
    "git": GIT_VIEWS,
    "sampling": ("deny", "confirm"),
    **dict.fromkeys(("run", "cache", "unix_sockets", "in_place"), (False, True)),
}
_LISTS = ("ports", "unprotect", "shared", "tools", "prompts", "resources", "read_only")
_NUMBERS = ("memory", "scratch", "timeout")
_SAME = ("command", "url")


def _covers_endpoint(wide: tuple[str, int], narrow: tuple[str, int]) -> bool:
    if wide[1] not in (0, narrow[1]):
        return False
    if wide[0] == "public":  # an address or a local name that is granted by itself may be a private one
        return not re.fullmatch(r"[\d.]+|0x.*|.*:.*|(.*\.)?localhost", narrow[0])
    return narrow[0] != "public" and covers(wide[0], narrow[0])


def _is_within(key: str, value: Any, most: Any) -> bool:
    if key in _ORDERS and not isinstance(value, tuple):  # a server's `write` has paths
        return _ORDERS[key].index(value) <= _ORDERS[key].index(most)
    if key in _LISTS:
        return all(any(covers(str(glob), str(item)) for glob in most) for item in value)
    if key in _NUMBERS:
        return value is not None and bool(value <= most)
    return True  # it is checked by itself, or bounds nothing


def programs_of(ceiling: Ceiling) -> dict[str, Program] | None:
    """For each call to be decided by too. An entry that says nothing of its arguments allows any."""
    if not ceiling.document.command or not ceiling.reader.has(("command", "programs")):
        return None
    return {
        key: program
        if any(ceiling.reader.has(("command", "programs", key, name)) for name in _GRAMMAR)
        else replace(program, arguments="any")
        for key, program in ceiling.document.command.programs.items()
    }


def as_listed(listed: Mapping[str, Program], argv: Sequence[str]) -> tuple[str, ...]:
    """The command as an entry spells its program, if one does. No other path makes it one of `"*"`'s."""
    names = [argv[0]]
    if ANY in listed:
        names += [key.split()[0] for key in listed if os.path.basename(key.split()[0]) == os.path.basename(argv[0])]
    spellings = ((name, *argv[1:]) for name in names)
    return next((words for words in spellings if commands.find(listed, words)), ())


class Programs(Comparison):
    def apply(self, document: Document) -> Document:
        if git := document.git:
            where = ("git", "hooks")
            hooks = self._entry(git.hooks, (self._top.git or Git()).hooks, where, where)
            document = replace(document, git=replace(git, hooks=hooks))
        if document.command:
            listed = programs_of(self._ceiling)
            programs = {key: self._program(key, each, listed) for key, each in document.command.programs.items()}
            document = replace(document, command=Command(programs))
        return replace(document, servers={name: self._server(name, each) for name, each in document.servers.items()})

    def _program(self, key: str, program: Program, listed: dict[str, Program] | None) -> Program:
        section = ("command", "programs")
        words = as_listed(listed, key.split()) if listed and key.split() else ()
        above = commands.find(listed or {}, words) or ANY
        self._require(listed is None or above in listed, (*section, key), "this program", section)
        entry = (listed or {}).get(above, Program(arguments="any"))
        # The history has every file that was ever committed, hidden or not.
        shows_hidden = program.git == "read" and entry.git != "read" and self._top.files.hide
        self._require(not shows_hidden, (*section, key, "git"), "reading git's history", ("files", "hide"))
        # A shared file is written in place and unrecorded, which a bound of `write: staged` forbids.
        if self._says((*section, above, "write")) and not self._says((*section, above, "shared")):
            is_allowed = not program.shared or entry.write is True
            self._require(is_allowed, (*section, key, "shared"), "writing in place", (*section, above, "write"))
        if above != ANY and entry.arguments != "any":
            self._check_arguments(key, words, program, {above: entry}, (*section, above))
        return self._entry(program, entry, (*section, key), (*section, above))

    def _check_arguments(
        self, key: str, start: Sequence[str], program: Program, above: dict[str, Program], bound: Where
    ) -> None:
        """For a clear error. Each call is decided by the ceiling's entry too."""
        where = ("command", "programs", key)
        (entry,) = above.values()
        for index, words in enumerate(program.exact or ()):
            decision = commands.decide_command(above, (*start, *words), allow)
            self._require(not decision.denied, (*where, "exact", index), "this command", bound)
        self._require(set(program.flags) <= set(entry.flags), (*where, "flags"), "a flag", bound)
        self._require(program.options.keys() <= entry.options.keys(), (*where, "options"), "an option", bound)
        is_wider = program.arguments == "any" or (program.arguments and not entry.arguments)
        self._require(not is_wider, (*where, "arguments"), "this kind of argument", bound)

    def _server(self, name: str, server: Server) -> Server:
        listed = self._top.servers
        where = ("servers", name)
        above = name if name in listed else ANY
        self._require(above in listed or not self._says(("servers",)), where, "this server", ("servers",))
        entry = listed.get(above, Server())
        bound = ("servers", above)
        for key in _SAME if entry.command or entry.url else ():
            self._require(getattr(server, key) == getattr(entry, key), (*where, key), "this", (*bound, key))
        for tool, rules in entry.arguments.items():
            kept = rules.items() <= server.arguments.get(tool, {}).items()
            self._require(kept, (*where, "arguments"), f"not limiting {tool}", (*bound, "arguments", tool))
        if server.url and not entry.url:
            self._check_endpoints([scalars.endpoint_of(server.url)], (*where, "url"), entry, bound)
        return self._entry(server, entry, where, bound)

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
            if self._says((*bound, key)):
                value, most = getattr(mine, key), getattr(theirs, key)
                values[key] = self._held(value, most, _is_within(key, value, most), (*where, key), (*bound, key))
        return replace(mine, **values)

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
