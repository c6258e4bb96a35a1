"""HTTP requests to LFS servers. The monitor decides for each URL whether it may be reached, and with what settings."""

import os
import ssl
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from typing import IO, TYPE_CHECKING
from urllib.parse import urlsplit

from stockade.calls.requests import ReachLfsServer
from stockade.calls.text import one_line, redact
from stockade.calls.tool import Failure
from stockade.guards import git_config
from stockade.guards.git_config import Settings
from stockade.worker import loop

if TYPE_CHECKING:
    import httpx2

_CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # for plain HTTP, which needs none of the person's TLS files
_MAX_ERROR_BYTES = 1 << 18  # bytes of an error's body that are read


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
        bundle = git_config.get(settings, "http.sslcainfo") or next(filter(os.path.exists, _CA_BUNDLES), None)
        context.load_verify_locations(bundle, git_config.get(settings, "http.sslcapath", "/etc/ssl/certs"))
    if certificate := git_config.get(settings, "http.sslcert"):
        context.load_cert_chain(certificate, git_config.find(settings, "http.sslkey"), password="")
    return context


def _headers(settings: Settings, given: Mapping[str, str]) -> dict[str, str]:
    """Return a request's headers. Those that the LFS server has `given` override the person's own."""
    own = (value.partition(":") for value in git_config.get_all(settings, "http.extraheader"))
    headers = {"User-Agent": "git-lfs (Stockade)", "Accept-Encoding": "identity"}
    headers |= {name.title(): value.strip() for name, _, value in own}
    headers |= {name.title(): value.strip() for name, value in given.items() if name.lower() != "transfer-encoding"}
    return headers


def _keep_brackets(message: "httpx2.Request") -> None:
    """Make httpx2 keep the brackets of an IPv6 address. It omits them for a proxy, which cannot parse the result."""
    import httpx2

    class Bracketed(httpx2.URL):
        @property
        def raw_host(self) -> bytes:
            return b"[%b]" % super().raw_host

    message.extensions = {**message.extensions, "sni_hostname": message.url.host}  # what the certificate must name
    message.url = Bracketed(message.url)


def first_bytes(blocks: Iterable[bytes], max_bytes: int) -> bytes:
    data = bytearray()
    for block in blocks:
        data += block
        if len(data) >= max_bytes:
            break
    return bytes(data[:max_bytes])


@contextmanager
def request(
    method: str, url: str, headers: Mapping[str, str], body: bytes | IO[bytes] | None = None
) -> Iterator[Iterator[bytes]]:
    """Send a request, and yield the response's body as a stream, never decompressed. No redirect is followed."""
    # These are slow to load, and most fetches and pushes ask no LFS server.
    import h11
    import httpx2

    settings = settings_for(url)
    parts = urlsplit(url)
    all_headers = _headers(settings, headers)
    proxy = git_config.get(settings, "http.proxy")
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    server = f"The LFS server at {one_line(parts.hostname or '')}"  # the rest of the URL can hold a token
    try:
        message = httpx2.Request(
            method,
            httpx2.URL(scheme=parts.scheme, host=parts.hostname, port=parts.port),  # as the monitor has parsed it
            headers=httpx2.Headers(all_headers, encoding="latin-1"),
            content=body,
            extensions={"target": target.encode("ascii")},  # not normalised, since a signature can cover it
        )
        if proxy and ":" in message.url.host:
            _keep_brackets(message)
        # Unlike a client, a transport follows no redirect, keeps no cookie, looks for no login and has no time limit.
        transport = httpx2.HTTPTransport(
            verify=_tls(settings) if parts.scheme == "https" else _NO_TLS,
            proxy=proxy or None,
            trust_env=False,
        )
        with transport, closing(transport.handle_request(message)) as response:
            if not response.is_success:
                tokens = [parts.query, *all_headers.get("Authorization", "").split()[-1:]]
                error_body = redact(first_bytes(response.iter_raw(), _MAX_ERROR_BYTES).decode(errors="replace"), tokens)
                raise Failure(f"{server} answered {response.status_code}: {one_line(error_body[:300])}")
            yield response.iter_raw()
    except httpx2.ProxyError as error:
        raise Failure(f"{server} cannot be used: Tunnel connection failed: {one_line(str(error))}") from None
    except (OSError, httpx2.NetworkError, httpx2.TimeoutException) as error:
        raise Failure(f"{server} cannot be used: {one_line(str(error))}") from None
    except (ValueError, httpx2.InvalidURL, httpx2.TransportError, h11.ProtocolError):  # their text can quote a login
        raise Failure(f"{server} does not speak HTTP as it should.") from None
