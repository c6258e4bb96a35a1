"""What the command server adds to a program's own time, and the memory of all four servers."""

import os
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from harness import (
    by_turns,
    calling,
    compare,
    connect,
    copy_stdlib,
    make_repository,
    megabytes,
    node_server,
    ours,
    python_server,
    report,
)
from stockade.attacks.cluster import Cluster, programs
from stockade.calls.frames import pack
from stockade.guards import change_queue
from stockade.guards.facts import Facts
from stockade.guards.setup import GuardSetup
from stockade.guards.steps import WatcherSetup
from stockade.guards.worker.main import Watcher
from stockade.guards.worker.watches import allowance
from stockade.registry import installation
from stockade_policy.loading.load import load


def added(label, command, target):
    with connect(command) as mine:
        inside, bare = by_turns(calling(mine, "run_command", command=["true"]), lambda: subprocess.run(["true"]), 60)
    report(f"run_command adds, {label}", inside - bare, target, f"{inside:.1f} ms less {bare:.1f} ms", " ms")


def after_a_pause(label, command):
    """As an agent calls it: the next sandbox is ready by then."""
    with connect(command) as mine:
        call = calling(mine, "run_command", command=["true"])
        times = []
        for _ in range(11):
            began = time.perf_counter()
            call()
            times.append(1000 * (time.perf_counter() - began))
            time.sleep(0.2)
    print(f"run_command after a pause, {label}: {statistics.median(times[1:]):.0f} ms; the first {times[0]:.0f} ms")


def overlay_and_copy(label, folder, project):
    """A mount in the project rules an overlay out."""
    command = ours("command", folder, files={"write": [project]}, command={"programs": {"true": {"write": "staged"}}})
    after_a_pause(f"{label}, overlay", command)
    after_a_pause(f"{label}, copy", ["bwrap", "--dev-bind", "/", "/", "--tmpfs", project / "volume", *command])


def first_survey(rules):
    queue = change_queue.make_queue()
    Watcher(WatcherSetup(GuardSetup(rules, pack(Facts()), "", "/nonexistent"), queue), allowance())
    threading.Thread(target=os.close, args=(queue,)).start()


def main(folder, cluster):
    files = copy_stdlib(tree := folder / "tree")
    make_repository(tree, 2)
    (tree / ".env").touch()
    for write in (False, "staged", True):
        command = ours("command", folder, files={"write": [tree]}, command={"programs": {"true": {"write": write}}})
        added(f"{files} files, write: {write}", command, 30)
    overlay_and_copy(f"{files} files", folder, tree)
    name = cluster.database("SELECT")
    url = cluster.url(name, name)
    sections = {"filesystem": {}, "git": {}, "postgres": {"databases": {"shop": {"url": url}}}}
    command = ours("serve", folder, files={"write": [tree]}, command={"programs": {"true": {}}}, **sections)
    with connect(command) as mine:
        calling(mine, "run_command", command=["true"])()
        theirs = 0
        for argv, tool, arguments in [
            ([*node_server("server-filesystem", "2026.8.31"), tree], "list_directory", {"path": tree}),
            ([*python_server("mcp-server-git", "2026.10.19"), "-r", tree], "git_status", {"repo_path": tree}),
            ([*node_server("server-postgres", "0.6.2"), url], "query", {"sql": "select 1"}),
        ]:
            with connect(argv) as reference:
                for session in (mine, reference):
                    calling(session, tool, **arguments)()
                theirs += megabytes(reference)
        report(
            "memory of serve, over the three",
            megabytes(mine) / theirs,
            1,
            f"{megabytes(mine):.0f} MB over {theirs:.0f} MB",
        )

    for number in range(100_000):
        path = folder / f"large/node_modules/package{number // 200}/lib{number // 20}/module{number}.js"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    for write in (False, "staged", True):
        command = ours("command", folder, files={"write": ["large"]}, command={"programs": {"true": {"write": write}}})
        added(f"100,000 files in node_modules, write: {write}", command, 100)
    overlay_and_copy("100,000 files", folder, folder / "large")
    rules = load(ours("command", folder, files={"write": ["large"]})[-1], installation()).files
    compare(
        "a first scan of 100,000 files, over find",
        lambda: first_survey(rules),
        lambda: subprocess.run(["find", folder / "large"], stdout=subprocess.DEVNULL),
        15,
        2,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Cluster(programs()) as running:
        main(Path(scratch).resolve(), running)
