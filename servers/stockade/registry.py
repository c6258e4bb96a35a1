"""Which servers exist, and how a policy becomes a gate."""

from collections.abc import Iterable

from stockade.command.plan import Command
from stockade.filesystem.plan import Filesystem
from stockade.git.plan import Git
from stockade.meta_tools.plan import SHOWN, MetaTools
from stockade.monitor import host_programs
from stockade.monitor.gate import Gate
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.service import Service
from stockade.postgres.plan import Postgres
from stockade.postgres.url import is_same_database
from stockade.wrapped.plan import Wrapped
from stockade_policy.loading.load import Installation
from stockade_policy.policy import Policy
from stockade_sandbox import runtime

SERVICES: dict[str, type[Service]] = {
    service.name: service for service in (Filesystem, Git, Postgres, Command, Wrapped)
}


def installation() -> Installation:
    tools = frozenset(name for service in SERVICES.values() for name in service.tools).union(MetaTools.tools)
    return Installation(runtime.installation()[0], tools, is_same_database)


def turned_on(policy: Policy) -> list[str]:
    return [name for name in SERVICES if getattr(policy.document, name) not in (None, {})]


def assemble(policy: Policy, names: Iterable[str]) -> Gate:
    host_programs.distrust_imports(policy)
    launcher = Launcher(policy)
    services = [SERVICES[name](policy, launcher) for name in names]
    meta_tools = MetaTools(policy, launcher, services)
    # Third parties come last, so that none can take the name of one of our tools.
    ordered = sorted([*services, meta_tools], key=lambda service: isinstance(service, Wrapped))
    meta_tools.gate = Gate(policy, launcher, ordered, SHOWN.get(policy.document.tools.mode, ()))
    return meta_tools.gate
