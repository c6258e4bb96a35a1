"""The command group."""

import importlib

import click

from stockade import __version__

# Each command's `module.function`. They are imported on demand, so that a server does not wait for the others.
_COMMANDS = {
    "adopt": "adopt.adopt", "attack": "attack.attack", "audit": "audit.audit", "command": "servers.command",
    "demo": "demo.demo", "doctor": "doctor.doctor", "filesystem": "servers.filesystem", "git": "servers.git",
    "policy": "policy.policy", "postgres": "servers.postgres", "role": "role.role", "serve": "servers.serve_all",
    "token": "servers.token", "changes": "changes.changes", "undo": "undo.undo", "run": "run.run",
    "approve": "approve.approve", "forget": "forget.forget",
}  # fmt: skip


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module, _, name = _COMMANDS.get(cmd_name, "").partition(".")
        return getattr(importlib.import_module(f"stockade.cli.{module}"), name) if name else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="stockade")
def main() -> None:
    """MCP servers that you can give to an agent without trusting it."""
