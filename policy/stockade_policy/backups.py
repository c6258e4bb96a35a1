"""The names under which editors and tools keep a copy of a file. A copy of a hidden file is hidden too."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations, islice
from typing import NamedTuple

from stockade_policy.patterns import Pattern

# In each form, the groups together give the original's name. RE2 must be able to read them too.
_BACKUP_FORMS = (
    r"([^/]+)~",
    r"([^/]+)\.~\d+~",  # Emacs, and `cp --backup=numbered`
    *(
        rf"([^/]+){separator}(?:bak|backup|bkp|orig|old|saved?|rej|tmp)(?:[._-]?\d[\d._-]*)?"
        for separator in (r"\.", "_", "-")
    ),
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
# These folders hold backups of their siblings: `a/.history/b` is a backup of `a/b`.
_MIRROR_FOLDERS = (".history", ".ipynb_checkpoints")
_MAX_ORIGINALS = 16  # of one name, which can be a copy of a copy
_MAX_RESTORED = 4  # names in one path, as in a backup inside a backup folder
_MAX_COMBINATIONS = 200

_COMPILED = [re.compile(form, re.IGNORECASE) for form in _BACKUP_FORMS]
# Without the capturing group, Python skips straight to the literal that follows it.
_ANY_FORM = "|".join(_BACKUP_FORMS).replace("([^/]+)", "[^/]+")
_is_backup_name = re.compile(_ANY_FORM, re.IGNORECASE).fullmatch

# This pattern matches no path. It only makes directory walks ask for a decision on names that look like backups.
COPIES = Pattern("a copy", (), "", _ANY_FORM)


@lru_cache(maxsize=4096)
def original_names(name: str) -> tuple[str, ...]:
    """Return the names that a file or folder of this name may be a backup of."""
    if not _is_backup_name(name):
        return ()
    names = [name]
    for each in names:  # the list grows during the loop, which finds backups of backups
        for form in _COMPILED:
            if len(names) <= _MAX_ORIGINALS and (found := form.fullmatch(each)):
                original = "".join(found.groups(""))
                if original not in (*names, ".", ".."):
                    names.append(original)
    return tuple(names[1:])


class Original(NamedTuple):
    path: str
    # What stands for `path`, and then for each folder above it, in the path that was asked about.
    backups: tuple[str, ...]


def originals(path: str) -> Iterator[Original]:
    """Yield the paths that `path` may be a backup of, those with the fewest restored names first."""
    names = path.split("/")
    choices: list[tuple[int, str | None]] = []  # a place in `names`, and what to put there; None leaves a folder out
    for place, name in enumerate(names):
        choices += ((place, original) for original in original_names(name))
        if name in _MIRROR_FOLDERS and place < len(names) - 1:
            choices.append((place, None))
    if not choices:
        return
    together = (chosen for count in range(1, _MAX_RESTORED + 1) for chosen in combinations(choices, count))
    for chosen in islice(together, len(choices) + _MAX_COMBINATIONS):
        restored = dict(enumerate(names)) | dict(chosen)
        kept = {place: name for place, name in restored.items() if name is not None}
        yield Original("/".join(kept.values()), tuple("/".join(names[: place + 1]) for place in reversed(kept)))
