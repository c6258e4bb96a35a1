"""What one network call's sandbox needs to reach its remote: an endpoint or a folder, and the credentials."""

from dataclasses import dataclass, field

from stockade.calls.tool import Denied, Failure
from stockade.git.remotes import http_access, ssh_route
from stockade.git.remotes.http_access import HttpAccess
from stockade.git.remotes.local_remote import LocalRemote
from stockade.git.remotes.resolving import Destination
from stockade.git.territory import Territory
from stockade_policy.decision import deny
from stockade_sandbox.bwrap import CERTIFICATES
from stockade_sandbox.network import Endpoint

# Receives a push to a local remote that the model can write. These settings keep that remote's own configuration from
# running a program.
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
    http: HttpAccess | None = None
    uses_agent: bool = False


async def prepare(destination: Destination, territory: Territory, *, push: bool) -> RemoteAccess:
    if destination.local:
        return _local(destination.name, destination.local, territory, push=push)
    if destination.location.scheme == "ssh":
        return await _ssh(destination)
    return await _http(destination)


def _local(name: str, local: LocalRemote, territory: Territory, *, push: bool) -> RemoteAccess:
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
    if local.is_bare and territory.allows(path, "write"):
        if local.has_hooks:
            reason = f"the remote {path} has hooks, and lies where the model could have written them"
            instead = "The user can move it out of the grant, or add it to files.protect."
            raise Denied(deny("git.hooks", reason, instead))
        access.options = (f"--receive-pack={_RECEIVER_WITHOUT_PROGRAMS}",)
    return access


async def _http(destination: Destination) -> RemoteAccess:
    location = destination.location
    http = await http_access.prepare(destination.person, location, destination.rule, destination.name)
    return RemoteAccess(
        location.url,
        (http.endpoint,),
        [*CERTIFICATES, *http.read, *http_access.ca_paths(destination.person)],
        env={"GIT_ALLOW_PROTOCOL": location.scheme},
        settings=[("http.followRedirects", "false"), *http.settings],
        http=http,
    )


async def _ssh(destination: Destination) -> RemoteAccess:
    location = destination.location
    route = await ssh_route.find(destination.person, destination.ssh, location.host, destination.rule.ssh_key)
    return RemoteAccess(
        location.url,
        (route.endpoint,),
        [*route.read, *CERTIFICATES, *http_access.ca_paths(destination.person)],
        env={"GIT_ALLOW_PROTOCOL": "ssh", "GIT_SSH_VARIANT": "ssh", "GIT_SSH_COMMAND": route.command},
        uses_agent=route.uses_agent,
    )
