"""A row: our work, the peer's, and the conditions of both."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace

SCALES = {"usual": 1, "large": 10}
TRANSPORTS = ("stdio", "http")


@dataclass(frozen=True)
class World:
    """What is on the disk. Each side gets its own, when it first needs it."""

    build: Callable  # takes the side, and the path of the project to make
    sizes: Sequence[str] = tuple(SCALES)


@dataclass(frozen=True)
class Pace:
    rounds: int  # at least; in a round each side has one turn
    counted: int = 1  # calls in a turn
    uncounted: int = 0  # calls before those, so that each counted one follows a call of the same side
    pause: float = 0  # seconds from a reply to the next call in the turn
    warms_up: bool = False  # whether an uncounted round comes first


BY_TURNS = Pace(rounds=5, warms_up=True)
SLOW = Pace(rounds=3)  # the median leaves out a cold first call
ONCE = Pace(rounds=1)
AS_A_MODEL = Pace(rounds=1, counted=5, uncounted=1, pause=0.15)
BACK_TO_BACK = Pace(rounds=1, counted=5, uncounted=1)


@dataclass(frozen=True)
class Row:
    """A work or a step is a function of a side. A work returns its figure, and can serve as a step too."""

    name: str
    world: World
    ours: Callable
    peer: Callable
    _: KW_ONLY
    setup: Sequence[Callable] = ()  # untimed steps on each side, once
    prepare: Sequence[Callable] = ()  # untimed steps on each side, before each call
    pace: Pace = BY_TURNS
    target: float | None = None  # for the usual size, and the row's first transport
    target_against_before: float | None = None  # with one, --before takes the place of the peer

    @property
    def covers(self):
        """The tool or the command. It is taken from the work, so a row cannot claim one that it does not call."""
        return self.ours.covers

    @property
    def transports(self):
        return self.ours.transports

    @property
    def is_against_itself(self):
        return self.peer is self.ours


def at_both_paces(row):
    """With a model's pause between calls, to which the target applies, and with none."""
    hurried = replace(row, name=f"{row.name}:back_to_back", pace=BACK_TO_BACK, target=None)
    return replace(row, pace=AS_A_MODEL), hurried


def only_stockade(*steps):
    """A step that is left out on the side of a reference server or a bare tool."""

    def run(side):
        if side.is_stockade:
            for step in steps:
                step(side)

    return run


def repeated(times, *steps):
    """A step that runs the others `times` times at the usual size."""

    def run(side):
        for _ in range(times * side.scale):
            side.number += 1
            for step in steps:
                step(side)

    return run
