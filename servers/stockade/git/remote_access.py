"""What one network call's sandbox needs to reach its remote: an endpoint or a folder, and the credentials."""

import base64
import os
import shlex
from dataclasses import dataclass, field

from stockade.calls.tool import Denied, Failure
from stockade.git.remote import Destination
from stockade.git.worker.discovery import Territory, read_layout
from stockade.monitor import host
from stockade_policy.decision import deny
from stockade_policy.paths import join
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
_TAME_RECEIVER = (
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


async def prepare(destination: Destination, territory: Territory, *, push: bool, relayed: bool) -> RemoteAccess:
    if destination.location.scheme == "file":
        return _local(destination, territory, push)
    return _ssh(destination, relayed) if destination.location.scheme == "ssh" else await _http(destination, relayed)


def _local(destination: Destination, territory: Territory, push: bool) -> RemoteAccess:
    path = destination.location.path
    if not os.path.isdir(path):
        raise Failure(f"The remote '{destination.name}' is {path}, which is not a directory.")
    if os.path.lexists(join(path, ".git")) and read_layout(path).common_dir != join(path, ".git"):
        raise Failure(f"The .git of the remote {path} leads elsewhere. Name the git directory itself as the remote.")
    passage = RemoteAccess(path, env={"GIT_ALLOW_PROTOCOL": "file"})
    (passage.write if push else passage.read).append(path)
    if push and territory.holds(path, "write") and not os.path.isdir(join(path, ".git")):
        hooks = os.listdir(folder) if os.path.isdir(folder := join(path, "hooks")) else []
        if any(not name.endswith(".sample") for name in hooks):
            reason = f"the remote {path} has hooks, and lies where the model could have written them"
            raise Denied(
                deny("git.hooks", reason, "The user can move it out of the grant, or add it to files.protect.")
            )
        passage.options = (f"--receive-pack={_TAME_RECEIVER}",)
    return passage


async def _login(destination: Destination) -> tuple[str, str]:
    location, rule = destination.location, destination.rule
    if rule.token_env:
        if not (token := os.environ.get(rule.token_env, "").strip()):
            raise Failure(f"The variable {rule.token_env} (token_env) is not set. Set it where Stockade is started.")
        return rule.username or "x-access-token", token
    if location.password:
        return location.user, location.password
    user = rule.username or location.user
    question = f"url={location.url}\n" + f"username={user}\n" * bool(user)
    code, out, _ = await host.ask([host.program("git"), "credential", "fill"], question + "\n")
    answer = {key: value for key, _, value in (line.partition("=") for line in out.split("\n"))}
    return (user, "") if code else (answer.get("username", ""), answer.get("password", ""))


async def _http(destination: Destination, relayed: bool) -> RemoteAccess:
    location = destination.location
    endpoint = Endpoint(location.host, location.port or PORTS[location.scheme], private=True)
    passage = RemoteAccess(location.url, (endpoint,), list(CERTIFICATES), env={"GIT_ALLOW_PROTOCOL": location.scheme})
    _, out, _ = await host.ask([host.program("git"), "config", "--null", "--get-urlmatch", "http", location.url])
    own = {key: value for key, _, value in (pair.partition("\n") for pair in out.split("\0"))}
    for key, variable in _HTTP_FILES.items():
        if path := os.path.expanduser(os.environ.get(variable) or own.get(key, "")):
            passage.read.append(path)
            passage.settings.append((key, path))
    passage.settings += [(key, own[key]) for key in _HTTP_VALUES if key in own]
    passage.settings += [("http.followRedirects", "false"), ("http.proxy", PROXY_URL * relayed)]
    user, password = await _login(destination)
    basic = base64.b64encode(os.fsencode(f"{user}:{password}")).decode()
    if user or password:
        passage.settings.append(("http.extraHeader", f"Authorization: Basic {basic}"))
        passage.secrets += [basic, password or user]  # with no password, the name is a token
    passage.secrets += own.get("http.extraheader", "").split()[-1:]
    return passage


def _ssh(destination: Destination, relayed: bool) -> RemoteAccess:
    said, key = dict(destination.ssh), destination.rule.ssh_key
    if any(said.get(name, ["none"]) != ["none"] for name in ("proxyjump", "proxycommand")):
        raise Failure("This host is reached through ProxyJump or ProxyCommand, which the sandbox cannot do. Use HTTPS.")
    if key and not os.path.isfile(key):
        raise Failure(f"The key {key} (ssh_key) does not exist.")
    said |= {"identityfile": [key], "identitiesonly": ["yes"]} if key else {}
    endpoint = Endpoint(said["hostname"][0].lower(), int(said["port"][0]), private=True)
    address, port = forwards([endpoint])[endpoint] if relayed else (endpoint.host, endpoint.port)
    known_as = endpoint.host if endpoint.port == 22 else f"[{endpoint.host}]:{endpoint.port}"
    passage = RemoteAccess(
        destination.location.url, (endpoint,), env={"GIT_ALLOW_PROTOCOL": "ssh", "GIT_SSH_VARIANT": "ssh"}
    )
    # The first value of an option wins, so git's own `-p` comes too late to matter.
    options = [f"HostName={address}", f"Port={port}", f"HostKeyAlias={said.get('hostkeyalias', [known_as])[0]}"]
    options += ["StrictHostKeyChecking=yes", "CheckHostIP=no", "UpdateHostKeys=no", "BatchMode=yes"]
    options += [f"{name}={said[name][0]}" for name in _SSH_VALUES if name in said]
    for name in _SSH_FILES:
        paths = [path for path in said.get(name, []) if os.path.isfile(path)]
        passage.read += paths + [f"{path}.pub" for path in paths if name == "identityfile"]
        quoted = [f'"{path}"' for path in paths] or ["/dev/null"] * name.endswith("knownhostsfile")
        options += [f"{name}={' '.join(quoted)}"] if name.endswith("hostsfile") else [f"{name}={q}" for q in quoted]
    agent = said.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    agent = os.environ.get(agent.removeprefix("$"), "") if not agent.startswith("/") else agent
    if os.path.exists(agent):
        passage.read.append(agent)
        passage.env["SSH_AUTH_SOCK"] = agent
    argv = [host.program("ssh"), "-F", "none", *(f"-o{option}" for option in options)]
    passage.env["GIT_SSH_COMMAND"] = shlex.join(argv)
    return passage
