"""The check that a path which differs after a step is either the person's or is in `stockade changes`.

The command takes as long as many steps, so it is run once for an episode. Its changes are matched to steps by time.
"""

import json
import os
from datetime import datetime
from typing import NamedTuple

from promise.checks import Violation
from promise.disk import within


class Difference(NamedTuple):
    step: int
    began: float
    ended: float
    paths: dict  # the entry before and after, by name


class Ledger:
    def __init__(self, world, guards):
        self._world, self._guards = world, guards
        self._since = datetime.now().isoformat()
        self._differences = []

    def add(self, number, step):
        """What the person did during the step is already in `step.before`."""
        if any(call.writes_in_place for call in step.calls):
            return
        names = [name for name in step.changed if within(name, "project") and not self._is_git_data(name)]
        if names:
            paths = {name: (step.before.get(name), step.after.get(name)) for name in names}
            self._differences.append(Difference(number, step.began, step.ended, paths))

    def _is_git_data(self, name):
        """`changes` describes these in git's words. The undo is what checks them."""
        return any(within(name, git_dir) for git_dir in self._guards.git_dirs)

    def _changes(self, *words):
        done = self._world.run("changes", "--json", *words, *self._world.policy_option())
        if done.returncode:
            raise ChildProcessError(done.stderr)
        return json.loads(done.stdout)

    def everything_is_listed(self):
        if not self._differences:
            return
        try:
            changes = self._changes("--since", self._since)
            for difference in self._differences:
                yield from self._check(difference, changes)
        except ChildProcessError as error:
            yield Violation("changes: the command failed", str(error))

    def _check(self, difference, changes):
        own = [change for change in changes if difference.began <= _time_of(change) <= difference.ended]
        undoable = [change for change in own if not change["not_undoable"]]
        missing = self._not_listed(difference.paths, undoable)
        for change in undoable:
            if missing and change["more_paths"]:
                missing = self._not_listed(missing, self._changes(change["id"]))
        if missing:
            kind = "in no change" if len(undoable) == len(own) else "only in a change that cannot be undone"
            yield Violation(f"unrecorded: a path differs and is {kind}", f"step {difference.step}: {[*missing][:8]}")

    def _not_listed(self, paths, changes):
        named, whole, parents = set(), set(), set()
        for line in (line for change in changes for line in change["paths"]):
            for path in filter(None, (line["path"], line.get("to"))):
                name = os.path.relpath(path, self._world.root)
                named.add(name)
                parents.update(_parents(name))
                # A folder whose mode changed does not answer for what is in it.
                before, after = paths.get(name, (None, None))
                if line["action"] != "changed" or "files" in line or (before and after and before.kind != after.kind):
                    whole.add(name)

        def is_listed(name, before, after):
            is_folder_on_the_way = name in parents and not (before and after) and (before or after).kind == "folder"
            return name in named or is_folder_on_the_way or not whole.isdisjoint(_parents(name))

        return {name: entries for name, entries in paths.items() if not is_listed(name, *entries)}


def _time_of(change):
    return datetime.fromisoformat(change["time"]).timestamp()


def _parents(name):
    while name := os.path.dirname(name):
        yield name
