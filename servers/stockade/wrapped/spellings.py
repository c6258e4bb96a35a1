"""The ways in which a program ordinarily escapes a text: for a URL, JSON, HTML or its own language's strings."""

import re
from functools import lru_cache
from itertools import groupby

_BACKSLASH = r"(?:\\|%5[Cc]){1,4}"  # JSON may be inside JSON, or inside a URL
_LETTERS = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}


def _escapes(char: str) -> list[str]:
    """Those in which case does not matter."""
    utf8 = char.encode(errors="surrogatepass")
    utf16 = char.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    return [
        "".join(f"%(?:25)?{byte:02x}" for byte in utf8),
        "".join(f"{_BACKSLASH}u{unit}" for unit in utf16),
        "".join(f"{_BACKSLASH}x{byte:02x}" for byte in utf8),
        *([f"{_BACKSLASH}x{ord(char):02x}"] if 127 < ord(char) < 256 else []),
        f"&#(?:0*{ord(char)}|x0*{ord(char):x});",
        *([f"&{_ENTITIES[char]};"] if char in _ENTITIES else []),
    ]


def _run(char: str, count: int) -> str:
    if char.isascii() and char.isalnum():
        return char * count
    escaped = f"(?i:{'|'.join(_escapes(char))})"
    if char == "\\":  # as one run, since there are very many ways to divide it
        return rf"(?:%(?:25)?5[Cc]|\\u005[Cc]|&#92;|\\){{{count},{4 * count}}}"
    ways = [escaped, re.escape(char)]
    if char in _LETTERS:
        ways.append(_BACKSLASH + _LETTERS[char])
    elif char in "\"'/":
        ways.append(f"{_BACKSLASH}(?:{char}|(?i:%{ord(char):02x}))")
    elif char == " ":
        ways.append(r"\+")
    return f"(?:{'|'.join(ways)}){{{count}}}"


@lru_cache(maxsize=4096)
def spellings(text: str) -> re.Pattern[str]:
    """Encoders differ in which characters they escape, so each may be escaped or not."""
    return re.compile("".join(_run(char, len(list(run))) for char, run in groupby(text)))


@lru_cache(maxsize=4096)
def never_escaped(text: str) -> str:
    """The longest part that is in every spelling. It is far quicker to look for."""
    return max(re.split(r"[^A-Za-z0-9]+", text), key=len)
