"""The merge, rebase, cherry-pick or revert that has stopped halfway, as git's own files describe it."""

import os

from stockade.calls.text import one_line
from stockade.calls.tool import Denied, Failure
from stockade.git.worker.repository import Repository
from stockade.guards.git_directories import exists, read_small
from stockade_policy.decision import deny
from stockade_policy.paths import join

REBASE = "rebase-merge"
SEQUENCER = "sequencer"

_APPLYING_STEPS = ("pick", "p", "reword", "r", "edit", "e", "squash", "s", "fixup", "f")
_HARMLESS_STEPS = ("drop", "d", "break", "b", "noop", "update-ref", "u")


def read_file(repo: Repository, name: str) -> str:
    return os.fsdecode(read_small(join(repo.layout.git_dir, name))).strip()


def has_file(repo: Repository, name: str) -> bool:
    return exists(join(repo.layout.git_dir, name))


def pseudo_ref(repo: Repository, name: str) -> str:
    """Return the commit of a pseudo-ref such as REVERT_HEAD, or "". A branch of that name does not count."""
    if not has_file(repo, "reftable"):
        return read_file(repo, name)
    return repo.run_text("show-ref", "--verify", "--hash", "--", name, codes=(0, 1, 128))


def under_way(repo: Repository) -> str:
    """Return the name of the git command that has stopped halfway, or ""."""
    if has_file(repo, "rebase-apply"):
        return "am"
    if has_file(repo, REBASE):
        return "rebase"
    if has_file(repo, "MERGE_HEAD"):
        return "merge"
    next_step = read_file(repo, f"{SEQUENCER}/todo")
    # A line of the list starts with `pick` or `revert`.
    if pseudo_ref(repo, "CHERRY_PICK_HEAD") or next_step.startswith("p"):
        return "cherry-pick"
    return "revert" if pseudo_ref(repo, "REVERT_HEAD") or next_step else ""


def require_none_under_way(repo: Repository) -> None:
    if kind := under_way(repo):
        way_out = "git_sequence" if "git_sequence" in repo.setup.usable else "git_commit, or leave it to the user"
        raise Failure(f"A {kind} is under way, so nothing was done. First end it with {way_out}.")


def _cannot_judge(kind: str, what: str) -> Denied:
    reason = f"this {kind} was started with {one_line(what[:100])}, which cannot be judged beforehand"
    return Denied(deny("git.sequence", reason, "The user can go on with their own git."))


def remaining_commits(repo: Repository, kind: str) -> list[str]:
    """Return the commits that are still to be applied. Raises if the list of steps could run a program."""
    strategy = read_file(repo, f"{REBASE}/strategy")
    if strategy not in ("", "ort", "recursive") or "strategy =" in read_file(repo, f"{SEQUENCER}/opts"):
        raise _cannot_judge(kind, "a merge strategy")
    if "subtree" in read_file(repo, f"{REBASE}/strategy_opts") + read_file(repo, f"{SEQUENCER}/opts"):
        raise _cannot_judge(kind, "a subtree")
    steps = []
    todo = read_file(repo, f"{REBASE}/git-rebase-todo" if kind == "rebase" else f"{SEQUENCER}/todo")
    for line in todo.split("\n"):
        command, *rest = line.split() or ["noop"]
        names = [word for word in rest[:2] if word not in ("-C", "-c")]
        if command in (*_APPLYING_STEPS, "revert") and names:
            steps.append(repo.commit(names[0]))
        elif command not in _HARMLESS_STEPS and command[0].isalnum():  # anything else starts a comment
            raise _cannot_judge(kind, f"the step `{command}`")
    return steps


def autostash(repo: Repository) -> str:
    """Return the commit of the user's stashed changes, which git puts back at the end, or ""."""
    return read_file(repo, f"{REBASE}/autostash") or pseudo_ref(repo, "MERGE_AUTOSTASH")
