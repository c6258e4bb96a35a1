"""What a handler says about its change."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stockade_policy.files import Files


class Incoming(NamedTuple):
    """A commit whose files the change brings in as they are. They may be the team's."""

    commit: str
    with_history: bool = True  # false for a pick, which sets an old version on top of newer commits
    back_to: str = ""  # for an abort: its files go again, and those of this commit return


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
    """All that git writes is judged, whatever this says. It words the question, and can add paths to it.

    It can also exempt guarded paths: the team's own through `incoming`, and those in `other_tree.exempt`.
    """

    doing: str = "this change"
    sources: Sequence[str] = ()  # the commits that it works from; the person's answer holds for those alone
    concerns: Collection[str] = ()  # paths to judge even if git does not write them
    incoming: Incoming | None = None
    other_tree: OtherTree | None = None
    loses_reflog: str = ""  # the ref whose reflog goes, wholly or in part
    applied_stash: str = ""
    takes_whole_commits: bool = True  # false if it takes single files from `sources`, and notes those itself


def with_twin(files: Files, top: str, new_top: str) -> Files:
    """The rules once the repository at `top` has another work tree."""
    others = (top, *files.twins.get(top, ()))
    return replace(files, twins=files.twins | {new_top: others})
