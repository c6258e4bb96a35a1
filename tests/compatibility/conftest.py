import os
import sqlite3
import time
from contextlib import ExitStack, closing

import pytest

from compatibility import world
from stockade.attacks.web import Issuer, WebServer
from support import STOCKADE, plant


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """What a user of the release has on the disk."""
    root = tmp_path_factory.mktemp("released")
    world.build(root)
    plant(root, {"policy.pins.json": world.stored("policy.pins.json")})
    plant(root, {"log/audit.jsonl": world.stored("audit.jsonl", root)})
    with closing(sqlite3.connect(root / "log/idempotency.sqlite", isolation_level=None)) as store:
        store.execute("PRAGMA journal_mode = WAL")  # a dump leaves this out
        store.executescript(world.stored("idempotency.sql"))
        store.execute("UPDATE keys SET made = ?", [time.time() - 6 * 24 * 3600])  # keys last seven days
    return root


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as running:
        yield running


@pytest.fixture(scope="module")
def env(root, cluster, issuer):
    return world.environment(root, cluster, issuer, world.database_with_role(cluster))


@pytest.fixture(scope="module")
def servers(root, env):
    with ExitStack() as stack:
        yield world.launch(stack, root, env)


@pytest.fixture(scope="module")
def web(root, env):
    variables = {"STOCKADE_HTTP": "127.0.0.1:0", "STOCKADE_POLICY": str(root / "policy.yaml")}
    with WebServer([*STOCKADE, "serve"], os.environ | env | variables) as server:
        yield server
