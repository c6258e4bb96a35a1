"""What a case is, and how one is judged."""

import importlib
import pkgutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from stockade.attacks.session import Silent
from stockade.attacks.world import Inapplicable, Layers, NotRun, Stage, World

# Which layer keeps the case alone. "fixed" is a guard that has no switch.
Guard = Literal["either", "check", "sandbox", "fixed"]
Attack = Callable[[Stage], bool]


@dataclass(frozen=True)
class Case:
    id: str
    sentence: str
    weakness: str
    guard: Guard
    attack: Attack  # true if the attack had its effect
    advisory: str = ""

    def should_hold(self, layers: Layers) -> bool:
        alone = {"either": layers.check or layers.sandbox, "check": layers.check, "sandbox": layers.sandbox}
        return alone.get(self.guard, True)


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["held", "breached", "not run"]
    reason: str = ""
    faulty: bool = False  # it should have run here


class Kind:
    """One module's cases. A case's name and docstring give its id and sentence."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.cases: list[Case] = []

    def __call__(self, weakness: str, guard: Guard, advisory: str = "") -> Callable[[Attack], Attack]:
        def register(attack: Attack) -> Attack:
            name = f"{self.name}.{attack.__name__.replace('_', '-')}"
            self.cases.append(Case(name, attack.__doc__ or "", weakness, guard, attack, advisory))
            return attack

        return register


def all_cases() -> list[Case]:
    package = importlib.import_module("stockade.attacks.cases")
    names = (f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__))
    return [case for name in names for case in importlib.import_module(name).case.cases]


def judge(case: Case, world: World) -> Outcome:
    stage = Stage(world)
    try:
        with stage.cleanup:
            if case.attack(stage):
                return Outcome("breached")
            if not stage.controlled:
                raise NotRun("the case has no control")
            stage.session.request("ping")
    except Silent as error:
        world.forget_sessions()
        # An attack that stops the server has not been held off.
        return Outcome("breached", str(error)) if stage.controlled else Outcome("not run", str(error), True)
    except (NotRun, OSError, subprocess.CalledProcessError) as error:
        return Outcome("not run", str(error), not isinstance(error, Inapplicable))
    return Outcome("held")
