"""Running git commands on one repository, in the environment that `environment.py` describes."""

import errno
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Self

from msgspec.structs import replace

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.text import one_line, printable
from stockade.calls.tool import Failure, Reply, StepFailed
from stockade.git.details import Details
from stockade.git.job import Config, Job, Layout, Setup
from stockade.git.signing.worker.signer import SigningProxy
from stockade.git.worker.environment import BASE_ENV, FORCED_SETTINGS, NO_SIGNING, make_private_store, write_config
from stockade.git.worker.formats import empty_object, text
from stockade.git.worker.missing_objects import MissingObjectRecorder
from stockade.git.worker.process import Command, GitProcess
from stockade.git.worker.scratch import Scratch
from stockade.guards import git_config
from stockade.worker import loop
from stockade_policy.paths import join
from stockade_sandbox.bwrap import SYSTEM_PATH
from stockade_sandbox.descriptors import memory_file

MAX_STDERR_BYTES = 3000  # only this much of its end is kept
_MAX_BYTES_PER_CHAR = 4  # in UTF-8

_NOT_REMOVED = re.compile(
    r"^(?:warning|error): unable to (?:unlink|unlink old|rmdir) '(.+?)': ([\w /-]+)$", re.MULTILINE | re.DOTALL
)


@contextmanager
def _as_file(content: bytes | Path) -> Iterator[IO[bytes]]:
    if isinstance(content, Path):
        with content.open("rb") as stored:
            yield stored
    else:
        with open(memory_file(content), "w+b", 0) as file:
            yield file


class GitRunner:
    """Runs git for one call. Use it as a context manager, within which git has its scratch folder."""

    def __init__(self, setup: Setup, job: Job, layout: Layout, config: Config) -> None:
        self.setup = setup
        self.job = job
        self.layout = layout
        self.top = layout.top
        self.work_tree = layout.top  # where git finds the files; in a copy, this differs from `top`
        self.copy_prefix = ""  # in a copy, the prefix of every path
        self.config = config
        self.scratch = Scratch()
        self.max_chars = MAX_REPLY_CHARS.get()  # the most that a reply may hold
        self.exit_status = 0  # the exit status of the last git command
        self.stderr = ""  # the end of the last command's error output, made printable
        self.not_removed: dict[str, str] = {}  # in a layer: the paths that git failed to remove, each with the cause
        self._in_background: list[GitProcess] = []  # from `start` and `ask`
        self.forced_settings = [*FORCED_SETTINGS, *job.secret_settings]  # these override every other setting
        if job.dry_run:
            self.forced_settings += NO_SIGNING

    def __enter__(self) -> Self:
        self.scratch.open()
        vars(self).pop("_env", None)  # a cached value would name the scratch folder of an earlier use
        self._signer = SigningProxy(self.scratch.path) if self.job.signs else None
        if self._signer:
            self.forced_settings += self._signer.settings
        self._recorder = None
        if self.config.promisors and not self.job.reaches_remote:
            sha256 = git_config.get(self.config.settings, "extensions.objectformat") == "sha256"
            self._recorder = MissingObjectRecorder(
                self.scratch_folder("partial"), self.config.promisors, SYSTEM_PATH, sha256=sha256
            )
            self.forced_settings += self._recorder.settings
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            # If git asked for missing objects, they are the real cause of whatever failure the handler raised.
            if isinstance(error, Failure) and self._recorder and self._recorder.heard:
                asked_for = self._recorder.take()
                raise self._recorder.failure(asked_for, self._needed_next())
        finally:
            while self._in_background:
                self._in_background.pop().close()
            self.scratch.end_call()
            if self._signer:
                self._signer.close()
        if isinstance(error, OSError):
            if error.errno == errno.EOVERFLOW:
                self._repeat_in_a_copy()
            if error.errno == errno.ENOSPC:
                raise Failure("The disk of the repository, or of Stockade's history, is full.") from None
            raise Failure(f"{error.strerror}. Name fewer paths, or check {one_line(self.top)}.") from None

    def _repeat_in_a_copy(self) -> None:
        """If the layer is an overlay, fail so that the monitor runs the change again in a copy.

        An overlay fails with EOVERFLOW to copy up a file whose owner or group the sandbox does not know.
        """
        if self.job.layer and not self.job.layer.is_copy:
            raise StepFailed(Reply(failed=True, data=Details(repeat="in a copy").packed()))

    def real_path(self, path: str) -> str:
        """Return the real path that a path in a copy stands for. Any other path is returned as it is."""
        return path.removeprefix(self.copy_prefix)

    def use_work_tree(self, place: str) -> None:
        self.work_tree = self._env["GIT_WORK_TREE"] = place

    def _needed_next(self) -> list[str]:
        """Return more objects for a partial clone to fetch, besides those that git has asked for."""
        return []

    def scratch_folder(self, name: str) -> Path:
        (folder := Path(self.scratch.path, name)).mkdir()
        return folder

    def use_settings(self, settings: Iterable[tuple[str, str]]) -> None:
        """Replace `config.settings` from now on, also for other work trees that are opened from this one."""
        self.config = replace(self.config, settings=tuple(settings))
        path = join(self._env["GIT_COMMON_DIR"], "config")
        write_config(f"{path}.new", [*self.config.settings, self._lfs_storage])
        os.rename(f"{path}.new", path)  # a git in the background may be about to read it

    @cached_property
    def _env(self) -> dict[str, str]:
        """Git's environment. The first use also fills the scratch folder."""
        scratch = self.scratch.path
        layout = self.layout
        private_store = make_private_store(self.job.layer.scratch, self._real_store) if self.job.layer else None
        writable = os.access(layout.common_dir, os.W_OK)
        self._lfs_storage = ("lfs.storage", join(layout.common_dir if writable else scratch, "lfs"))
        files = {key: content for key, content in self.config.files.items() if content}
        self.forced_settings += [(key, f"{scratch}/{key}") for key in files]
        self.scratch.fill(layout, private_store, (*self.config.settings, self._lfs_storage), files)
        work_tree = self.work_tree if os.path.isdir(self.work_tree) else scratch  # it may be about to be added
        places = {"GIT_DIR": layout.git_dir, "GIT_WORK_TREE": work_tree, "GIT_COMMON_DIR": scratch, "HOME": scratch}
        return BASE_ENV | places | self.job.env | (self._recorder.env if self._recorder else {})

    @property
    def _real_store(self) -> str:
        return join(self.real_path(self.layout.common_dir), "objects")

    def stream(
        self, *words: str, stdin: bytes | Path = b"", codes: tuple[int, ...] = (0,)
    ) -> AbstractContextManager[IO[bytes]]:
        """Run git, and yield its output as a stream. Raises unless its exit status is in `codes`.

        If the reader stops early, git is stopped too.
        """
        with _as_file(stdin) as source:
            return self._output(GitProcess(self._command(words), source), words[0], codes)

    @contextmanager
    def stream_log(self, revision: str, *words: str) -> Iterator[IO[bytes]]:
        """Like `stream`, for `git log` from a revision or a range. One that does not exist gives no output.

        Git looks up refs, objects and attributes, and parses `words`, only once it has the revision. So the same
        command can be started ahead for the next call.
        """
        command = self._command(("log", "--ignore-missing", "--stdin", *words))
        command.env["GIT_FLUSH"] = "0"  # or each commit would be written, and read, by itself
        process = self.scratch.spares.take(command) or GitProcess(command, subprocess.PIPE)
        if self.scratch.is_kept:
            loop.after_reply(partial(self.scratch.spares.start, command))
        with self._output(process, "log", codes=(0,)) as out:
            process.send(os.fsencode(f"{revision}\n"))
            yield out

    def start(self, *words: str, codes: tuple[int, ...] = (0,)) -> Callable[[], bytes]:
        """Start a git that only reads, so that it runs beside others. Returns a function to call once, like `run`.

        Call that before anything changes what this git reads.
        """
        self._in_background.append(process := GitProcess(self._command(words), subprocess.DEVNULL))
        process.enlarge_output_pipe()
        return partial(self._finish, process, words[0], codes)

    def ask(self, *words: str, line: bytes, codes: tuple[int, ...]) -> bytes:
        """Like `run`, for a git that answers each line with one. Unless it fails, it stays for the call's next line."""
        command = self._command(words)
        process = next((each for each in self._in_background if each.command == command), None)
        if not process:
            self._in_background.append(process := GitProcess(command, subprocess.PIPE))
        answer = process.ask(line)
        self.exit_status = 0
        if not answer or (self._recorder and self._recorder.heard):
            process.send(b"")
            self._finish(process, words[0], codes)
        return answer

    def _finish(self, process: GitProcess, name: str, codes: tuple[int, ...]) -> bytes:
        self._in_background.remove(process)
        with self._output(process, name, codes) as out:
            return out.read()

    def _command(self, words: tuple[str, ...]) -> Command:
        if any("\0" in word for word in words):
            raise Failure("An argument cannot hold a NUL character.")
        env = self._env | git_config.as_environment(self.forced_settings)
        folder = self.work_tree if os.path.isdir(self.work_tree) else "/"  # a fetch or a push has no work tree
        return Command([self.setup.guards.git, "--no-pager", *words], env, folder)

    @contextmanager
    def _output(self, process: GitProcess, name: str, codes: tuple[int, ...]) -> Iterator[IO[bytes]]:
        with closing(process):
            assert process.popen.stdout
            yield process.popen.stdout
            if process.popen.stdout.read(1):
                return
            self.exit_status = process.popen.wait()
            self._read_stderr(process.errors)
        if self._recorder and self._recorder.heard:
            raise Failure("Objects are missing.")  # `__exit__` replaces this with a failure that lists them
        if self.exit_status and self._signer and self._signer.problem:
            problem, self._signer.problem = self._signer.problem, ""
            raise Failure(problem)
        if self.exit_status not in codes:
            raise Failure(self.stderr or f"git {name} ended with status {self.exit_status}.")

    def _read_stderr(self, errors: IO[bytes]) -> None:
        """Set `stderr`, with real paths in place of scratch ones. In a layer, also act on git's warnings."""
        tail = os.pread(errors.fileno(), MAX_STDERR_BYTES, max(0, errors.tell() - MAX_STDERR_BYTES))
        message = printable(text(tail).replace("\t", "    ").replace("\r", "\n")).strip()
        message = message.replace(self.scratch.path, self.layout.common_dir.removesuffix("/.git"))
        self.stderr = message.replace(self.copy_prefix, "")
        if tail and self.job.layer:  # after some failures, git only warns and goes on
            warnings = os.fsdecode(os.pread(errors.fileno(), errors.tell(), 0))
            if os.strerror(errno.EOVERFLOW).lower() in warnings.lower():
                self._repeat_in_a_copy()
            self.not_removed.update(_NOT_REMOVED.findall(warnings))

    def run(self, *words: str, stdin: bytes | Path = b"", codes: tuple[int, ...] = (0,)) -> bytes:
        with self.stream(*words, stdin=stdin, codes=codes) as out:
            return out.read()

    def run_text(self, *words: str, codes: tuple[int, ...] = (0,)) -> str:
        """Run git, and return its output as stripped text, which may have several lines."""
        return text(self.run(*words, codes=codes)).strip()

    def name(self, *words: str, codes: tuple[int, ...] = (0,)) -> str:
        """Run git, and return its output as one file or ref name, keeping bytes that are not UTF-8."""
        return os.fsdecode(self.run(*words, codes=codes)).removesuffix("\n")

    def run_fields(self, *words: str, stdin: bytes = b"") -> list[str]:
        """Run git, and return the NUL-terminated fields of its output."""
        return os.fsdecode(self.run(*words, stdin=stdin)).split("\0")[:-1]

    def run_bounded(self, *words: str) -> tuple[str, bool]:
        """Run git. Return as much of its output as a reply can hold, and whether there was more."""
        with self.stream(*words) as out:
            return self.read_bounded(out)

    def read_bounded(self, out: IO[bytes]) -> tuple[str, bool]:
        found = text(out.read(_MAX_BYTES_PER_CHAR * self.max_chars + 1))
        return found[: self.max_chars], len(found) > self.max_chars

    def empty_tree(self) -> str:
        return empty_object("tree", git_config.get(self.config.settings, "extensions.objectformat", "sha1"))

    def other_index(self, content: bytes) -> AbstractContextManager[None]:
        """A git that starts within the context reads an index file with this content."""
        fd, path = tempfile.mkstemp(dir=self.scratch.path)
        with open(fd, "wb") as file:
            file.write(content)
        return self._with_env(GIT_INDEX_FILE=path)

    def without_index(self) -> None:
        """Keep git from reading the index from now on, which saves time when only commits are needed."""
        self._env["GIT_INDEX_FILE"] = f"{self.scratch.path}/no-index"

    def end_history_at(self, commits: Iterable[str]) -> None:
        """Make git treat these commits as the ends of a shallow clone from now on, in place of the real ends."""
        path = Path(self.scratch.path, "other-shallow")
        path.write_text("".join(f"{commit}\n" for commit in commits))
        self._env["GIT_SHALLOW_FILE"] = str(path)

    def only_real_objects(self) -> AbstractContextManager[None]:
        """Within the context, git does not see the new objects in the layer's private store."""
        return self._with_env(GIT_OBJECT_DIRECTORY=self._real_store)

    def as_committer(self, name: str, email: str, date: str) -> AbstractContextManager[None]:
        """Within the context, git uses this committer and date, as is needed to rewrite a reflog."""
        return self._with_env(GIT_COMMITTER_NAME=name, GIT_COMMITTER_EMAIL=email, GIT_COMMITTER_DATE=f"@{date}")

    @contextmanager
    def _with_env(self, **variables: str) -> Iterator[None]:
        usual = self._env
        self._env = usual | variables
        try:
            yield
        finally:
            self._env = usual

    @contextmanager
    def scratch_index(self) -> Iterator[str]:
        """Within the context, git uses a temporary copy of the index. Yields the copy's path."""
        self._env["GIT_INDEX_FILE"] = shutil.copy2(join(self.layout.git_dir, "index"), f"{self.scratch.path}/index")
        try:
            yield self._env["GIT_INDEX_FILE"]
        finally:
            del self._env["GIT_INDEX_FILE"]
