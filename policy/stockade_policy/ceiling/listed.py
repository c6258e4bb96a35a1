"""Which of the ceiling's entries a command falls under."""

import os
from collections.abc import Mapping, Sequence

from stockade_policy import commands
from stockade_policy.model import Program

ANY = "*"  # as the name of a program or server, it stands for all that are not listed


def as_listed(listed: Mapping[str, Program], argv: Sequence[str]) -> tuple[str, ...]:
    """Return the command with its program spelt as in the ceiling entry that covers it. Empty if no entry does.

    If the ceiling has a `"*"` entry, programs are also matched by base name. Otherwise a policy could move a listed
    program under `"*"` by giving another path to it.
    """
    names = [argv[0]]
    if ANY in listed:
        names += [key.split()[0] for key in listed if os.path.basename(key.split()[0]) == os.path.basename(argv[0])]
        names.append(ANY)
    spellings = ((name, *argv[1:]) for name in names)
    return next((words for words in spellings if commands.find(listed, words)), ())
