"""What a third-party server's sandbox gets."""

import dataclasses
import json
import os
from typing import NamedTuple

from stockade.calls.tool import Failure
from stockade.guards.facts import Found
from stockade.monitor import host_programs
from stockade.programs import specs
from stockade.programs.specs import Toolchain
from stockade.programs.toolchain import installation_of
from stockade_policy import scalars
from stockade_policy.policy import Policy
from stockade_sandbox.bwrap import HOME, SYSTEM_PATH
from stockade_sandbox.links import follow, trusted_program
from stockade_sandbox.runtime import python_command
from stockade_sandbox.spec import SandboxSpec

BRIDGE = "stockade.wrapped.worker.remote"
LONE_FILES = "/run/stockade-files"


class Start(NamedTuple):
    argv: list[str]
    path_variable: str  # the server's PATH
    toolchain: Toolchain


def _program(policy: Policy, server: str, path_variable: str) -> str:
    """Find the server's program. One in a write grant runs only if the policy gives its path, and is not looked at."""
    name = policy.document.servers[server].command[0]
    if name.startswith("/") and follow(name, policy.writable).stopped:
        return name
    is_relative_path = "/" in name and not name.startswith("/")
    if not is_relative_path and (program := trusted_program(name, path_variable.split(":"), policy.writable)):
        return program
    raise Failure(f"{name} is not found. The user can give its absolute path in servers.{server}.command")


def start_of(policy: Policy, server: str) -> Start:
    entry = policy.document.servers[server]
    if entry.url:
        return Start(python_command(BRIDGE), SYSTEM_PATH, Toolchain())
    path_variable = entry.env.get("PATH") or ":".join([*host_programs.search_path(policy), SYSTEM_PATH])
    argv = [_program(policy, server, path_variable), *entry.command[1:]]
    return Start(argv, path_variable, specs.toolchain_of(policy, installation_of(argv, path_variable, policy.writable)))


def spec_of(policy: Policy, server: str, start: Start, found: Found, *, layered: bool) -> SandboxSpec:
    """`policy.files` are the server's own grants."""
    entry = policy.document.servers[server]
    env = {"PATH": start.path_variable, **entry.env}
    network = entry.network
    if entry.url:
        env |= {"REMOTE_URL": entry.url, "REMOTE_HEADERS": json.dumps(entry.headers)}
        network = (scalars.endpoint_of(entry.url),)
    spec = specs.spec_for(policy, found, start.toolchain, write=True, layered=layered, network=network, env=env)
    spec = dataclasses.replace(
        spec,
        memory=entry.memory or spec.memory,
        tmp_bytes=512 << 20,
        directory=next(iter(policy.files.roots), HOME),
        home=specs.persistent_home(policy, f"servers.{server}") if entry.cache else "",
        unix_sockets=entry.unix_sockets,
    )
    return _with_lone_files(policy, server, spec)


def _with_lone_files(policy: Policy, server: str, spec: SandboxSpec) -> SandboxSpec:
    """Add the files that are granted singly.

    A writable file outside the granted folders becomes a link into a lasting folder, where SQLite can keep its journal
    beside it.
    """
    read, write, links = list(spec.read), list(spec.write), list(spec.links)
    elsewhere = {}
    for number, (spelt, grant) in enumerate(policy.server_lone_files[server].items()):
        if spelt != grant.path:
            links.append((spelt, grant.path))
        if not grant.write:
            read.append(grant.path)
        elif policy.files.grant_for(grant.path):
            write.append(grant.path)
        else:
            folder = f"{LONE_FILES}/{number}"
            place = f"{folder}/{os.path.basename(grant.path)}"
            elsewhere[folder] = specs.persistent_home(policy, f"servers.{server} {grant.path}")
            elsewhere[place] = grant.path
            links.append((grant.path, place))
    return dataclasses.replace(spec, read=tuple(read), write=tuple(write), links=tuple(links), elsewhere=elsewhere)
