"""A short run of the two property tests of table rules. bench/exact_run.py is the long one."""

import re
import subprocess
import sys

from support import CHECKOUT


def test_nothing_hidden_shows_and_nothing_else_changes():
    options = ["--seed", "8", "--statements", "500", "--jobs", "1"]
    done = subprocess.run([sys.executable, CHECKOUT / "bench/exact_run.py", *options], capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output

    def count(subject, outcome):
        return sum(map(int, re.findall(rf"^{subject}: (?:.*, )?{outcome} (\d+)", output, re.MULTILINE)))

    assert count("episodes", "enforce database") and count("episodes", "enforce statement"), output
    assert count("controls", "not refused") > 300, output
    assert count("compared", "writes") > 30 and count("compared", "dry runs") and count("compared", "exports"), output
    assert count("refused", "hidden column") and count("refused", "function over hidden data"), output
    assert count("undo", r"restored with exit \d"), output
