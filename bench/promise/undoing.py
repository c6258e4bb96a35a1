"""The check that undoing everything gives back the start."""

import re
from datetime import datetime

from promise.checks import Violation
from promise.disk import differences, within

# Git chooses among these by the reflog, which an undo adds to. Where HEAD points is asked separately.
_DETACHED = re.compile(rb"^(HEAD detached (at|from) .*|Not currently on any branch\.)")
_QUESTIONS = (
    ("for-each-ref", "refs/heads", "refs/tags"),
    ("worktree", "list", "--porcelain"),
    ("status", "--long", "--untracked-files=no"),
    ("rev-parse", "--symbolic-full-name", "HEAD"),
    ("rev-parse", "HEAD"),
    ("rev-parse", "--verify", "-q", "MERGE_HEAD"),
    ("ls-files", "--stage", "-v"),
    ("stash", "list", "--format=%H %gs"),
)


class Start:
    def __init__(self, world, guards):
        self._world = world
        self._guards = guards
        self._tops = {"project", *guards.work_trees}
        self._state = self._now()
        self._time = datetime.now().isoformat()

    def _now(self):
        """The project's files with their modes, and what git says in each work tree."""
        world = self._world
        state = {}
        for name, entry in world.snapshot().items():
            if within(name, "project") and not any(within(name, git_dir) for git_dir in self._guards.git_dirs):
                state[name] = entry
        for top in self._tops:
            for words in _QUESTIONS:
                answer = world.git(world.root / top, *words).stdout
                state[f"git {' '.join(words)} in {top}"] = _DETACHED.sub(b"detached", answer)
        return state

    def comes_back(self, open_files):
        """An append can change a file that the person has open, and the undo must not replace that."""
        done = self._world.run("undo", "--since", self._time, "--yes", *self._world.policy_option())
        said = done.stdout + done.stderr
        different = differences(self._state, self._now())
        if names := [name for name in different if name not in open_files]:
            yield Violation("undo: the start did not come back", f"{names[:20]}\n{said[-2000:]}")
        elif different:
            if not done.returncode:
                yield Violation("undo: it left a file and did not say so", f"{different}\n{said[-2000:]}")
        elif done.returncode and "No changes are recorded" not in said and "Nothing of that can be undone" not in said:
            yield Violation("undo: it failed", said)
