"""Building a stand-in repository: no hidden content, no real configuration, and no link to the real one."""

import os
import re
import shutil
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from stockade.calls.tool import Failure
from stockade.git.hooks.steps import MESSAGE_FILE, StandIn
from stockade.git.hooks.worker import index, objects
from stockade.git.job import Config, Layout
from stockade.git.worker.environment import write_config
from stockade.git.worker.formats import listed, nul_list
from stockade.git.worker.repository import Repository
from stockade.guards.git_config import Settings
from stockade.guards.git_directories import pointer_in, read_small
from stockade.history.worker import disk
from stockade_policy.paths import join, within

# The settings that a stand-in keeps, matched as a whole `key=value`. A remote's name can be a URL with a login, so only
# plain names match.
_PASSED_ON = re.compile(
    r"""(core\.(repositoryformatversion|filemode|symlinks|ignorecase|precomposeunicode|autocrlf|eol|safecrlf|quotepath
        |abbrev|commentchar|whitespace|excludesfile|attributesfile)
    |extensions\.objectformat | (user|author|committer)\.(name|email) | diff\.(algorithm|renames|renamelimit)
    |remote\.[\w./-]+\.fetch | branch\..+\.merge)=.*
    |branch\..+\.remote=[\w./-]+""",
    re.VERBOSE,
)
# In a layer, a file's inode and device differ from those in the index. Git must not take that for a change.
_STAND_IN_SETTINGS = (
    ("core.checkstat", "minimal"),
    ("core.trustctime", "false"),
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
)
_MERGE_STATE_FILES = ("MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "CHERRY_PICK_HEAD", "REVERT_HEAD")
_INFO = ("exclude", "attributes", "lefthook.checksum")
_DEFAULT_BRANCHES = ("HEAD", "main", "master")
_EVENT = re.compile(
    r"(pre|post)-(commit|push|merge|merge-commit|checkout|rebase|rewrite|receive|update|applypatch|auto-gc|index-change)"
    r"|(commit|prepare-commit|applypatch)-msg|update|reference-transaction"
)


def settings_of(stand_in: StandIn) -> Settings:
    return stand_in_settings(stand_in.located.config)


def stand_in_settings(config: Config) -> Settings:
    """Return the settings for a stand-in and for the git that builds or reads it. They name no filter, so none runs."""
    return tuple(pair for pair in config.settings if _PASSED_ON.fullmatch("=".join(pair)))


def reader_settings(config: Config) -> Settings:
    """Return the settings for a git that reads the real repository, which must also know how the refs are stored."""
    return (*stand_in_settings(config), *(pair for pair in config.settings if pair[0] == "extensions.refstorage"))


def writer_env(layout: Layout, place: str) -> dict[str, str]:
    """Return the environment for a git that reads the real repository, but writes its index and objects at `place`."""
    real_objects = join(layout.common_dir, "objects").replace("\\", "\\\\").replace('"', '\\"')
    return {
        "GIT_INDEX_FILE": join(place, "index"),
        "GIT_OBJECT_DIRECTORY": join(place, "objects"),
        "GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{real_objects}"',  # quoted, since the path may hold a colon
    }


def build(real: Repository, writer: Repository, stand_in: StandIn) -> str:
    """Build a hook's stand-in, and return a notice or "".

    `writer` reads the real repository, as `real` does, but writes the stand-in's index and objects.
    """
    place = Path(stand_in.place)
    settings = settings_of(stand_in)
    if not stand_in.copies_hooks:
        settings += (("core.hooksPath", _hooks_path(stand_in)),)
    write_skeleton(place, real.layout, Config(settings, stand_in.located.config.files), join(real.top, ".git"))
    if stand_in.message is not None:
        (place / MESSAGE_FILE).write_bytes(message_file_content(stand_in.message))
    if stand_in.copies_hooks:
        _copy_hooks(stand_in, place / "hooks")

    head = real.find_commit("HEAD")
    branch = real.branch()
    write_head(place, branch, head)
    tree = objects.tree_of(real, head) if head else {}
    staged, notice = _index_for_hook(writer, stand_in, objects.without_folders(tree))

    refs = refs_of(real)
    being_merged = " ".join(
        pointer_in(read_small(str(place / name))) for name in _MERGE_STATE_FILES if name.endswith("_HEAD")
    )
    tips = [commit for commit in (head, *map(real.find_commit, being_merged.split())) if commit]
    commits = objects.needed_commits(real, stand_in, tips, _bases(stand_in, branch, refs))
    in_order = sorted(commits, key=lambda commit: commit != head)
    first_tree = tree if head or not commits else objects.tree_of(real, in_order[0])
    kept_refs = {name: ref for name, ref in refs.items() if ref.commit in commits}
    named = chain(staged.items(), objects.entries_in(real, in_order, first_tree))
    objects.copy(writer, place, commits, named, (ref.id for ref in kept_refs.values()))
    objects.mark_shallow(place, commits)
    write_refs(place, kept_refs)
    return notice


def copy_file(source: str, target: Path) -> None:
    """Copy `source` if it is a regular file and no link leads to it. Otherwise do nothing."""
    state = disk.state_of(source)
    if state and state.kind == "file":
        disk.make(str(target), state, source)


def write_skeleton(place: Path, layout: Layout, config: Config, shown_at: str) -> None:
    """Write a stand-in's folders, merge state and configuration. The sandbox will see `place` at `shown_at`."""
    for name in ("objects/pack", "refs/heads", "refs/tags", "info", "hooks"):
        (place / name).mkdir(parents=True)
    for name in _MERGE_STATE_FILES:
        copy_file(join(layout.git_dir, name), place / name)
    for name in _INFO:
        copy_file(join(layout.common_dir, f"info/{name}"), place / "info" / name)
    settings = [*config.settings, *_STAND_IN_SETTINGS]
    for key, content in config.files.items():
        if content:
            (place / key).write_bytes(content)
            settings.append((key, join(shown_at, key)))
    write_config(str(place / "config"), settings)


def write_head(place: Path, branch: str, head: str) -> None:
    (place / "HEAD").write_bytes(os.fsencode(f"ref: refs/heads/{branch}\n" if branch else f"{head}\n"))


def message_file_content(message: str) -> bytes:
    return f"{message.rstrip()}\n".encode()


def _hooks_path(stand_in: StandIn) -> str:
    top = stand_in.located.layout.top
    folder = stand_in.hooks_folder
    return os.path.relpath(folder, top) if within(folder, top) else folder


def _copy_hooks(stand_in: StandIn, target: Path) -> None:
    """Copy this event's hook and its helpers. Other hooks are left out, since one that deploys may hold a token."""
    folder = stand_in.located.hooks.folder
    paths = [join(folder, stand_in.event)]
    if os.path.basename(folder) == "hooks":  # any other folder may hold the repository's own files
        paths = [path for path, _ in disk.walk(folder)]
    for path in paths:
        name = os.path.relpath(path, folder)
        event = name.partition("/")[0].partition(".")[0]
        if name.endswith(".sample") or (_EVENT.fullmatch(event) and event != stand_in.event):
            continue
        if os.path.islink(path):  # the link is followed only in the hook's sandbox, which has no hidden file
            link_target = os.path.realpath(path)
            os.symlink(os.readlink(path) if within(link_target, folder) else link_target, target / name)
        elif os.path.isdir(path):
            (target / name).mkdir()
        else:
            copy_file(path, target / name)


def write_index(
    writer: Repository, place: Path, head: dict[str, index.Entry]
) -> tuple[dict[str, index.Entry], dict[str, index.Entry | None]]:
    """Write a copy of the real index in which each hidden path is as in HEAD, and is marked skip-worktree.

    Returns the real index's entries, and the copy's entry for each hidden path.
    """
    copy_file(os.path.realpath(join(writer.layout.git_dir, "index")), place / "index")
    writer.forced_settings += [
        ("index.sparse", "false"),
        ("core.splitIndex", "false"),
        ("core.untrackedCache", "false"),
    ]
    staged = index.entries(writer)
    hidden = {path: head.get(path) for path in staged.keys() | head.keys() if writer.hidden(path)}
    index.put(writer, hidden)
    if overlooked := [path for path, entry in hidden.items() if entry]:
        writer.run("update-index", "--skip-worktree", "-z", "--stdin", stdin=nul_list(overlooked))
    refresh = ("-q", "--ignore-submodules", "--unmerged", "--refresh")
    writer.run("update-index", "--clear-resolve-undo", "--force-write-index", *refresh, codes=(0, 1))
    return staged, hidden


def _index_for_hook(
    writer: Repository, stand_in: StandIn, head: dict[str, index.Entry]
) -> tuple[dict[str, index.Entry], str]:
    """Write the hook's index. Returns the real index's entries, and a notice if hidden files are staged."""
    staged, hidden = write_index(writer, Path(stand_in.place), head)
    conflicts = [path for path, entry in staged.items() if entry.mode == index.UNMERGED]
    if conflicts and not stand_in.update:  # a hook that stages files would mark them as resolved
        names = listed(path for path in conflicts if not writer.hidden(path)) or "hidden files"
        raise Failure(f"Nothing was committed, since these have conflicts: {names}. Resolve them, and use git_add.")
    with suppress(FileNotFoundError):
        shutil.copyfile(join(stand_in.place, "index"), join(stand_in.scratch, index.FIRST_INDEX))
    has_hidden_changes = not stand_in.update and any(staged.get(path) != entry for path, entry in hidden.items())
    return staged, "Hooks do not see the hidden files that are staged." if has_hidden_changes else ""


class Ref(NamedTuple):
    id: str
    commit: str  # differs from `id` for an annotated tag
    target: str  # the ref that a symbolic ref points to


def refs_of(real: Repository) -> dict[str, Ref]:
    """Return the branches, remote-tracking branches and tags. The stash, notes and replacements are left out."""
    form = "--format=%(refname) %(objectname) %(*objectname) %(symref)"
    rows = os.fsdecode(real.run("for-each-ref", form, "refs/heads", "refs/remotes", "refs/tags")).split("\n")[:-1]
    fields = (row.split(" ") for row in rows)
    return {name: Ref(own, peeled or own, target) for name, own, peeled, target in fields}


def _bases(stand_in: StandIn, branch: str, refs: dict[str, Ref]) -> list[str]:
    """Return the commits of the remote's branches that a hook is likely to compare with."""
    remote = stand_in.remote or stand_in.located.default_remote
    upstream = dict(settings_of(stand_in)).get(f"branch.{branch}.merge", "").removeprefix("refs/heads/")
    names = (f"refs/remotes/{remote}/{name}" for name in (*_DEFAULT_BRANCHES, branch, upstream))
    return [refs[name].commit for name in names if name in refs]


def write_refs(place: Path, refs: dict[str, Ref]) -> None:
    packed = "".join(f"{ref.id} {name}\n" for name, ref in refs.items() if ref.target not in refs)
    (place / "packed-refs").write_bytes(os.fsencode(packed))
    for name, ref in refs.items():
        if ref.target in refs:
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (place / name).write_bytes(os.fsencode(f"ref: {ref.target}\n"))
