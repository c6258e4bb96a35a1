"""What the project's git repository says, and keeping the policy out of it."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

from stockade.guards import git_config
from stockade.setup.init.writable import Writable
from stockade_policy import remotes
from stockade_policy.scalars import BadValue

# Otherwise reading the index could start a program that the repository's configuration names.
_RUN_NOTHING = ("-c", "core.fsmonitor=false", "-c", "protocol.allow=never", "-c", "safe.bareRepository=explicit")


def _trusted_git(root: str) -> str | None:
    writable = Writable(root)
    paths = (os.path.join(folder, "git") for folder in os.get_exec_path() if os.path.isabs(folder))
    return next((path for path in paths if shutil.which(path) and not writable.on_the_way_to(path)), None)


def _git(root: str, *arguments: str) -> str:
    if not (git := _trusted_git(root)):
        return ""
    env = os.environ | {"GIT_ALLOW_PROTOCOL": "none"}
    done = subprocess.run([git, *_RUN_NOTHING, *arguments], cwd=root, env=env, capture_output=True)
    return done.stdout.decode(errors="replace")


def remote_urls(root: str) -> list[str]:
    """Without their credentials."""
    urls = []
    for url in re.findall(r"\t(.*) \(\w+\)", _git(root, "remote", "-v")):
        with suppress(BadValue):
            location = remotes.parse(url)
            is_local = location.scheme == "file"
            urls.append(os.path.normpath(os.path.join(root, location.path)) if is_local else location.url)
    return list(dict.fromkeys(urls))


def common_dir(root: str) -> str:
    return os.path.realpath(os.path.join(root, _git(root, "rev-parse", "--git-common-dir").rstrip("\n") or ".git"))


def hooks_folder(root: str) -> tuple[str, bool]:
    """Where git looks for hooks, and whether the person's own configuration chose that place."""
    named, is_persons = git_config.read_path(partial(_git, root), "core.hooksPath")
    if not named:
        return os.path.join(common_dir(root), "hooks"), False
    return os.path.join(root, named), is_persons and os.path.isabs(named)


def hook_settings(root: str) -> git_config.Settings:
    return git_config.read_section(partial(_git, root), "hook")


def is_readable(root: str) -> bool:
    return _git(root, "rev-parse", "--is-inside-work-tree") == "true\n"


def is_tracked(root: str, name: str) -> bool:
    return bool(_git(root, "--literal-pathspecs", "ls-files", "--", name))


def is_ignored(root: str, name: str) -> bool:
    return bool(_git(root, "check-ignore", "--", f"./{name}"))


def ignore_itself(folder: Path) -> bool:
    """Have git ignore a `.stockade` folder, unless the person has already chosen. Says whether it did."""
    ignore = folder / ".gitignore"
    if os.path.lexists(ignore) or _git(os.path.realpath(folder.parent), "ls-files", "--", folder.name):
        return False
    with open(ignore, "x", encoding="utf-8") as file:
        file.write("# Delete this file to commit the policy.\n*\n")
    return True
