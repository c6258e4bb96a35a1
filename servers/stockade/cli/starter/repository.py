"""What the project's git repository says, and keeping the policy out of it."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from stockade_policy import remotes
from stockade_policy.scalars import BadValue
from stockade_sandbox.links import trusted_program

# Otherwise reading the index could start a program that the repository's configuration names.
_RUN_NOTHING = ("-c", "core.fsmonitor=false", "-c", "protocol.allow=never", "-c", "safe.bareRepository=explicit")


def _git(root: str, *arguments: str) -> str:
    if not (git := trusted_program("git", os.get_exec_path(), [root])):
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


def ignore_itself(folder: Path) -> bool:
    """Have git ignore a `.stockade` folder, unless the person has already chosen. Says whether it did."""
    ignore = folder / ".gitignore"
    if os.path.lexists(ignore) or _git(os.path.realpath(folder.parent), "ls-files", "--", folder.name):
        return False
    with open(ignore, "x", encoding="utf-8") as file:
        file.write("# Delete this file to commit the policy.\n*\n")
    return True
