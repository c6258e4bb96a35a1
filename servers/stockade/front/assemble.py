"""Which servers exist, and how a policy becomes a gate."""

from collections.abc import Iterable

from stockade.command.service import Command
from stockade.core.service import Service
from stockade.filesystem.service import Filesystem
from stockade.front.gate import Gate
from stockade.git.service import Git
from stockade.postgres.service import Postgres
from stockade_policy.load import Installation, Policy
from stockade_sandbox import runtime

SERVICES: dict[str, type[Service]] = {service.name: service for service in (Filesystem, Git, Postgres, Command)}


def installation() -> Installation:
    tools = frozenset(name for service in SERVICES.values() for name in service.tools)
    return Installation(runtime.installation()[0], tools)


def turned_on(policy: Policy) -> list[str]:
    return [name for name in SERVICES if getattr(policy.document, name) is not None]


def assemble(policy: Policy, names: Iterable[str], rules: Policy | None = None) -> Gate:
    return Gate(policy, [SERVICES[name](policy, rules or policy) for name in names])
