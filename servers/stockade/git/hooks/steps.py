"""The steps that the monitor asks workers to take before and after a hook."""

from msgspec import Struct

from stockade.calls.step import Step
from stockade.calls.tool import Tool
from stockade.git import arguments as a
from stockade.git.details import Update
from stockade.git.job import Located
from stockade_policy.paths import join, within_any

MESSAGE_FILE = "COMMIT_EDITMSG"


class StandIn(Struct, frozen=True):
    """The repository that a hook gets in place of the real one."""

    located: Located
    event: str
    message: str | None = None  # for commit-msg
    update: Update | None = None  # for pre-push
    remote: str = ""  # for pre-push
    scratch: str = ""  # a folder that the hook does not see
    most_bytes: int = 0  # the most that the hook may stage
    place: str = ""  # where `.git` lies in the hook's layer

    @property
    def copies_hooks(self) -> bool:
        """Whether the hooks must be copied, because they lie in the real git directory, which no hook sees."""
        layout = self.located.layout
        return within_any(self.located.hooks.folder, (layout.git_dir, layout.common_dir))

    @property
    def hooks_folder(self) -> str:
        """The folder of the hooks, as seen from the hook's sandbox."""
        return join(self.located.layout.top, ".git/hooks") if self.copies_hooks else self.located.hooks.folder


class HookChanges(Struct, frozen=True):
    """What a hook did to its stand-in."""

    message: str | None = None  # the commit's message, if the hook changed it
    staged: bool = False  # if true, the staged entries are in the scratch folder


class Stage(a.InRepo):
    scratch: bytes


BUILD = Step("build a stand-in", StandIn, str, "destroys", needs_survey=True)  # returns a notice, or ""
COLLECT = Step("collect a stand-in", StandIn, HookChanges, "destroys", needs_survey=True)
REMOVE = Step(
    "remove a stand-in", StandIn, HookChanges, "destroys", needs_survey=True
)  # as if the hook had changed nothing
STAGE = Tool("stage for a hook", "Stage what a hook has staged in its stand-in.", Stage, "adds")
CHECK_COMMIT = Tool("check a commit", "Judge a commit without making it. Gives its message.", a.Commit, "adds")
CHECK_SEQUENCE = Tool("check a sequence", "Judge a step without taking it. Gives its message.", a.Sequence, "adds")
START_MERGE = Tool("start a merge", "Merge, but stop before a merge commit. Gives its message.", a.Merge, "adds")
CHECK_PUSH = Tool("check a push", "Judge a push without making it. Gives its `Update`.", a.Push, "adds")
