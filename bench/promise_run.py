"""The property test in bench/promise. It exits with 1 if the promise was broken.

Each episode has a seed, which also decides its set-up. Started as root, the test runs as `nobody`.
"""

import argparse
import multiprocessing
import os
import shlex
import shutil
import signal
import sys
import time
from contextlib import closing
from multiprocessing.connection import wait

from harness import STOCKADE
from promise import campaign
from promise.episode import STEPS
from promise.ordinary_user import leave_root
from promise.setups import SETUPS, setup_of

PROGRESS_SECONDS = 20


def command(text):
    program, *words = shlex.split(text) or [""]
    if not (found := shutil.which(program)):
        raise argparse.ArgumentTypeError(f"'{program}' is not a program. Give the path of an installed `stockade`.")
    return [os.path.abspath(found), *words]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")
    parser.add_argument("--jobs", type=int, default=2, help="processes that run episodes side by side")
    parser.add_argument("--setup", choices=SETUPS, help="run only the seeds of this set-up")
    parser.add_argument("--stockade", type=command, default=STOCKADE, help="the command of another installation")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one episode, and print each call and reply")
    options = parser.parse_args()
    if options.steps < 1 or options.jobs < 1:
        parser.error("--steps and --jobs must be at least 1")
    return options


def take_seeds(options, next_seed, steps_made):
    while steps_made.value < options.steps:
        with next_seed.get_lock():
            seed = next_seed.value
            next_seed.value += 1
        if options.setup in (None, setup_of(seed).name):
            yield seed


def work(options, next_seed, steps_made, reader, writer):
    """It removes its folders and servers also when it is told to stop, or when the main process has gone."""
    reader.close()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with closing(campaign.run(take_seeds(options, next_seed, steps_made), options.stockade)) as episodes:
        for report in episodes:
            with steps_made.get_lock():
                steps_made.value += report.steps
            writer.send(report)


def reports(options):
    """Each episode's report, as soon as it has ended."""
    counters = multiprocessing.Value("q", options.seed), multiprocessing.Value("q", 0)
    workers = {}
    for _ in range(options.jobs):
        reader, writer = multiprocessing.Pipe(duplex=False)
        workers[reader] = multiprocessing.Process(target=work, args=(options, *counters, reader, writer))
        workers[reader].start()
        writer.close()
    failed = False
    while workers:
        for reader in wait(list(workers)):
            try:
                yield reader.recv()
            except EOFError:
                worker = workers.pop(reader)
                worker.join()
                failed = failed or worker.exitcode != 0
    if failed:
        sys.exit("A process of the test failed. Its error is above.")


def replay_command(options, seed):
    other = [] if options.stockade == STOCKADE else ["--stockade", shlex.join(options.stockade)]
    return shlex.join(["python", "bench/promise_run.py", *other, "--replay", str(seed)])


def print_distinct(options, failures):
    """The shortest example of each in full, and then the list."""
    groups = {}
    for failure in sorted(failures, key=lambda failure: len(failure.log)):
        groups.setdefault(failure.signature, []).append(failure)
    for first, *_ in groups.values():
        print(f"\n{first}\nReplay it with: {replay_command(options, first.seed)}\n")
    for signature, group in sorted(groups.items()):
        seeds = ", ".join(str(failure.seed) for failure in group[:8])
        print(f"{len(group):4} x {signature}: seeds {seeds}")


def progress(outcome, start):
    steps, seconds = outcome.steps.total(), time.monotonic() - start
    by_setup = ", ".join(f"{name} {count}" for name, count in sorted(outcome.steps.items()))
    return f"{steps} steps ({by_setup}) in {seconds:.0f} s, {len(outcome.failures)} failed episodes"


def long_run(options):
    outcome = campaign.Outcome()
    start = printed = time.monotonic()
    for report in reports(options):
        outcome.add(report)
        if report.violations:
            print(f"Seed {report.seed}, after {report.steps} steps, {report.signature}")
            print(f"    {report.violations[0].detail[:200]!r}\n    {replay_command(options, report.seed)}")
        if time.monotonic() - printed > PROGRESS_SECONDS:
            printed = time.monotonic()
            print(progress(outcome, start))

    print_distinct(options, outcome.failures)
    print(f"{progress(outcome, start)}, as user {os.geteuid()}")
    passed = not outcome.failures
    for family, share in outcome.shares().items():
        print(f"{share:.0%} of the ordinary {family} calls succeeded")
        if share < campaign.FAIR_SHARE and outcome.steps.total() >= 5 * STEPS:  # fewer are too few to judge
            passed = False
    if missing := outcome.tools_without_a_move():
        print(f"Add a move to bench/promise/model.py for: {', '.join(missing)}")
        passed = False
    print(f"{len(outcome.tools)} tools were offered")
    return passed


def replay(options):
    """It is the same episode, except for the timing of jobs and of calls that overlap."""
    [report] = campaign.run([options.replay], options.stockade)
    print(report)
    return not report.violations


def main():
    options = parse_options()
    leave_root(options.stockade)
    os.umask(0o022)
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    passed = long_run(options) if options.replay is None else replay(options)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
