"""Starting git, and starting it ahead of the call that needs it."""

import os
import subprocess
from contextlib import suppress
from typing import IO, NamedTuple

from stockade_sandbox.descriptors import memory_file

MAX_SPARES = 2  # one for git_log and one for git_show


class Command(NamedTuple):
    argv: list[str]
    env: dict[str, str]
    folder: str


class GitProcess:
    """One run of git. Its output comes through a pipe, and its error output goes into a file in memory."""

    def __init__(self, command: Command, stdin: IO[bytes] | int) -> None:
        self.command = command
        self.errors = open(memory_file(), "w+b", 0)  # noqa: SIM115
        self.popen = subprocess.Popen(
            command.argv, stdin=stdin, stdout=subprocess.PIPE, stderr=self.errors, env=command.env, cwd=command.folder
        )

    @property
    def is_in_its_folder(self) -> bool:
        """False if git has ended, or if another folder has taken that path."""
        with suppress(OSError):
            return os.path.samefile(f"/proc/{self.popen.pid}/cwd", self.command.folder)
        return False

    def send(self, data: bytes) -> None:
        """Write all of git's input. If git has ended already, its exit status says why."""
        assert self.popen.stdin
        with suppress(BrokenPipeError), self.popen.stdin as pipe:
            pipe.write(data)

    def close(self) -> None:
        """Stop git if it still runs, and wait for it, so that it can remove its locks."""
        with self.errors, self.popen:
            self.popen.terminate()


class Spares:
    """Runs of git that have been started ahead, and wait for their input. Each is used once."""

    def __init__(self) -> None:
        self._waiting: list[GitProcess] = []

    def take(self, command: Command) -> GitProcess | None:
        for spare in self._waiting:
            if spare.command == command and spare.is_in_its_folder:
                self._waiting.remove(spare)
                return spare
        return None

    def start(self, command: Command) -> None:
        with suppress(OSError):  # then the next call starts git itself
            self._waiting.append(GitProcess(command, subprocess.PIPE))
        if len(self._waiting) > MAX_SPARES:
            self._waiting.pop(0).close()

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop().close()
