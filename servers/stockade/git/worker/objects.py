"""The push guard's questions about commits and blobs."""

from collections.abc import Iterable
from contextlib import suppress

import pygit2

from stockade.git.worker.repository import Repository
from stockade_policy.paths import join

_POINTER = b"version https://git-lfs"
_POINTER_BYTES = 1024


class Objects:
    """pygit2 gets the object store alone, so no configuration or graft can bend an answer."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._store = pygit2.Repository()
        self._store.set_odb(pygit2.Odb(join(repo.job.layout.common_dir, "objects")))

    def descends(self, commit: str, ancestor: str) -> bool:
        with suppress(KeyError, ValueError, pygit2.GitError):  # SHA-256, or a shallow clone's edge
            return self._store.descendant_of(commit, ancestor)
        self._repo.run("merge-base", "--is-ancestor", ancestor, commit, codes=(0, 1))
        return self._repo.code == 0

    def _content(self, blob: str) -> bytes:
        with suppress(KeyError, ValueError, pygit2.GitError):
            return self._store.odb.read(blob)[1]
        return self._repo.run("cat-file", "blob", blob)

    def new_lfs_pointer(self, commit: str, known: Iterable[str]) -> str | None:
        """The path of a pointer that a push would send, given the commits that the remote has."""
        span = "".join([f"{commit}\n", *(f"^{other}\n" for other in known)]).encode()
        sent = self._repo.run("rev-list", "--objects", "--ignore-missing", "--missing=allow-any", "--stdin", stdin=span)
        form = "--batch-check=%(objecttype) %(objectsize) %(objectname) %(rest)"
        for row in self._repo.run("cat-file", form, stdin=sent).split(b"\n"):
            if row.startswith(b"blob "):
                _, size, blob, path = row.decode(errors="replace").split(" ", 3)
                if int(size) < _POINTER_BYTES and self._content(blob).startswith(_POINTER):
                    return path
        return None
