"""Whether this machine has a ceiling. The code that reads and applies one is loaded only if it has."""

import os

PATH = "/etc/stockade/ceiling.yaml"


def exists(path: str) -> bool:
    """A folder that we may not look into could hold one."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        pass
    return True
