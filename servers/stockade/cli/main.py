"""The command group."""

import click

from stockade import __version__
from stockade.cli import attack, demo, doctor, policy, role, servers


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="stockade")
def main() -> None:
    """MCP servers that you can give to an agent without trusting it."""


_SERVERS = (servers.filesystem, servers.git, servers.postgres, servers.command, servers.serve_all)
for command in (*_SERVERS, role.role, attack.attack, policy.policy, doctor.doctor, demo.demo):
    main.add_command(command)
