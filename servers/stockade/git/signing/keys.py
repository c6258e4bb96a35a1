"""Whether a signing program may be sent to a key.

It runs on the host, so it must read nothing of the model's. And a key that the model can read proves nothing.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from stockade.calls.tool import Failure
from stockade.guards.facts import Facts, with_facts
from stockade.guards.finder import barrier
from stockade.guards.git_directories import read_small
from stockade.guards.git_settings import private_half
from stockade.programs.specs import toolchain_of
from stockade_policy.files import Files, decide_path
from stockade_policy.model import Program
from stockade_policy.paths import below, join, within, within_any
from stockade_policy.policy import Policy
from stockade_policy.programs import files_for, hook_program
from stockade_sandbox.bwrap import SYSTEM
from stockade_sandbox.links import follow

MEND = "The user can move it out, or add it to files.hide"
SCANNED_LEVELS = 2  # below these, nothing in a program's `read` folder is hidden

_GNUPG_PATH = re.compile(r"^\s*(?:[\w-]+-program|[\w-]*keyring|options)\s+\"?([~/].*?)\"?\s*$", re.MULTILINE)


def _is_own(policy: Policy, path: str) -> bool:
    return os.path.isabs(path) and not follow(path, barrier(policy, path)).stopped


def is_own_ssh_key(policy: Policy, path: str) -> bool:
    """Given one half of a key, ssh-keygen opens the other too."""
    private = private_half(path)
    return all(_is_own(policy, each) for each in (path, private, f"{private}.pub"))


def gnupg_home(policy: Policy) -> str:
    """Its configuration can name programs to run."""
    home = os.path.expanduser(os.environ.get("GNUPGHOME") or "~/.gnupg")
    _require_own(policy, join(home, "gpg.conf"), f"GnuPG's folder {home}")
    for folder in (home, join(home, "private-keys-v1.d")):
        with suppress(OSError):
            for name in os.listdir(folder):
                path = join(folder, name)
                _require_own(policy, path, path)
                if name.endswith(".conf"):
                    for named in _GNUPG_PATH.findall(os.fsdecode(read_small(path))):
                        _require_own(policy, os.path.expanduser(named), f"{named}, which {name} names,")
    return home


def _require_own(policy: Policy, path: str, what: str) -> None:
    if not _is_own(policy, path):
        raise Failure(f"{what} leads into a write grant. {MEND}")


def require_unread_ssh_key(policy: Policy, facts: Facts, path: str) -> None:
    """For a key of which `is_own_ssh_key` holds."""
    if b"PRIVATE KEY" in read_small(private := private_half(path)):
        _require_unread(policy, facts, private)


def require_unread_gnupg_keys(policy: Policy, facts: Facts) -> None:
    folder = join(gnupg_home(policy), "private-keys-v1.d")
    with suppress(OSError):
        for name in os.listdir(folder):
            _require_unread(policy, facts, join(folder, name))


def _require_unread(policy: Policy, facts: Facts, path: str) -> None:
    real = follow(path).end
    if reader := next(_readers(policy, facts, real), None):
        mend = "The user can move it out of reach, such as to ~/.ssh or ~/.gnupg, or add its folder to files.hide"
        raise Failure(f"the model can read the private key {path} ({reader}). {mend}")


def _readers(policy: Policy, facts: Facts, path: str) -> Iterator[str]:
    """The rules under which the file tools, a program, a hook or a third-party server can open a file."""
    if within_any(path, SYSTEM):
        yield "every sandbox has the system's folders"
    files = with_facts(policy.files, facts)
    if not (decision := decide_path(files, path, "read")).denied:
        yield decision.rule
    for name, theirs in policy.server_files.items():
        is_lone_file = any(grant.path == path for grant in policy.server_lone_files[name].values())
        if is_lone_file or not decide_path(with_facts(theirs, facts), path, "read").denied:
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
