"""The host's public settings that a program gets, so that it behaves as it does outside. None holds a secret."""

import glob
import os
import stat
from contextlib import suppress
from dataclasses import replace
from functools import cache

from stockade.monitor.sandboxes.specs import with_paths
from stockade_policy.paths import within_any
from stockade_policy.policy import Policy
from stockade_sandbox.bwrap import CERTIFICATES, SYSTEM
from stockade_sandbox.links import Links, trace
from stockade_sandbox.spec import SandboxSpec

_PUBLIC = (
    # the system
    "/etc/os-release", "/etc/lsb-release", "/etc/debian_version", "/etc/redhat-release", "/etc/shells",
    "/etc/ld.so.conf", "/etc/ld.so.conf.d", "/etc/mime.types", "/etc/terminfo",
    "/etc/protocols", "/etc/services", "/etc/host.conf", "/etc/gai.conf",
    # time, language and fonts
    "/etc/timezone", "/etc/locale.alias", "/etc/locale.conf", "/etc/default/locale", "/etc/papersize",
    "/etc/fonts", "/var/cache/fontconfig",
    # trust
    *CERTIFICATES, "/etc/ssl/openssl.cnf", "/etc/pki/tls/openssl.cnf", "/etc/pki/tls/cert.pem", "/etc/pki/java",
    "/etc/crypto-policies",
    # languages and their tools; Maven's settings.xml, npmrc and pip.conf can hold passwords
    "/etc/java", "/etc/java-*", "/etc/java[0-9]*", "/etc/maven/m2.conf", "/etc/maven/logging", "/etc/m2.conf",
    "/etc/groovy", "/etc/python3*", "/etc/perl", "/etc/R", "/etc/mono", "/etc/dotnet",
    "/etc/php/*/mods-available", "/etc/php/*/cli/conf.d",
    "/etc/xml", "/etc/texmf", "/var/lib/texmf", "/etc/ImageMagick-*", "/var/lib/ghc",
    "/etc/chromium.d",  # Debian's launcher fails without it
)  # fmt: skip
_SECRETS_AMONG_THEM = ("/etc/java*/**/jmxremote.password", "/etc/ssl/certs/*.key", "/etc/pki/tls/certs/*.key")
_LOCALE_VARIABLES = ("TZ", "LANG", "LANGUAGE")
_CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
)  # fmt: skip


@cache
def _public() -> tuple[tuple[str, ...], Links]:
    """Return the real paths that the system's folders do not already show, and the links on the way to all."""
    paths, links = trace(path for pattern in _PUBLIC for path in sorted(glob.glob(pattern)))
    return tuple(path for path in paths if not within_any(path, SYSTEM)), links


@cache
def _secrets() -> list[str]:
    paths = (path for pattern in _SECRETS_AMONG_THEM for path in glob.glob(pattern, recursive=True))
    return [path for path in paths if os.path.realpath(path) == path]


def public_paths() -> tuple[str, ...]:
    return _public()[0]


def _certificate_variables(policy: Policy) -> dict[str, str]:
    """Return the host's variables that name a certificate file, as a company's own authority often needs."""
    named = {name: os.environ.get(name, "") for name in _CERTIFICATE_VARIABLES}
    return {
        name: path
        for name, path in named.items()
        if os.path.isabs(path) and not policy.files.denial_for(os.path.normpath(path), "read", is_dir=False)
    }


def _folders_and_contents(paths: list[str]) -> tuple[list[str], dict[str, bytes]]:
    """Return the folders among the paths, and the content of each file that can be read."""
    folders = []
    contents = {}
    for path in paths:
        with suppress(OSError):
            mode = os.stat(path).st_mode
            if stat.S_ISDIR(mode):
                folders.append(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb", buffering=0) as file:
                    contents[path] = file.readall()
    return folders, contents


def with_host_settings(policy: Policy, spec: SandboxSpec) -> SandboxSpec:
    """Return `spec` with the host's public settings added. Variables that `spec` already sets are kept."""
    paths, links = _public()
    if any(within_any(link, policy.writable) for link, _ in links):  # the model could point such a link at a secret
        paths = links = ()
    folders, copies = _folders_and_contents([path for path in paths if not policy.files.grant_for(path)])
    masks = {path: False for path in _secrets() if os.path.exists(path) and within_any(path, folders)}
    env = {name: os.environ[name] for name in os.environ if name in _LOCALE_VARIABLES or name.startswith("LC_")}
    if spec.network:
        certificates = _certificate_variables(policy)
        env |= certificates
        spec = with_paths(policy, spec, read=set(certificates.values()))
    return replace(
        spec,
        read=(*spec.read, *folders),
        data={**copies, **spec.data},
        links=(*spec.links, *links),
        masks={**masks, **spec.masks},
        env={"LANG": "C.UTF-8", **env, **spec.env},
    )
