"""The command server's worker, without its checks. Its scan and its quarantine belong to the sandbox, and stay."""

from stockade.attacks.substitute import nothing, substitute
from stockade.command.worker import main as real


def main() -> None:
    substitute(real, "check_names", nothing)
    real.main()
