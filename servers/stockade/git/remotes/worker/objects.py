"""Finding out which commits and blobs a push would send, for the checks on a push."""

from collections.abc import Iterable
from typing import NamedTuple

from stockade.git.worker import stored_secrets
from stockade.git.worker.formats import text
from stockade.git.worker.repository import Repository


class OutgoingObject(NamedTuple):
    kind: str
    size: int
    id: str
    path: str  # one of the paths that the object has


def descends(repo: Repository, commit: str, ancestor: str) -> bool:
    """Git is shown no graft, replacement or commit graph, so none of those can falsify the answer."""
    repo.run("-c", "core.commitGraph=false", "merge-base", "--is-ancestor", ancestor, commit, codes=(0, 1))
    return repo.exit_status == 0


def outgoing_objects(repo: Repository, commit: str, known: Iterable[str]) -> list[OutgoingObject]:
    """Return the commits and blobs that a push would send, given the commits that the remote has."""
    span = "".join([f"{commit}\n", *(f"^{other}\n" for other in known)]).encode()
    ids = repo.run("rev-list", "--objects", "--ignore-missing", "--missing=allow-any", "--stdin", stdin=span)
    form = "--batch-check=%(objecttype) %(objectsize) %(objectname) %(rest)"
    rows = (text(row).split(" ", 3) for row in repo.run("cat-file", form, stdin=ids).split(b"\n"))
    return [OutgoingObject(row[0], int(row[1]), row[2], row[3]) for row in rows if row[0] in ("blob", "commit")]


def hidden_paths(repo: Repository, outgoing: list[OutgoingObject]) -> set[str]:
    """Return each path at which an outgoing commit has an outgoing blob that is hidden or holds a secret."""
    blobs = {sent.id for sent in outgoing if sent.kind == "blob"}
    commits = "".join(f"{sent.id}\n" for sent in outgoing if sent.kind == "commit").encode()
    words = ("diff-tree", "--stdin", "-r", "-c", "--root", "--raw", "--no-abbrev", "--no-renames", "--no-commit-id")
    fields = repo.run_fields(*words, "-z", stdin=commits)
    changes = zip(fields[0::2], fields[1::2], strict=True)
    sent = [stored_secrets.Blob(path, blob) for change, path in changes if (blob := change.split()[-2]) in blobs]
    secrets = stored_secrets.among(repo, sent)
    return {blob.path for blob in sent if blob in secrets or repo.hidden(blob.path)}
