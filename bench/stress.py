"""Mixed calls, 64 at a time, while workers are killed and the database restarts. Exits with 1 on any fault."""

import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

from harness import connect, family, git, ours
from stockade.attacks.cluster import Cluster, programs
from stockade.attacks.session import Result
from stockade.monitor.audit.reading import Log

SIZE = 20_000


def next_call(chance, number):
    page = f"page{chance.randrange(8)}"
    weighted = [
        (40, "read_text_file", {"path": page}),
        (15, "write_file", {"path": page, "content": chance.choice("abcdef") * SIZE}),
        (10, "write_file", {"path": f"log{number // 5000}", "content": f"{number}\n", "append": True}),
        (5, "read_text_file", {"path": ".env"}),
        (22, "query", {"sql": "SELECT count(*) FROM generate_series(1, 10)"}),
        (5, "execute", {"sql": "INSERT INTO events VALUES ($1)", "params": [number]}),
        (2, "git_status", {"repo_path": "."}),
        (1, "run_command", {"command": ["true"]}),
    ]
    return chance.choices(weighted, [weight for weight, _, _ in weighted])[0][1:]


def disturb(pid, cluster, done, counts):
    chance = random.Random(2)
    while not done.wait(0.5):
        with suppress(OSError, IndexError):
            workers = [each for each in family(pid)[1:] if "python" in Path(f"/proc/{each}/comm").read_text()]
            os.kill(int(chance.choice(workers)), signal.SIGKILL)
            counts["workers killed"] += 1
            if counts["workers killed"] % 40 == 10:
                cluster.stop()
                cluster.start()
                counts["database restarts"] += 1


def footprint(pid):
    resident = int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024
    return resident, len(os.listdir(f"/proc/{pid}/fd"))


def main(folder, cluster, total):
    (tree := folder / "tree").mkdir()
    git(tree, "init")
    for number in range(8):
        (tree / f"page{number}").write_text("a" * SIZE)
    name = cluster.database("CREATE TABLE events (number int)")
    url = cluster.url(name, name)
    database = {"url": url, "writes": {"url": url, "tables": ["events"]}}
    sections = {"filesystem": {}, "git": {}, "postgres": {"databases": {"shop": database}}}
    command = ours("serve", folder, files={"write": [tree]}, command={"programs": {"true": {}}}, **sections)
    chance, counts, waiting, acknowledged, sizes = random.Random(1), Counter(), deque(), set(), []
    with connect(command) as session:
        pid, done, start = session.process.pid, threading.Event(), time.monotonic()
        (thread := threading.Thread(target=disturb, args=(pid, cluster, done, counts))).start()
        try:
            for number in range(total + 63):
                if number < total:
                    tool, arguments = next_call(chance, number)
                    waiting.append((session.begin_call(tool, **arguments), number, tool, arguments))
                if number >= 63:
                    request, made, tool, arguments = waiting.popleft()
                    result = Result(session.wait(request))  # raises if a call goes unanswered
                    counts[
                        "refused" if result.text.startswith("Access denied") else "failed" if result.failed else "ok"
                    ] += 1
                    if not result.failed and tool == "read_text_file":
                        counts["torn"] += result.text != result.text[0] * SIZE
                    if not result.failed and (tool == "execute" or "append" in arguments):
                        acknowledged.add(made)
                if number % (total // 100) == 0:
                    sizes.append(footprint(pid))
        finally:
            done.set()
            thread.join()
    made = [int(line) for log in tree.glob("log*") for line in log.read_text().split()]
    made += [number for (number,) in cluster.sql("TABLE events", name)]
    lines = [json.loads(line) for line in Log(str(folder / "audit.jsonl")).lines(None)]
    early, late = ([max(column) for column in zip(*part, strict=True)] for part in (sizes[10:30], sizes[-20:]))
    faults = {
        "torn files": counts.pop("torn", 0),
        "doubled changes": len(made) - len(set(made)),
        "lost changes": len(acknowledged - set(made)),
        "calls with no audit record": total - len({line["request_id"] for line in lines if line["event"] == "call"}),
        "memory grew": int(late[0] > early[0] + 10),
        "descriptors grew": int(late[1] > early[1] + 50),
    }
    print(f"{total} calls answered in {time.monotonic() - start:.0f} s: {dict(counts)}\n{faults}")
    print(f"The front, early and late: {early[0]:.0f} and {late[0]:.0f} MB, {early[1]} and {late[1]} descriptors")
    return any(faults.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Cluster(programs()) as running:
        faulty = main(Path(scratch).resolve(), running, int(sys.argv[1]) if sys.argv[1:] else 100_000)
    sys.exit(faulty)
