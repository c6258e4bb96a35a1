"""A throw-away PostgreSQL cluster on loopback, for the attack suite, the demo and the tests."""

import glob
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Self

NOBODY = 65534  # PostgreSQL will not run as root
INITDB_OPTIONS = "-A scram-sha-256 -E UTF8 --locale=C --no-sync"


def programs() -> Path | None:
    """The folder of `initdb` and `postgres`."""
    packaged = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), key=lambda path: float(path.split("/")[4]))
    found = shutil.which("initdb") or next(reversed(packaged), None)
    return Path(found).resolve().parent if found else None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Server:
    """PostgreSQL as a client sees it, whoever runs it."""

    def __init__(self) -> None:
        self.port = free_port()
        self.password = secrets.token_hex(12)

    def url(self, database: str = "postgres", user: str = "postgres", password: str = "") -> str:
        return f"postgresql://{user}:{password or self.password}@127.0.0.1:{self.port}/{database}"

    def sql(self, script: str, database: str = "postgres", url: str = "") -> list[tuple[Any, ...]]:
        """As the superuser, unless `url` says otherwise. The rows of the first statement."""
        import psycopg

        with psycopg.connect(url or self.url(database), autocommit=True) as connection:
            cursor = connection.execute(script.encode())
            return cursor.fetchall() if cursor.description else []

    def database(self, script: str, name: str = "") -> str:
        """A new one. Its owner has the same name, is no superuser, and has run `script`."""
        name = name or f"db{secrets.token_hex(4)}"
        self.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{self.password}'")
        self.sql(f"CREATE DATABASE {name} OWNER {name}")
        self.sql(f"GRANT ALL ON SCHEMA public TO {name}; SET ROLE {name}; {script}", name)
        return name


class Cluster(Server):
    """A server that is run from this machine's programs, with its log and socket in `folder`."""

    def __init__(self, folder_of_programs: Path) -> None:
        super().__init__()
        self.programs = folder_of_programs
        self.as_owner: dict[str, Any] = (
            {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        )
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="stockade-pg-"))
        try:
            (self.folder / "password").write_text(self.password)
            self.own(self.folder, self.folder / "password")
            options = f"-D data -U postgres --pwfile=password {INITDB_OPTIONS}"
            argv = [str(self.programs / "initdb"), *options.split()]
            subprocess.run(argv, cwd=self.folder, env={}, check=True, capture_output=True, **self.as_owner)
            (self.folder / "password").unlink()
            self.folder.chmod(0o755)  # in a sandbox, root too needs leave to reach the socket
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def own(self, *paths: Path) -> None:
        for path in paths if self.as_owner else ():
            os.chown(path, NOBODY, NOBODY)

    def start(self, *settings: str) -> None:
        where = ["-D", "data", "-p", str(self.port), "-h", "127.0.0.1", "-k", str(self.folder), "-F"]
        with open(self.folder / "log", "ab") as log:
            argv = [str(self.programs / "postgres"), *where, *(f"--{setting}" for setting in settings)]
            self._process = subprocess.Popen(argv, cwd=self.folder, env={}, stdout=log, stderr=log, **self.as_owner)
        ready = [str(self.programs / "pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"]
        while subprocess.run(ready).returncode:
            if self._process.poll() is not None:
                raise OSError(f"PostgreSQL did not start: {(self.folder / 'log').read_text()[-500:]}")
            time.sleep(0.02)

    def stop(self) -> None:
        if self._process:
            self._process.send_signal(signal.SIGINT)
            self._process.wait()

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)
