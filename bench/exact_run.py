"""The property tests in bench/exact. It exits with 1 if hidden data showed, or if anything else changed.

Each episode has a seed, which decides its schema, rules, statements and migrations. Each job has a cluster of its own.
"""

import argparse
import itertools
import sys
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

from exact import episode
from harness import STOCKADE
from history_run import print_tally
from promise_run import command
from stockade.attacks.cluster import Cluster, programs

PROGRESS_SECONDS = 30
FAIR_SHARE = 0.6  # of the statements must be compared, or the run proves little


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--statements", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")
    parser.add_argument("--jobs", type=int, default=2, help="processes that run episodes side by side")
    parser.add_argument("--stockade", type=command, default=STOCKADE, help="the command of another installation")
    parser.add_argument("--postgres", type=Path, default=programs(), metavar="FOLDER", help="of initdb and postgres")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one episode, and print its schema and replies")
    options = parser.parse_args()
    if options.statements < 1 or options.jobs < 1:
        parser.error("--statements and --jobs must be at least 1")
    if not options.postgres or not (options.postgres / "initdb").exists():
        parser.error("initdb was not found. Give its folder with --postgres.")
    return options


@contextmanager
def cluster_url(options):
    with Cluster(options.postgres.resolve()) as cluster:
        cluster.stop()
        # Statistics would give the twins different plans. Without them, many a plan seems worth compiling.
        cluster.start("autovacuum=off", "jit=off")
        yield cluster.url()


def reports(options):
    """Each episode's report, as soon as it has ended."""
    seeds = itertools.count(options.seed)
    statements = 0
    running = {}
    with ExitStack() as stack:
        idle = [stack.enter_context(cluster_url(options)) for _ in range(options.jobs)]
        pool = stack.enter_context(ProcessPoolExecutor(options.jobs))
        while running or statements < options.statements:
            while idle and statements + len(running) * episode.STATEMENTS < options.statements:
                url = idle.pop()
                running[pool.submit(episode.run, next(seeds), options.stockade, url)] = url
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                idle.append(running.pop(future))
                # One that cannot even start counts in full, so that the run ends.
                statements += future.result().statements or episode.STATEMENTS
                yield future.result()


def print_distinct(findings):
    """The shortest example of each in full, and then the list."""
    groups = {}
    for finding in sorted(findings, key=lambda finding: len(str(finding))):
        groups.setdefault(finding.signature, []).append(finding)
    for _, group in sorted(groups.items()):
        print(f"{group[0]}\n")
    for signature, group in sorted(groups.items()):
        seeds = sorted({finding.seed for finding in group})
        print(f"{len(group):4} x {signature}: --replay {', '.join(map(str, seeds[:5]))}")
        if shapes := sorted({finding.shape for finding in group if finding.shape}):
            print(f"       in: {', '.join(shapes)}")


def long_run(options):
    statements, tally, findings = 0, Counter(), []
    start = printed = time.monotonic()

    def progress():
        return f"{statements} statements in {time.monotonic() - start:.0f} s, {len(findings)} findings"

    for report in reports(options):
        statements += report.statements
        tally += report.tally
        findings += report.findings
        if time.monotonic() - printed > PROGRESS_SECONDS:
            printed = time.monotonic()
            print(progress())

    print_distinct(findings)
    print_tally(tally)
    share = sum(count for label, count in tally.items() if label.startswith("compared")) / max(statements, 1)
    print(f"{progress()}, {share:.0%} compared")
    return not findings and share >= FAIR_SHARE


def replay(options):
    with cluster_url(options) as url:
        report = episode.run(options.replay, options.stockade, url)
    print(*report.log, sep="\n")
    print_tally(report.tally)
    return not report.findings


def main():
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    passed = long_run(options) if options.replay is None else replay(options)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
