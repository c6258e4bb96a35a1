"""The worker that looks through the grants before a program runs, and again afterwards."""

import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

from stockade.calls.arguments import Packed
from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Denied, Reply, Tool, table
from stockade.changes.worker.quarantine import Quarantine
from stockade.guards.facts import POINTERS, Found
from stockade.guards.running import Record
from stockade.guards.setup import GuardSetup
from stockade.guards.steps import SCAN, SWEEP, Scan, Sweep
from stockade.guards.worker.survey import Survey, git_pointers
from stockade.worker import loop
from stockade_policy.decision import deny
from stockade_policy.paths import within_any

MAX_GUARDED = 500  # each is a mount, and many mounts are slow
MAX_LINKS = 5000
TOP_LEVELS = 2  # of a toolchain's folder, which is too large to scan for each call


def scan(survey: Survey, arguments: Packed) -> Reply:
    question = unpack(arguments.data, Scan)
    files = question.files
    found = survey.scan(files)
    outside = [path for path in question.toolchain if os.path.isdir(path) and not files.grant_for(path)]
    found.hidden |= survey.hidden_near_the_top(files, outside, TOP_LEVELS)
    writable = files.write_roots if question.write else []
    found.protected = {path for path in found.protected if within_any(path, writable)}
    _check_size(found)
    for path in found.paths | found.closed:
        with suppress(OSError):
            found.inodes[path] = os.lstat(path).st_ino
    return Reply(data=pack(found))


def _check_size(found: Found) -> None:
    mounts = [*found.hidden, *found.closed, *found.protected]
    for paths, most in ((mounts, MAX_GUARDED), (list(found.links), MAX_LINKS)):
        if len(paths) > most:
            reason = f"over {most} paths are hidden or protected, such as {max(paths)}"
            raise Denied(deny("files.hide", reason, "The user can name their folder instead, or use files.except."))


def sweep(survey: Survey, arguments: Packed) -> Reply:
    question = unpack(arguments.data, Sweep)
    record = unpack(Path(question.record).read_bytes(), Record)
    return Reply(data=pack(Quarantine(survey, record, question).run()))


STEPS = table(POINTERS, SCAN, SWEEP)
HANDLERS: dict[str, loop.Handler] = {
    POINTERS.name: lambda survey, _: git_pointers(survey.setup.files.roots),
    SCAN.name: scan,
    SWEEP.name: sweep,
}


def _start(setup: GuardSetup) -> loop.Opener:
    survey = nullcontext(Survey(setup))
    return lambda _: survey


def main(steps: Mapping[str, Tool] = STEPS, handlers: Mapping[str, loop.Handler] = HANDLERS) -> None:
    loop.serve(steps, handlers, GuardSetup, _start)
