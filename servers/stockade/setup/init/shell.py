"""Which programs a shell script runs. A word that it only prints, tests or passes on is not one of them."""

import os
import re
import shlex
from collections.abc import Iterator

MAX_DEPTH = 5  # of scripts within scripts

_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? *["']?([A-Za-z_]\w*)["']?([^\n]*)\n.*?(?:^\t*\1$|\Z)""", re.S | re.M)
_SUBSTITUTION = re.compile(
    r"""(?P<inert>\\.|'[^'\n]*'|(?<!\S)\#[^\n]*) | \$\((?P<new>[^()]*)\) | `(?P<old>[^`]*)`""", re.VERBOSE
)
_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)
    | (?P<redirection>[0-9]?[<>]++&?[ \t]*[^\s;&|()]*)
    | (?P<operator>[;&|()\n])
    | (?P<word>(?:'[^']*' | "(?:\\.|[^"\\])*+" | \\. | [^\s;&|()<>'"\\])++)""",
    re.VERBOSE | re.DOTALL,
)
_FUNCTION = re.compile(r"^[ \t]*(?:function +)?([\w-]+) *\(\)", re.MULTILINE)
_CASE_LABEL = re.compile(r"(^|;;|\bin )[ \t]*+[\w*|.-]++\)", re.MULTILINE)
_ASSIGNMENT = re.compile(r"\w+=")
_KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "!", "{", "time", "exec", "command")
# Each goes on to run the first word after its own options.
_LAUNCHERS = (
    "env", "nice", "nohup", "timeout", "xargs", "stdbuf", "cross-env", "dotenv", "npx",
    "uv run", "poetry run", "pnpm exec", "npm exec", "yarn exec", "bundle exec",
)  # fmt: skip
_OPTIONS_WITH_A_VALUE = ("-I", "-u", "-e", "-p", "--with", "--group", "--extra", "--python", "--package", "--project")
_SHELLS = ("sh", "bash", "dash", "zsh", ".", "source")


def programs_run(script: str, depth: int = 0) -> Iterator[str]:
    """Each as it is spelt. A file that is given to a shell comes with a slash, like any other path."""
    if depth > MAX_DEPTH:
        return
    script = _HERE_DOCUMENT.sub(r"\2", script.replace("\r\n", "\n").replace("\\\n", " "))
    script, inner = _without_substitutions(script)
    functions = set(_FUNCTION.findall(script))
    for text in (_CASE_LABEL.sub(r"\1;", script), *inner):
        for words in _commands(text):
            yield from (name for name in _run_by(words, depth) if name not in functions)


def _without_substitutions(script: str) -> tuple[str, list[str]]:
    """The script with `$_` for each `$(...)`, and the commands that were there."""
    inner = []

    def take(found: re.Match[str]) -> str:
        if found["inert"]:
            return found[0]
        inner.append(found["new"] or found["old"] or "")
        return "$_"

    for _ in range(MAX_DEPTH):
        script = _SUBSTITUTION.sub(take, script)
    return script, inner


def _commands(script: str) -> Iterator[list[str]]:
    words: list[str] = []
    for token in _TOKEN.finditer(script):
        if token["word"]:
            words += shlex.split(token["word"]) if re.search(r"""['"\\]""", token["word"]) else [token["word"]]
        elif token["operator"]:
            yield words
            words = []
    yield words


def _run_by(words: list[str], depth: int) -> Iterator[str]:
    start = next((at for at, word in enumerate(words) if word not in _KEYWORDS and not _ASSIGNMENT.match(word)), None)
    if start is None or words[start].startswith("-") or depth > MAX_DEPTH:  # `command -v` only looks a program up
        return
    program, *arguments = words[start:]
    yield program
    name = os.path.basename(program)
    if name in _LAUNCHERS:
        yield from _run_by(_after_options(arguments), depth + 1)
    elif arguments and f"{name} {arguments[0]}" in _LAUNCHERS:
        yield from _run_by(_after_options(arguments[1:]), depth + 1)
    elif name == "find" and "-exec" in arguments:
        yield from _run_by(arguments[arguments.index("-exec") + 1 :], depth + 1)
    elif name == "concurrently":
        for text in _after_options(arguments):
            yield from programs_run(text, depth + 1)
    elif name in _SHELLS and (operands := [word for word in arguments if not word.startswith("-")]):
        if any(re.fullmatch(r"-[a-z]*c", word) for word in arguments):
            yield from programs_run(operands[0], depth + 1)
        else:
            yield os.path.join(".", operands[0])


def _after_options(words: list[str]) -> list[str]:
    for at, word in enumerate(words):
        is_value = word[:1].isdigit() or (at > 0 and words[at - 1] in _OPTIONS_WITH_A_VALUE)
        if not word.startswith("-") and not is_value:
            return words[at:]
    return []
