"""`stockade adopt`: replace the reference servers in a client's configuration with ours."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

from stockade.adopt import clients, documents, files
from stockade.adopt.convert import Conversion, convert, expand, host_path, is_ours, recognise, words_of, wrap
from stockade.attacks.session import Session, Silent
from stockade.calls.text import one_line, without_passwords
from stockade.calls.tool import Failure
from stockade.cli.common import Mistake, say
from stockade_policy.loading.load import config_folder


def _our_command() -> list[str]:
    """Absolute, since desktop clients have a short PATH."""
    script = Path(sys.executable).with_name("stockade")
    return [str(script)] if script.exists() else [sys.executable, "-I", "-m", "stockade"]


def _policy_path(name: str, text: str, taken: dict[Path, str]) -> Path:
    stem = re.sub(r"\W+", "-", name.lower()).strip("-")[:80] or "server"
    for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
        path = Path(config_folder(), f"{stem}{suffix}.yaml")
        if taken.get(path, text) == text and (not path.exists() or path.read_bytes() == text.encode()):
            break
    taken[path] = text
    return path


def _prove(argv: list[str], entry: dict[str, Any], conversion: Conversion, project: Path | None) -> str:
    """What the person should know. Raises `Failure` if the new entry is no use."""
    try:
        env = {name: expand(str(value), project) for name, value in (entry.get("env", {}) | conversion.env).items()}
    except Failure as failure:
        return f"It was not tried: {failure}." + " Run `stockade policy pin`." * (conversion.arguments == ["serve"])
    env = {"PATH": os.defpath, **os.environ, **env}
    if conversion.arguments == ["serve"]:
        done = subprocess.run(
            [*_our_command(), "policy", "pin", "--yes", argv[-1]], env=env, capture_output=True, text=True
        )
        if done.returncode:
            raise Failure(
                f"it does not run in a sandbox. Mend {argv[-1]}, and switch by hand.\n{done.stdout}{done.stderr}"
            )
        return f"It starts, and its tools now have its name in front. {done.stdout.splitlines()[-1]}"
    try:
        with Session(argv, env) as session:
            session.initialize()
            result = session.call(conversion.trial[0], **conversion.trial[1]) if conversion.trial else None
    except (Silent, OSError, ValueError) as error:
        raise Failure(f"the new entry did not start: {error}") from None
    if not result or not result.failed:
        return "It starts" + " and answers" * bool(result) + "."
    if conversion.arguments[0] != "postgres" or "(rule: sandbox)" in result.text:
        raise Failure(f"the new entry does not work: {result.text}")
    advice = " Then put its URL in this entry's DATABASE_URL." * ("stockade role" in result.text)
    return f"It starts, but runs no query yet. {result.text}{advice}"


def _adopt(place: clients.Place, write: bool, others: bool, taken: dict[Path, str]) -> tuple[bool, bool]:
    """Whether anything changes, and whether all went well."""
    old = new = files.read(place.path)
    toml, well = place.path.suffix == ".toml", True
    for keys, entry in documents.entries(documents.read(old, toml)):
        name, project = one_line(keys[-1]), Path(keys[1]) if keys[0] == "projects" else place.project
        try:
            if is_ours(words := words_of(entry)):
                say(f"  {name}: already Stockade.")
                continue
            project = Path(host_path(entry["cwd"], project)) if isinstance(entry.get("cwd"), str) else project
            if not (known := recognise(words)) and not others:
                raise Failure("it is not one of the reference servers (--wrap sandboxes those too)")
            conversion = convert(words, *known, project) if known else wrap(name, words, entry.get("env", {}), project)
        except Failure as failure:
            say(f"  {name}: left as it is: {failure}.", "yellow")
            continue
        argv, policy = [*_our_command(), *conversion.arguments], None
        text = (
            f"# Made by `stockade adopt` for {name} in {one_line(str(place.path))}.\nversion: 1\n\n{conversion.policy}"
        )
        if conversion.policy:
            policy = _policy_path(f"{place.client} {name}", text, taken)
            argv += ["--policy", str(policy)]
        say(
            f"  {name}: becomes `stockade {' '.join(conversion.arguments)}`" + f", with {policy}:" * bool(policy),
            "green",
        )
        say("\n".join(f"      {line}" for line in conversion.policy.splitlines() if line))
        if write:
            if policy:
                policy.parent.mkdir(parents=True, exist_ok=True)
                policy.write_text(text, "utf-8")
            try:
                say(f"    {_prove(argv, entry, conversion, project)}")
            except Failure as failure:
                say(f"    Left as it is: {failure}", "red")
                well = False
                continue
        # Only the values that change: the lines around them may hold tokens.
        say(without_passwords(f"    - {json.dumps(words, ensure_ascii=False)}"), "red")
        say(f"    + {json.dumps(argv, ensure_ascii=False)}", "green")
        if conversion.env:
            say(f"    + env: {', '.join(conversion.env)}", "green")
        new = documents.put(documents.put(new, toml, (*keys, "command"), argv[0]), toml, (*keys, "args"), argv[1:])
        if conversion.env and not entry.get("env"):
            new = documents.put(new, toml, (*keys, "env"), conversion.env)
        for variable, value in conversion.env.items() if entry.get("env") else ():
            new = documents.put(new, toml, (*keys, "env", variable), value)
    if write and new != old:
        say(f"Written. The backup is {files.write(place.path, old, new)}")
    return new != old, well


@click.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False))
@click.option("--write", is_flag=True, help="Make the change that is shown.")
@click.option(
    "--wrap", "others", is_flag=True, help="Also put each other stdio server in a sandbox, and pin its tools."
)
@click.option("--undo", is_flag=True, help="Take the last change back.")
def adopt(file: str | None, write: bool, others: bool, undo: bool) -> None:
    """Replace the reference servers in FILE, or in each client's configuration that is found."""
    places = [clients.place_of(Path(os.path.abspath(file)))] if file else clients.found()
    if not places:
        raise Mistake("No client's configuration was found here or in your home directory. Name the file.")
    changed, well, taken = list[clients.Place](), True, dict[Path, str]()
    for place in places:
        say(one_line(f"{place.path}" + f" ({place.client})" * bool(place.client)))
        try:
            if undo:
                say("  Restored. Restart the client." if files.undo(place.path) else "  Nothing to undo.")
                continue
            changes, fine = _adopt(place, write, others, taken)
            changed, well = changed + [place] * changes, well and fine
        except (Failure, OSError) as error:
            say(f"  Left as it is: {error}.", "red")
            well = False
    if changed:
        say("\nRestart the client." if write else "\nNothing was written. Run this again with --write.")
        say("A client's own shell and file tools do not pass through Stockade. Restrict them in the client:")
        for client, where in clients.OWN_TOOLS.items():
            if {client, ""} & {place.client for place in changed}:
                say(f"  {client}: {where}")
    elif not undo:
        say("Nothing to change." if well else "No client was changed: mend what is named above, and run this again.")
    sys.exit(0 if well else 1)
