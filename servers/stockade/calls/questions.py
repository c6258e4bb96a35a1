"""Formats a question to the person. A yes covers only what they could read, so nothing in it is cut or invisible.

Invisible characters are spelt out between ⟨ and ⟩. In quoted text ⟨ is spelt out too, so two texts never look the same.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby

MAX_QUESTION = 1_000_000  # characters
MAX_THROUGH_CLIENT = 100_000
SHORT_CHARS = 1000
SHORT_LINES = 15
MAX_SPACES = 40  # in a row
MAX_BLANK_LINES = 2
MAX_MARKS = 4  # combining marks on one letter; more can cover the lines around it
BAR = "  |"  # starts each line of a quoted text, so that it cannot pose as one of ours

_CHARACTER_NAMES = {" ": "space", "\t": "tab", "\n": "line break", "\r": "carriage return"}
# Python counts these as printable, but they draw nothing: fillers, variation selectors and blank symbols.
_DRAWS_NOTHING = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U00016fe4\U0001d159\U000e0100-\U000e01ef]"
)
_UNUSUAL = re.compile(rf"[^ -~\n]+| {{{MAX_SPACES + 1},}}")
_BLANK_LINES = re.compile(rf"\n{{{MAX_BLANK_LINES + 2},}}")


def _spell_out(text: str) -> str:
    pieces = []
    for character, run in groupby(text):
        name, count = _CHARACTER_NAMES.get(character, f"U+{ord(character):04X}"), len(list(run))
        pieces.append(f"⟨{name}⟩" if count == 1 else f"⟨{name} *{count}⟩")
    return "".join(pieces)


def _visibility(character: str) -> str:
    if character == " " or not character.isprintable() or _DRAWS_NOTHING.match(character):
        return "invisible"
    return "mark" if unicodedata.category(character)[0] == "M" else "plain"


def _legible_run(found: re.Match[str]) -> str:
    pieces = []
    for kind, characters in groupby(found[0], _visibility):
        run = "".join(characters)
        is_spelt = kind == "invisible" or (kind == "mark" and len(run) > MAX_MARKS)
        pieces.append(_spell_out(run) if is_spelt else run)
    return "".join(pieces)


def legible(text: str) -> str:
    """Spell out invisible characters and long runs of blanks. Applying this twice changes nothing more."""
    return _BLANK_LINES.sub(lambda found: _spell_out(found[0]), _UNUSUAL.sub(_legible_run, text))


def unambiguous(text: str) -> str:
    """Make the text legible, and also spell out ⟨, so that the text cannot imitate a spelt-out character."""
    return legible(text.replace("⟨", _spell_out("⟨")))


def quoted(label: str, text: str) -> Iterator[str]:
    """Yield the lines that quote an untrusted text under a label."""
    lines = unambiguous(text).split("\n")
    if len(lines) == 1:
        yield f'{label}: "{lines[0]}"'
        return
    yield f"{label}:"
    for line in lines:
        words = line.rstrip(" ")
        yield f"{BAR} {words}{_spell_out(line[len(words) :])}" if line else BAR


def as_shown(question: str) -> str:
    """Return the question as the person will see it.

    A client may silently cut a long text. So a long question starts by naming its last line. That line holds a hash of
    the text, so quoted text cannot forge it.
    """
    text = legible(question)
    if len(text) <= SHORT_CHARS and text.count("\n") < SHORT_LINES:
        return text
    end = f"End of question {hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return f'Agree only if you can read this down to "{end}".\n{text}\n{end}'
