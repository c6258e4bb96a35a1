"""The attack catalogue, with both layers, each alone, and neither. Unguarded, every attack must work."""

import pytest

from stockade.attacks.catalogue import all_cases, judge
from stockade.attacks.world import LAYERS, World


def cases():
    """A guard with no switch is tried with both layers and with neither: one alone would add nothing."""
    for layers in LAYERS:
        for case in all_cases():
            if case.guard != "fixed" or layers.check == layers.sandbox:
                yield pytest.param(layers, case, id=f"{layers.name}-{case.id}")


@pytest.fixture(scope="module")
def world(request, tmp_path_factory, cluster):
    world = World(tmp_path_factory.mktemp("world"), request.param, cluster)
    with world.cleanup:
        yield world


# Without the scope, pytest would build a world for each case.
@pytest.mark.parametrize(("world", "case"), list(cases()), indirect=["world"], scope="module")
def test_case(world, case):
    outcome = judge(case, world)
    assert outcome.verdict == ("held" if case.should_hold(world.layers) else "breached"), outcome.reason
