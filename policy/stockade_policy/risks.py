"""Grants that are valid but that a reviewer should look at twice."""

from collections.abc import Iterator

from stockade_policy import scalars
from stockade_policy.files import Files
from stockade_policy.model import Git
from stockade_policy.paths import overlaps, within
from stockade_policy.policy import Policy

_SYSTEM_FOLDERS = ("/etc", "/usr", "/var", "/boot", "/run", "/tmp", "/mnt")
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")


def risks(policy: Policy) -> Iterator[str]:
    yield from _wide_grants(policy.files)
    if policy.document.git:
        yield from _wide_pushes(policy.document.git)
    yield from _risky_programs(policy)
    yield from _ways_to_leak(policy)


def _wide_grants(files: Files) -> Iterator[str]:
    for grant in files.grants:
        if within(files.home, grant.path):
            yield f"{grant.path} holds your whole home directory. Only well-known secrets in it are hidden."
        elif grant.path in _SYSTEM_FOLDERS:
            yield f"{grant.path} is a system directory. Grant the part of it that is needed."


def _wide_pushes(git: Git) -> Iterator[str]:
    for rule in git.remotes:
        if "*" in rule.push:
            yield "A remote takes a push to any branch that is not protected. Name a prefix, such as agent/*."
        if rule.push and rule.url.rstrip("*/").endswith((":", ".com", ".org")):
            yield "A remote rule allows a push to anybody's repository on its host. Name the owner."


def _is_writable(files: Files, path: str) -> bool:
    grant = files.grant_for(path)
    return grant is not None and grant.write


def _risky_programs(policy: Policy) -> Iterator[str]:
    document = policy.document
    if document.command:
        for key, program in document.command.programs.items():
            if program.unix_sockets:
                yield f"`{key}` can connect to any Unix socket in its grants (unix_sockets)."
    for name, server in document.servers.items():
        if server.unix_sockets and (server.read or server.write):
            yield f"The server '{name}' can connect to any Unix socket in its grants (unix_sockets)."
        if server.in_place:
            for path in server.write:
                if overlaps(path, policy.files.roots):
                    yield f"The server '{name}' can change your files in {path}, with no undo (in_place)."
        paths = [word for word in server.command[:2] if word.startswith("/")]  # an interpreter and its script
        if any(_is_writable(policy.files, path) for path in paths):
            yield f"The model can change the program of the server '{name}', and so use all that it is granted."


def _ways_to_leak(policy: Policy) -> Iterator[str]:
    """Yield a warning for each network grant, if the policy also lets the model read private data."""
    document = policy.document
    private = []
    if policy.files.grants:
        private.append("your files")
    if document.postgres and document.postgres.databases:
        private.append("a database")
    if not private:
        return

    networks = {}
    if document.git and document.git.hooks.run:
        networks["git.hooks"] = document.git.hooks.network
    if document.command:
        for key, program in document.command.programs.items():
            networks[key] = program.network
    for name, server in document.servers.items():
        networks[f"servers.{name}"] = (scalars.endpoint_of(server.url),) if server.url else server.network
    for key, network in networks.items():
        external = [endpoint for endpoint in network if not _is_local(endpoint)]
        if external:
            yield f"The model can read {' and '.join(private)}, and `{key}` can send data to {', '.join(external)}."


def _is_local(endpoint: str) -> bool:
    return all(host in _LOCAL_HOSTS for host, _ in scalars.endpoints(endpoint))
