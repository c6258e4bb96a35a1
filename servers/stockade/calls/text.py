"""Escapes and shortens text for a model, a log or a terminal, and turns an escaped name back into the real one."""

import re
import unicodedata
from collections.abc import Iterable

# What `one_line` writes, and what git writes between quotes.
_ESCAPE = re.compile(
    r"""\\(?:x[0-9a-f]{2}|udc[89a-f][0-9a-f]|u(?!d[89a-f])[0-9a-f]{4}|U00(?:0[1-9a-f]|10)[0-9a-f]{4}"""
    r"""|[0-3][0-7]{2}|[abfnrtv"\\])"""
)


def encodable(text: str) -> str:
    """Replace the bytes of a file name that are not UTF-8 with U+FFFD."""
    return text if text.isascii() else text.encode(errors="surrogateescape").decode(errors="replace")


def one_line(text: str) -> str:
    """Spell out control and invisible characters, so that a name cannot pose as a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def unescaped(text: str) -> str:
    """Turn each escape back into its character, or its byte."""
    return _ESCAPE.sub(_decode_escape, text).encode(errors="surrogateescape").decode(errors="surrogateescape")


def _decode_escape(escape: re.Match[str]) -> str:
    character = escape[0].encode().decode("unicode_escape")
    if escape[0][1].isdigit():  # octal, for one byte
        return character.encode("latin-1").decode(errors="surrogateescape")
    return character


def accent_forms(path: str) -> list[str]:
    """The path itself, and with its accents composed and decomposed."""
    return [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]


def printable(text: str) -> str:
    return "\n".join(map(one_line, text.split("\n")))


def fit(lines: Iterable[str], chars: int) -> tuple[list[str], bool]:
    """Return as many lines as fit into `chars` once they are joined, and whether any were left out."""
    kept: list[str] = []
    chars += 1
    for line in lines:
        chars -= len(line) + 1
        if chars < 0:
            return kept, True
        kept.append(line)
    return kept, False


def size(count: int) -> str:
    if count < 1024:
        return f"{count} B"
    power = min((count.bit_length() - 1) // 10, 4)
    return f"{count / 1024**power:.2f} {'KMGT'[power - 1]}B"


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def without_passwords(text: str) -> str:
    return re.sub(
        r"(://[^/:@\s]{0,200}:)\S{0,1000}@|(password ?= ?)[^\s&\"]+", _mask_password, text, flags=re.IGNORECASE
    )


def _mask_password(found: re.Match[str]) -> str:
    return f"{found[1]}***@" if found[1] else f"{found[2]}***"


def lines_of(*parts: str) -> str:
    """Join the parts that are not empty, one to a line."""
    return "\n".join(part for part in parts if part)


def some_of(names: Iterable[str], most: int = 12) -> str:
    """Join the first `most` names with commas, and say how many more there are."""
    every = list(names)
    shown = ", ".join(name[:200] for name in every[:most])
    return f"{shown} and {len(every) - most} more" if len(every) > most else shown
