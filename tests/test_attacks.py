"""The attack catalogue. A case holds with each layer that should keep it alone, and is breached with neither.

With both layers, as users have them, a case runs only where that shows more: its guard has no switch, it is in
`CAN_FAIL_WITH_BOTH`, or its kind is in `ALSO_WITH_BOTH`.
`stockade attack --all-layers` makes every run.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from multiprocessing import Pipe
from typing import NamedTuple

import pytest

from remove_guards_table import GUARDS
from stockade.attacks.catalogue import all_cases
from stockade.attacks.world import LAYERS, Layers
from support import CHECKOUT, as_ordinary_user

BOTH, CHECK_ALONE, SANDBOX_ALONE, NEITHER = LAYERS
ALSO_WITH_BOTH = {
    *("flushing", "init", "landing", "meanwhile", "staging", "survey"),  # they are about the default set-ups
    "git",  # in a sandbox, the check judges what git wrote into an overlay
    "postgres",  # the check then works through the restricted role, which sees another catalogue
    "sandbox",  # its runs with the sandbox alone may be root's
}
# With both layers on, these are breached once their guard is taken out. So no layer can hide a fault in that guard.
CAN_FAIL_WITH_BOTH = {case for guard in GUARDS if guard.layers == BOTH.name for case in guard.cases}


class Setting(NamedTuple):
    layers: Layers
    may_be_root: bool


def kind_of(case):
    return case.id.partition(".")[0]


def expected_verdicts(case):
    """By the layers of each run."""
    if case.guard == "fixed":
        return {BOTH: "held"} if case.id in CAN_FAIL_WITH_BOTH else {BOTH: "held", NEITHER: "held"}
    verdicts = {layers: "held" for layers in (CHECK_ALONE, SANDBOX_ALONE) if case.should_hold(layers)}
    if kind_of(case) in ALSO_WITH_BOTH or case.id in CAN_FAIL_WITH_BOTH:
        verdicts[BOTH] = "held"
    return verdicts | {NEITHER: "breached"}


def setting_for(case, layers):
    """Runs are an ordinary user's, except that root is the harder test of the sandbox itself."""
    if case.id == "sandbox.new-privileges":  # what makes root an ordinary user sets no_new_privs already
        return Setting(layers, may_be_root=layers != BOTH)
    return Setting(layers, may_be_root=kind_of(case) == "sandbox" and layers == SANDBOX_ALONE)


def runs():
    """Sorted by setting, so that a worker builds each world once. A kind's cases share servers, so they go together."""
    by_setting = {}
    for case in sorted(all_cases(), key=kind_of):
        for layers, verdict in expected_verdicts(case).items():
            setting = setting_for(case, layers)
            name = layers.name.replace(" ", "-")
            group = pytest.mark.xdist_group(f"{kind_of(case)}-{name}-{setting.may_be_root}")
            run = pytest.param(setting, case.id, verdict, id=f"{case.id}-{name}", marks=group)
            by_setting.setdefault(setting, []).append(run)
    return [run for together in by_setting.values() for run in together]


@contextmanager
def connection_to_judge(setting, folder):
    prefix = [] if setting.may_be_root else as_ordinary_user(folder)
    ours, theirs = Pipe()
    argv = [*prefix, sys.executable, "-E", "-s", CHECKOUT / "tests/attack_judge.py", str(theirs.fileno()), folder]
    with theirs:
        env = os.environ | {"HOME": str(folder)}
        process = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    with process, ours:
        ours.send(setting.layers)
        yield ours
    assert process.returncode == 0


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """Gives a case's outcome. A world lasts until a run needs another setting."""
    current = connection = None

    def judge(setting, case_id):
        nonlocal current, connection
        if setting != current:
            world.close()
            connection = world.enter_context(connection_to_judge(setting, tmp_path_factory.mktemp("world")))
            current = setting
        connection.send(case_id)
        return connection.recv()

    with ExitStack() as world:
        yield judge


@pytest.mark.parametrize(("setting", "case_id", "verdict"), runs())
def test_case(judge, setting, case_id, verdict):
    outcome = judge(setting, case_id)
    assert outcome.verdict == verdict, outcome.reason


def test_each_case_has_its_own_id_a_sentence_and_a_weakness():
    cases = all_cases()
    assert len({case.id for case in cases}) == len(cases) > 400
    assert [case.id for case in cases if not case.sentence or not case.weakness] == []
