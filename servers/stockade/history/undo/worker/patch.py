"""Changes as one patch. Git makes it, from two commits in a throw-away repository."""

import os
import subprocess
import tempfile
from collections.abc import Iterator

from stockade.calls.tool import Failure
from stockade.history.undo.steps import Patch
from stockade.history.undo.worker.view import Version, View, on_disk, same_content
from stockade.history.worker.entries import State, is_folder
from stockade.history.worker.store import History, Stored
from stockade_policy.model import MB
from stockade_policy.paths import below, join, within

MAX_BYTES = 32 * MB

Side = dict[str, tuple[State, bytes]]  # by path


class _Net:
    """What some changes come to. Give it them from the newest to the oldest."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.old = View()
        self.new: dict[str, Version | None] = {}

    def add(self, stored: Stored) -> None:
        entry = stored.entry
        if entry.moved_to:
            self._move(entry.moved_to, entry.path)
            return
        history = self._history
        after = (
            Version(entry.after, lambda: None if entry.appended else history.new_content(stored))
            if entry.after
            else None
        )
        if not stored.has_new and same_content(now := on_disk(entry.path), after):
            after = now
        self.new.setdefault(entry.path, after)
        self.old.set(entry.path, Version(entry.before, lambda: history.old_content(stored)) if entry.before else None)

    def _move(self, target: str, source: str) -> None:
        """A move has no content on record. Its files are taken to be those that are there now."""
        version = self.old.get(target)
        for child in self.old.children(target) if version and is_folder(version.state) else ():
            self._move(child, join(source, below(child, target)))
        self.new.setdefault(target, version)
        self.new.setdefault(source, None)
        self.old.set(target, None)
        self.old.set(source, version)


def _content(version: Version | None, only_moved: set[int]) -> bytes | None:
    """None if it is too large, or no longer known."""
    if not version or is_folder(version.state):
        return b""
    if id(version) in only_moved:  # git sees a rename in any equal contents, and the file may be a hidden one
        return b"%d" % id(version)
    return version.state.target if version.state.kind == "link" else version.small_content()


def patch(history: History, git: str, changes: list[str]) -> Patch:
    net = _Net(history)
    for change in changes:
        for stored in history.stored(history.number_of(change) or 0):
            net.add(stored)
    only_moved = set(map(id, net.new.values())) & set(map(id, net.old.planned.values()))
    old: Side = {}
    new: Side = {}
    left_out = []
    room = MAX_BYTES
    for path, after in net.new.items():
        versions = (net.old.get(path), after)
        contents = [_content(version, only_moved) if room > 0 else None for version in versions]
        if None in contents:
            left_out.append(path)
            continue
        for side, version, content in zip((old, new), versions, contents, strict=True):
            if version and content is not None and not is_folder(version.state):
                side[path] = version.state, content
                room -= len(content)
    return Patch(_diff(history, git, old, new) if old or new else b"", left_out)


def _commit(history: History, name: bytes, side: Side) -> Iterator[bytes]:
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
        run("fast-import", "--quiet", stdin=b"".join([*_commit(history, b"old", old), *_commit(history, b"new", new)]))
        return run("diff", "--binary", "--find-renames=100%", "-l0", "old", "new")
