"""Cleans up after a program that wrote in place. No mount can guard a path that is missing, or is a link.

Each guarded path that has appeared is moved whole, out of the grants. It may be the person's, so nothing is deleted.
"""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from stockade.calls.frames import pack, unpack
from stockade.calls.text import encodable, one_line
from stockade.guards.birth_time import birth_time_ns
from stockade.guards.facts import Facts, Found, with_facts
from stockade.guards.git_directories import MARKERS, exists
from stockade.guards.running import Record
from stockade.guards.steps import Sweep
from stockade.guards.worker import findings
from stockade.guards.worker.tree import MAX_DEPTH, Tree
from stockade.history.worker import disk
from stockade_policy.builtin import TRANSIT
from stockade_policy.files import Files
from stockade_policy.paths import join, upwards

MAX_NOTICES = 10
INDEX = "moved.txt"

_CLOCK_TICK_NS = 20 * 10**6


@lru_cache(maxsize=4)
def _tree_for(rules: bytes) -> Tree:
    """Return a listing of the grants. The watcher's listing is not used, since it can be gone after a crash.

    The tree is cached, so that only changed folders are listed again.
    """
    files = unpack(rules, Files)
    return Tree(files, files.roots)


class Quarantine:
    def __init__(self, record: Record, sweep: Sweep) -> None:
        self._files = record.files
        self._before = record.before
        self._rules = pack(with_facts(record.files, Facts(globs=record.before.facts.globs)))
        self._started = record.started
        self._died = sweep.died
        self._folder = join(sweep.quarantine, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
        # The program could not write at or below these, so whatever is new there is the person's.
        self._out_of_reach = {*self._before.hidden, *self._before.protected, *self._before.closed}
        self._tried: set[str] = set()
        self._opened: set[str] = set()
        self._holders: dict[str, str] = {}  # by grant
        self._moved: list[tuple[str, str, str]] = []  # the path, where it lies in its holder, and why
        self._notices: list[str] = []

    def run(self) -> list[str]:
        """Sweep the grants. Return a sentence for each thing that was done, or could not be."""
        while self._one_pass():
            pass
        if self._moved:
            self._move_to_quarantine()
        if len(self._notices) > MAX_NOTICES:
            more = f"... and {len(self._notices) - MAX_NOTICES} more. {join(self._folder, INDEX)} lists what was moved."
            self._notices[MAX_NOTICES:] = [more]
        return [one_line(encodable(sentence)) for sentence in self._notices]

    def _one_pass(self) -> bool:
        """Move what is found.

        Return whether to look again: opening a folder or undoing a git directory can show more.
        """
        tree = _tree_for(self._rules)
        tree.update()
        # Judged by the facts from before the run, so that the program's own files cannot change what is guarded.
        after = findings.guarded_paths(self._files, self._before.facts, tree)
        git_directories = findings.git_directories(tree)
        closed = set(filter(self._in_reach, after.closed))
        if to_open := closed - self._opened:
            self._opened |= to_open
            for folder in to_open:
                with suppress(OSError):
                    _grant_owner_access(folder)
            return True
        new_git_directories = [self._new_part_of(path) for path in git_directories if self._in_reach(path)]
        reasons = dict.fromkeys(self._new_paths(after), "is hidden or protected")
        reasons |= dict.fromkeys(closed, f"is closed or over {MAX_DEPTH} levels deep")
        reasons |= dict.fromkeys(new_git_directories, "makes a git directory")
        untried = reasons.keys() - self._tried
        self._tried |= untried
        for path in sorted(untried):
            if not any(folder in reasons for folder in upwards(os.path.dirname(path))):
                self._move(path, reasons[path])
        if untried.intersection(new_git_directories):
            return True
        self._put_links_back(after)
        return False

    def _in_reach(self, path: str) -> bool:
        grant = self._files.grant_for(path)
        return bool(grant and grant.write) and self._out_of_reach.isdisjoint(upwards(path))

    def _new_paths(self, after: Found) -> Iterator[str]:
        for path in filter(self._in_reach, after.paths):
            if path not in after.links or after.links[path] != self._before.links.get(path):
                yield path

    def _new_part_of(self, git_directory: str) -> str:
        """Return what to move of a git directory: all of it if it is new, or else the entry that completed it."""
        born = birth_time_ns(git_directory)
        if born and born > self._started - _CLOCK_TICK_NS and git_directory not in self._files.roots:
            return git_directory
        markers = filter(exists, (join(git_directory, name) for name in MARKERS))
        return max(markers, key=lambda path: os.lstat(path).st_ctime_ns, default=join(git_directory, "HEAD"))

    def _is_later_work(self, path: str) -> bool:
        """Return whether the path was made after Stockade and the program were killed."""
        return bool(self._died) and (birth_time_ns(path) or 0) > self._died

    def _root_of(self, path: str) -> str:
        grant = self._files.grant_for(path)
        assert grant
        return grant.path

    @contextmanager
    def _parent_of(self, path: str) -> Iterator[int]:
        """Open the parent folder, and make it writable meanwhile: the program may have removed its owner's rights."""
        with disk.parent_of(path) as folder, disk.with_owner_access(folder):
            yield folder

    def _holder(self, root: str) -> str:
        """Return a hidden folder in the grant.

        A rename into it is instant, while quarantining may copy.
        """
        if root not in self._holders:
            holder = join(root, TRANSIT + os.urandom(8).hex())
            with self._parent_of(holder):
                os.mkdir(holder, 0o700)
            self._holders[root] = holder
            self._out_of_reach.add(holder)
        return self._holders[root]

    def _move(self, path: str, reason: str) -> None:
        if self._is_later_work(path):
            return
        name = os.path.basename(path)
        try:
            held = join(self._holder(self._root_of(path)), str(len(self._moved) + 1))
            with self._parent_of(path) as parent:
                _grant_owner_access(path)  # moving a folder changes its `..`
                try:
                    with disk.parent_of(held) as holder:
                        os.rename(name, os.path.basename(held), src_dir_fd=parent, dst_dir_fd=holder)
                except OSError:  # another file system is mounted on the way, or the top of the grant is full
                    held = join(os.path.dirname(path), TRANSIT + os.urandom(8).hex())
                    os.rename(name, os.path.basename(held), src_dir_fd=parent, dst_dir_fd=parent)
            self._moved.append((path, held, reason))
            self._out_of_reach.add(held)
        except FileNotFoundError:
            pass
        except OSError as error:
            self._notices.append(f"{path} {reason}, and the user must check it: {error.strerror}.")

    def _put_links_back(self, after: Found) -> None:
        for path, text in self._before.links.items():
            if after.links.get(path) == text or not self._in_reach(path) or self._is_later_work(path):
                continue
            try:
                with self._parent_of(path) as parent:
                    os.symlink(text, os.path.basename(path), dir_fd=parent)
                self._notices.append(f"The link {path} is hidden or protected, so it was put back.")
            except OSError as error:
                self._notices.append(f"The link {path} led to {text}, and the user must check it: {error.strerror}.")

    def _move_to_quarantine(self) -> None:
        commands = []
        for number, (path, held, reason) in enumerate(self._moved, 1):
            kept = join(self._folder, f"{number}/{os.path.basename(path)}")
            if not _move_with_mv(held, kept):
                kept = held
            commands.append(shlex.join(["mv", "-T", kept, path]))
            where = "to the quarantine" if kept != held else "to a hidden name, since the quarantine did not take it"
            advice = f"If it is the user's own, they get it back with: {commands[-1]}"
            self._notices.append(
                f"{path} appeared while the program ran and {reason}, so it was moved {where}. {advice}"
            )
        with suppress(OSError), open(join(self._folder, INDEX), "w", errors="surrogateescape") as index:
            index.writelines(f"{command}\n" for command in commands)
        for holder in self._holders.values():
            with suppress(OSError), self._parent_of(holder):
                os.rmdir(holder)


def _grant_owner_access(path: str) -> None:
    """Give a folder's owner all rights."""
    state = disk.state_of(path)
    if state and state.kind == "folder" and state.mode & 0o700 != 0o700:
        disk.set_mode(path, state.mode | 0o700)


def _move_with_mv(source: str, target: str) -> bool:
    """Move `source` with GNU's tools, which follow no link, keep all metadata and manage any depth. Return success."""
    try:
        os.makedirs(os.path.dirname(target), 0o700)
    except OSError:
        return False
    if not os.path.islink(source):
        disk.run("chmod", "-R", "u+rwX", source)  # a copy must read all of it, and then remove it
    return disk.run("mv", "-T", source, target)
