"""Which name on the disk is meant by a name as the model spells it."""

import re
from collections.abc import Collection

from stockade.calls.text import encodable, one_line, some_of, unescaped
from stockade.calls.tool import Failure
from stockade_policy.patterns import composed


def has_other_spellings(name: str) -> bool:
    return "\\" in name or not name.isascii()


def candidates_for(asked: str, names: Collection[str]) -> list[str]:
    """The names that `asked` may stand for: as a listing shows them, or with their accents in another form."""
    plain = unescaped(asked)
    ambiguous = [name for name in names if has_other_spellings(name) or not name.isprintable() or name == plain]
    composed_forms = composed(asked), composed(plain)
    return [
        name
        for name in ambiguous
        if composed(name) in composed_forms or composed(one_line(name)) in composed_forms or encodable(name) == asked
    ]


def choose_name(asked: str, candidates: Collection[str]) -> str:
    """Choose among the results of `candidates_for`, or return `asked` if there are none.

    An exact spelling beats another accent form. If several names remain, the call fails and lists them.
    """
    exact = [name for name in candidates if asked in (name, one_line(name)) or name == unescaped(asked)]
    found = exact or list(candidates)
    if len(found) > 1:
        spellings = some_of(sorted(map(_escaped_to_ascii, found)))
        raise Failure(f"'{one_line(asked)}' could mean {len(found)} names that look alike. Use one of: {spellings}")
    return found[0] if found else asked


def _escaped_to_ascii(name: str) -> str:
    def spell(found: re.Match[str]) -> str:
        code = ord(found[0])
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return re.sub(r"[^ -~]|\\", spell, name)
