"""Showing changes as one patch. Git makes the patch, from two commits in a throw-away repository."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress

from stockade.calls.tool import Failure
from stockade.history.undo.steps import Patch
from stockade.history.undo.worker import versions
from stockade.history.undo.worker.versions import Comparer, Version
from stockade.history.undo.worker.view import View
from stockade.history.worker.arriving import MAX_MERGE_BYTES
from stockade.history.worker.entries import State, is_folder
from stockade.history.worker.store import History, StoredEntry
from stockade_policy.model import MB
from stockade_policy.paths import below, join, within

MAX_BYTES = 32 * MB

Side = dict[str, tuple[State, bytes]]  # by path


class _NetEffect:
    """The net effect of several changes. Add them from the newest to the oldest."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._compare = Comparer(history.folder)
        self._view = View()
        self.old: dict[str, Version | None] = {}
        self.new: dict[str, Version | None] = {}

    def add(self, entries: list[StoredEntry]) -> None:
        """Add one change. A move has no content on record, so its files are taken to be those that are there now."""
        moved = []
        moves = [stored.entry for stored in entries if stored.entry.moved_to]
        for entry in sorted(moves, key=lambda entry: entry.moved_to, reverse=True):
            with suppress(OSError):
                for path, version in list(self._view.walk(entry.moved_to)):
                    moved.append((join(entry.path, below(path, entry.moved_to)), version))
                    self._set(path, None, version)
        for stored in entries:
            if not stored.entry.moved_to:
                with suppress(PermissionError):
                    self._set(stored.entry.path, versions.before(self._history, stored), self._after(stored))
        for path, version in sorted(moved, key=lambda pair: pair[0]):
            with suppress(PermissionError):
                self._set(path, version, None)

    def _after(self, stored: StoredEntry) -> Version | None:
        after = versions.after(self._history, stored)
        if (
            after
            and after.state.size <= MAX_MERGE_BYTES
            and stored.entry.path not in self.new
            and after.content() is None
        ):
            now = versions.on_disk(stored.entry.path)
            return now if self._compare.is_as_left(now, after) else after
        return after

    def _set(self, path: str, old: Version | None, new: Version | None) -> None:
        self.new.setdefault(path, new)
        self.old[path] = old
        self._view.set(path, old)


def _content(version: Version | None, only_moved: set[int]) -> bytes | None:
    """Return the bytes to put in the patch, or None if they are too large or no longer known."""
    if not version or is_folder(version.state):
        return b""
    # Do not read a file that was only moved, since it may be hidden. Equal placeholders make git show a rename.
    if id(version) in only_moved:
        return b"%d" % id(version)
    return version.state.target if version.state.kind == "link" else version.small_content()


def patch(history: History, git: str, numbers: list[int]) -> Patch:
    net = _NetEffect(history)
    for number in numbers:
        net.add(history.stored(number))
    only_moved = set(map(id, net.new.values())) & set(map(id, net.old.values()))
    old: Side = {}
    new: Side = {}
    left_out = []
    bytes_left = MAX_BYTES
    for path, after in net.new.items():
        sides = (net.old[path], after)
        contents = [_content(version, only_moved) if bytes_left > 0 else None for version in sides]
        if None in contents:
            left_out.append(path)
            continue
        for side, version, content in zip((old, new), sides, contents, strict=True):
            if version and content is not None and not is_folder(version.state):
                side[path] = version.state, content
                bytes_left -= len(content)
    return Patch(_diff(history, git, old, new) if old or new else b"", left_out)


def _fast_import_commit(history: History, name: bytes, side: Side) -> Iterator[bytes]:
    yield b"commit refs/heads/%s\ncommitter x <x> 0 +0000\ndata 0\n" % name
    for path, (state, content) in side.items():
        root = min((root for root in history.roots if within(path, root)), key=len)
        mode = b"100755" if state.mode & 0o100 else b"100644"
        quoted = b"".join(b"\\%03o" % byte for byte in os.fsencode(below(path, root)))
        yield b'M %s inline "%s"\n' % (b"120000" if state.kind == "link" else mode, quoted)
        yield b"data %d\n%s\n" % (len(content), content)


def _diff(history: History, git: str, old: Side, new: Side) -> bytes:
    if not git:
        raise Failure("A patch needs git. Install it with the system's package manager.")
    with tempfile.TemporaryDirectory() as scratch:

        def run(*words: str, stdin: bytes = b"") -> bytes:
            done = subprocess.run([git, *words], input=stdin, capture_output=True, cwd="/", env={"GIT_DIR": scratch})
            if done.returncode:
                raise Failure(f"Git could not make the patch: {done.stderr.decode(errors='replace')}")
            return done.stdout

        run("init", "--bare", "--template=")
        run(
            "fast-import",
            "--quiet",
            stdin=b"".join([*_fast_import_commit(history, b"old", old), *_fast_import_commit(history, b"new", new)]),
        )
        return run("diff", "--binary", "--find-renames=100%", "-l0", "old", "new")
