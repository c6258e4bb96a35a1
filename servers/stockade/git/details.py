"""What a git worker tells the monitor along with its reply. The model sees none of it."""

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
    events: tuple[str, ...] | None = None  # the hook events of the call, where they depend on what it did
    message: str | None = None  # the message of a commit that is still to be made
    update: Update | None = None  # from the check of a push
    missing: Missing | None = None  # only in a failed reply
    # In a failed reply, this asks the monitor to run the change again. "as it was" means that the person's git wrote
    # the index or packed the refs in the meantime, which even `git status` and `git gc` do.
    repeat: Literal["", "as it was", "in a copy", "with the work tree"] = ""
    stale_index: Layout | None = None  # set by a landing if the index has stale times for files that need a filter

    def packed(self) -> bytes:
        """Encode the details for a reply's `data`."""
        return pack(self)


def details_of(reply: Reply) -> Details:
    return unpack(reply.data, Details) if reply.data else Details()
