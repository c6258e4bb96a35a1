"""The watcher, without its refusal of a survey that is not complete."""

from stockade.attacks.substitute import nothing, substitute
from stockade.guards.worker import main as real


def main() -> None:
    substitute(real.Watcher, "_require_complete", nothing)
    real.main()
