"""Globs from the model, matched against a path below the folder that is searched."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

from stockade.calls.text import one_line, unescaped
from stockade.calls.tool import Failure
from stockade.worker.spellings import has_other_spellings
from stockade_policy.patterns import composed

MAX_STARS = 4  # a backtracking match takes time to this power
MAX_ALTERNATIVES = 200
_NEVER = "(?!)"
_PLAIN = re.compile(r"[\w .@+-]+", re.ASCII)
_ESCAPE = re.compile(r"\\(?:[nrt\\]|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


def matcher(patterns: Sequence[str], *, anywhere: bool = False) -> Callable[[str], object]:
    """Return a test for paths. With `anywhere`, a pattern without a slash matches a name at any depth."""
    if not patterns:
        return lambda path: False
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.EXTGLOB | glob.NEGATE | glob.NEGATEALL
    if anywhere:
        flags |= glob.MATCHBASE
    cleaned = [_cleaned(pattern) for pattern in patterns]
    for pattern in cleaned:
        parts = re.split(r"[/,]", pattern)
        if parts.count("**") > MAX_STARS or any(len(re.findall(r"\*+", part)) > MAX_STARS for part in parts):
            raise Failure(f"A glob may have {MAX_STARS} `**`, and {MAX_STARS} `*` in a name. Simplify it.")
    try:
        wanted, unwanted = glob.translate(cleaned, flags=flags, limit=MAX_ALTERNATIVES)
        matches = _any_of(wanted)
        rejects = _any_of(unwanted)
    except Exception:  # wcmatch has no public name for the exception that its limit raises
        raise Failure(f"The glob is malformed, or has over {MAX_ALTERNATIVES} alternatives.") from None
    if any(map(has_other_spellings, patterns)):
        return lambda path: matches(composed(path)) and not rejects(composed(path))
    if not unwanted:
        return matches
    return lambda path: matches(path) and not rejects(path)


def _cleaned(pattern: str) -> str:
    return composed(_ESCAPE.sub(_unescape_listed, pattern)).removeprefix("./").rstrip("/")


def _unescape_listed(escape: re.Match[str]) -> str:
    """Undo an escape only if a listing would write it. Any other backslash is a part of the glob's own syntax."""
    character = unescaped(escape[0])
    return character if one_line(character) == escape[0] else escape[0]


def is_plain(pattern: str) -> bool:
    return not re.search(r"[*?\[{(!]", pattern)


def names_folder(pattern: str) -> Callable[[str], bool]:
    """Return a test of whether the pattern spells out a folder's name, as `.venv*/**` and `**/{dist,build}/*.js` do."""
    folders = "" if pattern.startswith("!") else _cleaned(pattern).rpartition("/")[0]
    parts = [part for part in re.split(r"[/{},()|]", folders) if part.strip("*?")]
    if not parts:
        return lambda name: False
    return lambda name: any(fnmatchcase(composed(name), part) for part in parts)


def may_hold_match(pattern: str) -> Callable[[str], bool]:
    """Return a test that is false for a folder that the pattern's first names rule out, as `src/**` does `docs`."""
    names = _cleaned(pattern).split("/")
    start = "".join(f"{name}/" for name in takewhile(_PLAIN.fullmatch, names[:-1]))
    return lambda folder: start.startswith(f"{folder}/") or f"{folder}/".startswith(start)


def _any_of(regexes: Sequence[str]) -> Callable[[str], object]:
    return re.compile("|".join(regexes) or _NEVER).match
