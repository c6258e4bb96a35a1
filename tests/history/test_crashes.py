"""A change or an undo is cut off after each system call that touches the disk: by kill -9, or by a power failure.

Each crash state comes from a real run that is stopped there. tests/crashes/disk.py has the model of the disk.
A seeded sample of the states is tried. To try them all, and see how many there are:

    ALL_CRASHES=1 .venv/bin/pytest -s tests/history/test_crashes.py
"""

import multiprocessing
import os
import random
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest

from crashes import disk, scenarios, tracer
from crashes.run import Job, run
from crashes.scenarios import SCENARIOS
from stockade.attacks.session import Session
from support import STOCKADE, git, plant, stockade, tree_of, write_policy

ALL_CRASHES = bool(os.environ.get("ALL_CRASHES"))
OTHER_FILE_SYSTEM = "/dev/shm"
WARM_UP = [("write_file", {"path": "warm.txt", "content": "warm\n"})]
# Without ids of commits, which differ from run to run.
GIT_QUESTIONS = (
    ("for-each-ref", "--format=%(refname) %(tree) %(subject)"),
    ("symbolic-ref", "HEAD"),
    ("ls-files", "--stage"),
)


class Trial:
    """A fresh project and history, in which a scenario runs once."""

    def __init__(self, folder, state, scenario):
        self.scenario = scenario
        self.folder = folder
        self.project = folder / "project"
        self.state_folder = state
        self.env = {"HOME": str(folder), "XDG_STATE_HOME": str(state)}
        self.policy = write_policy(folder, files={"write": [self.project]}, **scenario.servers)
        self.original = self.state()
        self.created = datetime.now().isoformat()
        if scenario.undo:
            with self.server() as server:
                for tool, arguments in scenario.calls:
                    self.call(server, tool, **arguments)
        self.before = self.state() if scenario.undo else self.original

    def job(self):
        places = os.environ | self.env, str(self.project), str(self.state_folder)
        if self.scenario.undo:
            return Job(["undo", "--yes", "--policy", str(self.policy)], *places)
        warm_up = [] if self.scenario.first_use else WARM_UP
        return Job(
            ["serve", "--policy", str(self.policy)], *places, warm_up, self.scenario.calls, self.scenario.syncs_work
        )

    def state(self):
        tree = {path: entry for path, entry in tree_of(self.project).items() if disk.HOLDER not in f"/{path}"}
        tree.pop("warm.txt", None)
        files = {path: (*entry, disk.attributes_of(self.project / path)) for path, entry in tree.items()}
        return files | {words[0]: git(self.project, *words, check=False) for words in GIT_QUESTIONS}

    @contextmanager
    def server(self, policy=None):
        with Session([*STOCKADE, "serve", "--policy", str(policy or self.policy)], os.environ | self.env) as session:
            session.initialize()
            self.call(session, "get_file_info", path=".")
            yield session

    def overlapping_policy(self):
        (other := self.folder / "other/more").mkdir(parents=True)
        return write_policy(other.parent, files={"write": [self.project, other]}, **self.scenario.servers)

    def call(self, server, tool, /, **arguments):
        result = server.call(tool, **arguments)
        assert not result.failed, f"{tool} fails: {result.text} {server.stderr}"

    def command(self, *words):
        done = stockade(*words, "--policy", self.policy, env=self.env)
        assert done.returncode in (0, 1), f"{words[0]} fails: {done.stdout} {done.stderr}"
        return done.stdout + done.stderr

    def write_later(self, server):
        self.call(server, "write_file", path="later.txt", content="later\n")
        assert (self.project / "later.txt").read_text() == "later\n", "a later write has no effect"

    def require_nothing_left(self, *, but_holders=False):
        left = [*self.project.glob(".git/**/*.lock"), *([] if but_holders else self.project.rglob(".stockade-*"))]
        assert not left, f"recovery leaves {[str(path.relative_to(self.project)) for path in left]}"

    def require_undo_to_give(self, wanted, since):
        said = self.command("undo", "--yes", "--since", since)
        state = self.state()
        if state != wanted:
            raise AssertionError(f"undo leaves {differences(state, wanted)}, and says:\n{said}")


def differences(state, wanted):
    keys = sorted(key for key in state.keys() | wanted.keys() if state.get(key) != wanted.get(key))
    return "; ".join(f"{key} as {state.get(key)!r:.100} and not {wanted.get(key)!r:.100}" for key in keys)


class Bench:
    def __init__(self, folder, tracing):
        self._folder = folder
        self._tracing = tracing
        self._recorded = {}

    def _template(self, scenario):
        project = self._folder / f"template-{scenario.prepare.__name__}"
        if not project.exists():
            plant(project, {"a.txt": "one\n", "src/b.py": "two\n"})
            git(project, "init", "-q", "--template=")
            git(project, "config", "user.name", "Local")
            git(project, "config", "user.email", "local@example.invalid")
            git(project, "add", ".")
            git(project, "commit", "-qm", "First")
            plant(project, {"a.txt": "one\n", "src/draft.py": "untracked\n", "later.txt": "the person's\n"})
            scenario.prepare(project)
        return project

    @contextmanager
    def trial(self, name):
        scenario = SCENARIOS[name]
        with ExitStack() as stack:
            folder = elsewhere = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._folder)))
            if scenario.other_file_system:
                elsewhere = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=OTHER_FILE_SYSTEM)))
                assert elsewhere.stat().st_dev != folder.stat().st_dev
            (elsewhere / "state").mkdir()
            shutil.copytree(self._template(scenario), folder / "project")
            yield Trial(folder, elsewhere / "state", scenario)

    def run(self, job, *crash):
        return self._tracing.submit(run, job, *crash).result()

    def recorded(self, name):
        """A run to the end, and the project's state after each of its changes."""
        if name not in self._recorded:
            with self.trial(name) as trial:
                recording = self.run(trial.job())
                states = [trial.state()]
                assert states[0] != trial.before and any(
                    exposure for _, exposure in recording.states[disk.KILL].values()
                )
                for tool, arguments in trial.scenario.calls[:-1]:
                    with trial.server() as server:
                        trial.call(server, tool, **arguments)
                    states.append(trial.state())
            self._recorded[name] = recording, states
        return self._recorded[name]

    def faults(self, name, crash, numbers, check):
        found = []
        for number in numbers:
            with self.trial(name) as trial:
                recording = self.run(trial.job(), crash, number)
                try:
                    check(trial, recording, number)
                except AssertionError as error:
                    calls = f"{len(recording.calls)} calls, the last {recording.calls[-3:]}"
                    lost = [os.path.basename(path) for path in recording.lost]
                    found.append(f"{name}, {crash}, state {number} ({calls}; lost {lost}): {error}")
        return found


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), tracer.preload) as tracing:
        yield Bench(tmp_path_factory.mktemp("crashes"), tracing)


def chosen(states, count, seed):
    """Numbers of states. A sample prefers those with a new outline, in the middle of a landing."""
    numbers = list(range(len(states)))
    if ALL_CRASHES:
        return numbers
    ranks = list(states.values())
    random.Random(seed).shuffle(numbers)
    return sorted(sorted(numbers, key=ranks.__getitem__, reverse=True)[:count])


def require_recovery(trial, recording, number, whole_states, *, power_failed=False):
    """A kill must leave the old state or one of `whole_states`.

    A power failure may leave a part of the change, and a holder whose line in the journal was lost. But it leaves no
    file half written.
    """
    if number % 4 == 1:
        trial.command("changes")
        trial.require_nothing_left(but_holders=power_failed)
    with trial.server() as server:
        trial.require_nothing_left(but_holders=power_failed)
        state = trial.state()
        for path in (path for path in state if (trial.project / path).is_file()):
            versions = [each.get(path) for each in (trial.before, *whole_states)]
            assert state[path] in versions, f"{path} is neither old nor new: {state[path]!r:.100}"
        if not power_failed and state not in (trial.before, *whole_states):
            old, new = differences(state, trial.before), differences(state, whole_states[0])
            raise AssertionError(f"the project is neither old ({old}) nor new ({new})")
        trial.write_later(server)
    trial.require_undo_to_give(trial.before, since=recording.began)
    if trial.scenario.undo:
        trial.require_undo_to_give(trial.original, since=trial.created)
    trial.require_nothing_left(but_holders=power_failed)
    damage = git(trial.project, "fsck", "--no-dangling", check=False, capture_output=False, stdout=PIPE, stderr=STDOUT)
    assert not damage, f"the repository is damaged: {damage}"


def require_the_persons_work_to_stay(trial, number, act):
    is_still_there = getattr(scenarios, act)(trial.project, trial.scenario.path)
    overlapping = number % 2
    with trial.server(trial.overlapping_policy() if overlapping else None) as server:
        assert is_still_there(), f"recovery takes the person's work away: {server.stderr}"
        trial.require_nothing_left()
        trial.write_later(server)
    trial.command("undo", "--yes")
    assert (trial.project / "later.txt").read_text() == "the person's\n", "a later write cannot be undone"
    assert is_still_there(), "the undo of a later write takes the person's work away"


def report(name, recording, crash, numbers, faults):
    states = len(recording.states[crash])
    print(f"\n{name}, {crash}: {len(recording.calls)} calls, {len(numbers)} of {states} states, {len(faults)} faults")
    return faults


def require_none(faults):
    if faults:
        pytest.fail("\n\n".join(faults), pytrace=False)


@pytest.mark.parametrize("name", SCENARIOS)
def test_after_a_kill_the_project_is_wholly_old_or_new(bench, name):
    recording, whole_states = bench.recorded(name)
    numbers = chosen(recording.states[disk.KILL], 1, name)
    faults = bench.faults(name, disk.KILL, numbers, lambda *crashed: require_recovery(*crashed, whole_states))
    require_none(report(name, recording, disk.KILL, numbers, faults))


def test_a_kill_just_before_git_is_locked_leaves_no_lock(bench):
    recording, whole_states = bench.recorded("checkout")
    numbers = [number for number, pair in enumerate(pairwise(recording.locked)) if pair == (False, True)]
    assert numbers
    require_none(
        bench.faults("checkout", disk.KILL, numbers, lambda *crashed: require_recovery(*crashed, whole_states))
    )


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_power_failure_never_loses_the_version_before(bench, name):
    recording, whole_states = bench.recorded(name)
    check = partial(require_recovery, whole_states=whole_states, power_failed=True)
    crashes = [crash for crash, states in recording.states.items() if states and crash != disk.KILL]
    faults = []
    for crash in crashes if ALL_CRASHES else [random.Random(name).choice(crashes)]:
        numbers = chosen(recording.states[crash], 1, name)
        faults += report(name, recording, crash, numbers, bench.faults(name, crash, numbers, check))
    require_none(faults)


def test_a_power_failure_before_a_write_has_settled_leaves_no_empty_file(bench):
    recording, whole_states = bench.recorded("overwrite")
    exposures = [exposure for _, exposure in recording.states[disk.ALL_DATA].values()]
    numbers = [exposures.index(2), exposures.index(2) + 1]  # after the swap, and after the old file has gone

    def check(trial, crashed, number):
        assert not (trial.project / "a.txt").read_bytes()
        require_recovery(trial, crashed, number, whole_states, power_failed=True)

    require_none(bench.faults("overwrite", disk.ALL_DATA, numbers, check))


def test_the_version_before_is_lost_on_a_disk_that_ignores_syncs(bench, monkeypatch):
    """The control: the model takes data away, and the checks notice."""
    monkeypatch.setitem(SCENARIOS, "control", SCENARIOS["overwrite"]._replace(syncs_work=False))
    recording, whole_states = bench.recorded("control")
    check = partial(require_recovery, whole_states=whole_states, power_failed=True)
    last = len(recording.states[disk.ALL_DATA]) - 1
    (fault,) = bench.faults("control", disk.ALL_DATA, [last], check)
    assert "a.txt is neither old nor new" in fault


@pytest.mark.parametrize(
    ("name", "act"),
    [
        *((name, "edit") for name in ("overwrite", "append", "acl", "move", "command", "checkout", "undo-command")),
        *((name, "move_an_older_file_in") for name in ("acl", "large-deletion", "command", "undo-overwrite")),
        *((name, "stage") for name in ("checkout", "commit", "undo-checkout")),
    ],
)
def test_what_the_person_does_before_the_recovery_stays(bench, name, act):
    def check(trial, recording, number):
        require_the_persons_work_to_stay(trial, number, act)

    recording, _ = bench.recorded(name)
    numbers = chosen(recording.states[disk.KILL], 1, name + act)
    require_none(report(f"{name}, {act}", recording, disk.KILL, numbers, bench.faults(name, disk.KILL, numbers, check)))
