"""What a call's hooks did, and how that joins the call's own reply."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from stockade.calls.text import lines_of
from stockade.calls.tool import Changed, Denied, Failure, Reply, StepFailed, Unreached, refused
from stockade.history.steps import call_of


@dataclass
class Ran:
    edited_message: str = ""  # if commit-msg has changed it
    notice: str = ""
    changed: Changed | None = None
    unreached: Unreached | None = None
    stop: Reply | None = None  # a refusal, or a question for the person: the call must end with it

    def add(self, reply: Reply) -> None:
        if reply.notice not in self.notice:
            self.notice = lines_of(self.notice, reply.notice)
        self.changed = _together(self.changed, reply.changed)
        self.unreached = self.unreached or reply.unreached
        if reply.failed or reply.question:
            self.stop = replace(reply, notice="", changed=None)

    async def then(self, work: Callable[[], Awaitable[Reply]]) -> Reply:
        """Do the call's own work, unless a hook has stopped it. However that ends, the reply tells of the hooks."""
        try:
            reply = self.stop or await work()
        except (Denied, Failure) as error:
            if not self.notice and not self.changed:
                raise
            reply = reply_for(error)
        notice = lines_of(self.notice, reply.notice)
        changed = _together(self.changed, reply.changed)
        return replace(reply, notice=notice, changed=changed, unreached=reply.unreached or self.unreached)


def reply_for(error: Denied | Failure) -> Reply:
    if isinstance(error, Denied):
        return refused(error.decision)
    return error.reply if isinstance(error, StepFailed) else Reply(str(error), failed=True)


def _together(first: Changed | None, second: Changed | None) -> Changed | None:
    if not first:
        return second and replace(second, change=call_of(second.change))
    if not second:
        return first
    return Changed(
        first.change or call_of(second.change),
        (*first.paths, *second.paths),
        first.count + second.count,
        (*first.commits, *second.commits),
    )
