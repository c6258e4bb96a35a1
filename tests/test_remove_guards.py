"""The table of `bench/remove_guards.py` still fits the source. The removals themselves are too slow for CI."""

import ast

import pytest

from remove_guards import BadEdit, edited_sources
from remove_guards_table import GUARDS, REFUSED_CALLS, Edit, Guard
from stockade.attacks.catalogue import all_cases
from stockade.attacks.world import LAYERS
from stockade_sandbox import seccomp
from support import CHECKOUT


def test_each_edit_matches_exactly_once():
    for guard in GUARDS:
        assert edited_sources(guard), guard.name


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [("no such text", "", "occurs 0 times"), ("import ", "", "occurs .* times"), ("def program(", "def (", "breaks")],
)
def test_a_bad_edit_is_refused(old, new, complaint):
    with pytest.raises(BadEdit, match=complaint):
        edited_sources(Guard("bad", [Edit("sandbox/stockade_sandbox/seccomp.py", old, new)]))


def test_each_named_test_exists():
    for test in {test for guard in GUARDS for test in guard.tests}:
        path, _, name = test.partition("::")
        module = ast.parse((CHECKOUT / path).read_text())
        assert name in [node.name for node in module.body if isinstance(node, ast.FunctionDef)], test


def test_each_named_case_exists_and_should_hold_under_its_layers():
    cases = {case.id: case for case in all_cases()}
    layers = {each.name: each for each in LAYERS}
    for guard in GUARDS:
        for name in guard.cases:
            assert cases[name].should_hold(layers[guard.layers]), name


def test_each_guard_has_its_own_name_and_something_to_fail():
    assert len({guard.name for guard in GUARDS}) == len(GUARDS)
    assert [guard.name for guard in GUARDS if not guard.tests and not guard.cases] == []


def test_each_refused_system_call_has_a_row():
    assert sorted(REFUSED_CALLS) == sorted(seccomp._REFUSED)
