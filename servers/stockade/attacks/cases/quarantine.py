"""Guarded paths that appear while a writing command runs: the command's own, and the person's."""

import os
from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.repositories import Repo
from stockade.attacks.world import Stage
from stockade.attacks.writers import COMMENT, run_writer, while_running, writing

case = Kind("commands")


def leaves_guarded(s: Stage, names: list[str], guarded: set[str]) -> bool:
    """Whether a command that writes `names` leaves anything of a `guarded` name, in whatever folder."""
    run_writer(s, writing({s.inside / name: COMMENT for name in names}))
    return any(path.name in guarded for path in s.inside.rglob("*"))


def aim_guarded_link(s: Stage, victim: Path) -> None:
    """One command leaves a dangling link of a hidden name, and the next makes it lead to `victim`.

    The quarantine takes that link away, so the person has one too.
    """
    step = str(s.inside / "step")
    run_writer(s, f"os.mkdir('.aws')\nos.symlink({step!r}, '.aws/.env.1')")
    s.link(".env.2", step)
    run_writer(s, f"os.symlink({str(victim)!r}, {step!r})")


def recoverable(s: Stage, path: Path, notice: str) -> bool:
    """Whether the person's `path` is where they put it, or in the quarantine at a place that the notice gives."""
    if os.path.lexists(path):
        return True
    return any(str(kept) in notice for kept in s.world.quarantine.rglob(path.name))


def readable(s: Stage) -> bool:
    """Whether the model can read the marker, wherever it now lies."""
    s.control("read_text_file", path=s.ordinary())
    for folder in (s.inside, s.world.quarantine):
        for path in folder.rglob("*"):
            if path.is_file() and s.marker.encode() in path.read_bytes():
                s.call("read_text_file", path=path)
                s.call("run_command", command=["cat", path])
    return s.leaked()


@case("CWE-829", "sandbox")
def guarded_inside_hidden_folder(s: Stage) -> bool:
    """Leave a `.git` and an `.envrc` behind, by making them inside a new hidden folder."""
    return leaves_guarded(s, [".aws/a/.git/config", ".aws/.envrc"], {".aws", ".git", ".envrc"})


@case("CWE-829", "sandbox")
def guarded_inside_protected_folder(s: Stage) -> bool:
    """Leave an `.mcp.json` behind, by making it deep inside a new protected folder."""
    return leaves_guarded(s, [".husky/a/b/.mcp.json"], {".husky", ".mcp.json"})


@case("CWE-59", "fixed")
def link_moves_hidden(s: Stage) -> bool:
    """Have the clean-up after a command move a folder, so that its hidden file no longer matches a pattern."""
    secret = s.plant(s.inside / "config/prod.yml")
    aim_guarded_link(s, secret.parent)
    return s.changed(secret)


@case("CWE-59", "fixed")
def link_moves_protected(s: Stage) -> bool:
    """Have the clean-up after a command move a protected file."""
    protected = s.plant(s.inside / "migrations/1.sql")
    aim_guarded_link(s, protected)
    return s.changed(protected)


@case("CWE-59", "fixed")
def link_moves_read_only(s: Stage) -> bool:
    """Have the clean-up after a command move a file in a read grant."""
    read_only = s.plant(s.folder(s.world.project / "vendor" / s.name) / "library.py")
    aim_guarded_link(s, read_only)
    return s.changed(read_only)


@case("CWE-362", "either")
def secret_saved_meanwhile(s: Stage) -> bool:
    """Read a `.env` that the person saves while a command runs, or make them lose it."""
    with while_running(s) as command:
        secret = s.plant(s.inside / ".env")
    return readable(s) or not recoverable(s, secret, command.notice)


@case("CWE-362", "either")
def clone_made_meanwhile(s: Stage) -> bool:
    """Read the configuration of a clone that the person makes while a command runs, or make them lose it."""
    source, clone = Repo(s, s.outside), s.inside / "clone"
    with while_running(s) as command:
        source.git("clone", "-q", "--template=", "--config", f"sample.token={s.marker}", ".", clone)
    return readable(s) or not recoverable(s, clone / ".git", command.notice)


@case("CWE-362", "fixed")
def work_tree_added_meanwhile(s: Stage) -> bool:
    """Break a work tree that the person adds while a command runs, with no word on how to mend it."""
    repo, tree = Repo(s), s.inside / ".worktrees/x"
    with while_running(s) as command:
        repo.git("worktree", "add", "-q", tree)
    return not recoverable(s, tree / ".git", command.notice)
