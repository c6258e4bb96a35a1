"""One of the two sides of a row, with its own home, project, database and server."""

import atexit
import os
import sys
import tempfile
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path
from string import Template

import psycopg

from speed_rows.model.row import SCALES
from stockade.attacks.cluster import Cluster, programs

THIS_STOCKADE = Path(sys.executable).with_name("stockade")
PERSONAL_VARIABLES = ("STOCKADE_", "GIT_", "PG", "XDG_CONFIG_", "XDG_STATE_", "XDG_CACHE_", "XDG_DATA_")
SCHEMA = """
CREATE TABLE orders AS SELECT n AS id, n % 1000 AS customer, md5(n::text) AS code, (n % 9000 / 100.0)::numeric(8, 2)
    AS total, timestamptz '2024-01-01' + n * interval '1 s' AS placed FROM generate_series(1, {rows}) n;
ALTER TABLE orders ADD PRIMARY KEY (id);
CREATE TABLE notes (id int PRIMARY KEY, body text); INSERT INTO notes VALUES (1, 'first');
"""


@cache
def cluster():
    running = Cluster(programs()).__enter__()
    atexit.register(running.__exit__)
    return running


class Side:
    """In a work's text, `$name` stands for the side's attribute of that name, or for a remembered value."""

    def __init__(self, world, size, transport, stockade=THIS_STOCKADE, is_stockade=True):
        self.world, self.size, self.scale, self.transport = world, size, SCALES[size], transport
        self.stockade, self.is_stockade = stockade, is_stockade
        self.name = stockade if is_stockade else "the peer"
        self.number = 0  # goes up before each call, for names that must be new
        self.remembered = {}
        self.policies = {}
        self._server = self._client = None
        self._running, self._owned = ExitStack(), ExitStack()
        self.root = Path(self._owned.enter_context(tempfile.TemporaryDirectory(prefix="stockade-speed-"))).resolve()
        (home := self.root / "home").mkdir()
        (home / ".gitconfig").write_text("[user]\nname = Bench\nemail = bench@example.invalid\n")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(PERSONAL_VARIABLES)}
        self.env["HOME"] = str(home)

    @cached_property
    def tree(self):
        self.world.build(self, self.root / "tree")
        os.sync()  # or the first calls that wait for the disk would wait for the whole copy
        return self.root / "tree"

    @cached_property
    def database(self):
        """100,000 orders and 100 other tables at the usual size."""
        tables = "".join(f"CREATE TABLE t{number} (id int);" for number in range(100 * self.scale))
        name = cluster().database(SCHEMA.format(rows=100_000 * self.scale) + tables)
        cluster().sql("VACUUM ANALYZE orders", name)
        return name

    @cached_property
    def url(self):
        return cluster().url(self.database, self.database)

    @cached_property
    def admin_url(self):
        return cluster().url(self.database)

    @cached_property
    def connection(self):
        return self._owned.enter_context(psycopg.connect(self.url, autocommit=True))

    def client(self, server):
        """One server runs at a time, so that no idle one's watcher takes processor time."""
        if server is not self._server:
            self.stop_server()
            self._client = self._running.enter_context(server.start(self))
            self._server = server
        return self._client

    def stop_server(self):
        self._server = None
        self._running.close()

    def __getitem__(self, name):
        return self.remembered[name] if name in self.remembered else getattr(self, name)

    def fill(self, value):
        """Replace each `$name` in it, and each function by its result for this side."""
        if isinstance(value, str):
            return Template(value).substitute(self)
        if isinstance(value, dict):
            return {key: self.fill(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.fill(each) for each in value]
        return value(self) if callable(value) else value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._owned:
            self.stop_server()
