"""Which of the ceiling's entries a command falls under."""

import os
from collections.abc import Mapping, Sequence

from stockade_policy import commands
from stockade_policy.model import Program

ANY = "*"  # as the name of a program or server: each that is not listed


def as_listed(listed: Mapping[str, Program], argv: Sequence[str]) -> tuple[str, ...]:
    """The command as an entry spells its program, if one does. No other path makes it one of `"*"`'s."""
    names = [argv[0]]
    if ANY in listed:
        names += [key.split()[0] for key in listed if os.path.basename(key.split()[0]) == os.path.basename(argv[0])]
        names.append(ANY)
    spellings = ((name, *argv[1:]) for name in names)
    return next((words for words in spellings if commands.find(listed, words)), ())
