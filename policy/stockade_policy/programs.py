"""The file rules as one program meets them."""

import os.path
from collections.abc import Iterable

from msgspec.structs import asdict, replace

from stockade_policy.files import Denial, Files
from stockade_policy.model import GIT_VIEWS, Document, Hooks, Program
from stockade_policy.paths import within_any
from stockade_policy.patterns import Pattern, Patterns, gitignore


def _pattern(text: str, grant: str) -> Pattern:
    return gitignore(text, ("/",)) if text.startswith("/") else gitignore(f"/{text}", (grant,))


def files_for(files: Files, grant: str, program: Program) -> Files:
    """What the program may also read is no longer hidden, but protected. It runs in `grant`."""
    if program.unprotect:
        files = replace(files, unprotected=Patterns(tuple(_pattern(text, grant) for text in program.unprotect)))
    shows_git = program.git == "read"
    shown = [_pattern(text, grant) for text in program.reveal]
    if shows_git:
        shown.append(gitignore(".git", ("/",)))
    if not shown:
        return files
    patterns = Patterns(tuple(shown))
    denials = (*files.denials, Denial("command.reveal", "protected", patterns))
    return replace(files, revealed=patterns, denials=denials, shows_git=shows_git)


def hook_program(hooks: Hooks) -> Program:
    """A git hook runs as this program would."""
    keys = {name: value for name, value in asdict(hooks).items() if name != "run"}
    return Program(write="staged", **keys)


def files_for_undo(files: Files, document: Document) -> Files:
    """What some program may write may also be put back."""
    if not document.command:
        return files
    texts = dict.fromkeys(text for program in document.command.programs.values() for text in program.unprotect)
    patterns = tuple(_pattern(text, grant) for text in texts for grant in files.write_roots)
    return replace(files, unprotected=Patterns(patterns))


def argument_path(files: Files, directory: str, word: str) -> str:
    """No `~` expands, since no shell runs."""
    return files.absolute(os.path.join(directory, word))


def grant_of(files: Files, directory: str) -> str:
    grant = files.grant_for(directory)
    return grant.path if grant else "/"


def _is_single_program(entry: str) -> bool:
    """Whether an entry of `path` names one program. A sandbox then has that file, and not the rest of its folder."""
    return entry.startswith("/") and os.path.isfile(entry)


def search_path(grant: str, entries: Iterable[str]) -> list[str]:
    folders = (os.path.dirname(entry) if _is_single_program(entry) else entry for entry in entries)
    return list(dict.fromkeys(os.path.normpath(os.path.join(grant, folder)) for folder in folders))


def search_path_for(name: str, grant: str, entries: Iterable[str]) -> list[str]:
    """For a search from outside the program's sandbox, where a single program has its neighbours."""
    usable = (entry for entry in entries if not _is_single_program(entry) or os.path.basename(entry) == name)
    return search_path(grant, usable)


_WIDER_WITH_MORE = ("unprotect", "read", "stores", "reveal", "shared", "network", "ports")
_NOT_OF_THE_SANDBOX = ("exact", "flags", "options", "arguments", "examples")


def gives_no_less(new: Program, old: Program) -> bool:
    """Whether a sandbox that was made by the old rule is within the new one."""
    for name in Program.__struct_fields__:
        was = getattr(old, name)
        now = getattr(new, name)
        if name in _WIDER_WITH_MORE:
            if not set(was) <= set(now):
                return False
        elif name == "git":
            if GIT_VIEWS.index(now) < GIT_VIEWS.index(was):
                return False
        elif name not in _NOT_OF_THE_SANDBOX and was != now:
            return False
    return True


def opens_no_less(new: Document, old: Document) -> bool:
    """The same, for what all programs share."""
    was = old.files
    now = new.files
    if (new.sandbox, now.hide, now.protect, now.lift) != (old.sandbox, was.hide, was.protect, was.lift):
        return False
    if any(within_any(path, was.write) for path in set(now.read) - set(was.read)):
        return False
    bounds = [(getattr(new.limits, name), getattr(old.limits, name)) for name in ("memory", "processes", "layer_bytes")]
    bounds.append((new.limits.timeouts.job, old.limits.timeouts.job))
    kept = set(was.write) <= set(now.write) and set(was.read) <= set(now.read)
    return kept and all(bound >= before for bound, before in bounds)
