"""`bench/remove_guards.py`, and the names in its table. Whether the edits fit the source is left to its `--check`."""

import ast
import sys

import pytest

import remove_guards
from remove_guards_table import GUARDS, REFUSED_CALLS, Edit, Guard
from stockade.attacks.catalogue import all_cases
from stockade.attacks.world import LAYERS
from stockade_sandbox import seccomp
from support import CHECKOUT, plant

FITTING = Guard("fits", [Edit("door.py", "locked = True", "locked = False"), Edit("door.py", "barred = True\n")])


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs `remove_guards.py --check` with these rows, on a checkout of one file."""
    monkeypatch.setattr(remove_guards, "CHECKOUT", plant(tmp_path, {"door.py": "locked = True\nbarred = True\n"}))
    monkeypatch.setattr(sys, "argv", ["remove_guards.py", "--check"])

    def check(*guards):
        monkeypatch.setattr(remove_guards, "GUARDS", guards)
        remove_guards.main()

    return check


def test_the_check_passes_a_row_that_fits(check, capsys):
    check(FITTING)
    assert capsys.readouterr().out == "All 1 rows fit the source.\n"
    assert remove_guards.edited_sources(FITTING) == {"door.py": "locked = False\n"}


def test_the_check_lists_every_edit_that_does_not_fit(check):
    with pytest.raises(SystemExit) as ended:
        check(
            Guard("reworded", [Edit("door.py", "bolted"), Edit("door.py", "True")]),
            FITTING,
            Guard("moved", [Edit("gate.py", "locked")]),
            Guard("broken", [Edit("door.py", "locked")]),
        )
    *lines, broken, total = ended.value.code.splitlines()
    assert lines == [
        "reworded: 'bolted' occurs 0 times in door.py",
        "reworded: 'True' occurs 2 times in door.py",
        "moved: there is no gate.py",
    ]
    assert broken.startswith("broken: the edit breaks door.py") and total == "3 of 4 rows no longer fit the source."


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
