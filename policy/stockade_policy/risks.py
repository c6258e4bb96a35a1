"""Grants that are valid but that a reviewer should look at twice."""

from collections.abc import Iterator

from stockade_policy import scalars
from stockade_policy.paths import within
from stockade_policy.policy import Policy

_SYSTEM = ("/etc", "/usr", "/var", "/boot", "/run", "/tmp", "/mnt")
_LOCAL = ("localhost", "127.0.0.1", "::1")


def risks(policy: Policy) -> Iterator[str]:
    document, files = policy.document, policy.files
    for grant in files.grants:
        if within(files.home, grant.path):
            yield f"{grant.path} holds your whole home directory. Only well-known secrets in it are hidden."
        elif grant.path in _SYSTEM:
            yield f"{grant.path} is a system directory. Grant the part of it that is needed."
    for rule in document.git.remotes if document.git else ():
        if "*" in rule.push:
            yield "A remote takes a push to any branch that is not protected. Name a prefix, such as agent/*."
        if rule.push and rule.url.rstrip("*/").endswith((":", ".com", ".org")):
            yield "A remote rule allows a push to anybody's repository on its host. Name the owner."
    programs = document.command.programs if document.command else {}
    for key, program in programs.items():
        if program.unix_sockets:
            yield f"`{key}` can connect to any Unix socket in its grants (unix_sockets)."
    for name, server in document.servers.items():
        if any(
            (holder := files.grant_for(word)) and holder.write for word in server.command[:2] if word.startswith("/")
        ):
            yield f"The model can change the program of the server '{name}', and so use all that it is granted."
    private = ["your files"] * bool(files.grants) + ["a database"] * bool(
        document.postgres and document.postgres.databases
    )
    networks = {key: program.network for key, program in programs.items()}
    for key, network in (networks | {f"servers.{name}": s.network for name, s in document.servers.items()}).items():
        outward = [text for text in network if scalars.endpoints(text)[0][0] not in _LOCAL]
        if private and outward:
            yield f"The model can read {' and '.join(private)}, and `{key}` can send data to {', '.join(outward)}."
