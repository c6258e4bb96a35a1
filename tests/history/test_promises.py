"""Short runs of the three property tests. bench/history_run.py is the long one."""

import re
import subprocess
import sys

from support import CHECKOUT


def run(promise, seed, steps):
    """An episode has 100 steps or more. Gives a function that says how often something happened."""
    options = ["--promise", promise, "--seed", str(seed), "--steps", str(steps), "--jobs", "1"]
    done = subprocess.run([sys.executable, CHECKOUT / "bench/history_run.py", *options], capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert re.search(r" 0 failed episodes, as user [1-9]", output), output

    def count(subject, outcome):
        return sum(map(int, re.findall(rf"^{subject}: (?:.*, )?{outcome} (\d+)", output, re.MULTILINE)))

    return count


def test_an_undo_restores_everything_or_names_the_rest():
    count = run("exact", seed=0, steps=200)
    assert count("undo", "exit 0")
    assert count("exact", "values that came back") > 20


def test_nothing_of_the_persons_is_dropped_without_their_yes():
    count = run("kept", seed=1, steps=200)
    assert count("question", "no") and count("kept", "content had back")


def test_an_ordinary_write_works_whatever_came_before():
    count = run("never-stuck", seed=8, steps=100)
    assert count("never stuck", "writes that were listed and undone")
    assert count(r"mishap\.\w+", "happened")
