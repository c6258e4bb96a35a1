"""The names under which editors and tools keep a copy of a file. A copy of a hidden file is hidden too."""

import re
from collections.abc import Iterator
from functools import lru_cache

from stockade_policy.patterns import Pattern

# In each form, the groups together give the original's name. RE2 must be able to read them too.
_FORMS = (
    r"([^/]+)~",
    r"([^/]+)\.~\d+~",  # Emacs, and `cp --backup=numbered`
    *(rf"([^/]+){joint}(?:bak|backup|bkp|orig|old|saved?|rej|tmp)(?:[._-]?\d[\d._-]*)?" for joint in (r"\.", "_", "-")),
    r"([^/]+)\.(?:bak|backup|orig|old)(\.[^./]+)",
    r"#([^/]+)#",  # Emacs
    r"\.#([^/]+)",
    r"\.([^/]+)\.(?:sw[a-p]|un~|kate-swp)",  # Vim, nano and Kate
    r"([^/]+)\.(?:sw[a-p]|un~)",  # Vim adds no second dot to a name that starts with one
    r"([^/]+)___jb_(?:tmp|old|bak)___",  # JetBrains
    r"([^/]+)_(?:BACKUP|BASE|LOCAL|REMOTE)_\d+(\.[^./]+)?",  # git mergetool
    r"([^/]+)_\d{14}(\.[^./]+)?",  # Local History, for VS Code
    r"([^/]+)-checkpoint(\.[^./]+)?",  # Jupyter
    r"([^/]+) (?:copy(?: \d+)?|\((?:copy|\d+)\))(\.[^./]+)?",  # file managers
    r"([^/]+) - Copy(\.[^./]+)?",
)
# What lies below these folders stands for the same path beside them.
_MIRRORS = (".history", ".ipynb_checkpoints")
_MAX_ORIGINALS = 16  # of one name, which can be a copy of a copy

_COMPILED = [re.compile(form, re.IGNORECASE) for form in _FORMS]
_ANY = "|".join(_FORMS).replace("([^/]+)", "[^/]+")  # without the group, Python skips straight to the literal after it
_is_copy = re.compile(_ANY, re.IGNORECASE).fullmatch

# It matches no path. It only makes the walks ask about such names.
COPIES = Pattern("a copy", (), "", _ANY)


@lru_cache(maxsize=4096)
def original_names(name: str) -> tuple[str, ...]:
    """What a file or folder of this name may be a copy of."""
    names = [name]
    for each in names if _is_copy(name) else ():
        for form in _COMPILED:
            if len(names) <= _MAX_ORIGINALS and (found := form.fullmatch(each)):
                original = "".join(found.groups(""))
                if original not in (*names, ".", ".."):
                    names.append(original)
    return tuple(names[1:])


def originals(path: str) -> Iterator[str]:
    """The paths that this one may be a copy of."""
    names = path.split("/")
    beside = [name for name in names[:-1] if name not in _MIRRORS] + names[-1:]
    if beside != names:
        yield "/".join(beside)
    for index, name in enumerate(beside):
        for original in original_names(name):
            yield "/".join((*beside[:index], original, *beside[index + 1 :]))
