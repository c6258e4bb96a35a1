"""Every command, with its flags and its help. A command's work is in a module that is imported when it is called.

So help and shell completion need only click, and no command waits for the imports of another.
"""

from typing import Any

import click

from stockade import __version__
from stockade.cli.loading import (
    COMMAND_WORKER,
    FILE_WORKER,
    HISTORY_WORKER,
    PROGRAM_WORKER,
    WATCHER,
    load,
    load_with_fork_server,
)
from stockade.cli.times import parse_time

_policy_option = click.option(
    "--policy",
    "policy_file",
    metavar="FILE",
    envvar="STOCKADE_POLICY",
    help="The policy, or set STOCKADE_POLICY.",
)
_policy_argument = click.argument("file", envvar="STOCKADE_POLICY")
_user_option = click.option("--user", metavar="NAME", help="Whose changes, of an HTTP server's users.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="stockade")
def main() -> None:
    """MCP servers that you can give to an agent without trusting it."""


@main.command()
@click.argument("directories", metavar="DIR...", nargs=-1)
@click.option("--read-only", is_flag=True, help="Offer only the tools that read.")
@click.option("--trust-roots", is_flag=True, help="With no DIR and no policy, grant the client's roots.")
@_policy_option
def filesystem(**options: Any) -> None:
    """Serve files, in place of the reference filesystem server.

    With a policy, each DIR must lie inside its grants, and narrows them.
    """
    load_with_fork_server("servers").filesystem(**options)


@main.command()
@click.option("-r", "--repository", metavar="REPO", help="The one repository to serve.")
@click.option("-v", "--verbose", count=True, help="Say more on stderr.")
@_policy_option
def git(**options: Any) -> None:
    """Serve repositories, in place of the reference git server.

    With no REPO and no policy, serve the repository around the working directory.
    """
    load_with_fork_server("servers").git(**options)


@main.command()
@click.argument("url", required=False)
@click.option("--allow-privileged-role", is_flag=True, help="Accept a superuser or the like, with a warning.")
@_policy_option
def postgres(**options: Any) -> None:
    """Serve a database, in place of the reference PostgreSQL server.

    With no URL and no policy, use DATABASE_URL.
    """
    load_with_fork_server("servers").postgres(**options)


@main.command()
@_policy_option
def command(**options: Any) -> None:
    """Serve the programs that the policy allows, with no shell."""
    load_with_fork_server("servers").command(**options)


@main.command("serve")
@click.option("--http", metavar="HOST:PORT", envvar="STOCKADE_HTTP", help="Serve a team, or set STOCKADE_HTTP.")
@_policy_option
def serve_all(**options: Any) -> None:
    """Serve every server that the policy turns on, behind one connection."""
    load_with_fork_server("servers", WATCHER).serve_all(**options)


@main.command()
@click.argument("user")
def token(**options: Any) -> None:
    """Make a bearer token for USER, and print its entry for the policy."""
    load("token").token(**options)


@main.command()
@click.argument("change_id", metavar="[ID]", required=False)
@click.option("--since", metavar="TIME", callback=parse_time, help="30m, 2h, 7d, or a date and time.")
@click.option("--diff", is_flag=True, help="Print what the changes come to, as a patch.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@_user_option
@_policy_option
def changes(**options: Any) -> None:
    """Show what the agent changed, by call and newest first, in the policy's grants or the project that you are in."""
    load_with_fork_server("changes", HISTORY_WORKER).changes(**options)


@main.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option(
    "--since", metavar="TIME", callback=parse_time, help="Every change since then: 30m, 2h, 7d, or a date and time."
)
@click.option("--path", "paths", metavar="PATH", multiple=True, help="Only this file or folder. May be repeated.")
@click.option("--yes", is_flag=True, help="Do not ask.")
@_user_option
@_policy_option
def undo(**options: Any) -> None:
    """Take back the newest change, or the chosen ones. Your own edits stay.

    Exits with 1 if something was left as it is, and with 2 on an error.
    """
    load_with_fork_server("undo", WATCHER, HISTORY_WORKER).undo(**options)


@main.command()
@click.option(
    "--before", metavar="TIME", callback=parse_time, help="Only changes older than this: 2h, 7d, or a date and time."
)
@click.option("--yes", is_flag=True, help="Do not ask.")
@_user_option
@_policy_option
def forget(**options: Any) -> None:
    """Remove changes from the history, for good. It shows what that would free, and asks."""
    load_with_fork_server("forget", HISTORY_WORKER).forget(**options)


@main.command(context_settings={"allow_interspersed_args": False})
@_policy_option
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def run(**options: Any) -> None:
    """Run a listed program exactly as the agent would, here in the terminal.

    Exits with the program's code, with 124 if it was stopped, and with 125 if it was refused or its changes were.
    """
    load_with_fork_server("run", WATCHER, COMMAND_WORKER).run(**options)


@main.command()
@_policy_option
def approve(**options: Any) -> None:
    """Show each call that waits for a person, and ask whether to allow it.

    The same call then goes through once, within ten minutes.
    """
    load("approve").approve(**options)


@main.command()
@click.argument("logs", metavar="[LOG]...", nargs=-1)
@click.option(
    "-n", "--last", type=click.IntRange(0, 10**9), default=30, show_default=True, help="How many calls to show."
)
@click.option("-f", "--follow", is_flag=True, help="Go on showing new calls.")
@click.option("--verdict", type=click.Choice(["allow", "confirm", "deny"]))
@click.option("--tool", metavar="GLOB", default="*")
@click.option("--user", metavar="NAME")
@click.option("--project", metavar="DIR", help="Calls of the servers that work in this folder, or that name it.")
@click.option("--trace", metavar="ID", default="", help="A trace id, or its start.")
@click.option("--since", metavar="TIME", callback=parse_time, help="30m, 2h, 7d, yesterday, or a date and time.")
@click.option("--until", metavar="TIME", callback=parse_time)
@click.option("--summary", is_flag=True, help="Sum up calls, refusals and slow stages.")
@click.option("--suggest", is_flag=True, help="Print the policy change that would allow the chosen refusals.")
@click.option("--write", is_flag=True, help="With --suggest: ask about each change, and add it to the policy.")
@click.option("--verify", is_flag=True, help="Check the chain of hashes. Exits with 1 if a line was tampered with.")
@click.option("--head", metavar="HASH", default="", help="With --verify: a head that you kept, which must be there.")
@click.option("--json", "as_json", is_flag=True, help="Print whole records.")
@_policy_option
def audit(**options: Any) -> None:
    """Show recent calls, from each LOG, the policy's log or the default one."""
    load("audit").audit(**options)


@main.command()
@click.option("--fix", is_flag=True, help="Show the AppArmor rule that this machine needs, and install it after a yes.")
@_policy_option
def doctor(**options: Any) -> None:
    """Check that this machine can sandbox, and that the history is sound. With a policy, print its sandbox."""
    load_with_fork_server("doctor", FILE_WORKER, WATCHER, PROGRAM_WORKER, HISTORY_WORKER).doctor(**options)


@main.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False))
@click.option("--write", is_flag=True, help="Make the change that is shown.")
@click.option(
    "--wrap", "others", is_flag=True, help="Also put each other stdio server in a sandbox, and pin its tools."
)
@click.option(
    "--exclusive",
    "alone",
    is_flag=True,
    help="Also serve this project, and turn the client's own shell and file tools off in it.",
)
@click.option(
    "--in-git", is_flag=True, help="With --exclusive: let git see its files, and change those that git tracks."
)
@click.option("--undo", is_flag=True, help="Take the last change back.")
def adopt(**options: Any) -> None:
    """Replace the reference servers in FILE, or in each client's configuration that is found."""
    load("adopt").adopt(**options)


@main.command()
@click.argument("admin_url", metavar="URL", envvar="DATABASE_URL")
@click.option("--apply", "apply", is_flag=True, help="Run the SQL, in one transaction.")
@click.option("--check", is_flag=True, help="Show how the login differs from the policy, and exit with 1 if it does.")
@click.option("--drop-views", is_flag=True, help="Drop the row filters' views, which would stop a migration.")
@click.option("--database", metavar="NAME", help="Which of the policy's databases, if it has several.")
@click.option("--name", metavar="ROLE", help="The login's name. By default, stockade_ and the database's name.")
@click.option("--new-password", is_flag=True, help="Do not give the password of earlier runs.")
@_policy_option
def role(**options: Any) -> None:
    """Print the SQL for a login that can do only what the policy grants.

    Any login can print it, or --check. With --apply, URL must be able to create roles and grant the tables.
    """
    load("role").role(**options)


@main.command()
@click.option("--only", multiple=True, metavar="GLOB", help="A kind such as git, an id, or a glob. May be repeated.")
@click.option("--all-layers", is_flag=True, help="Run with each layer alone too, besides both and neither.")
@click.option("--against", metavar="COMMAND", help="Try another local server. {project} and {url} are filled in.")
@click.option("--policy", "policy_file", metavar="FILE", help="Check your own set-up instead. It only looks.")
@click.option("--json", "as_json", is_flag=True, help="Print each finding as JSON.")
@click.option("--junit", type=click.File("wb"), metavar="FILE", help="Also write a JUnit report.")
def attack(**options: Any) -> None:
    """Play a hostile model against real servers, in a throw-away world.

    Exits with 1 on a breach, and with 2 if a case that should run here could not.
    """
    load("attack").attack(**options)


@main.command()
def demo() -> None:
    """Show the servers at work on a throw-away sample."""
    load("demo").demo()


@main.group()
def policy() -> None:
    """Write or validate a policy, or ask it about a call."""


@policy.command()
@_policy_argument
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--ceiling", metavar="FILE", help="Try this ceiling in place of the machine's.")
def check(**options: Any) -> None:
    """Validate FILE, print what it grants, and run its tests.

    Exits with 1 if a test fails or the tools cost too many tokens, and with 2 if the policy is not valid.
    """
    load("policy_check").check(**options)


@policy.command()
def schema() -> None:
    """Print a JSON Schema of the policy file, for editors."""
    load("policy_schema").schema()


@policy.command()
@click.argument("file", required=False)
@click.option("--project", type=click.Path(exists=True, file_okay=False), default=".", help="By default, this folder.")
@click.option("--network", is_flag=True, help="Let the install commands reach their registries.")
def init(**options: Any) -> None:
    """Look at a project and write a policy for it, by default to .stockade/policy.yaml."""
    load("policy_init").init(**options)


@policy.command()
@_policy_argument
@click.argument("tool")
@click.argument("arguments", metavar="JSON", default="{}")
def explain(**options: Any) -> None:
    """Give the verdict and the rule for one call, without making it.

    Exits with 0 if it is allowed, 1 if it is denied and 2 on an error.
    """
    load_with_fork_server("policy_explain", WATCHER, FILE_WORKER).explain(**options)


@policy.command()
@_policy_argument
@click.option("--yes", is_flag=True, help="Pin each without asking.")
def pin(**options: Any) -> None:
    """Show what is new or changed in the third-party servers' definitions, and record those that you accept."""
    load_with_fork_server("pin", PROGRAM_WORKER).pin(**options)
