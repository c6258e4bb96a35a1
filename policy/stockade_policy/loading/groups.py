"""What an HTTP server's groups mean for one user.

Membership can only add rights. A user who can leave a claim out of their token could escape any restriction that
applied only to members. So a group's restrictions apply to everyone.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from itertools import permutations

from msgspec.structs import replace

from stockade_policy.files import Files, Grant
from stockade_policy.loading.group_values import server_for, unset_by
from stockade_policy.loading.reader import Reader
from stockade_policy.model import EVERYONE, Document, FilesSection, Group, User


def groups_of(document: Document, name: str, claimed: Collection[str]) -> dict[str, Group]:
    groups = document.http.groups.items()
    return {key: group for key, group in groups if key in claimed or name in group.users or EVERYONE in group.users}


def folders_of(groups: Iterable[Group]) -> list[str]:
    return [os.path.realpath(path) for group in groups for path in (*group.files.write, *group.files.read)]


def with_groups(document: Document, name: str, own: dict[str, Group], reader: Reader) -> Document:
    """Return the document as it applies to one user. `own` are the groups that the user is in."""
    check_folders(document, own, reader)  # with this user's name in the paths
    user = document.http.users.get(name, User())
    if any(group.tools is not None for group in document.http.groups.values()):
        user = replace(user, tools=(*(user.tools or ()), *(tool for each in own.values() for tool in each.tools or ())))
    servers = {key: server_for(document, key, name, own, reader) for key in document.servers}
    http = replace(document.http, users={name: user})
    return replace(document, files=_files_for_member(document, own), servers=servers, http=http)


def _lets_write(path: str, *sections: FilesSection) -> bool:
    grants = [Grant(os.path.realpath(folder), write=True) for section in sections for folder in section.write]
    grants += [Grant(os.path.realpath(folder), write=False) for section in sections for folder in section.read]
    grant = Files(tuple(grants)).grant_for(os.path.realpath(path))
    return bool(grant and grant.write)


def _made_read_only(document: Document, group: Group) -> list[str]:
    """Return the group's `read` folders that lie inside a folder which the policy lets everyone write."""
    common = document.files
    return [path for path in group.files.read if path not in common.write and _lets_write(path, common)]


def _common_files(document: Document) -> FilesSection:
    read_only = [path for group in document.http.groups.values() for path in _made_read_only(document, group)]
    return replace(document.files, read=(*document.files.read, *read_only))


def _may_share_a_member(one: Group, other: Group) -> bool:
    return any(each.claim or EVERYONE in each.users for each in (one, other)) or bool({*one.users} & {*other.users})


def check_folders(document: Document, groups: dict[str, Group], reader: Reader) -> None:
    """Refuse a `read` folder inside another group's `write` folder, if one user could be in both groups.

    It would be either a restriction that a member could escape by leaving the group, or no restriction at all.
    """
    common = _common_files(document)
    for (name, group), (other_name, other) in permutations(groups.items(), 2):
        if not _may_share_a_member(group, other):
            continue
        for index, path in enumerate(group.files.read):
            if _lets_write(path, common, other.files) and not _lets_write(path, common, other.files, group.files):
                problem = f"the group {other_name} may write {path}, so it is unclear whether a member of both may"
                fix = (
                    f"List it for {other_name} too: under `read` to keep it read-only, or under `write`. "
                    "If only some may write it, give them a group with it under `write`."
                )
                raise reader.error(("http", "groups", name, "files", "read", index), problem, fix)


def _files_for_member(document: Document, own: dict[str, Group]) -> FilesSection:
    files = _common_files(document)
    for key, group in document.http.groups.items():
        given = group.files
        if key in own:
            files = replace(files, write=(*files.write, *given.write), read=(*files.read, *given.read))
        files = replace(
            files,
            hide=(*files.hide, *(text for text in given.hide if key in own or not _is_negated(text))),
            protect=(*files.protect, *(text for text in given.protect if key in own or not _is_negated(text))),
            lift=(*files.lift, *(text for text in given.lift if key in own or _is_negated(text))),
        )
    return files


def _is_negated(text: str) -> bool:
    return text.strip().startswith("!")


def consequences(document: Document) -> Iterator[str]:
    """Yield warnings about how the groups affect users who are not in them."""
    groups = document.http.groups
    common = [group for group in groups.values() if EVERYONE in group.users]
    fix = f'A group with `users: ["{EVERYONE}"]` gives'
    if any(group.tools is not None for group in groups.values()) and all(group.tools is None for group in common):
        yield f"A group lists `tools`, so a user for whom nothing lists any has none. {fix} some to everyone."
    for server in document.servers:
        if missing := unset_by(common, groups.values(), server):
            names = ", ".join(sorted(missing))
            yield f"The server {server} serves only users whose groups set {names}. {fix} a value to everyone."
    for name, group in groups.items():
        denials = [text for text in (*group.files.hide, *group.files.protect) if not _is_negated(text)]
        denials += _made_read_only(document, group)
        if denials:
            yield f"The group {name} restricts {', '.join(denials)}. That holds for all users."
