"""The registries that an ecosystem fetches from here, without their credentials."""

import ipaddress
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from stockade.setup.init.knowledge import Ecosystem, Registry, ecosystems
from stockade.setup.init.project import Project, Setting, expand_all
from stockade.setup.init.secrets import is_hidden_by_content

_URL = re.compile(r"https?://[^\s,|]+")
_HOST = re.compile(r"[a-z0-9][a-z0-9._-]*")
_KEY = re.compile(r"[\w@:.-]*", re.ASCII)
_TOKEN = re.compile(r"/(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]*[A-Za-z0-9]{16}")  # some hosts put one in the path


@dataclass
class Registries:
    hosts: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)  # for what the tool cannot read itself in the sandbox
    from_project: list[str] = field(default_factory=list)


def _addresses(text: str) -> Iterator[tuple[str, str]]:
    """For each URL in the text, its endpoint and the URL with no login or query."""
    for url in _URL.findall(text):
        try:
            parts = urlsplit(url)
            host, port = parts.hostname or "", parts.port
        except ValueError:
            continue
        if _HOST.fullmatch(host) and "@" not in parts.path + parts.query + parts.fragment and url.isprintable():
            endpoint = f"{host}:{port}" if port else host
            yield endpoint, f"{parts.scheme}://{endpoint}{parts.path}"


def _chosen(project: Project, registry: Registry, places: Mapping[str, str]) -> list[Setting]:
    settings = [setting for setting in project.lookup(registry.sources, places) if any(_addresses(setting.text))]
    return settings if registry.every else settings[:1]


def private_addresses(endpoint: str) -> list[str]:
    """Where a company's registry really is. The relay refuses a name that leads there, unless that is listed too."""
    host, colon, port = endpoint.partition(":")
    if host == "localhost":
        return []
    try:
        answers = socket.getaddrinfo(host, None, socket.AF_INET, socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    addresses = sorted({ipaddress.IPv4Address(answer[4][0]) for answer in answers})
    local = [each for each in addresses if each.is_loopback or each.is_link_local or each.is_unspecified]
    return [f"{each}{colon}{port}" for each in addresses if not each.is_global and each not in local]


def registries(project: Project, ecosystem: Ecosystem, places: Mapping[str, str]) -> Registries:
    found = Registries()
    for registry in ecosystem.registries:
        settings = _chosen(project, registry, places)
        if not settings:
            found.hosts += registry.default
        for setting in settings:
            endpoints, urls = zip(*_addresses(setting.text), strict=True)
            found.hosts += endpoints
            if setting.file:
                found.from_project += endpoints
            if setting.file and not is_hidden_by_content(project, setting.file):
                continue
            if any(_TOKEN.search(urlsplit(url).path) for url in urls):
                project.note(f"The address of the registry at {endpoints[0]} may hold a token, so it is left out.")
            elif _KEY.fullmatch(setting.key):
                for name in expand_all(registry.variables, {"key": setting.key}):
                    found.env.setdefault(name, registry.separator.join(urls))
    downloads = [other for host in found.hosts for other in ecosystems().downloads.get(host, ())]
    found.hosts = list(dict.fromkeys(found.hosts + downloads))
    return found
