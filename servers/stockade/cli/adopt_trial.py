"""`stockade adopt --write` tries each new entry before the client gets it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stockade.attacks.session import Session, Silent
from stockade.calls.tool import Failure
from stockade.postgres import url
from stockade.setup.adopt.conversion import Conversion, Preparation
from stockade.setup.adopt.entry import Entry

TRIAL_SECONDS = 90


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
            if wrapped:
                return _try_wrapped(argv, conversion, restricted_by)
            if conversion.arguments == ["postgres"]:
                url.complete(variables["DATABASE_URL"])  # raises for a URL that the server would refuse in every call
            return _make_trial_call(argv, conversion)


def _try_wrapped(argv: list[str], conversion: Conversion, restricted_by: str) -> str:
    from stockade.cli.adopt_wrapped import check_wrapped, pin_tools  # it imports most of a server

    pinned = pin_tools(argv[-1])
    check_wrapped(argv[-1], conversion, restricted_by)
    outcome = _make_trial_call(argv, conversion) if conversion.trial else "It starts."
    return f"{outcome} {pinned}"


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
