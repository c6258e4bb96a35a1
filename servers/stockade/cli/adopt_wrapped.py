"""`stockade adopt --wrap --write` pins a third-party server's tools, and checks that wrapping it loses nothing."""

import subprocess
from pathlib import Path

from stockade.calls.tool import Failure
from stockade.programs.specs import persistent_home
from stockade.registry import installation
from stockade.setup.adopt.conversion import Conversion
from stockade.setup.adopt.entry import our_command
from stockade.setup.adopt.needs import BY_HAND
from stockade.setup.adopt.wrapping import STATE_FOLDERS
from stockade.wrapped.connection import Connection
from stockade.wrapped.definitions import read_pins
from stockade.wrapped.offers import offered_name
from stockade_policy.loading.load import load, pins_path

_NOT_DATA = (".cache", ".config", ".local", ".npm", ".bun", ".local/share/uv", ".local/share/pnpm", ".local/state/pnpm")


def pin_tools(policy: str) -> str:
    done = subprocess.run([*our_command(), "policy", "pin", "--yes", policy], capture_output=True, text=True)
    if done.returncode:
        advice = f"If it does run outside one, mend {policy} and switch by hand."
        raise Failure(f"it does not run in a sandbox. {advice}\n{done.stdout}{done.stderr}")
    return done.stdout.splitlines()[-1]


def check_wrapped(path: str, conversion: Conversion, restricted_by: str) -> None:
    policy = load(path, installation())
    (server,) = policy.document.servers
    connection = Connection(server, policy)
    for tool in read_pins(pins_path(path)).of("tools", server):
        if restricted_by and (new := offered_name(connection, tool)) != tool:
            raise Failure(f"its tool {tool} would become {new}, which {restricted_by} does not know.")
    if conversion.trial:  # a recipe knows where its data is
        return
    home = Path(persistent_home(connection.policy, connection.key))
    for folder in ("", *STATE_FOLDERS):
        for made in (str(path.relative_to(home)) for path in (home / folder).glob("*")):
            if made not in _NOT_DATA and (Path.home() / made).exists():
                raise Failure(f"it keeps data in ~/{made}, and would start afresh. {BY_HAND}.")
