"""Which servers exist, and how a policy becomes a gate."""

from collections.abc import Iterable

from msgspec.structs import replace

from stockade.catalogue.service import Catalogue
from stockade.command.service import Command
from stockade.core.service import Service
from stockade.filesystem.service import Filesystem
from stockade.front.gate import Gate
from stockade.git.service import Git
from stockade.postgres.service import Postgres
from stockade.wrapped.service import Wrapped
from stockade_policy.load import Installation, Policy
from stockade_sandbox import runtime

SERVICES: dict[str, type[Service]] = {
    service.name: service for service in (Filesystem, Git, Postgres, Command, Wrapped)
}


def installation() -> Installation:
    tools = frozenset(name for service in SERVICES.values() for name in service.tools).union(Catalogue.tools)
    return Installation(runtime.installation()[0], tools)


def turned_on(policy: Policy) -> list[str]:
    return [name for name in SERVICES if getattr(policy.document, name) not in (None, {})]


def assemble(policy: Policy, names: Iterable[str], rules: Policy | None = None) -> Gate:
    document, inner = policy.document, policy
    if document.tools.mode == "code":  # results go to a script, and the gate bounds what comes out of that
        limits = replace(document.limits, output_chars=document.limits.code.value_chars)
        inner = replace(policy, document=replace(document, limits=limits))
    return Gate(policy, [SERVICES[name](inner, rules or inner) for name in names])
