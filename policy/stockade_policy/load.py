"""From a file, or from command-line arguments, to the one frozen `Policy`."""

import hashlib
import os
import re
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from stockade_policy import checks
from stockade_policy.files import Denial, Files
from stockade_policy.grants import build_files, real_path
from stockade_policy.model import MB, Document
from stockade_policy.patterns import Pattern, Patterns, literal
from stockade_policy.programs import check_programs
from stockade_policy.reader import PolicyError, Reader
from stockade_policy.scalars import BadValue

MAX_BYTES = MB
_PASSWORD = re.compile(rb"://[^\s:@/]*:(?!\$\{)\S{1,500}@|password *= *(?!\$\{)")


class Installation(msgspec.Struct, frozen=True):
    """What the policy needs to know about the program that enforces it."""

    paths: tuple[str, ...] = ()
    tools: frozenset[str] = frozenset()


class Policy(msgspec.Struct, frozen=True):
    document: Document
    files: Files
    source: str | None  # None when arguments stand in for a file
    digest: str
    audit_path: str
    warnings: tuple[str, ...]
    out_of_service: dict[str, str] = {}  # a key whose variable is unset, and what to say
    checked: bool = True  # off only where the attack suite tries the sandbox alone; no file can set it

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if self.source else ()


def load(path: str, installation: Installation) -> Policy:
    source = os.path.abspath(os.path.expanduser(path))
    try:
        with open(source, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PolicyError(path, f"cannot read the policy: {error.strerror}", "Name a readable file.") from None
    if len(data) > MAX_BYTES:
        raise PolicyError(path, "the policy is larger than 1 MB", "Use broader patterns in place of long lists.")
    folder = os.path.dirname(source)
    reader = Reader(path, os.path.dirname(folder) if os.path.basename(folder) == ".stockade" else folder)
    return _build(reader.read(data), source, data, reader, installation)


def from_arguments(document: Document, installation: Installation) -> Policy:
    reader = Reader("the command line", os.getcwd())
    return _build(document, None, repr(document.files).encode(), reader, installation)


def _build(document: Document, source: str | None, data: bytes, reader: Reader, installation: Installation) -> Policy:
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    audit_path = document.audit.path or os.path.join(state, "stockade", "audit.jsonl")
    warnings = [f"{key} is out of service: {problem}" for key, problem in reader.out_of_service.items()]
    checks.check(document, installation.tools, reader, warnings)
    files = build_files(document.files, _never(source, audit_path, installation), reader, warnings)
    document = _with_real_remotes(document, files, reader)
    check_programs(document.command.programs if document.command else {}, files, reader, warnings)
    if not document.sandbox:
        warnings.append("The sandbox is off (sandbox: false). Only the policy check confines the servers.")
    for grant in files.grants:
        if found := files.denial_for(grant.path, "write" if grant.write else "read", is_dir=True):
            warnings.append(f"All of {grant.path} is {found[0].kind} (rule: {found[1]}).")
    if source and _PASSWORD.search(data):
        secret = Patterns(
            tuple(literal(path, "a policy with a password") for path in {source, os.path.realpath(source)})
        )
        files = replace(files, denials=(Denial("builtin.hide", "hidden", secret), *files.denials))
    digest = hashlib.sha256(data).hexdigest()
    return Policy(document, files, source, digest, audit_path, tuple(warnings), reader.out_of_service)


def _with_real_remotes(document: Document, files: Files, reader: Reader) -> Document:
    """A local remote is compared by its real path."""
    if not document.git:
        return document
    writable, rules = [grant.path for grant in files.grants if grant.write], list(document.git.remotes)
    for index, rule in enumerate(rules):
        if rule.url.startswith("/"):
            try:
                rules[index] = replace(rule, url=real_path(rule.url, writable))
            except BadValue as bad:
                raise reader.error(("git", "remotes", index, "url"), bad.problem, bad.mend) from None
    return replace(document, git=replace(document.git, remotes=tuple(rules)))


def _never(source: str | None, audit_path: str, installation: Installation) -> Iterator[Pattern]:
    guarded = [(audit_path, "the audit log", r"(?:\.\d+)?")]
    guarded += [(path, "Stockade's installation", "") for path in installation.paths]
    guarded += [(source, "the policy", "")] if source else []
    for path, label, suffix in guarded:
        folder, name = os.path.split(path)
        for spelling in dict.fromkeys((path, os.path.join(os.path.realpath(folder), name), os.path.realpath(path))):
            yield literal(spelling, label, suffix)
