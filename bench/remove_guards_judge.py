"""Judge attack cases under one set of layers, and print their outcomes as JSON. `remove_guards.py` starts it."""

import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from stockade.attacks.catalogue import all_cases, judge
from stockade.attacks.cluster import Cluster, programs
from stockade.attacks.world import LAYERS, World


def main(layers_name, *ids):
    layers = next(layers for layers in LAYERS if layers.name == layers_name)
    cases = {case.id: case for case in all_cases()}
    with ExitStack() as stack:
        cluster = None
        if programs() and any(name.startswith("postgres.") for name in ids):
            cluster = stack.enter_context(Cluster(programs()))
        root = stack.enter_context(tempfile.TemporaryDirectory(prefix="stockade-attack-"))
        world = World(Path(root).resolve(), layers, cluster)
        stack.enter_context(world.cleanup)
        outcomes = {name: judge(cases[name], world) for name in ids}
    print(json.dumps({name: [outcome.verdict, outcome.reason] for name, outcome in outcomes.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
