"""Which argument lists may run. Pure: the caller decides on the paths among them.

A spelling that programs read in different ways, such as `-qx` or `-kfoo`, is refused and not guessed at.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence

from stockade_policy import scalars
from stockade_policy.decision import Decision, allow, deny
from stockade_policy.model import Matches, Program, WordKind

_SHELL_WORDS = frozenset({"|", "||", "&&", ";", ">", ">>", "<", "2>&1"})
_NO_SHELL = 'There is no shell: give one program as a list of words, such as ["pytest", "-q"].'


def find(programs: Mapping[str, Program], argv: Sequence[str]) -> str | None:
    """The longest key that the command starts with."""
    keys = [key for key in programs if key.split() == list(argv[: len(key.split())])]
    return max(keys, key=lambda key: len(key.split()), default=None)


def _spelt(kind: WordKind) -> str:
    if isinstance(kind, Matches):
        return f"/{kind.matches}/"
    return kind.upper() if isinstance(kind, str) else f"({'|'.join(kind)})"


def _has_grammar(program: Program) -> bool:
    return program.exact is None or bool(program.flags or program.options or program.arguments)


def usage(key: str, program: Program) -> list[str]:
    forms = [" ".join((key, *words)) for words in program.exact or ()]
    parts = [*program.flags, *(f"{name} {_spelt(kind)}" for name, kind in program.options.items())]
    parts += [f"{_spelt(program.arguments)}..."] if program.arguments else []
    return forms + [" ".join((key, *(f"[{part}]" for part in parts)))] * _has_grammar(program)


def decide_command(
    programs: Mapping[str, Program], argv: Sequence[str], decide_path: Callable[[str], Decision]
) -> Decision:
    key = find(programs, argv)
    if key is None:
        name = " ".join(argv[: 1 + any(key.split()[0] == argv[0] for key in programs)])
        instead = _NO_SHELL if " " in argv[0] else f"Allowed: {', '.join(programs) or 'none'}."
        return deny("command.programs", f"{json.dumps(name[:200])} is not an allowed program", instead)
    program, words, rule = programs[key], tuple(argv[len(key.split()) :]), f"command.programs.{key}"
    if words in (program.exact or ()):
        return allow(f"{rule}.exact")
    instead = f"Allowed: {'; '.join(usage(key, program))}." + f" {_NO_SHELL}" * bool(_SHELL_WORDS.intersection(words))
    if not _has_grammar(program):
        return deny(f"{rule}.exact", f"these are not the allowed arguments of {key}", instead)
    rest = iter(words)
    for word in rest:
        name, joined, tail = word.partition("=")
        value: str | None = word
        if word in program.flags:
            continue
        if word in program.options:
            where, kind, value = f"options[{word}]", program.options[word], next(rest, None)
        elif joined and name.startswith("--") and name in program.options:
            where, kind, value = f"options[{name}]", program.options[name], tail
        elif (
            word.startswith("-")
            and word != "-"
            and not (isinstance(program.arguments, tuple) and word in program.arguments)
        ):
            advice = "Write each flag and value as a word of its own, and a file such as -x as ./-x."
            return deny(f"{rule}.flags", f"{json.dumps(word[:200])} is not an allowed flag", f"{advice} {instead}")
        elif program.arguments is None:
            return deny(f"{rule}.arguments", f"{key} may take no argument such as {json.dumps(word[:200])}", instead)
        else:
            where, kind = "arguments", program.arguments
        if value is None:
            return deny(f"{rule}.{where}", f"{word} needs a value", instead)
        if problem := _misfit(kind, value, apart=word in program.options or value is word):
            return deny(f"{rule}.{where}", f"{json.dumps(value[:200])} {problem}", instead)
        if kind == "path" and (decision := decide_path(value)).denied:
            return decision
    return allow(rule)


def _misfit(kind: WordKind, value: str, *, apart: bool) -> str:
    if isinstance(kind, tuple):
        return "" if value in kind else "is not one of the choices"
    if kind == "integer":
        return "" if re.fullmatch(r"-?[0-9]{1,20}", value) else "is not an integer"
    # Where an option's value is optional, a program reads this as the next flag.
    if apart and value.startswith("-") and value != "-":
        return "could be read as a flag"
    if kind == "path" and (value.startswith("@") or value in _SHELL_WORDS):  # many programs read @FILE for arguments
        return "does not look like a path (write ./ before it if it is one)"
    return "does not match" if isinstance(kind, Matches) and not scalars.regex(kind.matches)(value) else ""
