"""How people spell single values. Each parser raises `BadValue` with a line on how to mend it."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import cache

from stockade_policy.model import GB, KB, MB

_SIZES = {"": 1, "b": 1} | {
    letter + suffix: size for letter, size in (("k", KB), ("m", MB), ("g", GB)) for suffix in ("", "b", "ib")
}
_DURATIONS = {
    name: seconds
    for names, seconds in (
        (("ms",), 0.001),
        (("", "s", "sec", "secs", "second", "seconds"), 1),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hour", "hours"), 3600),
    )
    for name in names
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_QUANTITY = re.compile(r"(\d[\d_]{0,18}(?:\.\d{1,9})?) *([a-z]*)")


class BadValue(Exception):
    def __init__(self, problem: str, mend: str) -> None:
        super().__init__(problem)
        self.problem, self.mend = problem, mend


class Unset(BadValue):
    pass


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or else all of them."""
    spelt = {re.sub(r"[-_ ]", "", choice).lower(): choice for choice in choices}
    if near := get_close_matches(re.sub(r"[-_ ]", "", word[:100]).lower(), spelt, n=1):
        return f"Did you mean '{spelt[near[0]]}'?"
    return f"Use one of: {', '.join(spelt.values())}." if spelt else "Remove it."


def expand(text: str, own: Mapping[str, str]) -> str:
    """Fill in `${NAME}`. An empty variable counts as unset, since `${ROOT}/` would grant `/`."""

    def value(found: re.Match[str]) -> str:
        if found[1]:
            return found[0][1:]
        if found[2] in own:
            return own[found[2]]
        if not os.environ.get(found[2]):
            raise Unset(
                f"the variable {found[2]} is not set",
                f"Set {found[2]} in the environment that starts Stockade, or write the value here.",
            )
        return os.environ[found[2]]

    return re.sub(r"\$(\$)?\{([^}]*)\}", value, text)


def path(text: str, base: str) -> str:
    if not text.strip():
        raise BadValue("the path is empty", "Name a path, or remove the entry.")
    if re.match(r"[A-Za-z]:[\\/]", text):
        raise BadValue(f"'{text}' is a Windows path", "Use the Linux path, such as /mnt/c/Users/me.")
    return "/" + os.path.normpath(os.path.join(base, os.path.expanduser(text))).lstrip("/")


def _quantity(text: str, units: dict[str, float] | dict[str, int], kind: str, example: str) -> float:
    found = _QUANTITY.fullmatch(text.strip().lower())
    if not found or found[2] not in units:
        raise BadValue(f"'{text}' is not {kind}", f"Write it like {example}.")
    return float(found[1].replace("_", "")) * units[found[2]]


def size(text: str) -> int:
    return int(_quantity(text, _SIZES, "a size", "512KB, 16MB or 1 GB"))


def seconds(text: str) -> float:
    return _quantity(text, _DURATIONS, "a duration", "10, 10s or 2m")


def integer(text: str) -> int:
    number = _quantity(text, {"": 1}, "a whole number", "6000")
    if "." in text:  # 6.000 is six in one country and six thousand in another
        raise BadValue(f"'{text}' is not a whole number", "Write it like 6000.")
    return int(number)


def boolean(text: str) -> bool:
    if (word := text.strip().lower()) not in _BOOLEANS:
        raise BadValue(f"'{text}' is neither true nor false", "Write true or false.")
    return _BOOLEANS[word]


def endpoints(text: str) -> list[tuple[str, int]]:
    """With no port, the two of the web."""
    found = re.fullmatch(r"(?:((?:\*\.)?\w[\w.-]*)|\[([\da-f:.]+)\])(?::(\d{1,5}))?", text.strip().lower(), re.ASCII)
    if not found or not 0 < int(found[3] or 1) < 1 << 16:
        raise BadValue(
            f"'{text}' is not a host and port", "Write it like pypi.org, *.example.com:443 or localhost:5432."
        )
    return [((found[1] or found[2]).rstrip("."), port) for port in ([int(found[3])] if found[3] else [443, 80])]


@cache
def regex(text: str) -> Callable[[str], object]:
    """In linear time, since the model chooses what is matched."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        matcher: Callable[[str], object] = re2.compile(text, options).fullmatch
    except re2.error:
        raise BadValue(f"'{text}' is not a regular expression", "Use RE2 syntax, with no look-around.") from None
    return matcher
