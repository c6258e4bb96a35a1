"""Which servers one fetch or push may exchange LFS objects with, and which of them get a login.

The worker asks about each URL before it connects. It learns them from `lfs.url` and from the servers' own answers.
"""

import json
import os
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from stockade.calls.requests import ReachLfsServer
from stockade.calls.text import one_line
from stockade.calls.tool import Denied, Failure
from stockade.git.remotes import http_access
from stockade.git.remotes.http_access import HttpAccess
from stockade.git.remotes.resolving import Destination
from stockade_policy import remotes
from stockade_policy.decision import deny
from stockade_policy.model import Git, Remote
from stockade_policy.remotes import PORTS, Location
from stockade_policy.scalars import BadValue, escape
from stockade_sandbox.network_access import NetworkAccess

Origin = tuple[str, str, int]


def _origin(location: Location) -> Origin:
    return location.scheme, location.host, location.port or PORTS[location.scheme]


def _parse(url: str) -> Location:
    """Without its query, which can hold a token."""
    try:
        parts = urlsplit(url)
        location = remotes.parse(f"{parts.scheme}://{parts.netloc}/")
    except (ValueError, BadValue):
        location = None
    if not location or location.scheme not in ("http", "https") or ".." in unquote(parts.path).split("/"):
        raise Failure("An LFS server is named by something other than a plain HTTPS URL. The user can check lfs.url.")
    return replace(location, path=unquote(parts.path))


def _as_https(destination: Destination) -> Location:
    location = destination.location
    if location.scheme == "ssh":
        return Location("https", location.path, destination.ssh["hostname"][0].lower())
    return location


def own_url(destination: Destination) -> str:
    """Where git-lfs looks for a remote's objects, unless it is told otherwise."""
    if destination.local:
        return ""
    return _as_https(destination).url.rstrip("/").removesuffix(".git") + ".git/info/lfs"


class LfsServers:
    def __init__(self, destination: Destination, branch: str | None, own: HttpAccess | None) -> None:
        """`branch` is that of a push. `own` is what git itself uses, if the remote is an HTTP one."""
        self._destination = destination
        self._branch = branch
        self._section = destination.person.policy.git
        self._known: dict[Origin, HttpAccess] = {_origin(destination.location): own} if own else {}
        self._without_login: dict[Origin, HttpAccess] = {}
        self.secrets = list(own.secrets) if own else []  # all that the worker has been given

    async def answer(self, network: NetworkAccess, request: ReachLfsServer) -> list[tuple[bytes, bytes]]:
        location = _parse(os.fsdecode(request.url))
        access = await (self._configured(location) if request.is_configured else self._referred_to(location))
        self.secrets += (secret for secret in access.secrets if secret not in self.secrets)
        network.grant(access.endpoint, access.proxy)
        return [(os.fsencode(key), os.fsencode(value)) for key, value in access.settings]

    async def _configured(self, location: Location) -> HttpAccess:
        """The model can write `.lfsconfig`, so only a rule that spells out this very server will do."""
        if self._destination.local:  # its sandbox has no network, since the remote's own hooks run there
            raise Failure("lfs.url names a server, but the remote is a folder. The user can push and pull these files.")
        exact = tuple(rule for rule in self._section.remotes if "*" not in rule.url)
        if not (rule := self._rule(replace(self._section, remotes=exact), location)):
            raise self._refusal(f"lfs.url names the server {location.url}, which no rule spells out", location.url)
        access = await http_access.prepare(self._destination.person, location, rule)
        self._known[_origin(location)] = access
        return access

    async def _referred_to(self, location: Location) -> HttpAccess:
        destination = self._destination
        origin = _origin(location)
        if origin not in self._known and not destination.local and origin == _origin(_as_https(destination)):
            self._known[origin] = await http_access.prepare(
                destination.person, _as_https(destination), destination.rule
            )
        if origin in self._known:
            return self._known[origin]
        whole_host = replace(location, path="/**").url
        if not self._rule(self._section, location):
            host = http_access.endpoint_of(location)
            raise self._refusal(f"the remote keeps its LFS objects at {host}, which no rule allows", whole_host)
        if origin not in self._without_login:  # the server that refers there gives the headers that it takes
            self._without_login[origin] = await http_access.prepare(destination.person, location, None)
        return self._without_login[origin]

    def _rule(self, section: Git, location: Location) -> Remote | None:
        decision, rule = remotes.decide_remote(section, [location], self._branch)
        return None if decision.denied else rule

    def _refusal(self, reason: str, url: str) -> Denied:
        lines = ["The user can allow it with this in the policy:", "git:", "  remotes:"]
        lines.append(f"    - url: {json.dumps(escape(url))}")
        if self._branch:
            lines.append(f"      push: [{json.dumps(escape(self._branch), ensure_ascii=False)}]")
        return Denied(deny("git.remotes", one_line(reason), "\n".join(lines)))
