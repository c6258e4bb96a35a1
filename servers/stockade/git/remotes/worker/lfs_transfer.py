"""Uploading and downloading LFS objects.

git-lfs is not used for this. It would take its server from `.lfsconfig`, which the model can write, and follow that
server's links anywhere.
"""

import hashlib
import os
import shlex
import stat
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.git.job import RemoteTarget
from stockade.git.remotes.worker import lfs_http
from stockade.git.worker.formats import text
from stockade.git.worker.lfs_pointers import Pointer, object_path
from stockade.git.worker.repository import Repository
from stockade.guards import git_config
from stockade_policy import remotes
from stockade_policy.paths import join

OBJECTS_PER_BATCH = 100
MAX_RESPONSE_BYTES = 8 << 20

Operation = Literal["upload", "download"]

_JSON_HEADERS = {"Accept": "application/vnd.git-lfs+json", "Content-Type": "application/vnd.git-lfs+json"}


class Action(Struct):
    href: str
    header: dict[str, str] | None = None


class Problem(Struct):
    message: str = ""


class Entry(Struct):
    oid: str
    actions: dict[str, Action] | None = None
    error: Problem | None = None


class Batch(Struct):
    objects: list[Entry]


def upload(repo: Repository, remote: RemoteTarget, pointers: Sequence[Pointer], commit: str, ref: str) -> int:
    """Upload the objects that the remote lacks, and return how many there were."""
    count = 0
    if not (server := _server(repo, remote, commit, "upload")):
        for pointer in _distinct(pointers):
            if not os.path.exists(object_path(_git_dir(remote), pointer.oid)):
                with _open_verified(_stores(repo), pointer) as content:
                    _store(_git_dir(remote), pointer, _blocks(content))
                count += 1
        return count
    for pointer, actions in _negotiate(server, "upload", pointers, ref):
        if put := actions.get("upload"):
            headers = {"Content-Type": "application/octet-stream", **(put.header or {})}
            headers["Content-Length"] = str(pointer.size)
            with _open_verified(_stores(repo), pointer) as content, lfs_http.request("PUT", put.href, headers, content):
                count += 1
            if verify := actions.get("verify"):
                _post(verify, verify.href, {"oid": pointer.oid, "size": pointer.size})
    return count


def download(repo: Repository, remote: RemoteTarget, pointers: Sequence[Pointer], commit: str, ref: str) -> None:
    git_dir = repo.layout.common_dir
    wanted = [each for each in _distinct(pointers) if not os.path.exists(object_path(git_dir, each.oid))]
    if not wanted:
        return
    if not (server := _server(repo, remote, commit, "download")):
        for pointer in wanted:
            with _open_verified([_git_dir(remote)], pointer) as content:
                _store(git_dir, pointer, _blocks(content))
        return
    for pointer, actions in _negotiate(server, "download", wanted, ref):
        if not (get := actions.get("download")):
            raise Failure(f"The LFS server does not offer {one_line(pointer.path)}.")
        with lfs_http.request("GET", get.href, get.header or {}) as response:
            _store(git_dir, pointer, response)


def _distinct(pointers: Sequence[Pointer]) -> list[Pointer]:
    return list({pointer.oid: pointer for pointer in pointers}.values())


def _git_dir(remote: RemoteTarget) -> str:
    return join(remote.url, ".git") if os.path.isdir(join(remote.url, ".git")) else remote.url


def _stores(repo: Repository) -> list[str]:
    return [repo.layout.common_dir, *map(os.path.dirname, repo.layout.alternates)]


def _open_verified(git_dirs: Sequence[str], pointer: Pointer) -> IO[bytes]:
    """Open an LFS object. Its size and hash are checked, so that a link in the store cannot leak another file."""
    for git_dir in git_dirs:
        with suppress(OSError):
            file = open(os.open(object_path(git_dir, pointer.oid), os.O_RDONLY | os.O_NONBLOCK), "rb")  # noqa: SIM115
            status = os.fstat(file.fileno())
            fits = stat.S_ISREG(status.st_mode) and status.st_size == pointer.size
            if fits and hashlib.file_digest(file, "sha256").hexdigest() == pointer.oid:
                file.seek(0)
                return file
            file.close()
    raise Failure(
        f"The LFS object of {one_line(pointer.path)} is missing or damaged. "
        "Stage the file's real content, or the user can run `git lfs fetch --all`."
    )


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    while block := file.read(1 << 18):
        yield block


def _store(git_dir: str, pointer: Pointer, blocks: Iterable[bytes]) -> None:
    path = object_path(git_dir, pointer.oid)
    if os.path.realpath(path) != path:
        raise Failure(f"The LFS store of {one_line(git_dir)} holds a symbolic link. The user can remove it.")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}-{os.urandom(4).hex()}"
    digest = hashlib.sha256()
    try:
        with open(draft, "xb") as file:
            for block in blocks:
                digest.update(block)
                file.write(block)
                if file.tell() > pointer.size:
                    break
        if digest.hexdigest() != pointer.oid:
            raise Failure(f"What the remote sent for {one_line(pointer.path)} is not its LFS object.")
        os.rename(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _configured_url(repo: Repository, remote: RemoteTarget, commit: str, operation: Operation) -> str:
    """Return the LFS URL that git-lfs would find in the settings and in the commit's `.lfsconfig`, or ""."""
    committed = git_config.read_blob(partial(repo.run_text, codes=(0, 128)), f"{commit}:.lfsconfig")
    settings = committed + remote.lfs_settings
    if operation == "download":
        keys = ["lfs.url", f"remote.{remote.name}.lfsurl"]
    else:
        keys = ["lfs.pushurl", "lfs.url", f"remote.{remote.name}.lfspushurl", f"remote.{remote.name}.lfsurl"]
    urls = (git_config.get(settings, key) for key in keys)
    return next(filter(None, urls), "").rstrip("/")


def _server(repo: Repository, remote: RemoteTarget, commit: str, operation: Operation) -> Action | None:
    """Return the LFS server to use, or None if the remote is a folder that holds the objects itself."""
    url = _configured_url(repo, remote, commit, operation)
    if url and url != remote.url:
        if url != remote.lfs_url:
            lfs_http.settings_for(url, configured=True)  # raises unless a rule names this server
        return Action(url)
    if not remote.lfs_url:
        return None
    if command := repo.job.env.get("GIT_SSH_COMMAND"):
        return _authenticate(command, remote, operation)
    return Action(remote.lfs_url)


def _authenticate(command: str, remote: RemoteTarget, operation: Operation) -> Action:
    location = remotes.parse(remote.url)
    remote_command = shlex.join(["git-lfs-authenticate", location.path, operation])
    argv = [*shlex.split(command), "--", location.host, remote_command]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        stderr = one_line(text(done.stderr).strip()[-500:])
        raise Failure(f"The remote gives no LFS server over SSH: {stderr}\nThe user can name one with lfs.url.")
    try:
        return msgspec.json.decode(done.stdout, type=Action)
    except msgspec.DecodeError:
        raise Failure("The remote's git-lfs-authenticate gave an answer that cannot be read.") from None


def _post(action: Action, url: str, message: object) -> bytes:
    with lfs_http.request("POST", url, _JSON_HEADERS | (action.header or {}), msgspec.json.encode(message)) as response:
        return lfs_http.first_bytes(response, MAX_RESPONSE_BYTES)


def _negotiate(
    server: Action, operation: Operation, pointers: Sequence[Pointer], ref: str
) -> Iterator[tuple[Pointer, dict[str, Action]]]:
    """Yield each object with the actions that the server asks for. Objects that were not requested are ignored."""
    distinct = _distinct(pointers)
    url = urlsplit(server.href)
    url = url._replace(path=f"{url.path.rstrip('/')}/objects/batch")
    for start in range(0, len(distinct), OBJECTS_PER_BATCH):
        chunk = distinct[start : start + OBJECTS_PER_BATCH]
        objects = [{"oid": pointer.oid, "size": pointer.size} for pointer in chunk]
        message = {"operation": operation, "transfers": ["basic"], "ref": {"name": ref}, "objects": objects}
        try:
            batch = msgspec.json.decode(_post(server, url.geturl(), message), type=Batch)
        except msgspec.DecodeError:
            raise Failure("The remote's answer is not an LFS server's. The user can check that it has LFS.") from None
        entries = {entry.oid: entry for entry in batch.objects}
        for pointer in chunk:
            entry = entries.get(pointer.oid) or Entry(pointer.oid, error=Problem("it gave no answer"))
            if entry.error:
                why = one_line(entry.error.message[:300])
                raise Failure(f"The LFS server refused {one_line(pointer.path)}: {why}")
            yield pointer, entry.actions or {}
