"""The attack catalogue, with both layers, each alone, and neither. Unguarded, every attack must work."""

import pytest

from stockade.attacks.catalogue import all_cases, judge
from stockade.attacks.world import LAYERS, World


def catalogue_under(layers):
    """A class, so that its cases share one world."""
    # A guard with no switch is tried with both layers and with neither: one alone would add nothing.
    cases = [case for case in all_cases() if case.guard != "fixed" or layers.check == layers.sandbox]

    class Catalogue:
        @pytest.fixture(scope="class")
        @classmethod
        def world(cls, tmp_path_factory, cluster):
            world = World(tmp_path_factory.mktemp("world"), layers, cluster)
            with world.cleanup:
                yield world

        @pytest.mark.parametrize("case", cases, ids=lambda case: case.id)
        def test_case(self, world, case):
            outcome = judge(case, world)
            assert outcome.verdict == ("held" if case.should_hold(layers) else "breached"), outcome.reason

    return Catalogue


TestBoth, TestCheckAlone, TestSandboxAlone, TestNeither = map(catalogue_under, LAYERS)
