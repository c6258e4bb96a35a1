"""Parsers for a policy's single values. Each raises `BadValue` with a line on how to fix the value."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from urllib.parse import urlsplit

from stockade_policy.model import GB, KB, MB

MAX_PORT = 65535

_SIZES = {
    **dict.fromkeys(("", "b"), 1),
    **dict.fromkeys(("k", "kb", "kib"), KB),
    **dict.fromkeys(("m", "mb", "mib"), MB),
    **dict.fromkeys(("g", "gb", "gib"), GB),
    **dict.fromkeys(("t", "tb", "tib"), 1024 * GB),
}
_DURATIONS = {
    "ms": 0.001,
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 24 * 3600),
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_VARIABLE = re.compile(r"\$(?P<escaped>\$)?\{(?P<name>[^}]*)\}")
_ENDPOINT = re.compile(r"(?:(?P<name>(?:\*\.)?\w[\w.-]*)|\[(?P<ipv6>[\da-f:.]+)\])(?::(?P<port>\d{1,5}))?", re.ASCII)
_QUANTITY = re.compile(r"(?P<number>\d[\d_]{0,18}(?:\.\d{1,9})?) *(?P<unit>[a-z]*)")


class BadValue(Exception):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix


class UnsetVariable(BadValue):
    """A value uses an environment variable that is unset or empty."""

    pass


def _without_separators(word: str) -> str:
    return re.sub(r"[-_ ]", "", word).lower()


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or else all of them."""
    by_letters = {_without_separators(choice): choice for choice in choices}
    if not by_letters:
        return "Remove it."
    if nearest := get_close_matches(_without_separators(word[:100]), by_letters, n=1):
        return f"Did you mean '{by_letters[nearest[0]]}'?"
    return f"Use one of: {', '.join(by_letters.values())}."


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Fill in `${NAME}`. An empty variable counts as unset, since `${ROOT}/` would grant `/`."""
    if optional := re.fullmatch(r"\$\{(\w+):-\}", text):  # a lone `${NAME:-}` may be empty
        return variables.get(optional[1]) or os.environ.get(optional[1], "")

    def value(found: re.Match[str]) -> str:
        name = found["name"]
        if found["escaped"]:
            return found[0].removeprefix("$")
        if name in variables:
            return variables[name]
        if not os.environ.get(name):
            raise UnsetVariable(
                f"the variable {name} is not set",
                f"Set {name} in the environment that starts Stockade, or write the value here.",
            )
        return os.environ[name]

    return _VARIABLE.sub(value, text)


def escape(text: str) -> str:
    """The spelling that `expand` turns back into `text`."""
    return _VARIABLE.sub(r"$\g<0>", text)


def path(text: str, base: str) -> str:
    if not text.strip():
        raise BadValue("the path is empty", "Name a path, or remove the entry.")
    if re.match(r"[A-Za-z]:[\\/]", text):
        raise BadValue(f"'{text}' is a Windows path", "Use the Linux path, such as /mnt/c/Users/me.")
    return "/" + os.path.normpath(os.path.join(base, os.path.expanduser(text))).lstrip("/")


def _quantity(text: str, units: dict[str, float] | dict[str, int], kind: str, example: str) -> float:
    found = _QUANTITY.fullmatch(text.strip().lower())
    if not found or found["unit"] not in units:
        raise BadValue(f"'{text}' is not {kind}", f"Write it like {example}.")
    return float(found["number"].replace("_", "")) * units[found["unit"]]


def size(text: str) -> int:
    return int(_quantity(text, _SIZES, "a size", "512KB, 16MB or 1 GB"))


def seconds(text: str) -> float:
    return _quantity(text, _DURATIONS, "a duration", "10, 10s, 2m or 7d")


def integer(text: str) -> int:
    number = _quantity(text, {"": 1}, "a whole number", "6000")
    if "." in text:  # 6.000 is six in one country and six thousand in another
        raise BadValue(f"'{text}' is not a whole number", "Write it like 6000.")
    return int(number)


def is_boolean(text: str) -> bool:
    return text.strip().lower() in _BOOLEANS


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word not in _BOOLEANS:
        raise BadValue(f"'{text}' is neither true nor false", "Write true or false.")
    return _BOOLEANS[word]


def endpoints(text: str) -> list[tuple[str, int]]:
    """Parse an endpoint into hosts and ports.

    A host with no port means 443 and 80. `public` means every port, given as 0.
    """
    found = _ENDPOINT.fullmatch(text.strip().lower())
    if not found or not 0 < int(found["port"] or 1) <= MAX_PORT:
        raise BadValue(
            f"'{text}' is not a host and port", "Write it like pypi.org, *.example.com:443, localhost:5432 or public."
        )
    host = (found["name"] or found["ipv6"]).rstrip(".")
    if found["port"]:
        return [(host, int(found["port"]))]
    return [(host, 0)] if host == "public" else [(host, 443), (host, 80)]


def endpoint_of(url: str) -> str:
    """The one host and port of an HTTP URL. No error repeats the URL, which may hold a key."""
    with suppress(ValueError, BadValue):
        parts = urlsplit(url)
        host = parts.hostname or ""
        port = parts.port or (443 if parts.scheme == "https" else 80)
        text = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if parts.scheme in ("http", "https") and "*" not in host and host != "public" and endpoints(text):
            return text
    raise BadValue("this is not an HTTP URL", "Write it like https://mcp.example.com/mcp.")


@cache
def regex(text: str) -> Callable[[str], object]:
    """Return a full-match function. It uses RE2, whose time is linear, since the model chooses the text to match."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        matcher: Callable[[str], object] = re2.compile(text, options).fullmatch
    except re2.error:
        raise BadValue(f"'{text}' is not a regular expression", "Use RE2 syntax, with no look-around.") from None
    return matcher
