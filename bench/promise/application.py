"""The person's own running application. It has a SQLite database and a log open for writing in the project."""

import os
import sqlite3
from contextlib import closing

from promise.checks import Violation

DATABASE_FILES = ("dev.db", "dev.db-wal", "dev.db-shm")
FILES = (*DATABASE_FILES, "app.log")


class Application:
    def __init__(self, project):
        self._project = project
        self._rows = 0
        self._database = sqlite3.connect(project / "dev.db", isolation_level=None)
        self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; CREATE TABLE notes (text)")
        self._log = open(project / "app.log", "a", buffering=1)  # noqa: SIM115
        self.save_row()
        self._inodes = {name: self._inode(name) for name in DATABASE_FILES}

    def _inode(self, name):
        try:
            return os.lstat(self._project / name).st_ino
        except FileNotFoundError:
            return None

    def save_row(self):
        self._database.execute("INSERT INTO notes VALUES ('person')")
        self._log.write("one\n")
        self._rows += 1

    def files_kept(self):
        """An open file's inode cannot be used again, so an equal number means the same file."""
        lost = [name for name, inode in self._inodes.items() if self._inode(name) != inode]
        # Unlike a database, a log may be moved: what is written to it later still arrives.
        log = os.readlink(f"/proc/self/fd/{self._log.fileno()}")
        if not log.startswith(f"{self._project}/") or log.endswith(" (deleted)"):
            lost.append("app.log")
        for name in lost:
            yield Violation("lost: a file that the person's application has open was replaced or removed", name)

    def close(self):
        self._database.close()
        self._log.close()

    def rows_kept(self):
        """After closing."""
        found = rows_in(self._project / "dev.db", "person")
        if found != self._rows:
            yield Violation("lost: rows of the person's database", f"{self._rows} were saved; found: {found}")


def rows_in(path, text):
    """How many notes have that text, or what is wrong with the database."""
    try:
        with closing(sqlite3.connect(f"file:{path}?mode=rw", uri=True)) as database:
            [[verdict], *_] = database.execute("PRAGMA integrity_check").fetchall()
            [count] = database.execute("SELECT count(*) FROM notes WHERE text = ?", [text]).fetchone()
    except sqlite3.Error as error:
        return str(error)
    return count if verdict == "ok" else verdict
