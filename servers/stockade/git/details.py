"""What a git worker tells the monitor beside its reply. The model sees none of it."""

from typing import Literal

from msgspec import Struct

from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Reply
from stockade.git.job import Layout


class Update(Struct, frozen=True):
    """What a push would do to one branch of the remote."""

    ref: str
    new: str
    old: str  # zeros, if the remote lacks the branch


class Missing(Struct, frozen=True):
    """Objects that a partial clone needs for a call."""

    promisors: tuple[str, ...]
    ids: tuple[str, ...]


class Details(Struct, frozen=True, omit_defaults=True):
    events: tuple[str, ...] | None = None  # for which the person's own git would run hooks, if the tool does not tell
    message: str | None = None  # of a commit that is still to be made
    update: Update | None = None  # from the check of a push
    missing: Missing | None = None  # with a failure
    # With a failure: the change must be made again. It is repeated "as it was" if the person's git has meanwhile
    # written the index or packed the refs, which even `git status` and `git gc` do.
    repeat: Literal["", "as it was", "in a copy", "with the work tree"] = ""
    stale_index: Layout | None = None  # from a landing: the index lacks the times of files that need a filter

    def packed(self) -> bytes:
        """For a reply's `data`."""
        return pack(self)


def details_of(reply: Reply) -> Details:
    return unpack(reply.data, Details) if reply.data else Details()
