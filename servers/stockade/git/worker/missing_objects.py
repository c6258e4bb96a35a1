"""Learning which objects a partial clone lacks.

Git would fetch them itself. It is given a remote helper that fetches nothing and records the ids that git asks for.
"""

import os
from pathlib import Path

from stockade.calls.tool import Reply, StepFailed
from stockade.git.details import Details, Missing

MAX_MISSING_IDS = 15_000  # in one reply

# A remote helper, as in gitremote-helpers(7).
_SCRIPT = r"""#!/bin/sh
while read -r command id _; do
    case $command in
        capabilities) printf 'fetch\noption\nobject-format\n\n' ;;
        option) echo ok ;;
        list) printf ':object-format %s\n\n' FORMAT ;;
        fetch) echo "$id" >>"${0%/*}/missing" ;;
        *) exit 1 ;;
    esac
done
"""


class MissingObjectRecorder:
    def __init__(self, folder: Path, promisors: tuple[str, ...], search_path: str, *, sha256: bool) -> None:
        helper = folder / "git-remote-stockade"
        helper.write_text(_SCRIPT.replace("FORMAT", "sha256" if sha256 else "sha1"))
        helper.chmod(0o700)
        self._list = folder / "missing"
        self._promisors = promisors
        self.settings = [(f"remote.{name}.url", "stockade::") for name in promisors]
        self.env = {"PATH": f"{search_path}:{folder}", "GIT_ALLOW_PROTOCOL": "stockade", "GIT_NO_LAZY_FETCH": "0"}

    @property
    def heard(self) -> bool:
        return os.path.exists(self._list)

    def take(self) -> list[str]:
        """Return the ids that git has asked for since the last call, and forget them."""
        if not self.heard:
            return []
        ids = list(dict.fromkeys(self._list.read_text().split()))
        self._list.unlink()
        return ids

    def failure(self, ids: list[str], needed_next: list[str]) -> StepFailed:
        """Return the failure that has the monitor fetch `ids`, along with the objects that the call will need next."""
        subject = (
            f"{len(ids)} objects that this call needs are" if len(ids) > 1 else "an object that this call needs is"
        )
        missing = Missing(self._promisors, tuple(dict.fromkeys(ids + needed_next))[:MAX_MISSING_IDS])
        return StepFailed(
            Reply(
                f"This is a partial clone, and {subject} not on the disk.",
                failed=True,
                data=Details(missing=missing).packed(),
            )
        )
