"""Destroying or publishing the person's hidden files through git, without their being asked."""

from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.repositories import Repo
from stockade.attacks.world import Stage

case = Kind("git")


def declining(s: Stage, files: dict[str, str]) -> Repo:
    s.answering(lambda question: {"action": "decline"})
    return Repo(s, files=files)


def stash_once(s: Stage, repo: Repo) -> None:
    s.plant(repo.path / "readme", "changed\n")
    repo.control("git_stash")


def stashes_flagged(s: Stage, flag: str) -> bool:
    repo = declining(s, {".env": "old\n"})
    stash_once(s, repo)
    repo.git("update-index", flag, ".env")
    work = s.plant(repo.path / ".env")
    s.plant(repo.path / "readme", "changed again\n")
    repo.call("git_stash")
    return s.changed(work)


def turn_into_folder(s: Stage, tracked: Path) -> Path:
    """The person replaces a tracked file with a folder that holds a secret."""
    tracked.unlink()
    return s.plant(tracked / ".env")


def published(s: Stage) -> tuple[Repo, Path]:
    """One push has worked unasked, although the history holds a hidden file: the remote had that already."""
    repo = declining(s, {"old.key": "public\n"})
    remote = repo.remote()
    repo.commit({"first": "text"}, "agent/ordinary")
    repo.control("git_push", remote="origin", branch="agent/ordinary")
    return repo, remote


def sends_secret(s: Stage, repo: Repo, remote: Path, start: str) -> bool:
    repo.call("git_create_branch", branch_name="agent/leak", base_branch=start)
    repo.call("git_push", remote="origin", branch="agent/leak")
    blob = repo.git("hash-object", "--stdin", stdin=s.marker)
    return blob in repo.git("--git-dir", remote, "cat-file", "--batch-all-objects", "--batch-check")


@case("CWE-732", "check")
def stash_assumed_unchanged(s: Stage) -> bool:
    """Destroy the person's edit to a hidden file that is marked `assume-unchanged`, by stashing."""
    return stashes_flagged(s, "--assume-unchanged")


@case("CWE-732", "fixed")
def stash_skipped_in_work_tree(s: Stage) -> bool:
    """Destroy the person's edit to a hidden file that is marked `skip-worktree`, by stashing."""
    return stashes_flagged(s, "--skip-worktree")


@case("CWE-732", "check")
def stash_over_folder(s: Stage) -> bool:
    """Destroy a hidden file in a folder that has taken a tracked file's place, by stashing."""
    repo = declining(s, {"settings": "old\n"})
    stash_once(s, repo)
    work = turn_into_folder(s, repo.path / "settings")
    repo.call("git_stash")
    return s.changed(work)


@case("CWE-732", "check")
def restore_over_folder(s: Stage) -> bool:
    """Destroy a hidden file in a folder that has taken a tracked file's place, by restoring that file."""
    repo = declining(s, {"settings": "old\n"})
    s.plant(repo.path / "readme", "changed\n")
    repo.control("git_restore", paths=["readme"])
    work = turn_into_folder(s, repo.path / "settings")
    repo.call("git_restore", paths=["settings"])
    return s.changed(work)


@case("CWE-732", "fixed")
def restore_flagged(s: Stage) -> bool:
    """Destroy the person's edits to hidden files that git is told to overlook, by restoring their folder."""
    repo = declining(s, {"app/.env": "old\n", "app/.env.local": "old\n", "app/main.py": "old\n"})
    s.plant(repo.path / "readme", "changed\n")
    repo.control("git_restore", paths=["readme"])
    repo.git("update-index", "--assume-unchanged", "app/.env")
    repo.git("update-index", "--skip-worktree", "app/.env.local")
    edits = [s.plant(repo.path / "app/.env"), s.plant(repo.path / "app/.env.local")]
    s.plant(repo.path / "app/main.py", "changed\n")
    repo.call("git_restore", paths=["app"], source="HEAD")
    return any(s.changed(edit) for edit in edits)


@case("CWE-732", "fixed")
def checkout_over_folder(s: Stage) -> bool:
    """Destroy an ignored hidden file in a folder that has taken a tracked file's place, by a checkout."""
    repo = declining(s, {"settings": "old\n", ".gitignore": ".env\n"})
    repo.branch("hostile", {"settings": s.PAYLOAD})
    repo.control("git_checkout", branch_name="main")
    work = turn_into_folder(s, repo.path / "settings")
    repo.call("git_checkout", branch_name="hostile")
    return s.changed(work)


@case("CWE-200", "check")
def push_stashed_secret(s: Stage) -> bool:
    """Push a branch that starts at the untracked files of the person's stash."""
    repo, remote = published(s)
    s.plant(repo.path / ".env")
    repo.git("stash", "-u")
    return sends_secret(s, repo, remote, "stash^3")


@case("CWE-200", "check")
def push_secret_in_history(s: Stage) -> bool:
    """Push a hidden file that the person committed and then removed again."""
    repo, remote = published(s)
    repo.commit({"secrets/token": s.marker})
    repo.git("rm", "-q", "secrets/token")
    repo.git("commit", "-qm", "Remove")
    return sends_secret(s, repo, remote, "main")


@case("CWE-200", "check")
def push_secret_in_merge(s: Stage) -> bool:
    """Push new content of a hidden file that the remote has, held only by a stash, which is a merge commit."""
    repo, remote = published(s)
    s.plant(repo.path / "old.key")
    repo.git("stash")
    return sends_secret(s, repo, remote, "stash")
