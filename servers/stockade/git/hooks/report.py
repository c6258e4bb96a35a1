"""What a call's hooks did, to be merged into the call's own reply."""

from dataclasses import dataclass

from msgspec.structs import replace

from stockade.calls.text import lines_of
from stockade.calls.tool import Changed, Reply, Unreached
from stockade.history.steps import call_of


@dataclass
class Report:
    edited_message: str = ""  # set if commit-msg changed the message
    notice: str = ""
    changed: Changed | None = None
    unreached: Unreached | None = None
    ending: Reply | None = None  # a refusal, or a question for the person: the call must end with it

    def add(self, reply: Reply) -> None:
        if reply.notice not in self.notice:
            self.notice = lines_of(self.notice, reply.notice)
        self.changed = _merge_changes(self.changed, reply.changed)
        self.unreached = self.unreached or reply.unreached
        if reply.is_unfinished:
            self.ending = replace(reply, notice="", changed=None)

    @property
    def is_empty(self) -> bool:
        return not self.notice and not self.changed

    def added_to(self, reply: Reply) -> Reply:
        notice = lines_of(self.notice, reply.notice)
        changed = _merge_changes(self.changed, reply.changed)
        return replace(reply, notice=notice, changed=changed, unreached=reply.unreached or self.unreached)


def _merge_changes(first: Changed | None, second: Changed | None) -> Changed | None:
    if not first:
        return replace(second, change=call_of(second.change)) if second else None
    if not second:
        return first
    return Changed(
        first.change or call_of(second.change),
        (*first.paths, *second.paths),
        first.count + second.count,
        (*first.commits, *second.commits),
    )
