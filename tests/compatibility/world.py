"""The folder and the database in which the released files were recorded, and in which they are opened again."""

import hashlib
import os
import sys
from pathlib import Path

from stockade.attacks.session import Result, Session
from support import STOCKADE, git, plant

RELEASE = Path(__file__).parent / "20573b6"
USER = "carol"
PASSWORD = "released"

FILES = (
    *("project/a.txt", "project/.env", "project/.env.test", "project/secrets/key", "project/migrations/1.sql"),
    *("project/private.SQLITE", "project/public.sqlite", "notes/n.txt", "outside/o.txt"),
)


def stored(name, root=""):
    return (RELEASE / name).read_text().replace("@ROOT@", str(root))


def build(root):
    plant(root, dict.fromkeys(FILES, "text\n"))
    copied = [path.name for path in RELEASE.glob("*.yaml")]
    plant(root, {name: stored(name) for name in (*copied, "code/server.py")})
    git(root / "project", "init")
    git(root / "project", "add", "a.txt")
    git(root / "project", "commit", "-m", "First")
    git(root / "project", "branch", "agent/tax")
    git(root / "project", "remote", "add", "origin", "https://git.example.invalid/acme/shop")


def database_with_role(cluster, release=RELEASE.name):
    name = cluster.database(stored("shop.sql"))
    cluster.sql((RELEASE.with_name(release) / "role.sql").read_text().replace("@DATABASE@", name), name)
    return name


def environment(root, cluster, issuer, database):
    return {
        "ROOT": str(root),
        "PYTHON": sys.executable,
        "LOGNAME": USER,
        "ISSUER": issuer.section["issuer"],
        "SHOP_URL": cluster.url(database, f"stockade_{database}", PASSWORD),
        "WRITER_URL": cluster.url(database, f"stockade_{database}_writer", PASSWORD),
    }


def launch(stack, root, env):
    """Each way to start a server over stdio. They start side by side, which saves seconds."""
    ways = {
        "serve": (["serve", "--policy", root / "policy.yaml"], {}),
        "search": (["serve", "--policy", root / "search.yaml"], {}),
        "code": (["serve", "--policy", root / "code.yaml"], {}),
        "filesystem": (["filesystem", root / "project"], {}),
        "git": (["git", "-r", root / "project"], {}),
        "postgres": (["postgres"], {"DATABASE_URL": env["SHOP_URL"]}),
        "command": (["command"], {"STOCKADE_POLICY": str(root / "policy.yaml")}),
    }
    servers = {
        name: stack.enter_context(Session([*STOCKADE, *words], os.environ | env | more))
        for name, (words, more) in ways.items()
    }
    for server in servers.values():
        server.initialize()
    return servers


def keyed(key, script):
    arguments = {"command": ["sh", "-c", script]}
    return {"name": "run_command", "arguments": arguments, "_meta": {"stockade/idempotency-key": key}}


def send(client, params):
    return Result(client.request("tools/call", params))


# Each leaves a file, so a second run would show.
FINISHED = keyed("finished", "touch ran-finished; date +%N")
CUT_OFF = keyed("cut-off", "touch ran-cut-off; sleep 60")
OVER_HTTP = keyed("finished", "touch ran-over-http; date +%N")


def digest(text):
    """As in the names of adopt's backups."""
    return hashlib.sha256(str(text).encode()).hexdigest()[:16]
