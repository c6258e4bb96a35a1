"""Which argument lists may run. Pure: the caller decides on the paths among them.

A spelling that programs read in different ways, such as `-qx` or `-kfoo`, is refused and not guessed at.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence

from stockade_policy import scalars
from stockade_policy.decision import Decision, allow, deny
from stockade_policy.model import Matches, Program, WordKind

_SHELL_OPERATORS = frozenset({"|", "||", "&&", ";", ">", ">>", "<", "2>&1"})
_NO_SHELL_HINT = 'There is no shell: give one program as a list of words, such as ["pytest", "-q"].'


def find(programs: Mapping[str, Program], argv: Sequence[str]) -> str | None:
    """Return the longest key of `programs` that the command starts with."""
    keys = [key for key in programs if key.split() == list(argv[: len(key.split())])]
    return max(keys, key=lambda key: len(key.split()), default=None)


def uses_shell_syntax(argv: Sequence[str]) -> bool:
    return not _SHELL_OPERATORS.isdisjoint(argv)


def placeholder(kind: WordKind) -> str:
    """Return the text that stands for a value of this kind in a usage line."""
    if isinstance(kind, Matches):
        return f"/{kind.matches}/"
    if isinstance(kind, str):
        return kind.upper()
    return f"({'|'.join(kind)})"


def _has_grammar(program: Program) -> bool:
    """Whether the rule allows commands to be built from flags, options and arguments, beyond its `exact` forms."""
    return program.exact is None or bool(program.flags or program.options or program.arguments)


def usage(key: str, program: Program) -> list[str]:
    if program.arguments == "any":
        return [f"{key} [ANY ARGUMENTS...]"]
    forms = [" ".join((key, *words)) for words in program.exact or ()]
    if _has_grammar(program):
        parts = [f"[{flag}]" for flag in program.flags]
        parts += [f"[{name} {placeholder(kind)}]" for name, kind in program.options.items()]
        if program.arguments:
            parts.append(f"[{placeholder(program.arguments)}...]")
        forms.append(" ".join((key, *parts)))
    return forms


def _quoted(word: str) -> str:
    return json.dumps(word[:200])


def _unknown_program(programs: Mapping[str, Program], argv: Sequence[str]) -> Decision:
    has_subcommands = any(key.split()[0] == argv[0] for key in programs)
    name = " ".join(argv[:2]) if has_subcommands else argv[0]
    allowed = ", ".join(programs) or "none"
    instead = _NO_SHELL_HINT if " " in argv[0] else f"Allowed: {allowed}."
    return deny("command.programs", f"{_quoted(name)} is not an allowed program", instead)


def decide_command(
    programs: Mapping[str, Program], argv: Sequence[str], decide_path: Callable[[str], Decision]
) -> Decision:
    key = find(programs, argv)
    if key is None:
        return _unknown_program(programs, argv)
    program = programs[key]
    words = tuple(argv[len(key.split()) :])
    rule = f"command.programs.{key}"
    if words in (program.exact or ()):
        return allow(f"{rule}.exact")
    if program.arguments == "any":
        return allow(f"{rule}.arguments")

    instead = f"Allowed: {'; '.join(usage(key, program))}."
    if uses_shell_syntax(words):
        instead += f" {_NO_SHELL_HINT}"
    if not _has_grammar(program):
        return deny(f"{rule}.exact", f"these are not the allowed arguments of {key}", instead)

    choices = program.arguments if isinstance(program.arguments, tuple) else ()
    remaining = iter(words)
    for word in remaining:
        if word in program.flags:
            continue
        name, equals, attached_value = word.partition("=")
        if word in program.options:  # --name value
            value = next(remaining, None)
            where = f"options[{word}]"
            kind = program.options[word]
            own_word = True
        elif equals and name.startswith("--") and name in program.options:  # --name=value
            value = attached_value
            where = f"options[{name}]"
            kind = program.options[name]
            own_word = False
        elif _looks_like_flag(word) and word not in choices:
            advice = "Write each flag and value as a word of its own, and a file such as -x as ./-x."
            return deny(f"{rule}.flags", f"{_quoted(word)} is not an allowed flag", f"{advice} {instead}")
        elif program.arguments is None:
            return deny(f"{rule}.arguments", f"{key} may take no argument such as {_quoted(word)}", instead)
        else:
            value = word
            where = "arguments"
            kind = program.arguments
            own_word = True

        if value is None:
            return deny(f"{rule}.{where}", f"{word} needs a value", instead)
        if problem := value_problem(kind, value, own_word=own_word):
            return deny(f"{rule}.{where}", f"{_quoted(value)} {problem}", instead)
        if kind == "path":
            decision = decide_path(value)
            if decision.denied:
                return decision
    return allow(rule)


def _looks_like_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def value_problem(kind: WordKind, value: str, *, own_word: bool) -> str:
    """Return why the value is refused, or an empty string if it is of this kind.

    `own_word` is true if the value is a separate word of the command, and false for `--name=value`.
    """
    if isinstance(kind, tuple):
        return "" if value in kind else "is not one of the choices"
    if kind == "integer":
        return "" if re.fullmatch(r"-?[0-9]{1,20}", value) else "is not an integer"
    # Where an option's value is optional, a program reads this as the next flag.
    if own_word and _looks_like_flag(value):
        return "could be read as a flag"
    # Many programs read more arguments from @FILE.
    if kind == "path" and (value.startswith("@") or value in _SHELL_OPERATORS):
        return "does not look like a path (write ./ before it if it is one)"
    if isinstance(kind, Matches) and not scalars.regex(kind.matches)(value):
        return "does not match"
    return ""
