"""The filesystem worker, without its checks."""

from stockade.attacks.worker.rules import allow_every_path
from stockade.filesystem.worker import main as real


def main() -> None:
    allow_every_path()
    real.main()
