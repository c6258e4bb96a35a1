"""The attack catalogue, with both layers, each alone, and neither. Unguarded, every attack must work."""

import pytest

from stockade.attacks.catalogue import all_cases, judge
from stockade.attacks.world import LAYERS, World


@pytest.fixture(scope="module", params=LAYERS, ids=lambda layers: layers.name)
def world(request, tmp_path_factory, cluster):
    world = World(tmp_path_factory.mktemp("world"), request.param, cluster)
    with world.cleanup:
        yield world


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.id)
def test_case(world, case):
    outcome = judge(case, world)
    assert outcome.verdict == ("held" if case.should_hold(world.layers) else "breached"), outcome.reason
