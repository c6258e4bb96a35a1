"""The variables and headers that groups set for a server. Nothing says which of two values allows more."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from stockade_policy.loading.reader import Reader
from stockade_policy.model import EVERYONE, Credentials, Document, Group, Server

_LOGIN_NAME = re.compile(
    r"(token|key|secret|pass(word|wd)?|pwd|(?<![a-z])pat|authorization|credentials?|cookie|user(name)?|login|email"
    r"|account|(key|client|account).id)$",
    re.IGNORECASE,
)
_LOGIN_IN_URL = re.compile(r"://[^/\s]+@")


class _Setting(NamedTuple):
    group_name: str
    group: Group
    variable: str
    value: str


def _names(groups: Iterable[Group], server: str) -> dict[str, str]:
    """Each as it is compared, and as it is spelt. A header's name has no case."""
    names: dict[str, str] = {}
    for given in (group.servers.get(server, Credentials()) for group in groups):
        names |= {name: name for name in given.env} | {name.lower(): name for name in given.headers}
    return names


def unset_by(own: Iterable[Group], groups: Iterable[Group], server: str) -> set[str]:
    """What one of `groups` sets, and none of `own`."""
    has = _names(own, server)
    return {spelt for name, spelt in _names(groups, server).items() if name not in has}


def _with_headers(earlier: dict[str, str], later: dict[str, str]) -> dict[str, str]:
    spelt = {name.lower(): name for name in earlier}
    return earlier | {spelt.get(name.lower(), name): value for name, value in later.items()}


def _is_shared_login(setting: _Setting) -> bool:
    """Every user has it, so a member who falls back to it gets nothing that others lack."""
    is_login = _LOGIN_NAME.search(setting.variable) or _LOGIN_IN_URL.search(setting.value)
    return EVERYONE in setting.group.users and bool(is_login)


def _conflicts(groups: dict[str, Group], server: str, user: str) -> Iterator[tuple[_Setting, _Setting]]:
    """Each earlier value that the user would get in place of the last one, with a token that lacks a claim."""
    by_variable: dict[str, list[_Setting]] = {}
    for name, group in groups.items():
        given = group.servers.get(server, Credentials())
        for variable, value in (given.env | given.headers).items():
            key = variable.lower() if given.headers else variable
            by_variable.setdefault(key, []).append(_Setting(name, group, variable, value))
    for *earlier, last in by_variable.values():
        if {user, EVERYONE}.isdisjoint(last.group.users):
            yield from ((each, last) for each in earlier if each.value != last.value and not _is_shared_login(each))


def check_values(document: Document, reader: Reader) -> None:
    """A conflict with a group of all users would meet everyone who has the claim."""
    groups = document.http.groups
    for name in (name for name, group in groups.items() if group.claim):
        own = {key: group for key, group in groups.items() if key == name or EVERYONE in group.users}
        for server in groups[name].servers:
            for earlier, last in _conflicts(own, server, EVERYONE):
                problem = f"a token without the claim would get the {last.variable} of the group {earlier.group_name}"
                mend = "List the members under `users`, or make two servers and give each group the tools of one."
                raise reader.error(("http", "groups", name, "servers", server), problem, mend)


def server_for(document: Document, name: str, user: str, own: dict[str, Group], reader: Reader) -> Server:
    """`own` are the groups that the user is in."""
    server = document.servers[name]
    # The shared value, or none at all, may allow more than a group's.
    if missing := unset_by(own.values(), document.http.groups.values(), name):
        reader.out_of_service[f"servers.{name}"] = f"none of this user's groups sets {min(missing)} for it."
    for earlier, last in _conflicts(own, name, user):
        reader.out_of_service[f"servers.{name}"] = (
            f"this user's groups {earlier.group_name} and {last.group_name} set {last.variable} differently. "
            "A later group that lists the user under `users` can settle it."
        )
    for key, group in own.items():
        given = group.servers.get(name, Credentials())
        server = replace(server, env=server.env | given.env, headers=_with_headers(server.headers, given.headers))
        if problem := reader.out_of_service.get(f"http.groups.{key}.servers.{name}"):
            reader.out_of_service[f"servers.{name}"] = problem
    return server
