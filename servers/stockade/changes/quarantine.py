"""After a program that could write: undoing what no mount could prevent, since the path did not exist or was a link."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from stockade.calls.text import one_line
from stockade.guards.scan import MAX_DEPTH, Found, Scanner
from stockade_policy.paths import within


@contextmanager
def _opened(folder: str) -> Iterator[None]:
    """The program may have taken its owner's rights away."""
    mode = stat.S_IMODE(os.lstat(folder).st_mode)
    if closed := mode & 0o700 != 0o700:
        os.chmod(folder, mode | 0o700)
    try:
        yield
    finally:
        if closed:
            os.chmod(folder, mode)


def _rename(path: str) -> str:
    folder, name = os.path.split(path)
    harmless = os.path.join(folder, f"set-aside-{name.replace('.', '_')[:40]}-{os.urandom(3).hex()}")
    with _opened(folder):
        os.rename(path, harmless)
    return one_line(f"{path} is hidden or protected, so it was set aside as {os.path.basename(harmless)}.")


def set_aside(scanner: Scanner, before: Found, roots: list[str]) -> list[str]:
    """A sentence for each thing that was done, or could not be."""
    said: list[str] = []
    tried = set(before.closed)
    while closed := (after := scanner.scan(roots, unchanged=before.links)).closed - tried:
        tried |= closed
        for folder in closed:
            try:
                os.chmod(folder, stat.S_IMODE(os.lstat(folder).st_mode) | 0o700)
            except OSError as error:
                said.append(one_line(f"{folder} could not be checked: {error.strerror}."))
    said += [
        one_line(f"{path} is closed or over {MAX_DEPTH} levels deep: not checked.")
        for path in after.closed - before.closed
    ]
    changed = {link for link, text in before.links.items() if after.links.get(link) != text}
    kept = before.paths - changed
    new = [path for path in after.paths - kept if any(within(path, root) for root in roots)]
    for path in sorted({*new, *changed}):
        try:
            if os.path.lexists(path):
                said.append(_rename(path))
            if path in changed and os.path.realpath(os.path.dirname(path)) == os.path.dirname(path):
                with _opened(os.path.dirname(path)):
                    os.symlink(before.links[path], path)
                said.append(one_line(f"The link {path} is hidden or protected, so it was put back."))
        except OSError as error:
            said.append(one_line(f"{path} is hidden or protected, and the user must check it: {error.strerror}."))
    return said
