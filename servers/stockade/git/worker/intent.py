"""What a tool's handler declares about its change, before git runs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stockade_policy.files import Files


class Incoming(NamedTuple):
    """A commit whose files the change brings in unaltered. Those that are the team's need no question."""

    commit: str
    with_history: bool = True  # false for a cherry-pick, which puts an old version on top of newer commits
    back_to: str = ""  # for an abort: the commit whose files return in place of the incoming ones


class OtherTree(NamedTuple):
    """The linked work tree that a call adds or removes."""

    name: str
    top: str
    exempt: Collection[str]  # guarded paths in it that need no question
    removes: bool = False


class StoredSecret(NamedTuple):
    """A blob that would be hidden as a file."""

    path: str
    rule: str


class Intent(NamedTuple):
    """A handler's description of its change. Everything that git writes is judged, whatever this says.

    It gives the wording of the question, and can add paths to it. It can also exempt guarded paths: the team's versions
    through `incoming`, and the paths in `other_tree.exempt`.
    """

    doing: str = "this change"
    sources: Sequence[str] = ()  # the commits that the change starts from; the answer holds for those alone
    concerns: Collection[str] = ()  # paths to judge even if git does not write them
    incoming: Incoming | None = None
    other_tree: OtherTree | None = None
    loses_reflog: str = ""  # the ref whose reflog is deleted, wholly or in part
    applied_stash: str = ""
    takes_whole_commits: bool = True  # false if the handler takes single files, and notes their secrets itself


def with_twin(files: Files, top: str, new_top: str) -> Files:
    """Return the rules as they will be once the repository at `top` has another work tree at `new_top`."""
    others = (top, *files.twins.get(top, ()))
    return replace(files, twins=files.twins | {new_top: others})
