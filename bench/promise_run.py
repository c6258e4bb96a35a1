"""The long run of the property test in bench/promise. It exits with 1 if the promise was broken.

Episodes have consecutive seeds. `--seed N --steps 40` replays one, except for the timing of calls that overlap.
"""

import argparse
import math
import shlex
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from harness import STOCKADE
from promise import campaign
from promise.episode import STEPS


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")
    parser.add_argument("--jobs", type=int, default=1, help="servers to run side by side")
    parser.add_argument("--server", type=shlex.split, default=STOCKADE, help="what `serve --policy FILE` is added to")
    parser.add_argument("--keep-going", action="store_true", help="go on after a failure, and list the distinct ones")
    return parser.parse_args()


def run_jobs(options):
    jobs = min(options.jobs, math.ceil(options.steps / STEPS))
    steps = math.ceil(options.steps / jobs)
    outcome = campaign.Outcome()
    with ProcessPoolExecutor(jobs) as pool:
        running = []
        for job in range(jobs):
            seeds = range(options.seed + job, sys.maxsize, jobs)
            running.append(pool.submit(campaign.run, seeds, steps, options.server, options.keep_going))
        for job in running:
            outcome.add(job.result())
    return outcome


def print_distinct(failures):
    """The shortest example of each in full, and then the list."""
    groups = {}
    for failure in sorted(failures, key=lambda failure: len(failure.log)):
        groups.setdefault(failure.signature, []).append(failure)
    for group in groups.values():
        print(group[0], end="\n\n")
    for signature, group in sorted(groups.items()):
        seeds = ", ".join(str(failure.seed) for failure in group[:5])
        print(f"{len(group):4} x {signature}: seeds {seeds}")


def main():
    options = parse_options()
    start = time.monotonic()
    outcome = run_jobs(options)
    rate = outcome.steps / (time.monotonic() - start)

    print_distinct(outcome.failures)
    print(f"{outcome.steps} steps, {rate:.1f} a second, {len(outcome.failures)} failed episodes")
    passed = not outcome.failures
    for family, share in outcome.shares().items():
        print(f"{share:.0%} of the ordinary {family} calls succeeded")
        if share < campaign.FAIR_SHARE and outcome.steps >= 5 * STEPS:  # a replay has too few calls to judge
            passed = False
    if missing := outcome.tools_without_a_move():
        print(f"Add a move to bench/promise/model.py for: {', '.join(missing)}")
        passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
