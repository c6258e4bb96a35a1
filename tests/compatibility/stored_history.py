"""A project and its history of format 1 as text, and the way back onto a disk.

A history names paths, inodes and times. These are the only things that `unpack` changes: the paths lie below the new
root, each inode is that of the new file, and the changes were made an hour ago.
"""

import base64
import hashlib
import json
import os
import pwd
import re
import sqlite3
import stat
import time
from contextlib import closing
from pathlib import Path

from msgspec import msgpack

from support import CHECKOUT, git, tree_of

RELEASE = Path(__file__).parent / "8fe6fcf"
HISTORIES = ".local/state/stockade/history"
INODE = 4  # its place in a stored state
NO_SUCH_INODE = 1 << 48


def key_of(root):
    return hashlib.sha256(ascii((None, [f"{root}/project"], [])).encode()).hexdigest()[:24]


def state_of(project):
    """What an undo must give back, in a form that JSON keeps."""
    questions = ("for-each-ref", "symbolic-ref HEAD", "ls-files --stage", "stash list")
    files = {
        path: f"{mode} {hashlib.sha256(content or b'').hexdigest()[:12]}"
        for path, (mode, content) in sorted(tree_of(project).items())
    }
    return files | {f"git {words}": git(project, *words.split()) for words in questions}


def _spell(data):
    """Bytes as JSON."""
    line = data[: data.find(b"\n") + 1]
    if line and data.startswith(line * 1000):
        count = data.count(line)
        assert data.startswith(line * count)
        return {"line": line.decode(), "count": count, "text": data[len(line) * count :].decode()}
    if data.isascii() and b"\0" not in data:
        return {"text": data.decode()}
    return {"base64": base64.b64encode(data).decode()}


def _bytes(spelt):
    if "base64" in spelt:
        return base64.b64decode(spelt["base64"])
    return (spelt.get("line", "") * spelt.get("count", 0) + spelt["text"]).encode()


def _spell_cell(column, value):
    if column in ("before", "after"):
        state = msgpack.decode(value)
        return {"state": state and [*state[:-1], state[-1].decode()]}
    return _spell(value) if isinstance(value, bytes) else value


def _database_lines(path, name):
    with closing(sqlite3.connect(path)) as database:
        settings = ("auto_vacuum", "journal_mode", "user_version")
        script = [f"PRAGMA {each} = {database.execute(f'PRAGMA {each}').fetchone()[0]}" for each in settings]
        schema = database.execute("SELECT type, name, sql FROM sqlite_master").fetchall()
        yield {"database": name, "script": script + [sql for _, _, sql in schema]}
        for table in (table for kind, table, _ in schema if kind == "table"):
            rows = database.execute(f"SELECT * FROM {table} ORDER BY rowid")
            columns = [column[0] for column in rows.description]
            for row in rows:
                yield {"table": table, "row": dict(zip(columns, map(_spell_cell, columns, row), strict=True))}


def pack(root):
    """One line for each file, and one for each row of a database. What an abandoned layer holds is left out."""
    files, databases = [], []
    for path in sorted([root / "project", *(root / "project").rglob("*"), *(root / HISTORIES).rglob("*")]):
        name = str(path.relative_to(root))
        if path.suffix == ".sqlite":
            databases += _database_lines(path, name)
        elif not name.endswith((".sqlite-wal", ".sqlite-shm")) and not re.search("/layers/.*/", name):
            status = path.lstat()
            assert stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode), path
            line = {"path": name, "mode": oct(status.st_mode), "inode": status.st_ino, "mtime": status.st_mtime_ns}
            files.append(line | (_spell(path.read_bytes()) if path.is_file() else {}))
    for line in files + databases:
        for spelt in (line, *line.get("row", {}).values()):
            assert not (isinstance(spelt, dict) and "base64" in spelt and bytes(root) in _bytes(spelt)), line
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in files + databases)
    text = text.replace(key_of(root), "@KEY@").replace(str(root), "@ROOT@")
    # The rules in KEY.json name the installation and the account's home.
    return text.replace(str(CHECKOUT), "/opt/stockade").replace(f"{pwd.getpwuid(os.getuid()).pw_dir}/", "/home/carol/")


def unpack(name, root):
    text = (RELEASE / name).read_text().replace("@KEY@", key_of(root)).replace("@ROOT@", str(root))
    lines = [json.loads(line) for line in text.splitlines()]
    (root / "policy.yaml").write_text((RELEASE / "policy.yaml").read_text())
    (root / HISTORIES).mkdir(0o700, parents=True)
    made = _make_files(root, [line for line in lines if "path" in line])

    def new_inode(old):
        return made[old].stat().st_ino if old in made else old and old + NO_SUCH_INODE

    _make_databases(root, [line for line in lines if "path" not in line], new_inode)
    _relocate_journal(root / HISTORIES / key_of(root) / "landing.jsonl", new_inode)


def _make_files(root, lines):
    """Gives a path for each recorded inode."""
    made = {}
    for line in lines:
        path, mode = root / line["path"], int(line["mode"], 8)
        if line["inode"] in made:
            path.hardlink_to(made[line["inode"]])
        elif stat.S_ISDIR(mode):
            path.mkdir()
        else:
            path.write_bytes(_bytes(line))
            if path.parent != root / HISTORIES:  # the time of KEY.json says when the history was last used
                os.utime(path, ns=(line["mtime"], line["mtime"]))
        path.chmod(stat.S_IMODE(mode))
        made[line["inode"]] = path
    return made


def _make_databases(root, lines, new_inode):
    newest = max(line["row"]["time"] for line in lines if line.get("table") == "changes")
    shift = time.time() - 3600 - newest

    def cell(column, value):
        if column in ("time", "until"):
            return value + shift
        if column == "note":
            note = json.loads(value["text"])
            return json.dumps(note | {"time": note["time"] + shift}).encode()
        if column in ("before", "after"):
            state = value["state"]
            return msgpack.encode(state and [*state[:INODE], new_inode(state[INODE]), state[-1].encode()])
        return _bytes(value) if isinstance(value, dict) else value

    starts = [number for number, line in enumerate(lines) if "database" in line]
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        with closing(sqlite3.connect(root / lines[start]["database"])) as database, database:
            database.executescript(";".join(lines[start]["script"]))
            for line in lines[start + 1 : end]:
                values = [cell(column, value) for column, value in line["row"].items()]
                database.execute(f"INSERT INTO {line['table']} VALUES ({', '.join('?' * len(values))})", values)


def fingerprint(folder):
    """Of a folder that a step displaces. It covers inodes."""
    rows = []
    for path in folder.rglob("*"):
        status = path.lstat()
        size_and_time = (0, 0) if path.is_dir() else (status.st_size, status.st_mtime_ns)
        rows.append((f"/{path.relative_to(folder)}", status.st_ino, *size_and_time))
    return hashlib.sha256(ascii(sorted(rows)).encode()).hexdigest()


def _relocate_journal(journal, new_inode):
    def relocated(path, slot, before, inode, contents):
        if before:
            before[INODE] = new_inode(before[INODE])
        if contents:
            contents = fingerprint(Path(path if os.path.exists(path) else slot))
        return [path, slot, before, new_inode(inode), contents]

    stages = [json.loads(line) for line in journal.read_text().splitlines()]
    for stage in stages:
        if stage.get("steps"):
            stage["steps"] = [relocated(*step) for step in stage["steps"]]
    journal.write_text("".join(json.dumps(stage) + "\n" for stage in stages))
