"""The variables and headers that groups set for a server.

There is no way to tell which of two values allows more, so a user must never get a value just by leaving a group.
"""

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


def _names_set_by(groups: Iterable[Group], server: str) -> dict[str, str]:
    """Map each variable or header that the groups set from its name for comparison to its spelling.

    Headers ignore case.
    """
    names: dict[str, str] = {}
    for given in (group.servers.get(server, Credentials()) for group in groups):
        names |= {name: name for name in given.env} | {name.lower(): name for name in given.headers}
    return names


def unset_by(own: Iterable[Group], groups: Iterable[Group], server: str) -> set[str]:
    """Return the variables and headers that some of `groups` sets for the server, and none of `own` does."""
    own_names = _names_set_by(own, server)
    return {spelt for name, spelt in _names_set_by(groups, server).items() if name not in own_names}


def _with_headers(earlier: dict[str, str], later: dict[str, str]) -> dict[str, str]:
    spelt = {name.lower(): name for name in earlier}
    return earlier | {spelt.get(name.lower(), name): value for name, value in later.items()}


def _is_shared_login(setting: _Setting) -> bool:
    """Whether this is a login that every user has. A member who falls back to it gains nothing that others lack."""
    is_login = _LOGIN_NAME.search(setting.variable) or _LOGIN_IN_URL.search(setting.value)
    return EVERYONE in setting.group.users and bool(is_login)


def _conflicts(groups: dict[str, Group], server: str, user: str) -> Iterator[tuple[_Setting, _Setting]]:
    """Yield pairs of an earlier and a final setting that differ.

    In each pair, the user could get the earlier value by leaving a claim out of their token.
    """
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
    """Refuse a group with a claim that conflicts with a group of all users.

    The conflict would affect everyone with the claim.
    """
    groups = document.http.groups
    groups_with_claims = [name for name, group in groups.items() if group.claim]
    for name in groups_with_claims:
        own = {key: group for key, group in groups.items() if key == name or EVERYONE in group.users}
        for server in groups[name].servers:
            for earlier, last in _conflicts(own, server, EVERYONE):
                problem = f"a token without the claim would get the {last.variable} of the group {earlier.group_name}"
                fix = "List the members under `users`, or make two servers and give each group the tools of one."
                raise reader.error(("http", "groups", name, "servers", server), problem, fix)


def server_for(document: Document, name: str, user: str, own: dict[str, Group], reader: Reader) -> Server:
    """Return the server with this user's variables and headers. `own` are the groups that the user is in.

    If a value is missing or in conflict, the server is marked out of service.
    """
    server = document.servers[name]
    # Do not fall back to the server's shared value, or to no value: either may allow more than a group's.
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
