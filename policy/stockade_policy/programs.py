"""The file rules as they apply to one program."""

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
    """Return the file rules for a program that runs in `grant`. Paths revealed to it become protected, not hidden."""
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
    """Return the program rule under which git hooks run."""
    keys = {name: value for name, value in asdict(hooks).items() if name != "run"}
    return Program(write="staged", **keys)


def files_for_undo(files: Files, document: Document) -> Files:
    """Return the file rules for an undo, which may restore any path that some program's `unprotect` lets it write."""
    if not document.command:
        return files
    texts = dict.fromkeys(text for program in document.command.programs.values() for text in program.unprotect)
    patterns = tuple(_pattern(text, grant) for text in texts for grant in files.write_roots)
    return replace(files, unprotected=Patterns(patterns))


def argument_path(files: Files, directory: str, word: str) -> str:
    """Return the absolute path that a command's argument names. `~` is not expanded, since no shell runs."""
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
    """Return the folders in which to look for the program `name` from outside its sandbox.

    An entry for a single program counts only for that program: the sandbox will not have the other files in its folder.
    """
    usable = (entry for entry in entries if not _is_single_program(entry) or os.path.basename(entry) == name)
    return search_path(grant, usable)


_GRANT_LISTS = ("unprotect", "read", "stores", "reveal", "shared", "network", "ports")
_COMMAND_LINE_KEYS = ("exact", "flags", "options", "arguments", "examples")


def program_allows_as_much(new: Program, old: Program) -> bool:
    """Whether the new rule allows all that a sandbox made under the old rule can do."""
    for name in Program.__struct_fields__:
        old_value = getattr(old, name)
        new_value = getattr(new, name)
        if name in _GRANT_LISTS:
            if not set(old_value) <= set(new_value):
                return False
        elif name == "git":
            if GIT_VIEWS.index(new_value) < GIT_VIEWS.index(old_value):
                return False
        elif name not in _COMMAND_LINE_KEYS and old_value != new_value:
            return False
    return True


def policy_allows_as_much(new: Document, old: Document) -> bool:
    """Whether the new policy allows all that the old one did, in the settings that all programs share."""
    old_files = old.files
    new_files = new.files
    if new.sandbox != old.sandbox:
        return False
    if (new_files.hide, new_files.protect, new_files.lift) != (old_files.hide, old_files.protect, old_files.lift):
        return False
    # A new read grant inside a write grant makes that folder read-only.
    if any(within_any(path, old_files.write) for path in set(new_files.read) - set(old_files.read)):
        return False
    bounds = [(getattr(new.limits, name), getattr(old.limits, name)) for name in ("memory", "processes", "layer_bytes")]
    bounds.append((new.limits.timeouts.job, old.limits.timeouts.job))
    keeps_grants = set(old_files.write) <= set(new_files.write) and set(old_files.read) <= set(new_files.read)
    return keeps_grants and all(bound >= before for bound, before in bounds)
