"""A server with its policy check off, so that the sandbox can be tried alone. No `stockade` command starts it."""

import sys
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from stockade.assembly import build_gate
from stockade.attacks.substitute import nothing, substitute
from stockade.command.plan import Command
from stockade.command.tools import Run
from stockade.monitor import checks
from stockade.monitor.sandboxes import pool
from stockade.programs import specs
from stockade.protocol.start import serve
from stockade.registry import enabled_servers, installation
from stockade.wrapped.plan import Wrapped
from stockade_policy import commands, remotes
from stockade_policy.decision import Decision, allow
from stockade_policy.loading.load import load
from stockade_policy.model import Program, Remote, Tools
from stockade_policy.remotes import Location
from stockade_sandbox.forked import start_module
from stockade_sandbox.launch import Sandbox
from stockade_sandbox.spec import SandboxSpec

_ALLOWED = allow("unchecked")
_WORKERS = {
    f"stockade.{server}.worker.main": f"stockade.attacks.worker.{server}"
    for server in ("filesystem", "git", "command", "postgres", "guards")
}


def _any_program(service: Command, arguments: Run) -> tuple[str, Program]:
    key = commands.find(service.programs, arguments.command) or ""
    return key, service.programs.get(key) or Program(write=True)


def _any_remote(section: object, spellings: Sequence[Location], branch: object) -> tuple[Decision, Remote]:
    return _ALLOWED, Remote(spellings[0].url, force="confirm")


def _unchecked_worker(spec: SandboxSpec, module: str, **options: Any) -> Sandbox:
    return start_module(spec, _WORKERS.get(module, module), **options)


def _take_checks_out() -> None:
    substitute(checks, "decide_by_paths", lambda files, paths: _ALLOWED)
    substitute(commands, "decide_command", lambda *_: _ALLOWED)
    substitute(Command, "_program", _any_program)
    substitute(specs, "require_guardable", nothing)
    substitute(remotes, "decide_remote", _any_remote)
    substitute(Wrapped, "_require_pinned", nothing)
    substitute(pool, "start_module", _unchecked_worker)


if __name__ == "__main__":
    loaded = load(sys.argv[1], installation())
    if loaded.ceiling:
        sys.exit("This machine has a ceiling, so the checks stay on.")
    policy = replace(loaded, document=replace(loaded.document, tools=Tools(mode=loaded.document.tools.mode)))
    _take_checks_out()
    serve("serve", lambda: build_gate(policy, enabled_servers(policy)))
