"""The property tests in bench/history. It exits with 1 if one of the history's three promises was broken.

Each episode has a seed, which also decides its promise and its disks. Started as root, the test runs as `nobody`.
Otherwise it leaves out files of another owner, and its access control lists name only the user who runs it.
"""

import argparse
import itertools
import os
import sys
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait

from harness import STOCKADE
from history import campaign, privileges
from promise_run import command

PROGRESS_SECONDS = 30


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")
    parser.add_argument("--jobs", type=int, default=2, help="processes that run episodes side by side")
    parser.add_argument("--promise", choices=campaign.PROMISES, help="run only the seeds of this promise")
    parser.add_argument("--stockade", type=command, default=STOCKADE, help="the command of another installation")
    parser.add_argument("--without", action="append", default=[], metavar="MOVE", help="such as agent.hard_link")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one episode, and print each step")
    options = parser.parse_args()
    if options.steps < 1 or options.jobs < 1:
        parser.error("--steps and --jobs must be at least 1")
    return options


def reports(options):
    """Each episode's report, as soon as it has ended."""
    seeds = (seed for seed in itertools.count(options.seed) if options.promise in (None, campaign.promise_of(seed)))
    steps = 0
    running = set()
    with ProcessPoolExecutor(options.jobs) as pool:
        while running or steps < options.steps:
            while steps < options.steps and len(running) < options.jobs:
                running.add(pool.submit(campaign.run, next(seeds), options.stockade, options.without))
            ended, running = wait(running, return_when=FIRST_COMPLETED)
            for future in ended:
                steps += future.result().steps
                yield future.result()


def print_tally(tally):
    groups = {}
    for label, count in sorted(tally.items()):
        subject, _, outcome = label.partition(": ")
        groups.setdefault(subject, []).append(f"{outcome} {count}")
    for subject, outcomes in groups.items():
        print(f"{subject}: {', '.join(outcomes)}")


def long_run(options):
    steps, tally, failures = Counter(), Counter(), {}
    start = printed = time.monotonic()

    def progress():
        by_promise = ", ".join(f"{name} {count}" for name, count in sorted(steps.items()))
        failed = sum(map(len, failures.values()))
        return f"{steps.total()} steps ({by_promise}) in {time.monotonic() - start:.0f} s, {failed} failed episodes"

    for report in reports(options):
        steps[report.promise] += report.steps
        tally += report.tally
        if report.finding:
            failures.setdefault(report.signature, []).append(report.seed)
            print(f"{report}\n")  # in full, since a replay may not hit the same moment with a kill
        if time.monotonic() - printed > PROGRESS_SECONDS:
            printed = time.monotonic()
            print(progress())

    print_tally(tally)
    for signature, seeds in sorted(failures.items()):
        print(f"{len(seeds):4} x {signature}: --replay {', '.join(map(str, seeds[:8]))}")
    print(f"{progress()}, as user {os.geteuid()}")
    return not failures


def replay(options):
    report = campaign.run(options.replay, options.stockade, options.without)
    print(report)
    return not report.finding


def main():
    options = parse_options()
    privileges.enter_namespace(options.stockade)
    os.umask(0o022)
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    passed = long_run(options) if options.replay is None else replay(options)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
