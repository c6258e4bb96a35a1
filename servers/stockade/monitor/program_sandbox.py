"""The sandbox of a program that is not ours. It makes no checks of its own, so the kernel makes them all."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence

from stockade.calls.tool import Denied
from stockade.guards import hooks
from stockade.guards.scan import MAX_GUARDED, Found, Scanner
from stockade.monitor.service import files_spec, with_paths
from stockade_policy import scalars
from stockade_policy.decision import deny
from stockade_policy.files import Files
from stockade_policy.paths import within
from stockade_policy.policy import Policy
from stockade_sandbox import runtime
from stockade_sandbox.bwrap import CERTIFICATES, HOME, SYSTEM_PATH
from stockade_sandbox.network import PROXY_URL, Endpoint, forwards
from stockade_sandbox.spec import SandboxSpec

_PROXIES = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), PROXY_URL) | {"NO_PROXY": "localhost,127.0.0.1"}
TOP_LEVELS = 2  # of a toolchain's folder, which is too large to scan for each call


def require_guardable(policy: Policy, rule: str) -> None:
    """A mount on a lone file vanishes when the host replaces it, so our own files need a folder."""
    for grant in policy.files.grants:
        for source in policy.sources if grant.write else ():
            exposed = [path for path in (source, os.path.realpath(source)) if within(path, grant.path)]
            if any(os.path.basename(os.path.dirname(path)) != ".stockade" for path in exposed):
                reason = f"the policy {source} lies inside a write grant, where this program could replace it"
                raise Denied(deny(rule, reason, f"The user can move it to {grant.path}/.stockade/."))
        if grant.write and os.path.realpath(os.path.dirname(policy.audit_path)) == grant.path:
            reason = "the audit log lies at the top of a write grant, where this program could replace it"
            raise Denied(deny(rule, reason, "The user can give audit.path a folder of its own."))


def survey(files: Files, extra: Iterable[str], *, write: bool) -> tuple[Scanner, Found]:
    """What must be guarded now, and a scanner that will judge by the same rules afterwards."""
    roots, scanner = [grant.path for grant in files.grants], Scanner(files)
    found = scanner.scan(roots)
    if write:
        usual = hooks.user_setting()
        folders = [f for top in (*roots, *found.repositories) for f in hooks.hook_folders(top, files.home, usual)]
        if folders := folders + [usual] * os.path.isabs(usual):
            found = (scanner := Scanner(hooks.with_hook_folders(files, folders))).scan(roots)
    outside = [path for path in extra if os.path.isdir(path) and not files.grant_for(path)]
    found.hidden |= scanner.scan(outside, TOP_LEVELS).hidden
    return scanner, found


def spec_for(
    policy: Policy, found: Found, *, write: bool, network: Sequence[str], env: Mapping[str, str]
) -> SandboxSpec:
    grants = files_spec(policy, write=write)
    if policy.files.grant_for(HOME):
        raise Denied(deny("files", "a program cannot be confined to all of / or /run", "The user can grant less."))
    masks = found.hidden | dict.fromkeys(found.closed, True)
    log_folder = os.path.realpath(os.path.dirname(policy.audit_path))
    fixed = {*found.protected, *[log_folder] * os.path.isdir(log_folder)}
    fixed = {path for path in fixed if any(within(path, folder) for folder in grants.write)}
    if len(masks) + len(fixed) > MAX_GUARDED:
        reason = f"over {MAX_GUARDED} paths are hidden or protected, such as {max([*masks, *fixed])}"
        raise Denied(deny("files.hide", reason, "The user can name their folder instead, or use files.except."))
    covered = [path for path, is_dir in masks.items() if is_dir]

    def visible(paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(path for path in paths if not any(within(path, folder) for folder in covered))

    endpoints = tuple(Endpoint(host, port) for text in network for host, port in scalars.endpoints(text))
    ours = () if endpoints else runtime.installation()[0]  # only the relay's listeners need our interpreter
    read = [path for path in grants.read if path not in ours or policy.files.grant_for(path)]
    names = [f"{address} {end.host}\n" for end, (address, _) in forwards(endpoints).items() if end.host != "localhost"]
    proxies = _PROXIES | {name.lower(): value for name, value in _PROXIES.items()} | {"NODE_USE_ENV_PROXY": "1"}
    relayed = bool(endpoints) and policy.document.sandbox
    grants = dataclasses.replace(
        grants,
        read=visible((*read, *fixed)),
        write=visible(path for path in grants.write if not any(within(path, folder) for folder in fixed)),
        masks={path: is_dir for path, is_dir in masks.items() if visible([os.path.dirname(path)])},
        home="",
        env={"PATH": SYSTEM_PATH, "HOME": HOME, "LANG": "C.UTF-8", **(proxies if relayed else {}), **env},
        data={**runtime.account(HOME), "/etc/hosts": "".join(["127.0.0.1 localhost stockade\n", *names]).encode()},
        network=endpoints,
    )
    return with_paths(grants, read=("/etc/protocols", "/etc/services", *CERTIFICATES * bool(endpoints)))


def with_toolchain(grants: SandboxSpec, traced: tuple[tuple[str, ...], tuple[tuple[str, str], ...]]) -> SandboxSpec:
    """Paths that were traced when the policy was loaded: a link that is made later must not lead a mount."""
    present = tuple(path for path in traced[0] if os.path.exists(path))
    return dataclasses.replace(grants, read=(*grants.read, *present), links=(*grants.links, *traced[1]))


def lasting_home(policy: Policy, key: str) -> str:
    cache = os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    owner = repr((policy.source, policy.user, policy.files.grants, key)).encode()
    home = os.path.join(cache, "stockade", "homes", hashlib.sha256(owner).hexdigest()[:24])
    os.makedirs(home, 0o700, exist_ok=True)
    return home
