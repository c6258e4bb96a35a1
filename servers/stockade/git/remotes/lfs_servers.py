"""Which servers one fetch or push may exchange LFS objects with, and which of them get a login.

The worker asks the monitor about each URL before it connects. The URLs come from `lfs.url` and from the servers'
responses.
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

Origin = tuple[str, str, int]  # scheme, host and port


def _origin(location: Location) -> Origin:
    return location.scheme, location.host, location.port or PORTS[location.scheme]


def _parse(url: str) -> Location:
    """Parse an HTTP or HTTPS URL. The query is dropped, because it can hold a token."""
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


def default_url(destination: Destination) -> str:
    """Return the URL at which git-lfs looks for a remote's objects by default, or "" for a folder."""
    if destination.local:
        return ""
    return _as_https(destination).url.rstrip("/").removesuffix(".git") + ".git/info/lfs"


class LfsServers:
    def __init__(self, destination: Destination, branch: str | None, own: HttpAccess | None) -> None:
        """`branch` is None unless the call is a push. `own` is git's access to the remote, if that uses HTTP."""
        self._destination = destination
        self._branch = branch
        self._section = destination.person.policy.git
        self._with_login: dict[Origin, HttpAccess] = {_origin(destination.location): own} if own else {}
        self._without_login: dict[Origin, HttpAccess] = {}
        # Every secret that the worker was given, for redacting its reply.
        self.secrets = list(own.secrets) if own else []

    async def answer(self, network: NetworkAccess, request: ReachLfsServer) -> list[tuple[bytes, bytes]]:
        """Open the relay to the requested server if the rules allow it, and return the HTTP settings for it."""
        location = _parse(os.fsdecode(request.url))
        if request.is_configured:
            access = await self._configured(location)
        else:
            access = await self._referred_to(location)
        self.secrets += (secret for secret in access.secrets if secret not in self.secrets)
        network.grant(access.endpoint, access.proxy)
        return [(os.fsencode(key), os.fsencode(value)) for key, value in access.settings]

    async def _configured(self, location: Location) -> HttpAccess:
        """Return access, with a login, to a server that `lfs.url` names.

        The model can write `.lfsconfig`, and could send the login to a server of its choice. So only a rule that names
        this server without a wildcard allows it.
        """
        if self._destination.local:  # that sandbox must have no network, since the remote's own hooks run there
            raise Failure("lfs.url names a server, but the remote is a folder. The user can push and pull these files.")
        exact = tuple(rule for rule in self._section.remotes if "*" not in rule.url)
        if not (rule := self._rule(replace(self._section, remotes=exact), location)):
            raise self._refusal(f"lfs.url names the server {location.url}, which no rule spells out", location.url)
        access = await http_access.prepare(self._destination.person, location, rule)
        self._with_login[_origin(location)] = access
        return access

    async def _referred_to(self, location: Location) -> HttpAccess:
        """Return access to the server of a URL that the worker is about to request.

        Only the remote's own server and a configured one get a login. Any other needs a rule, and gets none.
        """
        destination = self._destination
        origin = _origin(location)
        if origin not in self._with_login and not destination.local and origin == _origin(_as_https(destination)):
            self._with_login[origin] = await http_access.prepare(
                destination.person, _as_https(destination), destination.rule
            )
        if origin in self._with_login:
            return self._with_login[origin]
        whole_host = replace(location, path="/**").url
        if not self._rule(self._section, location):
            host = http_access.endpoint_of(location)
            raise self._refusal(f"the remote keeps its LFS objects at {host}, which no rule allows", whole_host)
        if origin not in self._without_login:  # the referring server supplies any headers that this one needs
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
