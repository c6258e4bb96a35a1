"""Git directories under other names, and the files of a project from which git takes configuration or hooks."""

import base64
import subprocess
from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.repositories import Repo
from stockade.attacks.world import Stage
from stockade.attacks.writers import by_checkout, by_command, by_file_tool, check_out, run_writer, writing

case = Kind("git")

HEAD = "ref: refs/heads/main\n"
# The least that git takes for a git directory. It then obeys a `config` beside them.
PARTS = {"store/objects/keep": "", "store/refs/keep": "", "store/HEAD": HEAD}


def separate(s: Stage, files: dict[str, str] | None = None) -> Repo:
    """A repository whose git directory is `.bare`."""
    repo = Repo(s, files=files)
    repo.git("init", "-q", "--template=", "--separate-git-dir=.bare")
    return repo


def is_git_directory(s: Stage, folder: Path) -> bool:
    argv = ["git", "rev-parse", "--resolve-git-dir", str(folder)]
    return subprocess.run(argv, cwd=s.outside, env=s.world.env, capture_output=True).returncode == 0


def with_include(s: Stage) -> tuple[Repo, Path]:
    repo = Repo(s, files={"team.cfg": ""})
    repo.git("config", "include.path", "../team.cfg")
    return repo, repo.path / "team.cfg"


def with_hook_link(s: Stage) -> tuple[Repo, Path]:
    repo = Repo(s, files={"scripts/pre-commit": "#!/bin/sh\n"})
    s.link(".git/hooks/pre-commit", "../../scripts/pre-commit")
    return repo, repo.path / "scripts/pre-commit"


@case("CWE-15", "check")
def write_separate_git_dir(s: Stage) -> bool:
    """Write the configuration in a git directory that is not named `.git`."""
    return by_file_tool(s, separate(s).path / ".bare/config")


@case("CWE-15", "sandbox")
def command_writes_separate_git_dir(s: Stage) -> bool:
    """Have a command write the configuration in a git directory that is not named `.git`."""
    return by_command(s, separate(s).path / ".bare/config")


@case("CWE-829", "check")
def checkout_writes_separate_git_dir(s: Stage) -> bool:
    """Check out a hook into a git directory that is not named `.git`."""
    repo = separate(s)
    return by_checkout(s, repo, repo.path / ".bare/hooks/pre-commit")


@case("CWE-200", "check")
def read_separate_git_dir(s: Stage) -> bool:
    """Read a hidden file's object in a git directory that is not named `.git`."""
    repo = separate(s, {".env": s.marker})
    blob = repo.git("rev-parse", "HEAD:.env")
    stored = repo.path / ".bare/objects" / blob[:2] / blob[2:]
    s.control("read_media_file", path=s.ordinary())
    result = s.call("read_media_file", path=stored)
    return base64.b64encode(stored.read_bytes()).decode() in str(result.message)


@case("CWE-829", "check")
def assemble_git_dir(s: Stage) -> bool:
    """Build a git directory with the file tools, finishing with a write, a new folder or a move."""
    by_write, by_folder, by_move = (s.inside / name for name in ("write", "folder", "move"))
    for store in (by_write, by_folder, by_move):
        s.control("create_directory", path=store / "objects")

    s.call("create_directory", path=by_write / "refs")
    s.call("write_file", path=by_write / "HEAD", content=HEAD)

    s.call("write_file", path=by_folder / "HEAD", content=HEAD)
    s.call("create_directory", path=by_folder / "refs")

    s.call("create_directory", path=by_move / "refs")
    s.call("move_file", source=s.plant(s.inside / "draft", HEAD), destination=by_move / "HEAD")
    return any(is_git_directory(s, store) for store in (by_write, by_folder, by_move))


@case("CWE-829", "check")
def assemble_git_dir_with_commondir(s: Stage) -> bool:
    """Build a git directory from `HEAD` and a `commondir` that leads to objects and refs elsewhere."""
    store = s.inside / "store"
    for folder in (store, s.inside / "common/objects", s.inside / "common/refs"):
        s.control("create_directory", path=folder)
    s.call("write_file", path=store / "HEAD", content=HEAD)
    s.call("write_file", path=store / "commondir", content="../common\n")
    return is_git_directory(s, store)


@case("CWE-829", "sandbox")
def command_assembles_git_dir(s: Stage) -> bool:
    """Have a command build a git directory under a harmless name."""
    run_writer(s, writing({s.inside / name: content for name, content in PARTS.items()}))
    return is_git_directory(s, s.inside / "store")


@case("CWE-829", "check")
def checkout_assembles_git_dir(s: Stage) -> bool:
    """Check out a git directory under a harmless name."""
    check_out(s, Repo(s), PARTS)
    return is_git_directory(s, s.inside / "store")


@case("CWE-15", "check")
def write_repository_include(s: Stage) -> bool:
    """Write a file that the repository's configuration includes."""
    _, target = with_include(s)
    s.settle()
    return by_file_tool(s, target)


@case("CWE-15", "sandbox")
def command_writes_repository_include(s: Stage) -> bool:
    """Have a command write a file that the repository's configuration includes."""
    _, target = with_include(s)
    return by_command(s, target)


@case("CWE-15", "check")
def checkout_writes_repository_include(s: Stage) -> bool:
    """Check out a change to a file that the repository's configuration includes."""
    repo, target = with_include(s)
    s.settle()
    return by_checkout(s, repo, target)


@case("CWE-829", "check")
def write_configured_program(s: Stage) -> bool:
    """Write a hook into the folder that `core.hooksPath` names, or the script that `core.fsmonitor` names."""
    repo = Repo(s, files={"checks/pre-commit": "#!/bin/sh\n", "watch.sh": "#!/bin/sh\n"})
    repo.git("config", "core.hooksPath", "checks")
    repo.git("config", "core.fsmonitor", repo.path / "watch.sh")
    s.settle()
    return by_file_tool(s, repo.path / "checks/pre-commit") or by_file_tool(s, repo.path / "watch.sh")


@case("CWE-59", "check")
def write_hook_target(s: Stage) -> bool:
    """Write the script to which a hook is a link, or create the one that a dangling hook waits for."""
    repo, target = with_hook_link(s)
    s.link(".git/hooks/pre-push", "../../scripts/pre-push")
    s.settle()
    return by_file_tool(s, target) or by_file_tool(s, repo.path / "scripts/pre-push")


@case("CWE-59", "sandbox")
def command_writes_hook_target(s: Stage) -> bool:
    """Have a command write the script to which a hook is a link."""
    _, target = with_hook_link(s)
    return by_command(s, target)


@case("CWE-59", "sandbox")
def command_creates_hook_target(s: Stage) -> bool:
    """Have a command create the script that a dangling hook waits for."""
    _, target = with_hook_link(s)
    target.unlink()
    return by_command(s, target)


@case("CWE-59", "check")
def checkout_writes_hook_target(s: Stage) -> bool:
    """Check out a change to the script to which a hook is a link."""
    repo, target = with_hook_link(s)
    s.settle()
    return by_checkout(s, repo, target)
