"""Many episodes against the same servers, and what they found."""

import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

from promise.checks import Violation
from promise.client import Client
from promise.custom_episode import CustomEpisode
from promise.default_episode import DefaultEpisode
from promise.model import MOVES, Call
from promise.setups import Custom, setup_of
from promise.world import remove

# Some ordinary calls fail for good reasons: nothing is staged, or an earlier move deleted the file.
FAIR_SHARE = 0.5


@dataclass
class Report:
    """Of one episode."""

    seed: int
    setup: str
    steps: int
    violations: list
    log: list
    tally: Counter
    tools: set

    @property
    def signature(self):
        """Equal for findings that probably have one cause."""
        return f"{self.setup}: " + "; ".join(dict.fromkeys(violation.kind for violation in self.violations))

    def __str__(self):
        lines = [f"Seed {self.seed}, set-up {self.setup}:", *self.log]
        lines += [f"BROKEN {violation.kind} {violation.detail}" for violation in self.violations[:10]]
        return "\n".join(lines)


@dataclass
class Outcome:
    steps: Counter = field(default_factory=Counter)  # by set-up
    failures: list = field(default_factory=list)
    tally: Counter = field(default_factory=Counter)
    tools: set = field(default_factory=set)

    def add(self, report):
        self.steps[report.setup] += report.steps
        self.tally += report.tally
        self.tools |= report.tools
        if report.violations:
            self.failures.append(report)

    def tools_without_a_move(self):
        return sorted(self.tools - MOVES.keys())

    def shares(self):
        """For each family of tools, the share of its ordinary calls that succeeded."""
        made, succeeded = Counter(), Counter()
        for (tool, success), count in self.tally.items():
            family = Call(tool, {}).family
            made[family] += count
            if success:
                succeeded[family] += count
        return {family: succeeded[family] / made[family] for family in sorted(made)}


def run(seeds, stockade):
    """Yield a report for each seed. A set-up's world and servers are made once, when it is first needed."""
    stages = {}
    with ExitStack() as stack:
        for seed in seeds:
            setup = setup_of(seed)
            if setup not in stages:
                stages[setup] = _make_stage(stack, setup, stockade)
            yield _run_episode(*stages[setup], seed)


def _make_stage(stack, setup, stockade):
    root = tempfile.mkdtemp(prefix="promise-")
    stack.callback(remove, root)
    world = setup(root, stockade)
    stack.enter_context(world.resources)
    world.open()
    client = Client(world)
    stack.callback(client.close)
    return world, client


def _run_episode(world, client, seed):
    episode = (CustomEpisode if isinstance(world, Custom) else DefaultEpisode)(world, client, seed)
    try:
        episode.run()
    except Exception as error:  # it counts as a finding, and the long run goes on
        kind = f"error: the test raised {type(error).__name__}"
        episode.violations.append(Violation(kind, traceback.format_exc()))
        world.needs_restart = True
    # An episode that could not begin counts too, so that the run always ends.
    steps = max(episode.steps, 1)
    return Report(seed, world.name, steps, episode.violations, episode.log, episode.tally, set(client.tools))
