"""Hints for a program that failed: recognises the errors that a guard causes, and says what the user can change."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stockade.guards.facts import Found
from stockade.programs.logins import hidden_settings
from stockade_policy.commands import uses_shell_syntax
from stockade_policy.model import Program


class RunContext(NamedTuple):
    rule: str
    program: Program
    argv: Sequence[str]
    found: Found
    layered: bool
    unix_sockets: bool


class Hint(NamedTuple):
    pattern: str  # a regular expression, searched for in the output
    advice: str  # RULE stands for the program's key
    applies: Callable[[RunContext], bool] = lambda _: True


_SANITIZER = r"Sanitizer(?::| has| failed).{0,80}(?:allocate|mmap|shadow|fatal error)|ReserveShadowMemoryRange"
_MISSING_VARIABLE = r"os\.environ|environment variable|process\.env|KeyError"

HINTS = {
    "git": Hint(r"not a git repository", "set RULE.git: filtered", lambda run: run.program.git == "hidden"),
    "network": Hint(
        r"is unreachable|ENETUNREACH|name resolution|EAI_AGAIN|resolve host|Connection refused|ECONNREFUSED",
        "list the host and port under RULE.network, or a job's port under `ports` in that job's rule",
    ),
    "offline": Hint(
        r"ENOTCACHED|network (?:was|is) disabled|ERR_PNPM_NO_OFFLINE|--offline was specified|GOPROXY=off",
        "list the registry under RULE.network and turn offline mode off in RULE.env, "
        "unless list_commands shows an install command that reaches it",
        lambda run: not run.program.network,
    ),
    "sanitizer": Hint(
        _SANITIZER,
        "set RULE.memory: 200TB, since a sanitizer reserves that many addresses, "
        "and RULE.env: {ASAN_OPTIONS: detect_leaks=0}, since its leak check needs ptrace",
    ),
    "memory": Hint(
        r"MemoryError|out of memory|Cannot allocate|ENOMEM|bad_alloc|memory allocation|insufficient memory",
        "raise RULE.memory",
    ),
    "threads": Hint(
        r"Resource temporarily unavailable|EAGAIN|can't start new thread",
        "raise RULE.memory (stacks count), or limits.processes",
    ),
    "scratch": Hint(r"No space left|ENOSPC", "raise RULE.scratch"),
    "sockets": Hint(r"Operation not permitted|EPERM", "set RULE.unix_sockets: true", lambda run: not run.unix_sockets),
    "path": Hint(
        r": not found|command not found|env: .{1,100}: No such file|Error 127",
        "list the missing program's folder under RULE.path, and its installation under RULE.read",
    ),
    "read": Hint(
        r"failed to execute (?!.*Exec format error)|"
        r"bad interpreter|loading shared libraries|named 'encodings'|/etc/.{1,200}No such file",
        "list what it cannot find under RULE.read",
    ),
    "read-only": Hint(
        r"Read-only file system|EROFS",
        "list the folder under files.write, or under RULE.stores if it is a cache",
        lambda run: run.layered,
    ),
    "write": Hint(
        r"Read-only file system|EROFS", "set RULE.write", lambda run: not run.layered and not run.program.write
    ),
    "protected": Hint(
        r"Read-only file system|EROFS",
        "list the path under RULE.unprotect if files.protect has it, or else its folder under files.write",
        lambda run: run.program.write is True and not run.layered,
    ),
    "pinned": Hint(
        r"resource busy|EBUSY|cross-device|EXDEV",
        "list the guarded path in that folder under files.except, since the folders above one cannot move",
        lambda run: not run.layered,
    ),
    "owner": Hint(
        r"Value too large|EOVERFLOW",
        "give the file their own owner and group, since a layer can change no other, or set RULE.write: true",
        lambda run: run.layered,
    ),
    "size": Hint(r"File too large|EFBIG|File size limit", "raise limits.layer_bytes", lambda run: run.layered),
}


def _advice(output: str, run: RunContext) -> Iterator[str]:
    matching = [name for name, hint in HINTS.items() if hint.applies(run) and re.search(hint.pattern, output, re.I)]
    if "sanitizer" in matching:  # its errors also match other hints, whose advice would mislead
        matching = ["sanitizer"]
    for name in matching:
        yield HINTS[name].advice
    hidden_names = {os.path.basename(path) for path in run.found.hidden} - {".git"}
    if any(name in output for name in hidden_names) or (
        ".env" in hidden_names and re.search(_MISSING_VARIABLE, output)
    ):
        yield "list the hidden file under RULE.reveal"


def hidden_login_notice(output: str, run: RunContext, *, failed: bool) -> str:
    missed = failed and any(re.search(HINTS[name].pattern, output, re.I) for name in ("network", "offline"))
    return hidden_settings(run.found, run.argv, run.rule, failed=failed, missed_network=missed)


def hints(output: str, run: RunContext) -> Iterator[str]:
    if uses_shell_syntax(run.argv):
        yield "There is no shell, so the program got |, && or > as an argument."
    if re.search(r"^failed to execute .*: Exec format error", output, re.MULTILINE):
        yield "A script needs a first line that names its interpreter, such as #!/bin/sh."
    if advice := "; ".join(_advice(output, run)):
        yield f"The sandbox may be the cause. The user can {advice.replace('RULE', run.rule)}."
