"""What a call's hooks did, and how that joins the call's own reply."""

from dataclasses import dataclass

from msgspec.structs import replace

from stockade.calls.text import lines_of
from stockade.calls.tool import Changed, Reply, Unreached
from stockade.history.steps import call_of


@dataclass
class Report:
    edited_message: str = ""  # if commit-msg has changed it
    notice: str = ""
    changed: Changed | None = None
    unreached: Unreached | None = None
    ending: Reply | None = None  # a refusal, or a question for the person: the call must end with it

    def add(self, reply: Reply) -> None:
        if reply.notice not in self.notice:
            self.notice = lines_of(self.notice, reply.notice)
        self.changed = _together(self.changed, reply.changed)
        self.unreached = self.unreached or reply.unreached
        if reply.is_unfinished:
            self.ending = replace(reply, notice="", changed=None)

    @property
    def is_empty(self) -> bool:
        return not self.notice and not self.changed

    def added_to(self, reply: Reply) -> Reply:
        notice = lines_of(self.notice, reply.notice)
        changed = _together(self.changed, reply.changed)
        return replace(reply, notice=notice, changed=changed, unreached=reply.unreached or self.unreached)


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
