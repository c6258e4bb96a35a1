"""Removes terminal escapes and progress displays from a program's output, since a model has no use for them."""

import re

# Sequences with parameters, those with a text such as a window's title, and the short ones.
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,200}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[ -/]{0,4}[0-~])?")
_DOTS = re.compile(r"\.{200,}")
_PROGRESS_LINES = re.compile(r"(?:^[.sx·]{20,}+ *+(?:\[ *\d+%\]|\d+ ?/ ?\d+[ \d%()]*)?\n){4,}", re.MULTILINE)
_MAX_PLAIN_STATES = 3  # a line with no more states than this is not taken for a progress bar


def without_escapes(text: str) -> str:
    return _ESCAPE.sub("", text)


def _last_state(line: str) -> str:
    states = line.rstrip("\r").split("\r")
    return (
        line if len(states) <= _MAX_PLAIN_STATES else f"[... {len(states) - 1} updates of this line ...] {states[-1]}"
    )


def _first_and_last(found: re.Match[str]) -> str:
    first, *between, last = found[0].splitlines()
    return f"{first}\n[... {len(between)} more lines of progress ...]\n{last}\n"


def without_progress(text: str) -> str:
    """Return the text with progress displays shortened. A note marks each cut."""
    if "\r" in text:
        text = "\n".join(map(_last_state, text.split("\n")))
    text = _PROGRESS_LINES.sub(_first_and_last, text)
    return _DOTS.sub(lambda found: f"[... {len(found[0])} dots ...]", text)
