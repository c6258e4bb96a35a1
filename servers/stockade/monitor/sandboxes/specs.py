"""From a policy to what a sandbox gets. Only the places that are to be mounted are looked at."""

import os
from collections.abc import Iterable
from dataclasses import replace

from stockade.guards.finder import barrier
from stockade_policy.paths import within_any
from stockade_policy.policy import Policy
from stockade_sandbox import runtime
from stockade_sandbox.bwrap import SYSTEM_PATH
from stockade_sandbox.links import follow, trace
from stockade_sandbox.spec import SandboxSpec


def bare_spec(policy: Policy) -> SandboxSpec:
    """Return a sandbox that has only the system, the interpreter and our code."""
    ours, links = runtime.installation()
    limits = policy.document.limits
    env = {"PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8"}
    return SandboxSpec(limits.memory, limits.processes, ours, links=links, env=env, untrusted=policy.writable)


def grants_spec(policy: Policy, *, write: bool) -> SandboxSpec:
    """Return the bare sandbox, with the policy's directories added."""
    bare = bare_spec(policy)
    readable = []
    writable = []
    for grant in policy.files.grants:
        if not os.path.isdir(grant.path):
            continue
        if write and grant.write and not within_any(grant.path, bare.read):
            writable.append(grant.path)
        else:
            readable.append(grant.path)
    _, links = trace((spelt for spelt, _ in policy.files.aliases), policy.writable)
    return replace(bare, read=(*bare.read, *readable), write=tuple(writable), links=(*bare.links, *links))


def files_spec(policy: Policy, *, write: bool) -> SandboxSpec:
    """Return `grants_spec`, with the `.stockade` folders read-only, so that the model cannot change a policy.

    The whole folder is mounted, because a mount on one file is lost when an editor replaces that file.
    """
    spec = grants_spec(policy, write=write)
    folders = [os.path.join(path, ".stockade") for path in spec.write]
    for folder in map(os.path.dirname, policy.sources):
        if os.path.basename(folder) == ".stockade":
            folders.append(os.path.realpath(folder))
    present = [path for path in folders if os.path.isdir(path) and not os.path.islink(path)]
    return replace(spec, read=(*spec.read, *filter(policy.files.grant_for, present)))


def with_paths(policy: Policy, spec: SandboxSpec, read: Iterable[str] = (), write: Iterable[str] = ()) -> SandboxSpec:
    """Add those of the paths that exist, and the links that lead to them.

    No link that the model can change is followed.
    """
    links = list(spec.links)

    def resolved(paths: Iterable[str]) -> list[str]:
        routes = [follow(path, barrier(policy, path)) for path in map(os.path.abspath, paths)]
        present = [route for route in routes if os.path.lexists(route.end)]
        links.extend(link for route in present for link in route.links)
        return [route.end for route in present]

    readable = (*spec.read, *resolved(read))
    writable = (*spec.write, *resolved(write))
    return replace(spec, read=readable, write=writable, links=tuple(links))
