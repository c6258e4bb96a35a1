"""`stockade demo`: real servers on a throw-away sample, with allowed and refused calls side by side."""

import asyncio
import sys
import tempfile
from pathlib import Path

from stockade.cli.demo_scenes import play


def demo() -> None:
    with tempfile.TemporaryDirectory(prefix="stockade-demo-") as folder:
        sys.exit(0 if asyncio.run(play(Path(folder).resolve())) else 1)
