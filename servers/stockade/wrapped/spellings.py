"""The ways in which a program ordinarily escapes a text: for a URL, JSON, HTML or its own language's strings."""

import re
from functools import lru_cache
from itertools import groupby

_BACKSLASH = r"(?:\\|%5[Cc]){1,4}"  # JSON may be inside JSON, or inside a URL
_LETTERS = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}


def _escapes(char: str) -> list[str]:
    """Return a pattern for each escape of the character in which case does not matter."""
    utf8 = char.encode(errors="surrogatepass")
    utf16 = char.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    escapes = [
        "".join(f"%(?:25)?{byte:02x}" for byte in utf8),
        "".join(f"{_BACKSLASH}u{unit}" for unit in utf16),
        "".join(f"{_BACKSLASH}x{byte:02x}" for byte in utf8),
    ]
    if 127 < ord(char) < 256:  # Latin-1
        escapes.append(f"{_BACKSLASH}x{ord(char):02x}")
    escapes.append(f"&#(?:0*{ord(char)}|x0*{ord(char):x});")
    if char in _ENTITIES:
        escapes.append(f"&{_ENTITIES[char]};")
    return escapes


def _pattern_for_run(char: str, count: int) -> str:
    """Return a pattern for `count` of this character in a row, each escaped or not."""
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
    """Return a pattern for every spelling of the text. Encoders differ, so each character may be escaped or not."""
    return re.compile("".join(_pattern_for_run(char, len(list(run))) for char, run in groupby(text)))


@lru_cache(maxsize=4096)
def never_escaped(text: str) -> str:
    """Return the longest part that is the same in every spelling. It is far quicker to look for than the pattern."""
    return max(re.split(r"[^A-Za-z0-9]+", text), key=len)
