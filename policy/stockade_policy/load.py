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
from stockade_policy.model import Document
from stockade_policy.patterns import Pattern, Patterns, literal
from stockade_policy.programs import check_programs
from stockade_policy.reader import Reader
from stockade_policy.scalars import BadValue

_PASSWORD = re.compile(rb"://[^\s:@/]*:(?!\$\{)\S{1,500}@|password *= *(?!\$\{)")


class Installation(msgspec.Struct, frozen=True):
    """What the policy needs to know about the program that enforces it."""

    paths: tuple[str, ...] = ()
    tools: frozenset[str] = frozenset()


class Policy(msgspec.Struct, frozen=True):
    document: Document
    files: Files
    sources: tuple[str, ...]  # the file and those that it extends; none when arguments stand in for one
    digest: str
    audit_path: str
    warnings: tuple[str, ...]
    out_of_service: dict[str, str] = {}  # a key whose variable is unset, and what to say
    checked: bool = True  # off only where the attack suite tries the sandbox alone; no file can set it

    @property
    def source(self) -> str | None:
        return self.sources[0] if self.sources else None


def load(path: str, installation: Installation) -> Policy:
    reader = Reader(path)
    return _build(reader.read(), reader, installation)


def from_arguments(document: Document, installation: Installation) -> Policy:
    return _build(document, Reader("the command line"), installation)


def config_folder() -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "stockade")


def _build(document: Document, reader: Reader, installation: Installation) -> Policy:
    sources = tuple(reader.files)
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    audit_path = document.audit.path or os.path.join(state, "stockade", "audit.jsonl")
    warnings = [f"{key} is out of service: {problem}" for key, problem in reader.out_of_service.items()]
    checks.check(document, installation.tools, reader, warnings)
    files = build_files(document.files, _never(sources, audit_path, installation), reader, warnings)
    document = _with_real_remotes(document, files, reader)
    check_programs(document.command.programs if document.command else {}, files, reader, warnings)
    if not document.sandbox:
        warnings.append("The sandbox is off (sandbox: false). Only the policy check confines the servers.")
    for grant in files.grants:
        if found := files.denial_for(grant.path, "write" if grant.write else "read", is_dir=True):
            warnings.append(f"All of {grant.path} is {found[0].kind} (rule: {found[1]}).")
    if telling := [source for source, data in reader.files.items() if _PASSWORD.search(data)]:
        spellings = {*telling, *map(os.path.realpath, telling)}
        secret = Patterns(tuple(literal(path, "a policy with a password") for path in spellings))
        files = replace(files, denials=(Denial("builtin.hide", "hidden", secret), *files.denials))
    digest = hashlib.sha256(b"".join(reader.files.values()) or repr(document.files).encode()).hexdigest()
    return Policy(document, files, sources, digest, audit_path, tuple(warnings), reader.out_of_service)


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


def _never(sources: tuple[str, ...], audit_path: str, installation: Installation) -> Iterator[Pattern]:
    guarded = [(audit_path, "the audit log", r"(?:\.\d+)?")]
    guarded += [(path, "Stockade's installation", "") for path in installation.paths]
    guarded += [(source, "the policy", "") for source in sources] + [(config_folder(), "~/.config/stockade", "")]
    for path, label, suffix in guarded:
        folder, name = os.path.split(path)
        for spelling in dict.fromkeys((path, os.path.join(os.path.realpath(folder), name), os.path.realpath(path))):
            yield literal(spelling, label, suffix)
