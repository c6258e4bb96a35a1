"""Third-party servers: the rules for their entries, and their grants."""

import os
import re

from msgspec.structs import replace

from stockade_policy import scalars
from stockade_policy.files import Files, Grant
from stockade_policy.loading.checks import SAFE_URL
from stockade_policy.loading.grants import build_files, real_path
from stockade_policy.loading.programs import check_reach
from stockade_policy.loading.reader import Reader, Where
from stockade_policy.model import FilesSection, Server
from stockade_policy.scalars import BadValue

_LOCAL_SERVER_KEYS = ("command", "read", "write", "in_place", "network", "env", "cache", "unix_sockets")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]([ -~]*[!-~])?)?")


def build_server(
    name: str, server: Server, section: FilesSection, files: Files, reader: Reader, warnings: list[str]
) -> tuple[Files, dict[str, Grant]]:
    """Return the server's rules for folders, and its grants on single files.

    `section` and `files` are the policy's own, whose denials hold for the server too.
    """
    where = ("servers", name)
    _check_remote(server, where, reader)
    if server.in_place and not server.write:
        raise reader.error((*where, "in_place"), "the server has nothing to write", "List its folder under `write`.")
    check_reach(server.env, {"read": server.read, "write": server.write}, where, files, reader)
    single_files = _single_file_grants(server, where, files, reader)
    read, write = (tuple(path for path in paths if path not in single_files) for paths in (server.read, server.write))
    folders = build_files(replace(section, read=read, write=write), (), reader, warnings, where)
    return replace(folders, denials=(*files.denials, *folders.denials)), single_files


def _single_file_grants(server: Server, where: Where, files: Files, reader: Reader) -> dict[str, Grant]:
    single_files: dict[str, Grant] = {}
    for key, paths in (("write", server.write), ("read", server.read)):
        for index, spelt in enumerate(paths):
            if os.path.isfile(spelt):
                real = real_path(spelt, reader.writable)
                if found := files.denial_for(real, "write" if key == "write" else "read", is_dir=False):
                    denial, rule = found
                    problem = f"{spelt} is {denial.kind} (rule: {rule})"
                    raise reader.error((*where, key, index), problem, "If you mean it, lift that with files.except.")
                single_files.setdefault(spelt, Grant(real, key == "write"))
    return single_files


def _check_remote(server: Server, where: Where, reader: Reader) -> None:
    if server.url is None:
        if server.headers:
            raise reader.error((*where, "headers"), "only a server with a `url` has headers", "Use `env`.")
        return
    for key in _LOCAL_SERVER_KEYS:
        if getattr(server, key):
            raise reader.error((*where, key), f"a server with a `url` has no `{key}`", "Remove one of the two.")
    try:
        scalars.endpoint_of(server.url)
    except BadValue as bad:
        raise reader.error((*where, "url"), bad.problem, bad.fix) from None
    if server.headers and not SAFE_URL.match(server.url):
        raise reader.error((*where, "url"), "its headers would travel in the clear", "Write an https:// URL.")
    for name, value in server.headers.items():
        if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
            fix = "Write it in ASCII, on one line, with no space at either end."
            raise reader.error((*where, "headers", name), "this is not an HTTP header", fix)
