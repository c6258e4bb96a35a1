"""1,000 users on one instance, with many descriptors and with 1,024. Each keeps a connection, if it may."""

import json
import os
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import STOCKADE
from stockade.attacks.web import WebClient, WebServer, entry_for


def trial(folder, users, descriptors, at_once):
    """How the calls ended, and the slowest answer of /healthz."""
    names = [f"user{number}" for number in range(users)]
    document = {"version": 1, "files": {"write": ["users/${user}"]}, "filesystem": {}, "audit": {"path": "log/audit"}}
    document["http"] = {"users": {name: entry_for(name) for name in names}}
    (folder / "policy.yaml").write_text(json.dumps(document))
    argv = ["prlimit", f"--nofile={descriptors}", *STOCKADE, "serve", "--http", "127.0.0.1:0", "--policy"]
    ends, waits, done = Counter(), [], threading.Event()

    def work(client):
        while True:
            result = client.call("write_file", "key", path="a", content="x")
            ends["failed" if result.failed and client.response.status == 200 else client.response.status] += 1
            if client.response.status != 429:
                return
            time.sleep(float(client.response.headers["retry-after"]))

    def watch():
        while not done.wait(0.1):
            began = time.monotonic()
            urllib.request.urlopen(f"http://127.0.0.1:{server.port}/healthz", timeout=30).close()
            waits.append(time.monotonic() - began)

    env = os.environ | {"XDG_STATE_HOME": str(folder / "state")}
    with WebServer([*argv, str(folder / "policy.yaml")], env) as server, ThreadPoolExecutor(at_once + 1) as threads:
        watching = threads.submit(watch)
        clients = [WebClient(server.port, name) for name in names]
        try:
            list(threads.map(work, clients))
        finally:
            done.set()
        watching.result()
        return ends, max(waits)


if __name__ == "__main__":
    for limit, at_once in (("1024:16384", 10), ("1024", 100)):
        with tempfile.TemporaryDirectory() as scratch:
            ends, slowest = trial(Path(scratch).resolve(), 1000, limit, at_once)
            print(f"descriptors {limit}, {at_once} at once: {dict(ends)}, /healthz {slowest:.2f} s")
