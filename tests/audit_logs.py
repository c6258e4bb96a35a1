"""Writing audit logs without a server, and reading them with `stockade audit`."""

import json
from pathlib import Path

from click.testing import CliRunner

from stockade.cli.main import main
from stockade.monitor.audit.log_file import LogFile
from stockade_policy.model import Audit

COMPATIBILITY = Path(__file__).parent / "compatibility"
RELEASED = COMPATIBILITY / "20573b6/audit.jsonl"


def audit(*words):
    done = CliRunner().invoke(main, ["audit", *map(str, words)], catch_exceptions=False)
    return done.exit_code, done.output


def fill(path, count, record=None, **settings):
    """Two writers take turns. Each finishes tidying before the next line."""
    writers = LogFile(str(path)), LogFile(str(path))
    lines = []
    for number in range(count):
        writer = writers[number % 2]
        lines.append(writer.append(json.dumps(record or {"n": number}, separators=",:").encode(), Audit(**settings)))
        if writer.tidying:
            writer.tidying.join()
    return lines
