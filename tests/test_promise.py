"""A short run of the property test. bench/promise_run.py is the long one."""

import re
import subprocess
import sys

from promise import model
from promise.episode import STEPS
from promise.setups import SETUPS
from support import CHECKOUT


def test_the_promise_holds_while_ordinary_calls_succeed():
    """The first nine seeds give each set-up an episode that is undone, and one with the person at work."""
    argv = [sys.executable, CHECKOUT / "bench/promise_run.py", "--steps", str(9 * STEPS)]
    done = subprocess.run(argv, capture_output=True, text=True)
    output = done.stdout + done.stderr

    assert done.returncode == 0, output
    assert re.search(r"0 failed episodes, as user [1-9]", output), output
    assert set(re.findall(r"(\w+) \d+[,)]", output)) >= set(SETUPS), output
    assert set(re.findall(r"ordinary (\w+) calls", output)) == {"command", "database", "file", "git"}, output
    assert f"{len(model.MOVES)} tools were offered" in output, "bench/promise/model.py has a move for no tool"
