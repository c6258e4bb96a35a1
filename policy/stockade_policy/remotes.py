"""Which remotes may be reached and which branches pushed. A remote is a host and a path, however it is spelt."""

import json
import os.path
import re
from typing import Literal
from urllib.parse import quote, unquote

from msgspec import Struct

from stockade_policy.decision import Decision, allow, deny, first_match
from stockade_policy.model import Git, Remote
from stockade_policy.paths import within
from stockade_policy.scalars import MAX_PORT, BadValue, escape

PORTS = {"https": 443, "http": 80, "ssh": 22}
KERNEL_FOLDERS = ("/proc", "/sys", "/dev")  # a path in these can lead somewhere else for each process

_HOST = r"(?P<host>[a-z0-9_][\w.-]{0,252}|\[[0-9a-f:.]+\])"
_FLAGS = re.IGNORECASE | re.ASCII
_URL = re.compile(rf"(?P<scheme>[a-z+]+)://(?:(?P<user>[^/]*)@)?{_HOST}(?::(?P<port>\d{{1,5}}))?(?P<path>/.*)", _FLAGS)
_SCP = re.compile(rf"(?:(?P<user>[^/@:]+)@)?{_HOST}:(?P<path>(?!:|//).+)", _FLAGS)
_GLOB_CHARACTERS = frozenset("*?[")
_SPECIAL_CHARACTERS = frozenset("\\?#%;'`$")
_SCHEMES: dict[str, Literal["https", "http", "ssh"]] = {
    "https": "https", "http": "http", "ssh": "ssh", "git+ssh": "ssh", "ssh+git": "ssh",
}  # fmt: skip


class Location(Struct, frozen=True):
    scheme: Literal["https", "http", "ssh", "file"]
    path: str  # decoded
    host: str = ""
    port: int | None = None  # as written
    user: str = ""
    password: str = ""

    @property
    def url(self) -> str:
        """The URL without credentials.

        Git gets this, not the original, so it cannot reach a remote other than the one judged.
        """
        if self.scheme == "file":
            return self.path
        host = f"[{self.host}]" if ":" in self.host else self.host
        user = f"{self.user}@" if self.scheme == "ssh" and self.user else ""
        if self.scheme == "ssh" and not self.port:
            return f"{user}{host}:{self.path}"
        port = f":{self.port}" if self.port else ""
        path = quote(self.path.lstrip("/"), safe="/~+@*")
        return f"{self.scheme}://{user}{host}{port}/{path}"


def parse(url: str) -> Location:
    """Parse a remote's URL or path. Errors do not repeat the URL, which may hold a password."""
    if not url.isprintable():
        raise BadValue("the URL holds a control character", "Remove it.")
    if url.startswith("file://"):
        return Location("file", unquote(url.removeprefix("file://").removeprefix("localhost")))
    if ":" not in url.partition("/")[0]:
        return Location("file", url)
    found = _URL.fullmatch(url) or _SCP.fullmatch(url)
    parts = found.groupdict("") if found else {}
    scheme = _SCHEMES.get(parts.get("scheme", "ssh").lower())
    port = int(parts["port"]) if parts.get("port") else None
    valid_port = port is None or 0 < port <= MAX_PORT
    if not found or not scheme or not valid_port:
        raise BadValue("the URL is not supported", "Use https://HOST/PATH, ssh://HOST/PATH, USER@HOST:PATH or a path.")
    path = unquote(parts["path"]) if "scheme" in parts else parts["path"]
    if not _is_plain_path(path):
        raise BadValue("the URL's path holds `..` or a special character", "Write the plain path of the repository.")
    quoted_user, _, quoted_password = parts["user"].partition(":")
    user = unquote(quoted_user)
    password = unquote(quoted_password)
    if not (user + password).isprintable() or (scheme == "ssh" and not re.fullmatch(r"(\w[\w.@+-]*)?", user)):
        raise BadValue("the URL's user name is not plain", "Use letters, digits, dots and dashes.")
    if scheme == "ssh" and path.startswith("/~"):
        path = path[1:]
    host = parts["host"].strip("[]").rstrip(".").lower()
    return Location(scheme, path, host, port, user, password)


def _is_plain_path(path: str) -> bool:
    """Whether every server reads the path as it is matched here: it has no `..`, escape, shell syntax or option."""
    names = path.split("/")
    if "." in names or ".." in names:
        return False
    if path.startswith(("-", "/-")):
        return False
    return path.isprintable() and _SPECIAL_CHARACTERS.isdisjoint(path)


def _host_and_port(location: Location) -> tuple[str, int | None]:
    """The host, and the port unless it is the scheme's default."""
    if location.port == PORTS.get(location.scheme):
        return location.host, None
    return location.host, location.port


def _repository_path(location: Location) -> str:
    path = re.sub("/+", "/", location.path).strip("/")
    if location.scheme == "file":  # on a disk, `a` and `a.git` are two repositories
        return path.removesuffix("/.git")
    return path.removesuffix(".git").rstrip("/")


def matches(rule: Location, remote: Location) -> bool:
    if remote.scheme == "http" and rule.scheme != "http":  # it would send the credentials in the clear
        return False
    if _host_and_port(rule) != _host_and_port(remote):
        return False
    regex = re.escape(_repository_path(rule)).replace(r"\*\*", ".*").replace(r"\*", "[^/]*")
    return re.fullmatch(regex, _repository_path(remote)) is not None


def can_name(url: str, branch: str | None) -> bool:
    """Whether a rule can name this remote and this branch, and no others. The model may have chosen both."""
    try:
        location = parse(url)
    except BadValue:
        return False
    if location.url != url or "*" in location.path:
        return False
    if location.scheme == "file" and not url.startswith("/"):  # it would start at the policy's folder, or at `~`
        return False
    # Git has no branch with such a character, so there is nothing to escape it for.
    return not branch or (branch.isprintable() and _GLOB_CHARACTERS.isdisjoint(branch))


def _is_ordinary_folder(path: str) -> bool:
    if any(within(path, folder) for folder in KERNEL_FOLDERS):
        return False
    return not within(os.path.expanduser("~"), path.removesuffix("/.git"))


def _hint(remote: Location, branch: str | None) -> str:
    """Return advice that shows the rule which would allow this call.

    The caller has resolved the links in a local remote's path.
    """
    if remote.scheme == "file" and not _is_ordinary_folder(remote.path):
        return "Use a remote in an ordinary folder of its own."
    if not can_name(remote.url, branch) or not matches(parse(remote.url), remote):
        return "Name one remote and one branch plainly, with no wildcard."
    lines = ["The user can allow it with this in the policy:", "git:", "  remotes:"]
    lines.append(f"    - url: {json.dumps(escape(remote.url), ensure_ascii=False)}")
    if branch:
        lines.append(f"      push: [{json.dumps(escape(branch), ensure_ascii=False)}]")
    return "\n".join(lines)


def decide_remote(git: Git, spellings: list[Location], branch: str | None) -> tuple[Decision, Remote | None]:
    """Decide on a fetch, or with `branch` on a push. A remote has two spellings if its host is an SSH alias."""
    url = spellings[-1].url
    if branch:
        protected = [name.lower() for name in git.protected_branches]
        if glob := first_match(protected, branch.lower()):
            reason = f"'{branch}' is a protected branch"
            return deny(f"git.protected_branches[{glob}]", reason, "Push a new branch, for a person to merge."), None

    rules = [rule for rule in git.remotes if any(matches(parse(rule.url), remote) for remote in spellings)]
    allowing = [rule for rule in rules if not branch or first_match(rule.push, branch)]
    if allowing:
        without_force = [rule for rule in allowing if rule.force == "never"]
        strictest = without_force[0] if without_force else allowing[0]
        return allow(f"git.remotes[{parse(strictest.url).url}]"), strictest

    instead = _hint(spellings[-1], branch)
    if not rules:
        return deny("git.remotes", f"no rule allows the remote {url}", instead), None
    allowed = ", ".join(glob for rule in rules for glob in rule.push) or "none"
    reason = f"no rule allows a push of '{branch}' to {url}"
    return deny(f"git.remotes[{parse(rules[0].url).url}].push", reason, f"Allowed branches: {allowed}. {instead}"), None
