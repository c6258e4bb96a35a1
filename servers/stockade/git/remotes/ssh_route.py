"""Building a network call's ssh command, through any `ProxyJump` hosts. The sandbox can reach only the first host."""

import os
import re
import shlex
from dataclasses import dataclass, field

from stockade.calls.tool import Failure
from stockade.git.person import PersonalConfig
from stockade.monitor import host_programs
from stockade_policy.remotes import Location
from stockade_sandbox.network import Endpoint, forwards

MAX_JUMPS = 5

Host = dict[str, list[str]]  # one host's options, as `ssh -G` prints them

_FILE_OPTIONS = ("identityfile", "certificatefile", "userknownhostsfile", "globalknownhostsfile")
_PLAIN_OPTIONS = ("user", "identitiesonly", "kexalgorithms", "pubkeyacceptedalgorithms", "ciphers", "macs")
_JUMP = re.compile(r"(?:ssh://)?(?:(?P<user>\w[\w.@+-]*)@)?(?P<host>\w[\w.-]*|\[[\w.:]+\])(?::(?P<port>\d{1,5}))?")


@dataclass
class SshRoute:
    endpoint: Endpoint
    command: str = ""
    read: list[str] = field(default_factory=list)
    uses_agent: bool = False


async def find(person: PersonalConfig, target: Host, alias: str, key: str | None) -> SshRoute:
    """Build the route to `target`. `key` is the policy's `ssh_key`, which is not used for jump hosts."""
    if key:
        if not os.path.isfile(key):
            raise Failure(f"The key {key} (ssh_key) does not exist.")
        target = target | {"identityfile": [key], "identitiesonly": ["yes"]}
    first, *later = await _hosts(person, target, alias)
    route = SshRoute(_endpoint(first))
    address = (route.endpoint.host, route.endpoint.port)
    if person.policy.document.sandbox:
        address = forwards([route.endpoint])[route.endpoint]
    ssh = [host_programs.system_program("ssh", person.policy.writable), "-F", "none"]
    # The first value of an option wins, so git's own `-p` comes too late to matter.
    argv = [*ssh, f"-oHostName={address[0]}", f"-oPort={address[1]}", *_options(first, route)]
    for host in later:
        jump = shlex.join([*argv, "-W", str(_endpoint(host)), "jump"])
        argv = [*ssh, f"-oProxyCommand={jump.replace('%', '%%')}", *_options(host, route)]
    route.command = shlex.join(argv)
    return route


def _endpoint(host: Host) -> Endpoint:
    return Endpoint(host["hostname"][0].lower(), int(host["port"][0]), private=True)


async def _hosts(person: PersonalConfig, target: Host, alias: str) -> list[Host]:
    """Return the hosts in the order of connecting. As in ssh, only a list's first host may have its own jump hosts."""
    hosts = [target]
    while jumps := _jumps(hosts[0], alias):
        if len(hosts) + len(jumps) > 1 + MAX_JUMPS:
            raise Failure(f"ProxyJump leads through over {MAX_JUMPS} hosts, or in a circle. The user can shorten it.")
        hosts[:0] = [await person.ssh_options(jump, is_jump=True) for jump in jumps]
        alias = jumps[0].host
    return hosts


def _jumps(host: Host, alias: str) -> list[Location]:
    if host.get("proxycommand", ["none"]) != ["none"]:
        raise Failure(f"{alias} is reached through a ProxyCommand, which is not run. The user can use ProxyJump.")
    proxy_jump = host.get("proxyjump", ["none"])[0]
    if proxy_jump == "none":
        return []
    tokens = {"%h": host["hostname"][0], "%n": alias, "%p": host["port"][0], "%r": host["user"][0]}
    jumps = []
    for text in re.sub("%.", lambda token: tokens.get(token[0], token[0]), proxy_jump).split(","):
        if not (match := _JUMP.fullmatch(text)):
            raise Failure(f"The ProxyJump of {alias} cannot be read. The user can write it as USER@HOST:PORT.")
        port = int(match["port"]) if match["port"] else None
        jumps.append(Location("ssh", "", match["host"].strip("[]"), port, match["user"] or ""))
    return jumps


def _options(host: Host, route: SshRoute) -> list[str]:
    """Return the ssh options that verify one host and log in to it. The files that they need are added to `route`."""
    endpoint = _endpoint(host)
    known_as = endpoint.host if endpoint.port == 22 else f"[{endpoint.host}]:{endpoint.port}"
    options = [f"HostKeyAlias={host.get('hostkeyalias', [known_as])[0]}"]
    options += ["StrictHostKeyChecking=yes", "CheckHostIP=no", "UpdateHostKeys=no", "BatchMode=yes"]
    options += [f"{name}={host[name][0]}" for name in _PLAIN_OPTIONS if name in host]
    for name in _FILE_OPTIONS:
        paths = [path for path in host.get(name, []) if os.path.isfile(path)]
        quoted = [f'"{path}"' for path in paths]
        route.read += paths
        if name == "identityfile":
            route.read += [f"{path}.pub" for path in paths]
        if name.endswith("knownhostsfile"):
            options.append(f"{name}={' '.join(quoted) or '/dev/null'}")
        else:
            options += [f"{name}={path}" for path in quoted]
    agent = host.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    if not agent.startswith("/"):
        agent = os.environ.get(agent.removeprefix("$"), "")
    if os.path.exists(agent):
        route.read.append(agent)
        route.uses_agent = True
        options.append(f'IdentityAgent="{agent.replace("%", "%%")}"')
    return [f"-o{option}" for option in options]
