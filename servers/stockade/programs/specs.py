"""Builds the sandbox spec of an untrusted program. Such a program obeys no policy, so the kernel must enforce it."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stockade.calls.tool import Denied
from stockade.guards.facts import Found
from stockade.monitor.asking import waiting
from stockade.monitor.sandboxes.specs import files_spec
from stockade.programs.host_settings import with_host_settings
from stockade_policy import scalars
from stockade_policy.decision import deny
from stockade_policy.paths import outermost, within, within_any
from stockade_policy.policy import Policy
from stockade_sandbox import runtime
from stockade_sandbox.bwrap import HOME, SYSTEM_PATH
from stockade_sandbox.links import Links, follow
from stockade_sandbox.network import PROXY_URL, Endpoint, forwards
from stockade_sandbox.spec import SandboxSpec

_PROXIES = {"HTTP_PROXY": PROXY_URL, "HTTPS_PROXY": PROXY_URL, "NO_PROXY": "localhost,127.0.0.1,::1"}
_PROXY_VARIABLES = _PROXIES | {name.lower(): value for name, value in _PROXIES.items()} | {"NODE_USE_ENV_PROXY": "1"}


class Toolchain(NamedTuple):
    """What a program reads besides the grants."""

    paths: tuple[str, ...] = ()
    links: Links = ()


def toolchain_of(policy: Policy, paths: Iterable[str]) -> Toolchain:
    """Resolve the paths, once, when the policy is loaded.

    A path that leaves the grants through a link that the model could have made is dropped. Otherwise the model could
    have any folder mounted.
    """
    ends: dict[str, None] = {}
    links: dict[tuple[str, str], None] = {}
    for route in map(follow, paths):
        redirectable = any(within_any(link, policy.writable) for link, _ in route.links)
        if not redirectable or policy.files.grant_for(route.end):
            ends[route.end] = None
            links |= dict.fromkeys(route.links)
    return Toolchain(tuple(ends), tuple(links))


def require_guardable(policy: Policy, rule: str) -> None:
    """Refuse if a program that writes in place could replace the policy or the audit log.

    A mount on a single file vanishes when the host replaces the file, so these files need a folder of their own.
    """
    for root in policy.files.write_roots:
        if within(policy.state_folder, root):
            waiting.make_folder(policy)  # a mount can only cover a folder that exists
        for source in policy.sources:
            exposed = [path for path in (source, os.path.realpath(source)) if within(path, root)]
            if any(os.path.basename(os.path.dirname(path)) != ".stockade" for path in exposed):
                reason = f"the policy {source} lies inside a write grant, where this program could replace it"
                raise Denied(deny(rule, reason, f"The user can move it to {root}/.stockade/."))
        if _log_folder(policy) == root:
            reason = "the audit log lies at the top of a write grant, where this program could replace it"
            raise Denied(deny(rule, reason, "The user can give audit.path a folder of its own."))


def _log_folder(policy: Policy) -> str:
    return os.path.realpath(os.path.dirname(policy.audit_path))


def spec_for(
    policy: Policy,
    found: Found,
    toolchain: Toolchain,
    *,
    write: bool,
    layered: bool = False,
    network: Sequence[str],
    env: Mapping[str, str],
) -> SandboxSpec:
    if policy.files.grant_for(HOME):
        raise Denied(deny("files", "a program cannot be confined to all of / or /run", "The user can grant less."))
    endpoints = tuple(Endpoint(host, port) for text in network for host, port in scalars.endpoints(text))
    spec = files_spec(policy, write=write)
    if not endpoints:  # only the exec shim needs our interpreter
        ours, _ = runtime.installation()
        read = tuple(path for path in spec.read if path not in ours or policy.files.grant_for(path))
        spec = dataclasses.replace(spec, read=read)
    spec = _with_guards(policy, spec, found, layered)

    variables = {"PATH": SYSTEM_PATH, "HOME": HOME}
    if endpoints and policy.document.sandbox:
        variables |= _PROXY_VARIABLES
    hosts = "127.0.0.1 localhost stockade\n::1 localhost ip6-localhost\n"
    for endpoint, (address, _) in forwards(endpoints).items():
        if endpoint.host != "localhost":
            hosts += f"{address} {endpoint.host}\n"
    # A layer already shows the paths in the grants. A separate mount would use a name that the model can redirect.
    covered = policy.files.roots if layered else ()
    tools = [path for path in toolchain.paths if os.path.exists(path) and not within_any(path, covered)]
    spec = dataclasses.replace(
        spec,
        read=(*spec.read, *tools),
        links=(*spec.links, *toolchain.links),
        home="",
        as_a_whole=True,
        env={**variables, **env},
        data={**runtime.account(HOME), "/etc/hosts": hosts.encode()},
        network=endpoints,
    )
    return with_host_settings(policy, spec)


def with_exec_shim(spec: SandboxSpec) -> SandboxSpec:
    if not spec.needs_exec_shim:
        return spec
    ours = outermost(runtime.exec_shim_paths())  # each mount slows the start
    return dataclasses.replace(spec, read=(*spec.read, *(path for path in ours if path not in spec.read)))


def _with_guards(policy: Policy, spec: SandboxSpec, found: Found, layered: bool) -> SandboxSpec:
    """Cover what is hidden, make what is protected read-only, and fix the folders of guarded links in place."""
    masks = found.hidden | dict.fromkeys(found.closed, True)
    covered = [path for path, is_dir in masks.items() if is_dir]
    protected = set(found.protected)
    if not layered and os.path.isdir(log_folder := _log_folder(policy)):
        protected.add(log_folder)
    read_only = [path for path in protected if within_any(path, spec.write)]
    return dataclasses.replace(
        spec,
        read=tuple(path for path in (*spec.read, *read_only) if not within_any(path, covered)),
        write=tuple(path for path in spec.write if not within_any(path, (*covered, *read_only))),
        masks={path: is_dir for path, is_dir in masks.items() if not within_any(os.path.dirname(path), covered)},
        pinned=tuple(path for path in found.links if within_any(path, spec.write)),
    )


def persistent_home(policy: Policy, key: str) -> str:
    cache = follow(os.path.abspath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")), policy.writable)
    owner = repr((policy.source, policy.user, policy.files.grants, key)).encode()
    home = os.path.join(cache.end, "stockade", "homes", hashlib.sha256(owner).hexdigest()[:24])
    if os.path.realpath(home) != home and cache.stopped:
        raise Denied(deny("cache", f"a link in a write grant redirects {home}", "The user can set XDG_CACHE_HOME."))
    os.makedirs(home, 0o700, exist_ok=True)
    return home
