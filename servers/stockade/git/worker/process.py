"""Starting git, and starting it ahead of the call that needs it."""

import fcntl
import os
import subprocess
from contextlib import suppress
from typing import IO, NamedTuple

from stockade_sandbox.descriptors import memory_file

MAX_SPARES = 2  # one for git_log and one for git_show
LARGE_PIPE_BYTES = 1 << 20  # by default, the most that the kernel allows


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

    def ask(self, line: bytes) -> bytes:
        """Write one line, and return the line that git answers, or no bytes if it has ended."""
        assert self.popen.stdin and self.popen.stdout
        with suppress(BrokenPipeError):
            self.popen.stdin.write(line)
            self.popen.stdin.flush()
        if answer := self.popen.stdout.readline():
            self.errors.seek(0)
            self.errors.truncate()  # a warning about this line is not the cause of a later failure
        return answer

    def enlarge_output_pipe(self) -> None:
        """Let git write more before someone reads it."""
        assert self.popen.stdout
        with suppress(OSError):  # git then waits for the reader
            fcntl.fcntl(self.popen.stdout, fcntl.F_SETPIPE_SZ, LARGE_PIPE_BYTES)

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
