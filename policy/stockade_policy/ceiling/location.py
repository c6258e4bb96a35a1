"""Whether this machine has a ceiling. The code that reads and applies one is loaded only if it has."""

import os

PATH = "/etc/stockade/ceiling.yaml"


def exists(path: str) -> bool:
    """Whether there may be a ceiling at `path`.

    True if that cannot be checked, since a closed folder could hold one.
    """
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        pass
    return True
