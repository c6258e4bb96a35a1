"""The script that git runs in place of gpg. It passes the commit or tag to the worker, which asks the monitor."""

import os
import threading
from pathlib import Path

from stockade.calls.requests import Sign
from stockade.calls.tool import Failure
from stockade.git.job import MAX_SIGNED_BYTES
from stockade.worker import loop

# Git stores whatever its `gpg.program` prints, so this serves SSH and X.509 signatures too.
_SCRIPT = r"""#!/bin/sh
[ "$2" = -bsau ] && cd "${0%/*}" && cat >payload || exit 1
echo >asked
read -r outcome <answered
[ "$outcome" = signed ] || exit 1
printf '\n[GNUPG:] SIG_CREATED \n' >&2
exec cat signature
"""


class SigningProxy:
    def __init__(self, scratch: str) -> None:
        self._folder = Path(scratch, "signer")
        self._folder.mkdir()
        program = self._folder / "sign"
        program.write_text(_SCRIPT)
        program.chmod(0o700)
        self.settings = [("gpg.format", "openpgp"), ("gpg.program", str(program))]
        self.problem = ""  # why a signature was refused
        self._requests = self._pipe("asked")
        self._replies = self._pipe("answered")
        self._thread = threading.Thread(target=self._serve, daemon=True)  # the main thread is waiting for git
        self._thread.start()

    def _pipe(self, name: str) -> int:
        os.mkfifo(self._folder / name)
        return os.open(self._folder / name, os.O_RDWR)  # with both ends open here, the script's own open never blocks

    def _serve(self) -> None:
        while os.read(self._requests, 1) == b"\n":
            self.problem = ""
            try:
                self._sign()
            except Failure as failure:
                self.problem = str(failure)
            except OSError as error:
                self.problem = f"The signature could not be passed to git: {error.strerror}."
            os.write(self._replies, b"refused\n" if self.problem else b"signed\n")

    def _sign(self) -> None:
        with open(self._folder / "payload", "rb") as payload:
            signature = loop.ask_monitor(Sign(payload.read(MAX_SIGNED_BYTES + 1)))
        (self._folder / "signature").write_bytes(signature)

    def close(self) -> None:
        os.write(self._requests, b".")  # any byte but a newline ends `_serve`
        self._thread.join()
        os.close(self._requests)
        os.close(self._replies)
