"""What one network call's sandbox needs to reach its remote: an endpoint or a folder, and the credentials."""

import base64
import os
import shlex
from dataclasses import dataclass, field

from stockade.calls.tool import Denied, Failure
from stockade.git.local_remote import LocalRemote
from stockade.git.remote import Destination
from stockade.git.territory import Territory
from stockade.monitor import host
from stockade_policy.decision import deny
from stockade_policy.remotes import PORTS
from stockade_sandbox.bwrap import CERTIFICATES
from stockade_sandbox.network import PROXY_URL, Endpoint, forwards

_HTTP_FILES = {
    "http.sslcainfo": "GIT_SSL_CAINFO", "http.sslcapath": "GIT_SSL_CAPATH",
    "http.sslcert": "GIT_SSL_CERT", "http.sslkey": "GIT_SSL_KEY",
}  # fmt: skip
_HTTP_VALUES = ("http.sslverify", "http.sslversion", "http.version", "http.postbuffer", "http.extraheader")
_SSH_FILES = ("identityfile", "certificatefile", "userknownhostsfile", "globalknownhostsfile")
_SSH_VALUES = (
    "user", "identitiesonly", "kexalgorithms", "pubkeyacceptedalgorithms", "ciphers", "macs",
)  # fmt: skip
# For a local remote that the model can write: whatever its configuration says, it runs no program.
_RECEIVER_WITHOUT_PROGRAMS = (
    "git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c core.alternateRefsCommand=true "
    "-c receive.denyCurrentBranch=refuse -c receive.autogc=false receive-pack"
)


@dataclass
class RemoteAccess:
    url: str
    endpoints: tuple[Endpoint, ...] = ()
    read: list[str] = field(default_factory=list)
    write: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    settings: list[tuple[str, str]] = field(default_factory=list)
    options: tuple[str, ...] = ()
    secrets: list[str] = field(default_factory=list)


async def prepare(destination: Destination, territory: Territory, *, push: bool) -> RemoteAccess:
    if destination.local:
        return _local(destination.name, destination.local, territory, push)
    return _ssh(destination) if destination.location.scheme == "ssh" else await _http(destination)


def _local(name: str, local: LocalRemote, territory: Territory, push: bool) -> RemoteAccess:
    path = local.path
    if not local.is_directory:
        raise Failure(f"The remote '{name}' is {path}, which is not a directory.")
    if local.leads_elsewhere:
        raise Failure(f"The .git of the remote {path} leads elsewhere. Name the git directory itself as the remote.")
    access = RemoteAccess(path, env={"GIT_ALLOW_PROTOCOL": "file"})
    if not push:
        access.read.append(path)
        return access
    access.write.append(path)
    if local.is_bare and territory.holds(path, "write"):
        if local.has_hooks:
            reason = f"the remote {path} has hooks, and lies where the model could have written them"
            instead = "The user can move it out of the grant, or add it to files.protect."
            raise Denied(deny("git.hooks", reason, instead))
        access.options = (f"--receive-pack={_RECEIVER_WITHOUT_PROGRAMS}",)
    return access


async def _login(destination: Destination) -> tuple[str, str]:
    location = destination.location
    rule = destination.rule
    if rule.token_env:
        if not (token := os.environ.get(rule.token_env, "").strip()):
            raise Failure(f"The variable {rule.token_env} (token_env) is not set. Set it where Stockade is started.")
        return rule.username or "x-access-token", token
    if location.password:
        return location.user, location.password
    user = rule.username or location.user
    question = f"url={location.url}\n"
    if user:
        question += f"username={user}\n"
    code, out = await destination.person.ask_git("credential", "fill", stdin=question + "\n")
    if code:
        return user, ""
    answer = {key: value for key, _, value in (line.partition("=") for line in out.split("\n"))}
    return answer.get("username", ""), answer.get("password", "")


async def _http(destination: Destination) -> RemoteAccess:
    location = destination.location
    endpoint = Endpoint(location.host, location.port or PORTS[location.scheme], private=True)
    access = RemoteAccess(location.url, (endpoint,), list(CERTIFICATES), env={"GIT_ALLOW_PROTOCOL": location.scheme})
    own = await destination.person.http_settings(location.url)
    for key, variable in _HTTP_FILES.items():
        if path := os.path.expanduser(os.environ.get(variable) or own.get(key, "")):
            access.read.append(path)
            access.settings.append((key, path))
    access.settings += [(key, own[key]) for key in _HTTP_VALUES if key in own]
    proxy = PROXY_URL if destination.person.policy.document.sandbox else ""
    access.settings += [("http.followRedirects", "false"), ("http.proxy", proxy)]
    user, password = await _login(destination)
    if user or password:
        basic = base64.b64encode(os.fsencode(f"{user}:{password}")).decode()
        access.settings.append(("http.extraHeader", f"Authorization: Basic {basic}"))
        access.secrets += [basic, password or user]  # with no password, the name is a token
    access.secrets += own.get("http.extraheader", "").split()[-1:]
    return access


def _ssh(destination: Destination) -> RemoteAccess:
    policy = destination.person.policy
    said = dict(destination.ssh)
    if any(said.get(name, ["none"]) != ["none"] for name in ("proxyjump", "proxycommand")):
        raise Failure("This host is reached through ProxyJump or ProxyCommand, which the sandbox cannot do. Use HTTPS.")
    if key := destination.rule.ssh_key:
        if not os.path.isfile(key):
            raise Failure(f"The key {key} (ssh_key) does not exist.")
        said |= {"identityfile": [key], "identitiesonly": ["yes"]}
    endpoint = Endpoint(said["hostname"][0].lower(), int(said["port"][0]), private=True)
    address, port = forwards([endpoint])[endpoint] if policy.document.sandbox else (endpoint.host, endpoint.port)
    known_as = endpoint.host if endpoint.port == 22 else f"[{endpoint.host}]:{endpoint.port}"
    env = {"GIT_ALLOW_PROTOCOL": "ssh", "GIT_SSH_VARIANT": "ssh"}
    access = RemoteAccess(destination.location.url, (endpoint,), env=env)
    # The first value of an option wins, so git's own `-p` comes too late to matter.
    options = [f"HostName={address}", f"Port={port}", f"HostKeyAlias={said.get('hostkeyalias', [known_as])[0]}"]
    options += ["StrictHostKeyChecking=yes", "CheckHostIP=no", "UpdateHostKeys=no", "BatchMode=yes"]
    options += [f"{name}={said[name][0]}" for name in _SSH_VALUES if name in said]
    for name in _SSH_FILES:
        paths = [path for path in said.get(name, []) if os.path.isfile(path)]
        quoted = [f'"{path}"' for path in paths]
        access.read += paths
        if name == "identityfile":
            access.read += [f"{path}.pub" for path in paths]
        if name.endswith("knownhostsfile"):
            options.append(f"{name}={' '.join(quoted) or '/dev/null'}")
        else:
            options += [f"{name}={path}" for path in quoted]
    agent = said.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    if not agent.startswith("/"):
        agent = os.environ.get(agent.removeprefix("$"), "")
    if os.path.exists(agent):
        access.read.append(agent)
        access.env["SSH_AUTH_SOCK"] = agent
    argv = [host.program("ssh", policy.writable), "-F", "none", *(f"-o{option}" for option in options)]
    access.env["GIT_SSH_COMMAND"] = shlex.join(argv)
    return access
