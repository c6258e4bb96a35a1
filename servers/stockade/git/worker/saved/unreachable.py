"""Packing the objects that a change makes unreachable, so that the history still has them after `git gc`."""

import os
import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from stockade.calls.tool import Failure
from stockade.git.worker.formats import narrowed_to
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import linked, reflogs, stash_list, state
from stockade.git.worker.saved.state import GitChange, Values

_ANY_MAY_BE_MISSING = "--missing=allow-any"  # what a partial clone lacks is neither fetched nor kept
_PACK = ("pack-objects", "--stdout", "--quiet", "--delta-base-offset", "--no-use-bitmap-index")
_HEADER_BYTES = 12  # the size of a pack's header, whose last four bytes count its objects
_OWN_REFS = ("refs/worktree", "refs/bisect")


def revision_input(tips: Iterable[str], ends: Iterable[str]) -> bytes:
    """Format a range of revisions for git's `--stdin`."""
    return "".join([*(f"{tip}\n" for tip in tips), *(f"^{end}\n" for end in ends)]).encode()


def incomplete_tips(repo: Repository, tips: Sequence[str], ends: Collection[str], options: Sequence[str]) -> set[str]:
    """Return the tips from which git cannot walk to the ends, or to the first commit, because objects are missing."""
    if not tips:
        return set()
    repo.run(
        "rev-list", "--objects", "--quiet", *options, "--stdin", stdin=revision_input(tips, ends), codes=(0, 1, 128)
    )
    if not repo.exit_status:
        return set()
    if len(tips) == 1:
        return set(tips)
    half = len(tips) // 2
    return incomplete_tips(repo, tips[:half], ends, options) | incomplete_tips(repo, tips[half:], ends, options)


def pack_unreachable(repo: Repository, change: GitChange, before: Values, after: Values, target: str) -> GitChange:
    """Pack the objects that the change made unreachable into `target`, if any. Returns the updated record."""
    earlier_tip = state.tip(before)
    tips: set[str] = set()
    for key, value in change.before.items():
        if key == state.STASH:
            tips.update(map(stash_list.commit_of, stash_list.only_in(value, change.after[key])))
        elif not key.startswith(state.INDEX):
            tips.update(set(state.objects_in(key, value)).difference(state.objects_in(key, change.after[key])))
        if key.startswith(state.REF) and key in change.reflogs:
            tips |= reflogs.ids(change.reflogs[key])
        if value and not change.after[key] and key in change.git_dirs:
            tips |= of_work_tree(repo, state.work_tree(key, value).top, change.git_dirs[key])
    replaced = {key: value for key, value in change.before.items() if value[1:] != change.after[key][1:]}
    blobs = _uncommitted_blobs(repo, replaced, earlier_tip)
    if not (tips or blobs):
        return change
    anchors = state.anchors(after)
    tips = (tips | blobs) - anchors
    tip = state.tip(after)
    if earlier_tip in tips and tip in anchors:  # most changes put one commit on top of it
        tips.discard(repo.find_commit(f"{tip}^"))
    if not tips:
        return change
    # Blobs that the change has committed need no packing. Git must read the whole tree to exclude them.
    trees = {f"{tip}^{{tree}}"} if blobs and tip != earlier_tip and tip in anchors else set()
    try:
        has_objects = _pack(repo, target, revision_input(tips, anchors | trees), "--revs", _ANY_MAY_BE_MISSING)
    except Failure:
        has_objects = _pack(repo, target, _listed_despite_gaps(repo, tips, anchors))
    return replace(change, shallow=shallow_commits(repo)) if has_objects else change


def shallow_commits(repo: Repository) -> tuple[str, ...]:
    path = Path(repo.layout.common_dir, "shallow")
    return tuple(os.fsdecode(path.read_bytes()).split()) if path.is_file() else ()


def _listed_despite_gaps(repo: Repository, tips: Iterable[str], ends: Collection[str]) -> bytes:
    """List the objects to pack, skipping the tips whose history is incomplete.

    Objects can have been missing before the change: a tree in a partial clone, or a commit that a reflog names.
    """
    present = repo.present(tips)
    present = sorted(set(present) - repo.missing_objects(present))
    whole = set(present) - incomplete_tips(repo, present, ends, [_ANY_MAY_BE_MISSING])
    return repo.run("rev-list", "--objects", _ANY_MAY_BE_MISSING, "--stdin", stdin=revision_input(whole, ends))


def _pack(repo: Repository, target: str, contents: bytes, *options: str) -> bool:
    """Write a pack to `target`. Returns False, and writes nothing, if the pack would be empty."""
    Path(target).unlink(missing_ok=True)
    with repo.stream(*_PACK, *options, stdin=contents) as out:
        header = out.read(_HEADER_BYTES)
        if not any(header[-4:]):
            out.read()
            return False
        with open(target, "wb") as file:
            file.write(header)
            shutil.copyfileobj(out, file)
    return True


def _uncommitted_blobs(repo: Repository, values: Values, commit: str) -> set[str]:
    """Return the blobs of the index entries in `values` that the commit does not have."""
    blobs = {blob for key in values if key.startswith(state.INDEX) for blob in state.objects_in(key, values[key])}
    if not blobs or not commit:
        return blobs
    paths = [key.removeprefix(state.INDEX) for key in values if key.startswith(state.INDEX)]
    entries = repo.run_fields("ls-tree", "-r", "-z", commit, "--", *narrowed_to(paths))
    return blobs - {entry.partition("\t")[0].split(" ")[2] for entry in entries}


def of_work_tree(repo: Repository, top: str, saved: linked.Snapshot) -> set[str]:
    """Return the ids that only a work tree's git directory keeps: its HEAD, reflog, own refs and staged blobs."""
    with linked.previewed(repo, top, saved) as inner:
        values = state.read(inner)
        own = state.own_values(values)
        found = {name for key in own if not key.startswith(state.INDEX) for name in state.objects_in(key, own[key])}
        found.update(inner.run_text("for-each-ref", "--format=%(objectname)", *_OWN_REFS).split())
        return found | reflogs.ids(reflogs.read(inner, state.HEAD)) | _uncommitted_blobs(inner, own, state.tip(values))
