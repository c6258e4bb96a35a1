"""All that a worker may ask of the monitor during a call.

The monitor allows a worker only the requests that its call needs. A worker that makes any other is stopped.
"""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from stockade.calls.tool import Reply
from stockade_policy.decision import Decision

A = TypeVar("A")


class Request(Struct, Generic[A], frozen=True, tag=True):
    """A request to the monitor. `A` is the type of the value that the monitor returns."""


class Rename(Request[bool], frozen=True):
    """Rename a holder between a write grant and the history, which are two mounts in the worker's sandbox.

    The monitor starts a sandbox that mounts the folder above both, and that runs this one rename and nothing else.
    Allowed to workers that have the history. Checked and answered in `history/holder_rename.py`.
    """

    source: str
    target: str


class Sign(Request[bytes], frozen=True):
    """Sign a commit or a tag with the person's own program. The answer is the signature.

    Allowed to a git change that signs. Checked and answered in `git/signing/program.py`.
    """

    payload: bytes


class ReachLfsServer(Request[Sequence[Sequence[bytes]]], frozen=True):
    """Open the relay to an LFS server. The answer is git's `http.*` keys and values for it, with any login.

    Allowed to a fetch or a push. Checked and answered in `git/remotes/lfs_servers.py`.
    """

    url: bytes
    is_configured: bool  # `lfs.url` names it; otherwise the remote or another LFS server does


class StoreRecord(Request[None], frozen=True):
    """Store the record of a database write, which the worker commits only afterwards.

    Allowed to `execute` and to its undo. Answered in `postgres/history/recording.py`.
    """

    piece: bytes
    is_last: bool


class WithdrawRecords(Request[None], frozen=True):
    """Remove the records that this call has stored, since its commit has failed. Allowed with `StoreRecord`."""


class GiveRows(Request[None], frozen=True):
    """Take the next piece of an export. Allowed to its database worker. Answered in `postgres/exporting.py`."""

    piece: bytes


class TakeRows(Request[bytes], frozen=True):
    """Give the next piece of an export, or nothing at its end. Allowed to the file worker that saves it."""


class ShowProgress(Request[None], frozen=True):
    """Show a line at the person's terminal. Allowed to an undo. Answered in `history/recovery.py`."""

    text: str


AnyRequest = Rename | Sign | ReachLfsServer | StoreRecord | WithdrawRecords | GiveRows | TakeRows | ShowProgress


class FromWorker(Struct, frozen=True, array_like=True):
    """One frame from a worker. It holds either a request or the reply, which ends the call."""

    reply: Reply | None = None
    request: AnyRequest | None = None


class Response(Struct, frozen=True):
    """The monitor's response to a request. The worker raises a refusal as `Denied`, and a problem as `Failure`."""

    value: Any = None
    refusal: Decision | None = None
    problem: str | None = None
