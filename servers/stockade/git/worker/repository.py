"""How a worker runs git.

Git never reads the repository's configuration or hooks. GIT_COMMON_DIR sends it to a scratch folder that holds
a generated configuration, and links to the real objects and refs.
"""

import errno
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Self

from msgspec.structs import replace

from stockade.calls.reply_size import ROOM
from stockade.calls.text import one_line, printable, some_of, unescaped
from stockade.calls.tool import Denied, Failure, Reply, StepFailed, require
from stockade.git.details import Details
from stockade.git.job import NEW_OBJECTS, Config, Job, Layout, Setup
from stockade.git.signing.worker.signer import SigningProxy
from stockade.git.worker.intent import Intent, StoredSecret
from stockade.git.worker.partial import MissingObjectRecorder
from stockade.guards import git_config
from stockade.worker.spellings import has_other_spellings, one_meant, spelt_by
from stockade_policy.decision import Decision, confirm
from stockade_policy.files import Access, Files, decide_path
from stockade_policy.paths import below, join, within
from stockade_sandbox.bwrap import SYSTEM_PATH
from stockade_sandbox.descriptors import memory_file

MAX_ERROR = 3000
MAX_LISTED = 30

_PLAIN_NAME = re.compile(r"[\w./~^-]+")
_QUOTED = re.compile(r'".*\\.*"')
_FILE_CHANGE = re.compile(rb":(?!160000)\d+ (?!160000)\d+ (\w+) (\w+) ")
_NOT_REMOVED = re.compile(
    r"^(?:warning|error): unable to (?:unlink|unlink old|rmdir) '(.+?)': ([\w /-]+)$", re.MULTILINE | re.DOTALL
)
_LINKED = ("objects", "refs", "packed-refs", "logs", "shallow", "reftable")
_LINKED_INFO = ("exclude", "attributes")
# Given in the environment, these also reach the git that looks into a submodule.
_FORCED = (
    ("core.hooksPath", "/dev/null"), ("core.fsmonitor", "false"), ("safe.bareRepository", "explicit"),
    ("gc.auto", "0"), ("maintenance.auto", "false"), ("submodule.recurse", "false"),
    ("core.disambiguate", "committish"),
    ("merge.directoryRenames", "false"),  # it would move a hidden file to a name that is not
    ("lfs.skipDownloadErrors", "true"), ("lfs.transfer.maxRetries", "1"),
    ("lfs.url", "file:///dev/null"),  # or `.lfsconfig` could have a checkout take objects from another repository
)  # fmt: skip
_UNSIGNED = (("commit.gpgsign", "false"), ("tag.gpgsign", "false"), ("tag.forceSignAnnotated", "false"))
_ENV = {
    "PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8", "GIT_CONFIG_NOSYSTEM": "1", "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0", "GIT_ALLOW_PROTOCOL": "none", "GIT_NO_LAZY_FETCH": "1", "GIT_EDITOR": ":",
    "GIT_NO_REPLACE_OBJECTS": "1",  # a replacement could put a hidden blob under any name
}  # fmt: skip


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def write_config(path: str, settings: Iterable[tuple[str, str]]) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        for key, value in settings:
            section, *middle, name = key.split(".")
            header = f"{section} {_quoted('.'.join(middle))}" if middle else section
            file.write(f"[{header}]\n{name} = {_quoted(value)}\n")


def literal(paths: Iterable[str]) -> list[str]:
    return [f":(literal){path}" if path else "." for path in paths]


def excluding(paths: Iterable[str]) -> list[str]:
    return [f":(exclude,literal){path}" for path in paths]


def nul_list(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def listed(paths: Iterable[str]) -> str:
    return some_of(map(one_line, sorted(paths)), MAX_LISTED)


def all_listed(paths: Iterable[str]) -> str:
    """For a question, since the answer covers each of them."""
    return ", ".join(map(one_line, sorted(paths)))


def text(data: bytes) -> str:
    return data.decode(errors="replace")


@contextmanager
def _as_file(content: bytes | Path) -> Iterator[IO[bytes]]:
    if isinstance(content, Path):
        with content.open("rb") as stored:
            yield stored
    else:
        with open(memory_file(content), "w+b", 0) as file:
            yield file


def no_commit(revision: str) -> Failure:
    if revision == "HEAD":
        return Failure("This branch has no commits yet. Make the first one with git_add and git_commit.")
    return Failure(f"'{one_line(revision)}' is not a branch, tag or commit here. Ids of blobs and trees are refused.")


def _require_one_name(revision: str) -> None:
    if revision.startswith(("-", "^")) or ".." in revision or "\n" in revision or "\0" in revision:
        raise no_commit(revision)


class Repository:
    """One call's view of one repository."""

    def __init__(self, setup: Setup, job: Job, layout: Layout, folder: str, config: Config, files: Files) -> None:
        self.setup = setup
        self.job = job
        self.layout = layout
        self.top = layout.top
        self.work_tree = layout.top  # where git finds it, which in a copy is not `top`
        self.copy_prefix = ""  # what a copy has before each real path
        self.config = config
        self.files = files
        self.room = ROOM.get()
        self.code = 0  # of the last git command
        self.said = ""  # its stderr
        self.not_removed: dict[str, str] = {}  # in a layer: the paths that git has warned of, each with the cause
        self.forced = [*_FORCED, *job.secret_settings, *(_UNSIGNED if job.dry_run else ())]
        self.intent = Intent()
        self.moved_secrets: set[StoredSecret] = set()  # the person is asked about these
        self.will_read: list[Sequence[str]] = []  # `git log` arguments that list the files that a call goes on to read
        # A commit, and the files that git goes on to take from it one at a time.
        self.will_check_out: tuple[str, Collection[str]] | None = None
        self._folder = folder
        self._listed: dict[str, dict[str, str]] = {}

    def __enter__(self) -> Self:
        self._scratch = tempfile.mkdtemp(prefix="stockade-git-")
        vars(self).pop("_env", None)  # it names the scratch folder of an earlier use
        self._signer = SigningProxy(self._scratch) if self.job.signs else None
        if self._signer:
            self.forced += self._signer.settings
        self._listener = None
        if self.config.promisors and not self.job.reaches_remote:
            sha256 = git_config.get(self.config.settings, "extensions.objectformat") == "sha256"
            self._listener = MissingObjectRecorder(
                self.scratch_folder("partial"), self.config.promisors, SYSTEM_PATH, sha256=sha256
            )
            self.forced += self._listener.settings
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            # Whatever a handler has made of git's silence, this is the cause.
            if isinstance(error, Failure) and self._listener and self._listener.heard:
                asked_for = self._listener.take()
                raise self._listener.failure(asked_for, self._needed_next())
        finally:
            shutil.rmtree(self._scratch)
            if self._signer:
                self._signer.close()
        if isinstance(error, OSError):
            self._require_copying_up(error.errno == errno.EOVERFLOW)
            if error.errno == errno.ENOSPC:
                raise Failure("The disk of the repository, or of Stockade's history, is full.") from None
            raise Failure(f"{error.strerror}. Name fewer paths, or check {one_line(self.top)}.") from None

    def _require_copying_up(self, has_failed: bool) -> None:
        """An overlay cannot copy up a file of an owner or a group that the sandbox does not know."""
        if has_failed and self.job.layer and not self.job.layer.is_copy:
            raise StepFailed(Reply(failed=True, data=Details(repeat="in a copy").packed()))

    def real(self, path: str) -> str:
        """The path that one in a copy stands for."""
        return path.removeprefix(self.copy_prefix)

    def use_work_tree(self, place: str) -> None:
        self.work_tree = self._env["GIT_WORK_TREE"] = place

    def _needed_next(self) -> list[str]:
        """Where git asks for one object at a time, a fetch for each would take too long."""
        ids: list[str] = []
        for words in self.will_read:
            with suppress(Failure), self.stream("log", "--raw", "--no-abbrev", "--format=", *words) as out:
                for line in out:
                    if found := _FILE_CHANGE.match(line):
                        ids += (each.decode() for each in found.groups() if each.strip(b"0"))
        if self.will_check_out:
            commit, paths = self.will_check_out
            with suppress(Failure):
                for entry in self.names("ls-tree", "-r", "-z", commit):
                    about, _, path = entry.partition("\t")
                    _, kind, blob = about.split()
                    if kind == "blob" and path in paths:
                        ids.append(blob)
        if not ids or not self._listener:
            return []
        trees = self._listener.take()  # a treeless clone can lack what these lists are made from
        here = set(self.present(ids))
        return [*trees, *(each for each in ids if each not in here)]

    def scratch_folder(self, name: str) -> Path:
        (folder := Path(self._scratch, name)).mkdir()
        return folder

    def use_settings(self, settings: Iterable[tuple[str, str]]) -> None:
        """In place of `config.settings` from now on, also in another work tree that is opened from this one."""
        self.config = replace(self.config, settings=tuple(settings))
        path = join(self._env["GIT_COMMON_DIR"], "config")
        write_config(path, [*self.config.settings, self._lfs_storage])

    @cached_property
    def _env(self) -> dict[str, str]:
        scratch = self._scratch
        layout = self.layout
        os.mkdir(f"{scratch}/info")
        linked = [*_LINKED, *(f"info/{name}" for name in _LINKED_INFO)]
        if layout.git_dir != layout.common_dir:
            linked.append("HEAD")
        if self.job.layer:
            linked.remove("objects")
            os.symlink(self._private_store(self.job.layer.scratch), f"{scratch}/objects")
        for name in linked:
            os.symlink(join(layout.common_dir, name), f"{scratch}/{name}")
        self._link_work_trees()
        writable = os.access(layout.common_dir, os.W_OK)
        self._lfs_storage = ("lfs.storage", join(layout.common_dir if writable else scratch, "lfs"))
        for key, content in self.config.files.items():
            if content:
                with open(f"{scratch}/{key}", "wb") as file:
                    file.write(content)
                self.forced.append((key, file.name))
        write_config(f"{scratch}/config", [*self.config.settings, self._lfs_storage])
        work_tree = self.work_tree if os.path.isdir(self.work_tree) else scratch  # one that is still to be added
        places = {"GIT_DIR": layout.git_dir, "GIT_WORK_TREE": work_tree, "GIT_COMMON_DIR": scratch, "HOME": scratch}
        return _ENV | places | self.job.env | (self._listener.env if self._listener else {})

    def _private_store(self, layer_scratch: str) -> str:
        """New objects stay here until the call lands. In the real store, a short id would reach a refused commit."""
        store = Path(layer_scratch, NEW_OBJECTS)
        if not store.exists():  # each work tree of a call uses the same one
            (store / "info").mkdir(parents=True)
            real = join(self.real(self.layout.common_dir), "objects")
            (store / "info/alternates").write_bytes(os.fsencode(f"{_quoted(real)}\n"))
        return str(store)

    def _link_work_trees(self) -> None:
        """Under GIT_COMMON_DIR, git 2.56 takes even the main work tree for a linked one, and looks for it here."""
        real = join(self.layout.common_dir, "worktrees")
        git_dirs = {name: join(real, name) for name in os.listdir(real)} if os.path.isdir(real) else {}
        git_dirs[os.path.basename(self.layout.git_dir)] = self.layout.git_dir
        folder = self.scratch_folder("worktrees")
        for name, git_dir in git_dirs.items():
            os.symlink(git_dir, folder / name)

    @contextmanager
    def stream(self, *words: str, stdin: bytes | Path = b"", codes: tuple[int, ...] = (0,)) -> Iterator[IO[bytes]]:
        """Git's output as it comes. If the reader stops early, git is stopped too."""
        if any("\0" in word for word in words):
            raise Failure("An argument cannot hold a NUL character.")
        env = self._env | git_config.as_environment(self.forced)
        folder = self.work_tree if os.path.isdir(self.work_tree) else "/"  # a network call does not see it
        with _as_file(stdin) as source, open(memory_file(), "w+b", 0) as errors:
            argv = [self.setup.guards.git, "--no-pager", *words]
            process = subprocess.Popen(argv, stdin=source, stdout=subprocess.PIPE, stderr=errors, env=env, cwd=folder)
            assert process.stdout
            with process:
                try:
                    yield process.stdout
                    if process.stdout.read(1):
                        process.terminate()
                        return
                    self.code = process.wait()
                except BaseException:
                    process.terminate()  # and wait, so that git removes its locks
                    raise
            said = os.pread(errors.fileno(), MAX_ERROR, max(0, errors.tell() - MAX_ERROR))
            self.said = printable(text(said).replace("\t", "    ").replace("\r", "\n")).strip()
            self.said = self.said.replace(self._scratch, self.layout.common_dir.removesuffix("/.git"))
            self.said = self.said.replace(self.copy_prefix, "")
            if said and self.job.layer:  # git goes on after some failures, with only a warning
                warnings = os.fsdecode(os.pread(errors.fileno(), errors.tell(), 0))
                self._require_copying_up(os.strerror(errno.EOVERFLOW).lower() in warnings.lower())
                self.not_removed.update(_NOT_REMOVED.findall(warnings))
        if self._listener and self._listener.heard:
            raise Failure("Objects are missing.")  # on the way out, this gets the details
        if self.code and self._signer and self._signer.problem:
            problem, self._signer.problem = self._signer.problem, ""
            raise Failure(problem)
        if self.code not in codes:
            raise Failure(self.said or f"git {words[0]} ended with status {self.code}.")

    def without_index(self) -> None:
        """For work on commits alone, where git would read the index only to lose time."""
        self._env["GIT_INDEX_FILE"] = f"{self._scratch}/no-index"

    def end_history_at(self, commits: Iterable[str]) -> None:
        """From now on, in place of the commits at which a shallow clone ends."""
        path = Path(self._scratch, "other-shallow")
        path.write_text("".join(f"{commit}\n" for commit in commits))
        self._env["GIT_SHALLOW_FILE"] = str(path)

    def only_real_objects(self) -> AbstractContextManager[None]:
        """Without those in the layer's store."""
        return self._with_env(GIT_OBJECT_DIRECTORY=join(self.real(self.layout.common_dir), "objects"))

    def as_committer(self, name: str, email: str, date: str) -> AbstractContextManager[None]:
        """For reflog entries that are written again."""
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
        """For questions that take a change to the index."""
        self._env["GIT_INDEX_FILE"] = shutil.copy2(join(self.layout.git_dir, "index"), f"{self._scratch}/index")
        try:
            yield self._env["GIT_INDEX_FILE"]
        finally:
            del self._env["GIT_INDEX_FILE"]

    def run(self, *words: str, stdin: bytes | Path = b"", codes: tuple[int, ...] = (0,)) -> bytes:
        with self.stream(*words, stdin=stdin, codes=codes) as out:
            return out.read()

    def line(self, *words: str, codes: tuple[int, ...] = (0,)) -> str:
        return text(self.run(*words, codes=codes)).strip()

    def name(self, *words: str, codes: tuple[int, ...] = (0,)) -> str:
        """One name, in whatever bytes it has."""
        return os.fsdecode(self.run(*words, codes=codes)).removesuffix("\n")

    def names(self, *words: str, stdin: bytes = b"") -> list[str]:
        return os.fsdecode(self.run(*words, stdin=stdin)).split("\0")[:-1]

    def head(self, *words: str) -> tuple[str, bool]:
        """As much of the output as a reply holds, and whether there was more."""
        with self.stream(*words) as out:
            return self.take(out)

    def take(self, out: IO[bytes]) -> tuple[str, bool]:
        found = text(out.read(4 * self.room + 1))
        return found[: self.room], len(found) > self.room

    def _object(self, name: str) -> tuple[str, str]:
        """The id and the type of what a name resolves to."""
        answer = text(self.run("cat-file", "--batch-check", stdin=os.fsencode(f"{name}\n"), codes=(0, 128)))
        if self.code == 128 and "log for" not in self.said:
            raise Failure(self.said)
        found = re.fullmatch(r"([0-9a-f]+) (\w+) \d+\n", answer)
        return (found[1], found[2]) if found else ("", "")

    def find_commit(self, revision: str) -> str:
        """A commit's id, or nothing. A tree or a blob would have no path to judge it by."""
        _require_one_name(revision)
        found, kind = self._object(revision)
        if kind == "tag":
            found, kind = self._object(f"{found}^{{}}")
        return found if kind == "commit" else ""

    def only_commit(self, revision: str) -> str:
        """A spelling that names one commit or nothing. For a plain name, this spares a run of git."""
        _require_one_name(revision)
        return f"{revision}^{{commit}}" if _PLAIN_NAME.fullmatch(revision) else self.commit(revision)

    def commit(self, revision: str) -> str:
        if found := self.find_commit(revision):
            return found
        raise no_commit(revision)

    def present(self, ids: Iterable[str]) -> list[str]:
        """Those that a partial clone has. Asked about one of the others, git would try to fetch it."""
        if not self.config.promisors:
            return list(ids)
        wanted = dict.fromkeys(ids, False)
        with self.stream("cat-file", "--batch-check=%(objectname)", "--batch-all-objects", "--unordered") as out:
            for line in out:
                if (found := line.decode().strip()) in wanted:
                    wanted[found] = True
        return [each for each, is_here in wanted.items() if is_here]

    def missing_objects(self, ids: Iterable[str]) -> set[str]:
        asked = os.fsencode("".join(f"{name}\n" for name in ids))
        answers = os.fsdecode(self.run("cat-file", "--batch-check", stdin=asked)).splitlines()
        return {answer.split()[0] for answer in answers if answer.endswith((" missing", " ambiguous"))}

    def has_ref(self, ref: str) -> bool:
        self.run("show-ref", "--verify", "-q", "--", ref, codes=(0, 1))
        return self.code == 0

    def branch(self) -> str:
        """The current branch, or nothing if HEAD is detached."""
        return self.line("symbolic-ref", "-q", "HEAD", codes=(0, 1)).removeprefix("refs/heads/")

    def pulled_from(self, remote: str, branch: str) -> str:
        """The remote's branch that `branch` follows, or else the one of the same name."""
        settings = self.config.settings
        if git_config.get(settings, f"branch.{branch}.remote") != remote:
            return branch
        return git_config.get(settings, f"branch.{branch}.merge", branch).removeprefix("refs/heads/")

    def is_sparse(self) -> bool:
        return git_config.boolean(self.config.settings, "core.sparsecheckout")

    def has_remote(self, name: str) -> bool:
        return name in git_config.subsections(self.config.settings, "remote")

    def empty_tree(self) -> str:
        return self.line("hash-object", "-t", "tree", "--stdin")

    def decide(self, path: str, access: Access = "read", is_dir: bool = False) -> Decision:
        is_dir = is_dir or path.endswith("/")
        decision = decide_path(self.files, join(self.top, path.rstrip("/")), access, is_dir)
        if decision.denied or access == "write" or not self.files.lifted.patterns:
            return decision
        elsewhere = (decide_path(self.files, name, access, is_dir) for name in self.judged_as(path))
        return next((each for each in elsewhere if each.denied), decision)

    def judged_as(self, path: str) -> list[str]:
        """The path here and in the main work tree, since the model chooses the place and the name of a linked one.

        If the main one is unknown or not granted, each of the others stands in for it.
        """
        path = path.rstrip("/")
        tops = list(self.files.twins.get(self.top, ()))
        main, name = os.path.split(self.real(self.layout.common_dir))
        if self.layout.git_dir == self.layout.common_dir:
            tops = []
        elif name == ".git" and self.files.grant_for(join(main, path)):
            tops = [main]
        return [join(self.top, path), *(join(top, path) for top in tops if self.files.grant_for(join(top, path)))]

    def hidden(self, path: str) -> str | None:
        """The first folder of `path` that is hidden, or `path` if only that is."""
        names = path.rstrip("/").split("/")
        if not any(map(self.files.hiding.may_match, names)):
            return None
        steps = ("/".join(names[:count]) for count in range(1, len(names)))
        folder = next((step for step in steps if self.decide(step, is_dir=True).denied), None)
        return folder or (path.rstrip("/") if self.decide(path).denied else None)

    def relative(self, asked: str) -> str:
        """A path from the model, as seen from the top of the work tree. It may not be hidden."""
        if _QUOTED.fullmatch(asked) and not os.path.lexists(join(self._folder, asked)):  # as git shows an odd name
            return self._allowed(unescaped(asked[1:-1]))
        path = self._allowed(asked)
        if "\\" in path or not (path.isascii() or os.path.lexists(join(self.top, path))):
            return self._allowed(join(self.top, self._stored(path)))
        return path

    def _stored(self, path: str) -> str:
        """The path as the index or the work tree spells it. Git lists them, since it follows no link."""
        stored = ""
        for name in path.split("/"):
            if has_other_spellings(name):
                inner = self._inside(stored)
                candidates = [each for each in spelt_by(name, inner) if not self.hidden(stored + each + inner[each])]
                name = one_meant(name, candidates)
            stored += f"{name}/"
        return stored.removesuffix("/")

    def _inside(self, folder: str) -> dict[str, str]:
        """Each name in a folder that is empty or ends in a slash, with a slash if it is a folder too."""
        if folder not in self._listed:
            paths = self.names("ls-files", "-z", "--cached", "--others", "--", *literal([folder]))
            parts = (path[len(folder) :].partition("/") for path in paths if path.startswith(folder))
            self._listed[folder] = {name: slash for name, slash, _ in parts}
        return self._listed[folder]

    def absolute(self, asked: str) -> str:
        if "\0" in asked:
            raise Failure("An argument cannot hold a NUL character.")
        return self.files.absolute(asked if asked.startswith(("/", "~/")) else join(self._folder, asked))

    def _allowed(self, asked: str) -> str:
        path = self.absolute(asked)
        require(decide_path(self.files, path, "read", is_dir=os.path.isdir(path)))
        if not within(path, self.top):
            raise Failure(f"{one_line(path)} is outside the repository {one_line(self.top)}.")
        return below(path, self.top)

    def confirmed(self, rule: str, question: str) -> None:
        """Return only if the person has agreed to these very words."""
        question = text(os.fsencode(question))
        if question not in self.job.approval.questions:
            raise Denied(confirm(rule, question))
