"""Finding out which commits and blobs a push would send, for the checks on a push."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import pygit2

from stockade.git.worker import stored_secrets
from stockade.git.worker.formats import text
from stockade.git.worker.repository import Repository
from stockade_policy.paths import join


class OutgoingObject(NamedTuple):
    kind: str
    size: int
    id: str
    path: str  # one of the paths that the object has


class Objects:
    """pygit2 is given only the object store, so that no configuration or graft can falsify a result."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._store = pygit2.Repository()
        self._store.set_odb(pygit2.Odb(join(repo.layout.common_dir, "objects")))

    def descends(self, commit: str, ancestor: str) -> bool:
        with suppress(KeyError, ValueError, pygit2.GitError):  # SHA-256, or a shallow clone's edge
            return self._store.descendant_of(commit, ancestor)
        self._repo.run("merge-base", "--is-ancestor", ancestor, commit, codes=(0, 1))
        return self._repo.exit_status == 0

    def outgoing(self, commit: str, known: Iterable[str]) -> list[OutgoingObject]:
        """Return the commits and blobs that a push would send, given the commits that the remote has."""
        span = "".join([f"{commit}\n", *(f"^{other}\n" for other in known)]).encode()
        ids = self._repo.run("rev-list", "--objects", "--ignore-missing", "--missing=allow-any", "--stdin", stdin=span)
        form = "--batch-check=%(objecttype) %(objectsize) %(objectname) %(rest)"
        rows = (text(row).split(" ", 3) for row in self._repo.run("cat-file", form, stdin=ids).split(b"\n"))
        return [OutgoingObject(row[0], int(row[1]), row[2], row[3]) for row in rows if row[0] in ("blob", "commit")]

    def hidden_paths(self, outgoing: list[OutgoingObject]) -> set[str]:
        """Return each path at which an outgoing commit has an outgoing blob that is hidden or holds a secret."""
        blobs = {sent.id for sent in outgoing if sent.kind == "blob"}
        commits = "".join(f"{sent.id}\n" for sent in outgoing if sent.kind == "commit").encode()
        words = ("diff-tree", "--stdin", "-r", "-c", "--root", "--raw", "--no-abbrev", "--no-renames", "--no-commit-id")
        fields = self._repo.run_fields(*words, "-z", stdin=commits)
        changes = zip(fields[0::2], fields[1::2], strict=True)
        sent = [stored_secrets.Blob(path, blob) for change, path in changes if (blob := change.split()[-2]) in blobs]
        secrets = stored_secrets.among(self._repo, sent)
        return {blob.path for blob in sent if blob in secrets or self._repo.hidden(blob.path)}
