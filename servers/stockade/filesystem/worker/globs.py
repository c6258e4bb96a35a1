"""Globs from the model, matched against a path below the folder that is searched."""

import re
from collections.abc import Callable, Sequence

from stockade.calls.tool import Failure

MAX_STARS = 4  # a backtracking match takes time to this power
MAX_ALTERNATIVES = 200
_NEVER = "(?!)"


def matcher(patterns: Sequence[str], *, anywhere: bool = False) -> Callable[[str], object]:
    """With `anywhere`, a pattern without a slash matches a name at any depth."""
    if not patterns:
        return lambda path: False
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.EXTGLOB | glob.NEGATE | glob.NEGATEALL
    if anywhere:
        flags |= glob.MATCHBASE
    cleaned = [pattern.removeprefix("./").rstrip("/") for pattern in patterns]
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
    if not unwanted:
        return matches
    return lambda path: matches(path) and not rejects(path)


def _any_of(regexes: Sequence[str]) -> Callable[[str], object]:
    return re.compile("|".join(regexes) or _NEVER).match
