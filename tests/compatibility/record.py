"""Record what the installed Stockade offers and stores.

    PYTHONPATH=tests:bench .venv/bin/python -m compatibility.record

It was run at the released commit. Never run it to make a test pass: users still have the old files. For another
release, copy the folder and change `RELEASE`. The policies, shop.sql and code/ are its input.
"""

import json
import os
import re
import socket
import sqlite3
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from compatibility import surface, world
from stockade.attacks.cluster import Cluster, programs
from stockade.attacks.web import Issuer, WebClient, WebServer
from stockade.cli.main import main
from support import STOCKADE, eventually, plant, stockade


def run(*arguments, env=None):
    done = stockade(*arguments, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def by_line(mapping):
    return "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items()) + "\n}\n"


def tools(servers):
    offered = {way: server.tools() for way, server in servers.items()}
    schemas = {}
    for way, found in offered.items():
        for name, tool in found.items():
            kept = {key: tool[key] for key in ("inputSchema", "outputSchema") if key in tool}
            assert schemas.setdefault(name, kept) == kept, f"{name} differs under {way}"
    return {"offered.json": by_line({way: list(offered[way]) for way in offered}), "tools.json": by_line(schemas)}


def calls(servers, root, env):
    server = servers["serve"]
    for path in ("a.txt", "missing.txt", ".env", root / "outside/o.txt"):
        server.call("read_text_file", path=path)
    server.call("read_text_file", unknown=1)
    server.call("write_file", path="b.txt", content="text")
    server.call("delete_file", path="b.txt")
    server.call("run_command", command=["echo", "bye"])
    server.call("query", sql="table sessions")
    servers["code"].call("execute_code", code="await read_text_file(path='a.txt')")
    replies = {"stdio": world.send(server, world.FINISHED)}
    world.send(server, world.FINISHED)
    argv = [*STOCKADE, "serve", "--http", "127.0.0.1:0", "--policy", root / "policy.yaml"]
    with WebServer(argv, os.environ | env) as web:
        replies["http"] = world.send(WebClient(web.port, "alice").initialize(), world.OVER_HTTP)
    server.begin("tools/call", world.CUT_OFF)
    eventually((root / "project/ran-cut-off").exists)
    server.process.kill()
    server.process.wait()
    with closing(sqlite3.connect(root / "log/idempotency.sqlite")) as store:
        dump = "\n".join(store.iterdump()) + "\n"
    assert str(root).encode().hex().upper() not in dump
    return {
        "replies.json": by_line({way: reply.message["result"] for way, reply in replies.items()}),
        "idempotency.sql": dump,
        "audit.jsonl": (root / "log/audit.jsonl").read_text().replace(f'"{socket.gethostname()}"', '"host"'),
    }


def adoption(root):
    entry = {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-filesystem", f"{root}/project"]}
    client = plant(root, {"client.json": json.dumps({"mcpServers": {"files": entry}}, indent=4) + "\n"}) / "client.json"
    run("adopt", client, "--write")
    (backup,) = (root / "home/.config/stockade/backups").glob("*/*")
    (policy,) = (root / "home/.config/stockade").glob("*.yaml")
    name = str(backup.relative_to(root / "home/.config"))
    name = name.replace(world.digest(client), "@PATH_DIGEST@").replace(world.digest(client.read_text()), "@DIGEST@")
    return {
        "adopt/backup-name": name + "\n",
        "adopt/backup": backup.read_text(),
        "adopt/client.json": client.read_text().replace(os.path.dirname(sys.executable), "/opt/stockade/bin"),
        "adopt/policy.yaml": policy.read_text(),
    }


def record(stack, root):
    world.build(root)
    cluster = stack.enter_context(Cluster(programs()))
    database = cluster.database(world.stored("shop.sql"))
    env = world.environment(root, cluster, stack.enter_context(Issuer()), database)
    role = run("role", cluster.url(database), "--policy", root / "policy.yaml", env=env)
    cluster.sql(role, database)
    run("policy", "pin", root / "policy.yaml", "--yes", env=env)
    servers = world.launch(stack, root, env)
    return {
        "commands.json": by_line(surface.commands(main)),
        "policy-schema.json": by_line(json.loads(run("policy", "schema"))["properties"]),
        "policy.pins.json": (root / "policy.pins.json").read_text(),
        "role.sql": role.replace(database, "@DATABASE@"),
        **tools(servers),
        **calls(servers, root, env),
        **adoption(root),
    }


if __name__ == "__main__":
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        (root / "home").mkdir()
        for name in [name for name in os.environ if re.match("XDG_|STOCKADE_|DATABASE_URL", name)]:
            del os.environ[name]
        os.environ["HOME"] = str(root / "home")
        plant(world.RELEASE, {name: text.replace(str(root), "@ROOT@") for name, text in record(stack, root).items()})
