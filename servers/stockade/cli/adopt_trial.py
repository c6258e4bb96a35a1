"""`stockade adopt --write` tries each new entry before the client gets it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stockade.attacks.session import Session, Silent
from stockade.calls.tool import Failure
from stockade.programs.specs import persistent_home
from stockade.registry import installation
from stockade.setup.adopt.conversion import Conversion, Preparation
from stockade.setup.adopt.entry import Entry
from stockade.setup.adopt.needs import BY_HAND
from stockade.setup.adopt.wrapping import STATE_FOLDERS
from stockade.wrapped.connection import Connection
from stockade.wrapped.definitions import read_pins
from stockade.wrapped.offers import offered_name
from stockade_policy.loading.load import load, pins_path

TRIAL_SECONDS = 90

_NOT_DATA = (".cache", ".config", ".local", ".npm", ".bun", ".local/share/uv", ".local/share/pnpm", ".local/state/pnpm")


def our_command() -> list[str]:
    """Absolute, since desktop clients have a short PATH."""
    script = Path(sys.executable).with_name("stockade")
    return [str(script)] if script.exists() else [sys.executable, "-I", "-m", "stockade"]


@contextmanager
def _prepared(preparation: Preparation) -> Iterator[None]:
    """What was moved goes back if the entry does not work."""
    with ExitStack() as failed:
        for folder in preparation.folders:
            folder.mkdir(parents=True, exist_ok=True)
        for file in preparation.files:
            if not file.exists():
                file.touch(0o600)
        for old, new in preparation.moves.items():
            if old.exists():
                shutil.move(old, new)
                failed.callback(shutil.move, new, old)
            old.symlink_to(new)
            failed.callback(old.unlink)
        yield
        failed.pop_all()


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def try_entry(argv: list[str], entry: Entry, conversion: Conversion, restricted_by: str) -> str:
    """What the person should know. Raises `Failure` if the new entry does not work."""
    wrapped = conversion.arguments == ["serve"]
    with _prepared(conversion.preparation):
        try:
            variables = {name: entry.expand(value) for name, value in conversion.variables(entry).items()}
        except Failure as failure:
            if wrapped:
                raise Failure(f"it cannot be tried: {failure}. Set that here, and run this again.") from None
            return f"It was not tried: {failure}."
        with _environment({"PATH": os.environ.get("PATH", os.defpath)} | variables):
            if not wrapped:
                return _make_trial_call(argv, conversion)
            pinned = _pin_tools(argv[-1])
            _check_wrapped(argv[-1], conversion, restricted_by)
            outcome = _make_trial_call(argv, conversion) if conversion.trial else "It starts."
            return f"{outcome} {pinned}"


def _pin_tools(policy: str) -> str:
    done = subprocess.run([*our_command(), "policy", "pin", "--yes", policy], capture_output=True, text=True)
    if done.returncode:
        advice = f"If it does run outside one, mend {policy} and switch by hand."
        raise Failure(f"it does not run in a sandbox. {advice}\n{done.stdout}{done.stderr}")
    return done.stdout.splitlines()[-1]


def _check_wrapped(path: str, conversion: Conversion, restricted_by: str) -> None:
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


def _make_trial_call(argv: list[str], conversion: Conversion) -> str:
    try:
        with Session(argv) as session:
            session.timeout = TRIAL_SECONDS
            session.initialize()
            if not conversion.trial:
                return "It starts."
            result = session.call(conversion.trial.tool, **conversion.trial.arguments)
    except (Silent, OSError, ValueError) as error:
        raise Failure(f"the new entry did not start: {error}") from None
    if not result.failed:
        if conversion.trial.expected not in result.text:
            raise Failure("in a sandbox it does not find its data.")
        return "It starts and answers."
    if conversion.arguments[0] != "postgres" or "(rule: sandbox)" in result.text:
        raise Failure(f"the new entry does not work: {result.text}")
    advice = " Then put its URL in this entry's DATABASE_URL." if "stockade role" in result.text else ""
    return f"It starts, but runs no query yet. {result.text}{advice}"
