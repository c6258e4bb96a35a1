"""Checking a signing key before the signing program uses it.

That program runs on the host, so it must not read a file that the model can write. The model must not be able to read
the key either, or a signature would prove nothing.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from stockade.calls.tool import Failure
from stockade.guards.facts import Facts, with_facts
from stockade.guards.finder import barrier
from stockade.guards.git_directories import read_small
from stockade.guards.git_settings import private_key_path
from stockade.programs.specs import toolchain_of
from stockade_policy.files import Files, decide_path
from stockade_policy.model import Program
from stockade_policy.paths import below, join, within, within_any
from stockade_policy.policy import Policy
from stockade_policy.programs import files_for, hook_program
from stockade_sandbox.bwrap import SYSTEM
from stockade_sandbox.links import follow

MOVE_OR_HIDE_ADVICE = "The user can move it out, or add it to files.hide"
SCANNED_LEVELS = 2  # in a program's `read` folder, nothing deeper than this is hidden

_GNUPG_PATH = re.compile(r"^\s*(?:[\w-]+-program|[\w-]*keyring|options)\s+\"?([~/].*?)\"?\s*$", re.MULTILINE)


def _is_unwritable(policy: Policy, path: str) -> bool:
    return os.path.isabs(path) and not follow(path, barrier(policy, path)).stopped


def is_ssh_key_unwritable(policy: Policy, path: str) -> bool:
    """Return whether both halves of a key are out of the model's reach. Given either, ssh-keygen opens both."""
    private = private_key_path(path)
    return all(_is_unwritable(policy, each) for each in (path, private, f"{private}.pub"))


def gnupg_home(policy: Policy) -> str:
    """Return GnuPG's folder. Raises if the model could write any of it, since its configuration can name programs."""
    home = os.path.expanduser(os.environ.get("GNUPGHOME") or "~/.gnupg")
    _require_unwritable(policy, join(home, "gpg.conf"), f"GnuPG's folder {home}")
    for folder in (home, join(home, "private-keys-v1.d")):
        with suppress(OSError):
            for name in os.listdir(folder):
                path = join(folder, name)
                _require_unwritable(policy, path, path)
                if name.endswith(".conf"):
                    for named in _GNUPG_PATH.findall(os.fsdecode(read_small(path))):
                        _require_unwritable(policy, os.path.expanduser(named), f"{named}, which {name} names,")
    return home


def _require_unwritable(policy: Policy, path: str, what: str) -> None:
    if not _is_unwritable(policy, path):
        raise Failure(f"{what} leads into a write grant. {MOVE_OR_HIDE_ADVICE}")


def require_unreadable_ssh_key(policy: Policy, facts: Facts, path: str) -> None:
    """Raise if the model can read the private key. Call this only after `is_ssh_key_unwritable` has passed."""
    private = private_key_path(path)
    if b"PRIVATE KEY" in read_small(private):
        _require_unreadable(policy, facts, private)


def require_unreadable_gnupg_keys(policy: Policy, facts: Facts) -> None:
    folder = join(gnupg_home(policy), "private-keys-v1.d")
    with suppress(OSError):
        for name in os.listdir(folder):
            _require_unreadable(policy, facts, join(folder, name))


def _require_unreadable(policy: Policy, facts: Facts, path: str) -> None:
    real = follow(path).end
    if reader := next(_readers(policy, facts, real), None):
        fix = "The user can move it out of reach, such as to ~/.ssh or ~/.gnupg, or add its folder to files.hide"
        raise Failure(f"the model can read the private key {path} ({reader}). {fix}")


def _readers(policy: Policy, facts: Facts, path: str) -> Iterator[str]:
    """Yield each rule under which a file tool, a program, a hook or a third-party server can read the file."""
    if within_any(path, SYSTEM):
        yield "every sandbox has the system's folders"
    files = with_facts(policy.files, facts)
    if not (decision := decide_path(files, path, "read")).denied:
        yield decision.rule
    for name, server_files in policy.server_files.items():
        is_lone_file = any(grant.path == path for grant in policy.server_lone_files[name].values())
        if is_lone_file or not decide_path(with_facts(server_files, facts), path, "read").denied:
            yield f"servers.{name}"
    for rule, program in _programs(policy):
        for grant in files.roots or ["/"]:
            if _program_reads(policy, program, files_for(files, grant, program), path):
                yield rule


def _programs(policy: Policy) -> Iterator[tuple[str, Program]]:
    document = policy.document
    if document.command:
        for key, program in document.command.programs.items():
            yield f"command.programs[{key}]", program
    if document.git and document.git.hooks.run:
        yield "git.hooks", hook_program(document.git.hooks)


def _program_reads(policy: Policy, program: Program, files: Files, path: str) -> bool:
    if files.grant_for(path):
        return not decide_path(files, path, "read").denied
    named = [each for each in (*program.read, *program.stores, *program.path) if each.startswith("/")]
    for folder in toolchain_of(policy, named).paths:
        if within(path, folder):
            scanned = join(folder, "/".join(below(path, folder).split("/")[:SCANNED_LEVELS]))
            if path == folder or not files.denial_for(scanned, "read", is_dir=scanned != path):
                return True
    return False
