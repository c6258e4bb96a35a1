"""What the person's git would use for one HTTP URL: its TLS settings, its proxy and its login."""

import base64
import os
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from stockade.calls.tool import Failure
from stockade.git.person import PersonalConfig
from stockade.guards import git_config
from stockade_policy.model import Remote
from stockade_policy.remotes import PORTS, Location
from stockade_sandbox import outer_proxy
from stockade_sandbox.network import PROXY_URL, Endpoint, Unreachable

_FILE_SETTINGS = {
    "http.sslcainfo": "GIT_SSL_CAINFO", "http.sslcapath": "GIT_SSL_CAPATH",
    "http.sslcert": "GIT_SSL_CERT", "http.sslkey": "GIT_SSL_KEY",
}  # fmt: skip
_PLAIN_SETTINGS = ("http.sslverify", "http.sslversion", "http.version", "http.postbuffer")
_CA_KEY_SUFFIXES = (".sslcainfo", ".sslcapath")
_GIT_PROXY_PORT = 1080  # the default for a proxy in git's configuration
_ENVIRONMENT_PROXY_PORT = 80


@dataclass
class HttpAccess:
    endpoint: Endpoint
    proxy: str = ""  # the outer proxy's URL with its password, for the relay; empty if there is no proxy
    settings: list[tuple[str, str]] = field(default_factory=list)
    read: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)


def endpoint_of(location: Location) -> Endpoint:
    return Endpoint(location.host, location.port or PORTS[location.scheme], private=True)


def ca_paths(person: PersonalConfig) -> list[str]:
    """Return the paths of the CA certificates that the person trusts for any URL.

    All of them are mounted, because the LFS server is not known until the call runs.
    """
    named = [value for key, value in person.settings if key.startswith("http.") and key.endswith(_CA_KEY_SUFFIXES)]
    named += [os.environ.get(_FILE_SETTINGS[f"http{suffix}"], "") for suffix in _CA_KEY_SUFFIXES]
    return [os.path.expanduser(path) for path in named if path]


async def prepare(person: PersonalConfig, location: Location, rule: Remote | None, remote: str = "") -> HttpAccess:
    """Collect the TLS settings, proxy and login for a URL. If `rule` is None, no login is included."""
    access = HttpAccess(endpoint_of(location))
    url_settings = await person.http_settings(location.url)
    for key, variable in _FILE_SETTINGS.items():
        if path := os.path.expanduser(os.environ.get(variable) or git_config.get(url_settings, key)):
            access.read.append(path)
            access.settings.append((key, path))
    access.settings += [(key, value) for key, value in url_settings if key in _PLAIN_SETTINGS]
    configured_proxy = git_config.find(person.settings, f"remote.{remote}.proxy")
    if configured_proxy is None:
        configured_proxy = git_config.find(url_settings, "http.proxy")
    await _add_proxy(access, person, location.scheme, configured_proxy)
    if rule:
        if header := git_config.get(url_settings, "http.extraheader"):
            access.settings.append(("http.extraheader", header))
            access.secrets += header.split()[-1:]
        user, password = await _login(person, location, rule)
        if user or password:
            access.settings.append(("http.extraheader", f"Authorization: Basic {_basic_auth(user, password)}"))
            access.secrets += [_basic_auth(user, password), password or user]  # with no password, the name is a token
    return access


def _basic_auth(user: str, password: str) -> str:
    return base64.b64encode(os.fsencode(f"{user}:{password}")).decode()


async def _add_proxy(access: HttpAccess, person: PersonalConfig, scheme: str, configured: str | None) -> None:
    """Add the proxy to `access`. Git's setting overrides Stockade's environment, and an empty one means no proxy."""
    if configured is None:
        url = outer_proxy.from_environment(scheme, access.endpoint)
        source = f"Stockade's {scheme.upper()}_PROXY"
    else:
        url = "" if outer_proxy.is_exempt(access.endpoint) else configured
        source = "The user's http.proxy"
    if url:
        url = url if "://" in url else f"http://{url}"
        try:
            proxy = outer_proxy.parse(url, source, _ENVIRONMENT_PROXY_PORT if configured is None else _GIT_PROXY_PORT)
        except Unreachable as error:
            raise Failure(f"{error}. No other kind of proxy works.") from None
        parts = urlsplit(url)
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        address = Endpoint(proxy.host, proxy.port)
        if user and parts.password is None:
            _, password = await person.credential(f"http://{address}", user)
        login = f"{quote(user, safe='')}:{quote(password, safe='')}@" if user else ""
        access.proxy = f"http://{login}{address}"
        if user:
            access.secrets += [_basic_auth(user, password), password, quote(password, safe="")]
    access.settings.append(("http.proxy", PROXY_URL if person.policy.document.sandbox else access.proxy))


async def _login(person: PersonalConfig, location: Location, rule: Remote) -> tuple[str, str]:
    if rule.token_env:
        if not (token := os.environ.get(rule.token_env, "").strip()):
            raise Failure(f"The variable {rule.token_env} (token_env) is not set. Set it where Stockade is started.")
        return rule.username or "x-access-token", token
    if location.password:
        return location.user, location.password
    return await person.credential(location.url, rule.username or location.user)
