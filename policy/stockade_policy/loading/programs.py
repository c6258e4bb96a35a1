"""Checks a program's rule against the rest of the policy at load: its paths, its examples and its risks."""

import os
import re
from collections.abc import Iterator

from msgspec.structs import replace

from stockade_policy.commands import decide_command
from stockade_policy.decision import Decision
from stockade_policy.files import Files, Grant, decide_path
from stockade_policy.loading.grants import real_path
from stockade_policy.loading.reader import Reader, Where
from stockade_policy.model import Hooks, Program
from stockade_policy.paths import overlaps, within_any
from stockade_policy.patterns import gitignore
from stockade_policy.programs import argument_path, files_for, hook_program
from stockade_policy.scalars import MAX_PORT, BadValue, endpoints

_RUNS_ARGUMENTS = re.compile(
    r"(ba|da|z|k|fi|c|tc)?sh|python[\d.]*|node|deno|bun|perl|ruby|php|lua[\d.]*|g?awk|sed|env|xargs|find|npx|uvx"
)
_RUNS_FILES = re.compile(
    r"pytest|tox|nox|mypy|uv|pip3?|poetry|make|cmake|ninja|just|npm|pnpm|yarn|jest|vitest|eslint|cargo|go|mvn|gradlew?"
    r"|bundle|rake|rspec|dotnet"
)


def check_programs(programs: dict[str, Program], files: Files, reader: Reader, warnings: list[str]) -> None:
    for key, program in programs.items():
        where = ("command", "programs", key)
        if not key.split() or ("/" in key.split()[0] and not key.startswith("/")):
            raise reader.error(where, "a program is a bare name or an absolute path", "List its folder under `path`.")
        _check_patterns(program.reveal, (*where, "reveal"), reader)
        _check_patterns(program.unprotect, (*where, "unprotect"), reader)
        _check_shared(program, (*where, "shared"), files, reader)
        paths = {"read": program.read, "path": program.path, "stores": program.stores}
        check_reach(program.env, paths, where, files, reader)
        _check_stores(program, where, files, reader)
        _check_ports(program, where, reader)
        for index, words in enumerate(program.examples.allow):
            if (decision := _decide_example(programs, key, words, files)).denied:
                fix = "Mend the rule or the example."
                raise reader.error((*where, "examples", "allow", index), f"this is denied: {decision.reason}", fix)
        for index, words in enumerate(program.examples.deny):
            if not _decide_example(programs, key, words, files).denied:
                raise reader.error((*where, "examples", "deny", index), "this is allowed", "Narrow the rule.")
        # Whoever writes `any` knows that the list of arguments protects nothing.
        if program.arguments != "any" and (risk := next(_risks(key, program, files), None)):
            warnings.append(f"`{key}` amounts to running any code: {risk}. Its sandbox is the boundary.")


def check_hooks(hooks: Hooks, files: Files, reader: Reader) -> None:
    where = ("git", "hooks")
    check_reach(hooks.env, {"read": hooks.read, "path": hooks.path, "stores": hooks.stores}, where, files, reader)
    _check_stores(hook_program(hooks), where, files, reader)


def _check_patterns(texts: tuple[str, ...], where: Where, reader: Reader) -> None:
    for index, text in enumerate(texts):
        try:
            gitignore(text, ("/",))
        except ValueError:
            raise reader.error((*where, index), f"'{text}' is not a valid pattern", "Leave out `..`.") from None


def _check_shared(program: Program, where: Where, files: Files, reader: Reader) -> None:
    if program.shared and not program.write:
        raise reader.error(where, "a program that may not write cannot share a file", "Add `write: staged`.")
    for index, text in enumerate(program.shared):
        if not text or text.startswith("!") or text.endswith("/") or "*" in text or "?" in text:
            problem = f"'{text}' is not the path of one file"
            raise reader.error((*where, index), problem, "Name each file, such as dev.db.")
        paths = {grant: os.path.normpath(os.path.join(grant, text)) for grant in files.write_roots}
        decisions = [decide_path(files_for(files, grant, program), path, "write") for grant, path in paths.items()]
        if decisions and all(decision.denied for decision in decisions):
            problem = f"the program may not write '{text}' (rule: {decisions[0].rule})"
            raise reader.error((*where, index), problem, "Name a file in a write grant that is not guarded.")


def _check_stores(program: Program, where: Where, files: Files, reader: Reader) -> None:
    others = [*files.roots, *reader.write_grants]
    for index, spelt in enumerate(program.stores):
        real = os.path.realpath(spelt)
        if overlaps(real, others) or overlaps(spelt, others) or os.path.isfile(real):
            problem = f"{spelt} is a file, or overlaps a grant or another store"
            raise reader.error((*where, "stores", index), problem, "Name a folder of its own, outside the grants.")
        others.append(real)


def _check_ports(program: Program, where: Where, reader: Reader) -> None:
    granted = {endpoint for text in program.network for endpoint in endpoints(text)}
    for index, port in enumerate(program.ports):
        if port > MAX_PORT:
            raise reader.error((*where, "ports", index), f"{port} is no port", f"Give at most {MAX_PORT}.")
        if ("localhost", port) in granted or ("127.0.0.1", port) in granted:
            problem = f"the program cannot listen on {port} and also reach the host's"
            raise reader.error((*where, "ports", index), problem, "Remove it here or under `network`.")


def check_reach(
    env: dict[str, str], paths: dict[str, tuple[str, ...]], where: Where, files: Files, reader: Reader
) -> None:
    """Check the names of a sandbox's variables, and refuse extra paths that are hidden."""
    for name in env:
        if not re.fullmatch(r"[^=\0]+", name):
            raise reader.error((*where, "env", name), "this is not a variable's name", "Write NAME: value.")
    for key, spellings in paths.items():
        for index, spelt in enumerate(spellings):
            try:
                if not spelt.startswith("/"):
                    continue
                if found := files.denial_for(real_path(spelt, reader.writable), "read", is_dir=True):
                    _, rule = found
                    raise BadValue(f"{spelt} is hidden (rule: {rule})", "If you mean it, lift that with files.except.")
            except BadValue as bad:
                raise reader.error((*where, key, index), bad.problem, bad.fix) from None


def _decide_example(programs: dict[str, Program], key: str, words: tuple[str, ...], files: Files) -> Decision:
    """Decide on one of a program's `examples`, as if it ran in the first grant."""
    grant = files.grants[0].path if files.grants else "/"
    program_files = files_for(files, grant, programs[key])
    if not program_files.grants:  # the policy's folders do not exist on this machine
        program_files = replace(program_files, grants=(Grant("/", write=False),))

    def decide(word: str) -> Decision:
        path = argument_path(program_files, grant, word)
        return decide_path(program_files, path, "read", os.path.isdir(path))

    return decide_command(programs, (*key.split(), *words), decide)


def _risks(key: str, program: Program, files: Files) -> Iterator[str]:
    """Yield the reasons why allowing this program amounts to running any code."""
    name = os.path.basename(key.split()[0])
    writable = files.write_roots
    if _RUNS_ARGUMENTS.fullmatch(name) and (program.options or program.arguments or writable):
        yield "it is a shell, an interpreter or a launcher"
    if writable and _RUNS_FILES.fullmatch(name):
        yield "it runs what files in a write grant say"
    places = [*program.path, key] if key.startswith("/") else program.path
    named = [os.path.normpath(os.path.join(grant, place)) for grant in writable for place in places]
    if any(within_any(path, writable) or within_any(os.path.realpath(path), writable) for path in named):
        yield "it is looked up inside a write grant"
