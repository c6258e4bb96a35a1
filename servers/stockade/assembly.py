"""How a policy becomes a gate: import the servers that are asked for, and put them behind it."""

from collections.abc import Collection
from pkgutil import resolve_name

from stockade.monitor import host_programs
from stockade.monitor.gate import Gate
from stockade.monitor.offering import ThirdPartyService
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.registry import SERVERS, service_class
from stockade_policy.policy import Policy
from stockade_sandbox import runtime

# The key is the value of `tools.mode`.
_MODES = {
    "direct": "stockade.meta_tools.plan:MetaTools",
    "search": "stockade.meta_tools.search_mode:SearchMode",
    "code": "stockade.meta_tools.code_mode:CodeMode",
}
_RELAY = "stockade_sandbox.relay:Relay"


def import_servers(policy: Policy, names: Collection[str]) -> None:
    """Import all that these servers need, so that no call waits for an import, or fails on one after an upgrade."""
    host_programs.remove_writable_import_paths(policy)
    runtime.refuse_imports_after_upgrade()
    for name in names:
        service_class(name)
        if SERVERS[name].has_network:
            resolve_name(_RELAY)
    resolve_name(_MODES[policy.document.tools.mode])


def build_gate(policy: Policy, names: Collection[str]) -> Gate:
    import_servers(policy, names)
    launcher = Launcher(policy)
    services = [service_class(name)(policy, launcher) for name in names]
    meta_tools = resolve_name(_MODES[policy.document.tools.mode])(policy, launcher, services)
    # Third parties come last, so that none can take the name of one of our tools.
    ordered = sorted([*services, meta_tools], key=lambda service: isinstance(service, ThirdPartyService))
    gate = meta_tools.gate = Gate(policy, launcher, ordered, meta_tools.shown)
    return gate
