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

_APPLYING = ("pick", "p", "reword", "r", "edit", "e", "squash", "s", "fixup", "f")
_HARMLESS = ("drop", "d", "break", "b", "noop", "update-ref", "u")


def file(repo: Repository, name: str) -> str:
    return os.fsdecode(read_small(join(repo.layout.git_dir, name))).strip()


def has(repo: Repository, name: str) -> bool:
    return exists(join(repo.layout.git_dir, name))


def pseudo_ref(repo: Repository, name: str) -> str:
    """The commit, or nothing. A branch of that name does not count."""
    if not has(repo, "reftable"):
        return file(repo, name)
    return repo.line("show-ref", "--verify", "--hash", "--", name, codes=(0, 1, 128))


def under_way(repo: Repository) -> str:
    """The git command, or nothing."""
    if has(repo, "rebase-apply"):
        return "am"
    if has(repo, REBASE):
        return "rebase"
    if has(repo, "MERGE_HEAD"):
        return "merge"
    next_step = file(repo, f"{SEQUENCER}/todo")
    if pseudo_ref(repo, "CHERRY_PICK_HEAD") or next_step.startswith("p"):
        return "cherry-pick"
    return "revert" if pseudo_ref(repo, "REVERT_HEAD") or next_step else ""


def require_none(repo: Repository) -> None:
    if kind := under_way(repo):
        way_out = "git_sequence" if "git_sequence" in repo.setup.usable else "git_commit, or leave it to the user"
        raise Failure(f"A {kind} is under way, so nothing was done. First end it with {way_out}.")


def _for_the_user(kind: str, what: str) -> Denied:
    reason = f"this {kind} was started with {one_line(what[:100])}, which cannot be judged beforehand"
    return Denied(deny("git.sequence", reason, "The user can go on with their own git."))


def remaining(repo: Repository, kind: str) -> list[str]:
    """The commits that are still to be applied. A list that could run a program is refused."""
    strategy = file(repo, f"{REBASE}/strategy")
    if strategy not in ("", "ort", "recursive") or "strategy =" in file(repo, f"{SEQUENCER}/opts"):
        raise _for_the_user(kind, "a merge strategy")
    if "subtree" in file(repo, f"{REBASE}/strategy_opts") + file(repo, f"{SEQUENCER}/opts"):
        raise _for_the_user(kind, "a subtree")
    steps = []
    for line in file(repo, f"{REBASE}/git-rebase-todo" if kind == "rebase" else f"{SEQUENCER}/todo").split("\n"):
        command, *rest = line.split() or ["noop"]
        names = [word for word in rest[:2] if word not in ("-C", "-c")]
        if command in (*_APPLYING, "revert") and names:
            steps.append(repo.commit(names[0]))
        elif command not in _HARMLESS and command[0].isalnum():  # anything else starts a comment
            raise _for_the_user(kind, f"the step `{command}`")
    return steps


def autostash(repo: Repository) -> str:
    """The user's changes, which git puts back at the end."""
    return file(repo, f"{REBASE}/autostash") or pseudo_ref(repo, "MERGE_AUTOSTASH")
