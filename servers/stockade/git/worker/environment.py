"""The environment in which a worker runs git.

Git never reads the repository's configuration or hooks, since those can name programs to run. GIT_COMMON_DIR sends it
to a scratch folder that holds a generated configuration, and links to the real objects and refs.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from stockade.git.job import NEW_OBJECTS, Layout
from stockade_policy.paths import join
from stockade_sandbox.bwrap import SYSTEM_PATH

_LINKED = ("objects", "refs", "packed-refs", "logs", "shallow", "reftable")
_LINKED_INFO = ("exclude", "attributes")
# These are passed in the environment, so they also reach the git that looks into a submodule.
FORCED_SETTINGS = (
    ("core.hooksPath", "/dev/null"), ("core.fsmonitor", "false"), ("safe.bareRepository", "explicit"),
    ("gc.auto", "0"), ("maintenance.auto", "false"), ("submodule.recurse", "false"),
    ("core.disambiguate", "committish"),
    ("merge.directoryRenames", "false"),  # a merge could otherwise move a hidden file to a visible path
    ("lfs.skipDownloadErrors", "true"), ("lfs.transfer.maxRetries", "1"),
    ("lfs.url", "file:///dev/null"),  # otherwise `.lfsconfig` could make a checkout read another repository's objects
)  # fmt: skip
NO_SIGNING = (("commit.gpgsign", "false"), ("tag.gpgsign", "false"), ("tag.forceSignAnnotated", "false"))
BASE_ENV = {
    "PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8", "GIT_CONFIG_NOSYSTEM": "1", "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0", "GIT_ALLOW_PROTOCOL": "none", "GIT_NO_LAZY_FETCH": "1", "GIT_EDITOR": ":",
    "GIT_NO_REPLACE_OBJECTS": "1",  # a replacement could put a hidden blob under any name
}  # fmt: skip


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def write_config(path: str, settings: Iterable[tuple[str, str]]) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        for key, value in settings:
            section, *middle, name = key.split(".")
            header = f"{section} {_quoted('.'.join(middle))}" if middle else section
            file.write(f"[{header}]\n{name} = {_quoted(value)}\n")


def link_common_dir(scratch: str, layout: Layout, private_store: str | None) -> None:
    """Fill `scratch` with links to the parts of the repository that git may use.

    If there is a `private_store`, git gets that in place of the real object store.
    """
    os.mkdir(f"{scratch}/info")
    linked = [*_LINKED, *(f"info/{name}" for name in _LINKED_INFO)]
    if layout.git_dir != layout.common_dir:
        linked.append("HEAD")
    if private_store:
        linked.remove("objects")
        os.symlink(private_store, f"{scratch}/objects")
    for name in linked:
        os.symlink(join(layout.common_dir, name), f"{scratch}/{name}")
    os.mkdir(f"{scratch}/worktrees")
    for name, git_dir in git_dirs_of_work_trees(layout).items():
        os.symlink(git_dir, f"{scratch}/worktrees/{name}")


def git_dirs_of_work_trees(layout: Layout) -> dict[str, str]:
    """Return them by name. Under GIT_COMMON_DIR, git 2.56 looks in `worktrees` even for the main one."""
    real = join(layout.common_dir, "worktrees")
    git_dirs = {name: join(real, name) for name in os.listdir(real)} if os.path.isdir(real) else {}
    git_dirs[os.path.basename(layout.git_dir)] = layout.git_dir
    return git_dirs


def make_private_store(layer_scratch: str, real_store: str) -> str:
    """Return the store that holds a call's new objects until it lands, with the real store as its alternate.

    If git wrote to the real store, the model could reach a refused commit by its short id.
    """
    store = Path(layer_scratch, NEW_OBJECTS)
    if not store.exists():  # all work trees of a call share one store
        (store / "info").mkdir(parents=True)
        (store / "info/alternates").write_bytes(os.fsencode(f"{_quoted(real_store)}\n"))
    return str(store)
