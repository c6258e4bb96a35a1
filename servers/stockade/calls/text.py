"""Text on its way to a model, a log or a terminal."""

import re
from collections.abc import Iterable


def encodable(text: str) -> str:
    """Mark the bytes of a file name that are not UTF-8."""
    return text if text.isascii() else text.encode(errors="surrogateescape").decode(errors="replace")


def one_line(text: str) -> str:
    """Spell out control and invisible characters, so that a name cannot pose as a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable(text: str) -> str:
    return "\n".join(map(one_line, text.split("\n")))


def fit(lines: Iterable[str], chars: int) -> tuple[list[str], bool]:
    """As many lines as `chars` holds once they are joined, and whether more were left."""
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
    return re.sub(r"(://[^/:@\s]{0,200}:)\S{0,1000}@|(password ?= ?)[^\s&\"]+", _starred, text, flags=re.IGNORECASE)


def _starred(found: re.Match[str]) -> str:
    return f"{found[1]}***@" if found[1] else f"{found[2]}***"


def lines_of(*parts: str) -> str:
    """Those that are not empty, one to a line."""
    return "\n".join(part for part in parts if part)


def some_of(names: Iterable[str], most: int = 12) -> str:
    every = list(names)
    shown = ", ".join(name[:200] for name in every[:most])
    return f"{shown} and {len(every) - most} more" if len(every) > most else shown
