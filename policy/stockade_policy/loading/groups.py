"""What an HTTP server's groups mean for one user.

A group only gives, since whoever can leave a claim out of their token could escape anything that it took away. So what
a group takes from the policy is taken from everyone.
"""

import os
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from stockade_policy.files import Files, Grant
from stockade_policy.loading.reader import Reader
from stockade_policy.model import Credentials, Document, FilesSection, Group, Server, User

EVERYONE = "*"  # under a group's `users`


def groups_of(document: Document, name: str, claimed: Collection[str]) -> dict[str, Group]:
    groups = document.http.groups.items()
    return {key: group for key, group in groups if key in claimed or name in group.users or EVERYONE in group.users}


def folders_of(groups: Iterable[Group]) -> list[str]:
    return [os.path.realpath(path) for group in groups for path in (*group.files.write, *group.files.read)]


def with_groups(document: Document, name: str, own: dict[str, Group], reader: Reader) -> Document:
    """`own` are the groups that the user is in."""
    user = document.http.users.get(name, User())
    if any(group.tools is not None for group in document.http.groups.values()):
        user = replace(user, tools=(*(user.tools or ()), *(tool for each in own.values() for tool in each.tools or ())))
    servers = {key: _server(document, key, own, reader) for key in document.servers}
    http = replace(document.http, users={name: user})
    return replace(document, files=_files(document, own), servers=servers, http=http)


def _lets_write(path: str, *sections: FilesSection) -> bool:
    grants = [Grant(os.path.realpath(folder), True) for section in sections for folder in section.write]
    grants += [Grant(os.path.realpath(folder), False) for section in sections for folder in section.read]
    grant = Files(tuple(grants)).grant_for(os.path.realpath(path))
    return bool(grant and grant.write)


def _made_read_only(document: Document, group: Group) -> list[str]:
    """The folders that it lists under `read`, inside those that the policy lets everyone write."""
    common = document.files
    return [path for path in group.files.read if path not in common.write and _lets_write(path, common)]


def _files(document: Document, own: dict[str, Group]) -> FilesSection:
    every = document.http.groups
    read_only = [path for group in every.values() for path in _made_read_only(document, group)]
    files = common = replace(document.files, read=(*document.files.read, *read_only))
    for key, group in every.items():
        given = group.files
        if key in own:
            # What another of the user's groups may write does not become read-only.
            others = [other.files for name, other in own.items() if name != key]
            read = [path for path in given.read if not any(_lets_write(path, common, other) for other in others)]
            files = replace(files, write=(*files.write, *given.write), read=(*files.read, *read))
        files = replace(
            files,
            hide=(*files.hide, *(text for text in given.hide if key in own or not _is_negated(text))),
            protect=(*files.protect, *(text for text in given.protect if key in own or not _is_negated(text))),
            lift=(*files.lift, *(text for text in given.lift if key in own or _is_negated(text))),
        )
    return files


def _is_negated(text: str) -> bool:
    return text.strip().startswith("!")


def _names(groups: Iterable[Group], server: str) -> set[str]:
    credentials = (group.servers.get(server, Credentials()) for group in groups)
    return {name for each in credentials for name in (*each.env, *each.headers)}


def _server(document: Document, name: str, own: dict[str, Group], reader: Reader) -> Server:
    """Of two values for one variable, the later group's counts."""
    server = document.servers[name]
    # Nothing says whether the shared value, or none at all, allows less than a group's.
    if missing := _names(document.http.groups.values(), name) - _names(own.values(), name):
        reader.out_of_service[f"servers.{name}"] = f"none of this user's groups sets {min(missing)} for it."
    for key, group in own.items():
        given = group.servers.get(name, Credentials())
        server = replace(server, env=server.env | given.env, headers=server.headers | given.headers)
        if problem := reader.out_of_service.get(f"http.groups.{key}.servers.{name}"):
            reader.out_of_service[f"servers.{name}"] = problem
    return server


def consequences(document: Document) -> Iterator[str]:
    """Warnings of what a group means for those who are not in it."""
    groups = document.http.groups
    common = [group for group in groups.values() if EVERYONE in group.users]
    mend = f'A group with `users: ["{EVERYONE}"]` gives'
    if any(group.tools is not None for group in groups.values()) and all(group.tools is None for group in common):
        yield f"A group lists `tools`, so a user for whom nothing lists any has none. {mend} some to everyone."
    for server in document.servers:
        if missing := _names(groups.values(), server) - _names(common, server):
            names = ", ".join(sorted(missing))
            yield f"The server {server} serves only users whose groups set {names}. {mend} a value to everyone."
    for name, group in groups.items():
        denials = [text for text in (*group.files.hide, *group.files.protect) if not _is_negated(text)]
        if denials := denials + _made_read_only(document, group):
            yield f"The group {name} restricts {', '.join(denials)}. That holds for all users."
