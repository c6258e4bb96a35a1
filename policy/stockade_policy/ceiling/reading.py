"""Reading the ceiling, and making sure that only root could have written it."""

import os
import pwd
import re
import stat
from contextlib import suppress
from typing import NamedTuple

from stockade_policy.ceiling.keys import check_keys
from stockade_policy.ceiling.templates import template_of
from stockade_policy.loading import checks, users
from stockade_policy.loading.reader import PolicyError, Reader, Where
from stockade_policy.model import Document
from stockade_policy.paths import upwards
from stockade_policy.scalars import BadValue

MAX_LINKS = 40
_NOT_SERVING_NOTICE = "Until an administrator has mended the ceiling, nothing is served."


class Ceiling(NamedTuple):
    document: Document
    reader: Reader

    def exceeded(self, policy: Reader, where: Where, what: str, bound: Where) -> PolicyError:
        """Return the error for a value that exceeds the ceiling. It names the policy's line and the ceiling's."""
        key = ".".join(part for part in bound if isinstance(part, str))
        place = self.reader.place(bound)
        source = f"{key}, at {place}" if self.reader.has(bound) else f"the default of {key}, not set at {place}"
        problem = f"{what} goes beyond the ceiling ({source})"
        return policy.error(where, problem, "Stay within that, or ask an administrator to change it.")


class _CeilingReader(Reader):
    """Reads a ceiling without using environment variables.

    Whoever starts Stockade controls them, HOME and LOGNAME too.
    """

    def __init__(self, path: str, user: str | None) -> None:
        name, self._home = str(os.getuid()), "/nonexistent"
        with suppress(KeyError):
            account = pwd.getpwuid(os.getuid())
            name, self._home = account.pw_name, account.pw_dir.rstrip("/")
        self._user = user or users.spelt(name)
        super().__init__(path)

    def _expand(self, text: str, where: Where) -> str:
        takes_variables = len(where) > 3 and where[-2] in ("env", "headers")
        if not takes_variables and re.search(r"(?<!\$)\$\{(?!user\})", text):
            raise BadValue("a ceiling takes no variable but ${user}", "Write the value here.")
        expanded = template_of(text, self._user)
        return re.sub(r"^(!?)~(?=/|$)", lambda found: f"{found[1]}{self._home or '/'}", expanded)


def read(path: str, user: str | None, tools: frozenset[str], *, on_trial: bool) -> Ceiling:
    """Read and check the ceiling. `user` is an HTTP user's name, as it is spelt in a path.

    A ceiling `on_trial` is only being tried by `policy check`, so root need not own it.
    """
    reader = _CeilingReader(path, user)
    try:
        if not on_trial:
            _require_only_root_can_write(path)
        document = reader.read()
        if not on_trial:
            for source in reader.files:
                _require_only_root_can_write(source)
        check_keys(document, reader)
        checks.check_ceiling(document, tools, reader)
    except PolicyError as error:
        error.args = (f"{error}\n  {_NOT_SERVING_NOTICE}",)
        raise
    return Ceiling(document, reader)


def _require_only_root_can_write(path: str, links: int = 0) -> None:
    """Raise unless only root can write the file and each folder and link on the way, any of which could replace it."""
    for step in upwards(path):
        try:
            status = os.lstat(step)
        except OSError as error:
            raise PolicyError(step, f"the ceiling cannot be read: {error.strerror}", "Let all read it.") from None
        is_link = stat.S_ISLNK(status.st_mode)
        others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_link
        if status.st_uid != 0 or others_can_write or links > MAX_LINKS:
            problem = "others than root could change the ceiling through this"
            raise PolicyError(step, problem, "Give it to root, and take away the others' right to write.")
        if is_link:
            target = os.path.join(os.path.realpath(os.path.dirname(step)), os.readlink(step))
            _require_only_root_can_write(os.path.abspath(target), links + 1)
