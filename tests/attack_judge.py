"""Judges attack cases in a process of its own, which can belong to another user. `test_attacks.py` is the other end.

It is given a connection's descriptor and a folder. It receives the layers, then answers each case's id with an outcome.
"""

import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from forking import forked_starts
from stockade.attacks.catalogue import Outcome, all_cases, judge
from stockade.attacks.cluster import Cluster, programs
from stockade.attacks.world import World


def outcome_of(case, world):
    """A case that crashes fails alone."""
    try:
        return judge(case, world)
    except Exception:
        return Outcome("not run", traceback.format_exc())


def main(descriptor, folder):
    cases = {case.id: case for case in all_cases()}
    with Connection(int(descriptor)) as tests, forked_starts(), Cluster(programs()) as cluster:
        world = World(Path(folder), tests.recv(), cluster)
        with world.cleanup, suppress(EOFError):
            while True:
                tests.send(outcome_of(cases[tests.recv()], world))


if __name__ == "__main__":
    main(*sys.argv[1:])
