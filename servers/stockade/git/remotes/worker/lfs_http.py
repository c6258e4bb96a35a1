"""Requests to LFS servers. Each URL is first put to the monitor, which says whether it may be reached, and how."""

import base64
import http.client
import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from typing import IO
from urllib.parse import SplitResult, unquote, urlsplit

from stockade.calls.requests import ReachLfsServer
from stockade.calls.text import one_line, redact
from stockade.calls.tool import Failure
from stockade.guards import git_config
from stockade.guards.git_config import Settings
from stockade.worker import loop

_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_BLOCK = 1 << 18


def settings_for(url: str, *, configured: bool = False) -> Settings:
    settings = loop.ask_monitor(ReachLfsServer(os.fsencode(url), configured))
    return tuple((os.fsdecode(key), os.fsdecode(value)) for key, value in settings)


@cache
def _tls(settings: Settings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    verify = git_config.get(settings, "http.sslverify")
    if verify and not git_config.is_true(verify):  # an empty value does not turn the check off
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    else:
        bundle = git_config.get(settings, "http.sslcainfo") or next(filter(os.path.exists, _BUNDLES), None)
        context.load_verify_locations(bundle, git_config.get(settings, "http.sslcapath", "/etc/ssl/certs"))
    if certificate := git_config.get(settings, "http.sslcert"):
        context.load_cert_chain(certificate, git_config.find(settings, "http.sslkey"), password="")
    return context


def _connect(url: SplitResult, settings: Settings, headers: dict[str, str]) -> tuple[http.client.HTTPConnection, str]:
    """The connection, and what to ask it for."""
    proxy = urlsplit(git_config.get(settings, "http.proxy"))
    host = url.hostname or ""
    port = url.port or (443 if url.scheme == "https" else 80)
    first = (proxy.hostname, proxy.port) if proxy.hostname else (host, port)
    target = f"{url.path}?{url.query}" if url.query else url.path
    for_proxy = {}
    if proxy.username:  # only with no sandbox, since the relay keeps this to itself
        login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
        for_proxy["Proxy-Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    if url.scheme == "https":
        secure = http.client.HTTPSConnection(*first, context=_tls(settings), blocksize=_BLOCK)
        if proxy.hostname:
            secure.set_tunnel(host, port, for_proxy)
        return secure, target
    if proxy.hostname:
        headers |= for_proxy
        target = f"http://{url.netloc.rpartition('@')[2]}{target}"
    return http.client.HTTPConnection(*first, blocksize=_BLOCK), target


@contextmanager
def request(
    method: str, url: str, headers: Mapping[str, str], body: bytes | IO[bytes] | None = None
) -> Iterator[http.client.HTTPResponse]:
    """A header that the server has given goes before the person's. No redirect is followed."""
    settings = settings_for(url)
    parts = urlsplit(url)
    own = (value.partition(":") for value in git_config.get_all(settings, "http.extraheader"))
    sent = {"User-Agent": "git-lfs (Stockade)"} | {name.title(): value.strip() for name, _, value in own}
    sent |= {name.title(): value for name, value in headers.items() if name.lower() != "transfer-encoding"}
    server = f"The LFS server at {one_line(parts.hostname or '')}"  # the rest of the URL can hold a token
    try:
        connection, target = _connect(parts, settings, sent)
        with closing(connection):
            connection.request(method, target, body, sent)
            response = connection.getresponse()
            if response.status >= 300:
                tokens = [parts.query, *sent.get("Authorization", "").split()[-1:]]
                said = redact(response.read(_BLOCK).decode(errors="replace"), tokens)
                raise Failure(f"{server} answered {response.status}: {one_line(said[:300])}")
            yield response
    except OSError as error:
        raise Failure(f"{server} cannot be used: {one_line(str(error))}") from None
    except (ValueError, http.client.HTTPException):
        raise Failure(f"{server} does not speak HTTP as it should.") from None
