"""What is on the disk after each system call, and what a power failure would leave of it.

The model:

- A file's data and size are safe once fsync, fdatasync, syncfs or sync has covered them. Otherwise they can go back to
  what was last covered, which for a new file is nothing.
- Names, modes and times persist in order within one file system, and any sync there covers all the earlier ones.
  So on one file system, to lose the newest of them is the same as to fail at an earlier call.
- Of two file systems, either can go back to its last sync while the other keeps everything.

The folders are scanned after each call, so it does not matter which process made it, or through which mount.
Data is taken away in place, and each file keeps its inode.
"""

import functools
import os
import random
import re
import shutil
import sqlite3
import stat
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from crashes.tracer import SYNCS, WRITES

KILL = "kill"
ALL_DATA = "all unsynced data lost"
SOME_DATA = "some unsynced data lost"
PROJECT_BEHIND = "the project's file system behind"
HISTORY_BEHIND = "the history's file system behind"

HOLDER = "/.stockade-"
INSIDE_SCRATCH = re.compile(r"/\.stockade-[^/]*/|/(layers|incoming|scratch)/")
SQLITE_HEADER = b"SQLite format 3\0"
LOG_HEADERS = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")  # of its write-ahead log


class Node(NamedTuple):
    inode: tuple[int, int]  # with its device
    mode: int
    mtime: int = 0
    attributes: tuple = ()
    data: bytes = b""


def _inode(status):
    return status.st_dev, status.st_ino


def _walk(folder):
    with suppress(FileNotFoundError, PermissionError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.endswith("-shm"):  # SQLite maps this index, and builds it anew after a crash
                status = entry.stat(follow_symlinks=False)
                yield entry.path, status
                if stat.S_ISDIR(status.st_mode):
                    yield from _walk(entry.path)


def attributes_of(path):
    """Access control lists are among them."""
    with suppress(PermissionError):
        names = sorted(os.listxattr(path, follow_symlinks=False))
        return tuple((name, os.getxattr(path, name, follow_symlinks=False)) for name in names)
    return ()


@functools.lru_cache(64)
def _rows(database, log):
    """What SQLite reads in these two files."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "copy").write_bytes(database)
        Path(folder, "copy-wal").write_bytes(log)
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"{folder}/copy")) as copy:
            tables = [
                name for (name,) in copy.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            ]
            rows = [(name, *copy.execute(f'SELECT * FROM "{name}"')) for name in tables]
            return hash((*copy.execute("PRAGMA user_version"), *rows))
    return hash((database, log))


def _signature(tree):
    """Equal for trees that differ only in what SQLite ignores, such as the frames of an unfinished transaction."""
    plain = dict(tree)
    for path, node in tree.items():
        if node.data.startswith(SQLITE_HEADER):
            log = plain.pop(f"{path}-wal", None)
            plain[path] = _rows(node.data, log.data if log else b"")
    return hash(frozenset(plain.items()))


def _without_large_data(node):
    is_large = len(node.data) > 1000 and not node.data.startswith((SQLITE_HEADER, *LOG_HEADERS, b"{"))
    return node._replace(data=b"large", mtime=0) if is_large else node._replace(mtime=0)


class Disk:
    def __init__(self, project, state, syncs_work):
        """All that the two folders hold now counts as synced."""
        self._project = str(project)
        self._state = str(state)
        self._syncs_work = syncs_work
        self._devices = {folder: os.stat(folder).st_dev for folder in (self._project, self._state)}
        self.two_file_systems = len(set(self._devices.values())) == 2
        self._pins = {}  # a descriptor for each inode, so that its number is not used again
        self._known = {}
        self.tree = {}
        self._scan()
        self._first_tree = self.tree
        self._synced_data = {node.inode: node.data for node in self.tree.values()}
        self._synced_tree = dict.fromkeys(self._devices.values(), self.tree)

    def close(self):
        for descriptor in self._pins.values():
            os.close(descriptor)
        for folder in self._devices:
            shutil.rmtree(f"{folder}.removed", ignore_errors=True)

    def _scan(self):
        tree = {}
        for folder in self._devices:
            for path, status in _walk(folder):
                inode = _inode(status)
                stamp = status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_mode
                with suppress(FileNotFoundError):  # another process has just removed it
                    if self._known.get(inode, [None])[0] != stamp:
                        self._known[inode] = stamp, self._read(path, status)
                    tree[path] = self._known[inode][1]
        self.tree = tree

    def _read(self, path, status):
        inode = _inode(status)
        if inode not in self._pins:
            self._pins[inode] = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        if not stat.S_ISREG(status.st_mode):
            return Node(inode, status.st_mode, attributes=attributes_of(path))
        data = b""
        with suppress(PermissionError):  # an overlay makes a file with no rights, and fills it later
            data = Path(path).read_bytes()
        return Node(inode, status.st_mode, status.st_mtime_ns, attributes_of(path), data)

    @property
    def exposure(self):
        """2 while the project has changed and still has a holder, 1 if only one of those is true, and otherwise 0."""

        def visible(tree):
            return {path: node for path, node in tree.items() if path.startswith(self._project) and HOLDER not in path}

        has_holder = any(HOLDER in path for path in self.tree if path.startswith(self._project))
        return has_holder + (visible(self.tree) != visible(self._first_tree))

    @property
    def has_git_lock(self):
        return any(path.endswith(".lock") and path.startswith(f"{self._project}/.git/") for path in self.tree)

    def _place_for_removed(self, inode):
        folder = next(folder for folder, device in self._devices.items() if device == inode[0])
        os.makedirs(f"{folder}.removed", exist_ok=True)
        return f"{folder}.removed/{inode[1]}"

    def before(self, call):
        """Save an inode that is about to lose its last name, since its file system may have to go back."""
        if not self.two_file_systems or not call.removed_path:
            return
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(call.removed_path)
            paths = [path for path, node in self.tree.items() if node.inode == _inode(status)]
            if len(paths) != 1 or os.path.lexists(saved := self._place_for_removed(_inode(status))):
                return
            if not stat.S_ISDIR(status.st_mode):
                os.link(paths[0], saved, follow_symlinks=False)
            elif call.removes_folder and status.st_mode & 0o700 == 0o700 and not os.listdir(paths[0]):
                os.rename(paths[0], saved)
                os.mkdir(paths[0])  # the call removes this one instead

    def after(self, call):
        """Whether the call changed or synced something."""
        earlier = self.tree
        status = None
        syncs = call.name in SYNCS
        if call.name != "sync" and (syncs or call.name in WRITES):
            try:
                status = os.stat(call.descriptor)
                if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
                    return False
                syncs = syncs or call.writes_through
            except OSError:
                return False
            self._known.pop(_inode(status), None)  # its times may be too coarse to show the write
        self._scan()
        return (syncs and self._syncs_work and self._note_sync(call, status)) or self.tree != earlier

    def _note_sync(self, call, status):
        if call.name in ("sync", "syncfs"):
            devices = {device for device in self._devices.values() if not status or device == status.st_dev}
            covered = [node for node in self.tree.values() if node.inode[0] in devices]
        elif status.st_dev in self._synced_tree:
            devices = {status.st_dev}
            covered = [node for node in self.tree.values() if node.inode == _inode(status)]
        else:  # through an overlay, which gives its files other numbers
            name = os.path.basename(os.readlink(call.descriptor))
            same_name = [node for path, node in self.tree.items() if os.path.basename(path) == name]
            covered = [node for node in same_name if node.mtime == status.st_mtime_ns]
            devices = {node.inode[0] for node in covered}
        self._synced_data |= {node.inode: node.data for node in covered}
        self._synced_tree |= dict.fromkeys(devices, self.tree)
        return bool(devices)

    def _without_unsynced_data(self, node):
        return node._replace(data=self._synced_data.get(node.inode, b""))

    def _unsynced(self):
        """In the order in which they appeared."""
        found = {node.inode for node in self.tree.values() if node.data != self._synced_data.get(node.inode, b"")}
        return [inode for inode in self._pins if inode in found]

    def _tree_after(self, crash, seed=0):
        if crash == KILL:
            return self.tree
        if crash in (ALL_DATA, SOME_DATA):
            lost = self._unsynced()
            if crash == SOME_DATA and len(lost) > 1:
                chance = random.Random(seed)
                lost = chance.sample(lost, chance.randrange(1, len(lost)))
            return {
                path: self._without_unsynced_data(node) if node.inode in lost else node
                for path, node in self.tree.items()
            }
        device = self._devices[self._project if crash == PROJECT_BEHIND else self._state]
        ahead = {path: node for path, node in self.tree.items() if node.inode[0] != device}
        behind = {path: node for path, node in self._synced_tree[device].items() if node.inode[0] == device}
        return ahead | {path: self._without_unsynced_data(node) for path, node in behind.items()}

    def signature(self, crash):
        """Of what that crash would leave now. None if a simpler kind of crash would leave the same."""
        if crash == KILL:
            return _signature(self.tree)
        if crash == SOME_DATA:
            return (self.signature(KILL), self.signature(ALL_DATA)) if len(self._unsynced()) > 1 else None
        signature = _signature(self._tree_after(crash))
        return None if signature == self.signature(KILL) else signature

    def outline(self, crash):
        """A signature that ignores what holders, layers and drafts contain, and the data of large files."""
        tree = self._tree_after(KILL if crash == SOME_DATA else crash)
        outer = {path: node for path, node in tree.items() if not INSIDE_SCRATCH.search(path)}
        return _signature({path: _without_large_data(node) for path, node in outer.items()})

    def suffer(self, crash, seed):
        """Once every process is dead. Gives the paths that it changed."""
        self._scan()
        earlier = self.tree
        wanted = self._tree_after(crash, seed)
        self._rename_to(wanted)
        self._scan()
        for path, node in wanted.items():
            if stat.S_ISREG(node.mode) and self.tree[path] != node:
                os.chmod(path, 0o600)
                Path(path).write_bytes(node.data)
                os.utime(path, ns=(node.mtime, node.mtime))
            if not stat.S_ISLNK(node.mode) and os.lstat(path).st_mode != node.mode:
                os.chmod(path, stat.S_IMODE(node.mode))
        return sorted(path for path in earlier.keys() | wanted.keys() if earlier.get(path) != wanted.get(path))

    def _rename_to(self, wanted):
        def inode_at(tree, path):
            return tree[path].inode if path in tree else None

        paths = sorted(self.tree.keys() | wanted.keys())
        tops = tuple(f"{path}/" for path in paths if inode_at(self.tree, path) != inode_at(wanted, path))
        moved = [path for path in paths if f"{path}/".startswith(tops)]
        for path in reversed(moved):
            if node := self.tree.get(path):
                if stat.S_ISDIR(node.mode):
                    os.chmod(path, 0o700)
                if os.path.lexists(saved := self._place_for_removed(node.inode)):
                    os.unlink(path)
                else:
                    os.rename(path, saved)
        for path in moved:
            if node := wanted.get(path):
                saved = self._place_for_removed(node.inode)
                if os.path.lexists(saved) and stat.S_ISDIR(node.mode):
                    os.rename(saved, path)
                elif os.path.lexists(saved):
                    os.link(saved, path, follow_symlinks=False)
                elif other := next((name for name in wanted if name not in moved and wanted[name] == node), None):
                    os.link(other, path, follow_symlinks=False)
                else:
                    assert "/layers/" in path, f"{path} was removed by a call that the model does not know"
                    os.mkdir(path) if stat.S_ISDIR(node.mode) else Path(path).touch()  # an overlay removed it
