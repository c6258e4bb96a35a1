"""The ssh command of a network call, with each `ProxyJump` host on the way. Only the first is an endpoint."""

import os
import re
import shlex
from dataclasses import dataclass, field

from stockade.calls.tool import Failure
from stockade.git.person import Person
from stockade.monitor import host_programs
from stockade_policy.remotes import Location
from stockade_sandbox.network import Endpoint, forwards

MAX_JUMPS = 5

Host = dict[str, list[str]]  # what `ssh -G` says about one

_FILES = ("identityfile", "certificatefile", "userknownhostsfile", "globalknownhostsfile")
_VALUES = ("user", "identitiesonly", "kexalgorithms", "pubkeyacceptedalgorithms", "ciphers", "macs")
_JUMP = re.compile(r"(?:ssh://)?(?:(?P<user>\w[\w.@+-]*)@)?(?P<host>\w[\w.-]*|\[[\w.:]+\])(?::(?P<port>\d{1,5}))?")


@dataclass
class SshRoute:
    endpoint: Endpoint
    command: str = ""
    read: list[str] = field(default_factory=list)
    uses_agent: bool = False


async def find(person: Person, target: Host, alias: str, key: str | None) -> SshRoute:
    """`key` is the policy's. It is for the remote alone, and a jump host keeps its own."""
    if key:
        if not os.path.isfile(key):
            raise Failure(f"The key {key} (ssh_key) does not exist.")
        target = target | {"identityfile": [key], "identitiesonly": ["yes"]}
    first, *later = await _hosts(person, target, alias)
    route = SshRoute(_endpoint(first))
    place = (route.endpoint.host, route.endpoint.port)
    if person.policy.document.sandbox:
        place = forwards([route.endpoint])[route.endpoint]
    ssh = [host_programs.program("ssh", person.policy.writable), "-F", "none"]
    # The first value of an option wins, so git's own `-p` comes too late to matter.
    argv = [*ssh, f"-oHostName={place[0]}", f"-oPort={place[1]}", *_options(first, route)]
    for said in later:
        jump = shlex.join([*argv, "-W", str(_endpoint(said)), "jump"])
        argv = [*ssh, f"-oProxyCommand={jump.replace('%', '%%')}", *_options(said, route)]
    route.command = shlex.join(argv)
    return route


def _endpoint(said: Host) -> Endpoint:
    return Endpoint(said["hostname"][0].lower(), int(said["port"][0]), private=True)


async def _hosts(person: Person, target: Host, alias: str) -> list[Host]:
    """In the order of connecting. As in ssh, only the first host of a list may have jump hosts of its own."""
    hosts = [target]
    while jumps := _jumps(hosts[0], alias):
        if len(hosts) + len(jumps) > 1 + MAX_JUMPS:
            raise Failure(f"ProxyJump leads through over {MAX_JUMPS} hosts, or in a circle. The user can shorten it.")
        hosts[:0] = [await person.ask_ssh(jump, is_jump=True) for jump in jumps]
        alias = jumps[0].host
    return hosts


def _jumps(said: Host, alias: str) -> list[Location]:
    if said.get("proxycommand", ["none"]) != ["none"]:
        raise Failure(f"{alias} is reached through a ProxyCommand, which is not run. The user can use ProxyJump.")
    listed = said.get("proxyjump", ["none"])[0]
    if listed == "none":
        return []
    tokens = {"%h": said["hostname"][0], "%n": alias, "%p": said["port"][0], "%r": said["user"][0]}
    jumps = []
    for text in re.sub("%.", lambda token: tokens.get(token[0], token[0]), listed).split(","):
        if not (found := _JUMP.fullmatch(text)):
            raise Failure(f"The ProxyJump of {alias} cannot be read. The user can write it as USER@HOST:PORT.")
        port = int(found["port"]) if found["port"] else None
        jumps.append(Location("ssh", "", found["host"].strip("[]"), port, found["user"] or ""))
    return jumps


def _options(said: Host, route: SshRoute) -> list[str]:
    """How to check one host and log in to it. The files that this takes are added to `route`."""
    endpoint = _endpoint(said)
    known_as = endpoint.host if endpoint.port == 22 else f"[{endpoint.host}]:{endpoint.port}"
    options = [f"HostKeyAlias={said.get('hostkeyalias', [known_as])[0]}"]
    options += ["StrictHostKeyChecking=yes", "CheckHostIP=no", "UpdateHostKeys=no", "BatchMode=yes"]
    options += [f"{name}={said[name][0]}" for name in _VALUES if name in said]
    for name in _FILES:
        paths = [path for path in said.get(name, []) if os.path.isfile(path)]
        quoted = [f'"{path}"' for path in paths]
        route.read += paths
        if name == "identityfile":
            route.read += [f"{path}.pub" for path in paths]
        if name.endswith("knownhostsfile"):
            options.append(f"{name}={' '.join(quoted) or '/dev/null'}")
        else:
            options += [f"{name}={path}" for path in quoted]
    agent = said.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    if not agent.startswith("/"):
        agent = os.environ.get(agent.removeprefix("$"), "")
    if os.path.exists(agent):
        route.read.append(agent)
        route.uses_agent = True
        options.append(f'IdentityAgent="{agent.replace("%", "%%")}"')
    return [f"-o{option}" for option in options]
