"""One call's view of a repository: its revisions and objects, and what the policy says about its paths."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from stockade.calls.text import one_line
from stockade.calls.tool import Denied, Failure
from stockade.git.job import Config, Job, Layout, Setup
from stockade.git.worker.formats import text
from stockade.git.worker.index import Index
from stockade.git.worker.intent import Intent, StoredSecret
from stockade.git.worker.runner import GitRunner
from stockade.guards import git_config
from stockade_policy.decision import Decision, confirm
from stockade_policy.files import Access, Files, decide_path
from stockade_policy.paths import join

# It reads a ref anew for each line, and looks again for an object that it has not found.
_RESOLVER = ("cat-file", "--batch-check")
_PLAIN_NAME = re.compile(r"[\w./~^-]+")
_FILE_CHANGE = re.compile(rb":(?!160000)\d+ (?!160000)\d+ (\w+) (\w+) ")


def no_commit(revision: str) -> Failure:
    """Return the failure for a revision that names no commit."""
    if revision == "HEAD":
        return Failure("This branch has no commits yet. Make the first one with git_add and git_commit.")
    return Failure(f"'{one_line(revision)}' is not a branch, tag or commit here. Ids of blobs and trees are refused.")


def _require_one_name(revision: str) -> None:
    """Refuse a revision that git could read as an option, a range or several names."""
    if revision.startswith(("-", "^")) or ".." in revision or "\n" in revision or "\0" in revision:
        raise no_commit(revision)


class Repository(GitRunner):
    def __init__(self, setup: Setup, job: Job, layout: Layout, folder: str, config: Config, files: Files) -> None:
        super().__init__(setup, job, layout, config)
        self.files = files
        self.folder = folder  # `repo_path`, where the model's relative paths start
        self.folder_listings: dict[str, dict[str, str]] = {}  # a cache for `path_arguments`
        self._index: Index | None = None
        self.only_reads = False  # set while no git of this call can have changed the work tree
        self.intent = Intent()
        self.moved_secrets: set[StoredSecret] = set()  # the person is asked about these
        # Handlers announce what they will need, so that a partial clone can fetch it all at once.
        self.will_read: list[Sequence[str]] = []  # arguments with which `git log` lists the files to be read
        self.will_check_out: tuple[str, Collection[str]] | None = None  # a commit, and the paths to take from it

    def _needed_next(self) -> list[str]:
        """Return the missing objects that `will_read` and `will_check_out` announce.

        Git often asks for one object at a time, and a fetch for each would take too long.
        """
        ids: list[str] = []
        for words in self.will_read:
            with suppress(Failure), self.stream("log", "--raw", "--no-abbrev", "--format=", *words) as out:
                for line in out:
                    if found := _FILE_CHANGE.match(line):
                        ids += (each.decode() for each in found.groups() if each.strip(b"0"))
        if self.will_check_out:
            commit, paths = self.will_check_out
            with suppress(Failure):
                for entry in self.run_fields("ls-tree", "-r", "-z", commit):
                    about, _, path = entry.partition("\t")
                    _, kind, blob = about.split()
                    if kind == "blob" and path in paths:
                        ids.append(blob)
        if not ids or not self._recorder:
            return []
        trees = self._recorder.take()  # a treeless clone can lack what these lists are made from
        here = set(self.present(ids))
        return [*trees, *(each for each in ids if each not in here)]

    def _object(self, name: str) -> tuple[str, str]:
        """Return the id and the type of the object that a name resolves to, or two empty strings."""
        answer = text(self.ask(*_RESOLVER, line=os.fsencode(f"{name}\n"), codes=(0, 128)))
        if self.exit_status == 128 and "log for" not in self.stderr:  # a reflog that is too short is no error
            raise Failure(self.stderr)
        found = re.fullmatch(r"([0-9a-f]+) (\w+) \d+\n", answer)
        return (found[1], found[2]) if found else ("", "")

    def find_commit(self, revision: str) -> str:
        """Return a commit's id, or "". A tree or a blob does not count, since it has no path to judge it by."""
        _require_one_name(revision)
        found, kind = self._object(revision)
        if kind == "tag":
            found, kind = self._object(f"{found}^{{}}")
        return found if kind == "commit" else ""

    def commit_only_spelling(self, revision: str) -> str:
        """Return a spelling of `revision` that can name only a commit. For a plain name, git is not run."""
        _require_one_name(revision)
        return f"{revision}^{{commit}}" if _PLAIN_NAME.fullmatch(revision) else self.commit(revision)

    def commit(self, revision: str) -> str:
        if found := self.find_commit(revision):
            return found
        raise no_commit(revision)

    def present(self, ids: Iterable[str]) -> list[str]:
        """Leave out the ids that a partial clone lacks. If git were asked about those, it would try to fetch them."""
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
        return self.exit_status == 0

    def branch(self) -> str:
        """Return the current branch, or "" if HEAD is detached."""
        return self.run_text("symbolic-ref", "-q", "HEAD", codes=(0, 1)).removeprefix("refs/heads/")

    def pulled_from(self, remote: str, branch: str) -> str:
        """Return the remote's branch that `branch` tracks, or else the branch of the same name."""
        settings = self.config.settings
        if git_config.get(settings, f"branch.{branch}.remote") != remote:
            return branch
        return git_config.get(settings, f"branch.{branch}.merge", branch).removeprefix("refs/heads/")

    def is_sparse(self) -> bool:
        return git_config.boolean(self.config.settings, "core.sparsecheckout")

    def has_remote(self, name: str) -> bool:
        return name in git_config.subsections(self.config.settings, "remote")

    def index(self) -> Index:
        """Return the index as it is now. While its file has the same content, its listing is shared."""
        try:
            content = Path(self.layout.git_dir, "index").read_bytes()
        except FileNotFoundError:
            content = None
        # In a sparse checkout, the marks also depend on which files are on the disk.
        if not self._index or self._index.content != content or (self.is_sparse() and not self.only_reads):
            self._index = Index(self, content)
        return self._index

    def decide(self, path: str, access: Access = "read", is_dir: bool = False) -> Decision:
        is_dir = is_dir or path.endswith("/")
        decision = decide_path(self.files, join(self.top, path.rstrip("/")), access, is_dir)
        if decision.denied or access == "write" or not self.files.lifted.patterns:
            return decision
        elsewhere = (decide_path(self.files, name, access, is_dir) for name in self.judged_as(path))
        return next((each for each in elsewhere if each.denied), decision)

    def judged_as(self, path: str) -> list[str]:
        """Return the absolute paths under which a path is judged: in this work tree, and in the main one.

        The model chooses where a linked work tree lies, and could pick a place that no rule hides. If the main work
        tree is unknown or not granted, every other work tree is used in its place.
        """
        path = path.rstrip("/")
        tops = list(self.files.twins.get(self.top, ()))
        main, name = os.path.split(self.real_path(self.layout.common_dir))
        if self.layout.git_dir == self.layout.common_dir:
            tops = []
        elif name == ".git" and self.files.grant_for(join(main, path)):
            tops = [main]
        return [join(self.top, path), *(join(top, path) for top in tops if self.files.grant_for(join(top, path)))]

    def hidden(self, path: str) -> str | None:
        """Return the outermost hidden folder of `path`, or `path` if only that is hidden. None if it is visible."""
        names = path.rstrip("/").split("/")
        if not any(map(self.files.hiding.may_match, names)):
            return None
        steps = ("/".join(names[:count]) for count in range(1, len(names)))
        folder = next((step for step in steps if self.decide(step, is_dir=True).denied), None)
        if folder:
            return folder
        return path.rstrip("/") if self.decide(path).denied else None

    def require_confirmation(self, rule: str, question: str) -> None:
        """Raise a request for confirmation, unless the person has already agreed to exactly this question."""
        question = text(os.fsencode(question))
        if question not in self.job.approval.questions:
            raise Denied(confirm(rule, question))
