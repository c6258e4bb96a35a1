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
from stockade.git.worker.repository import Repository, listed, nul_list, write_config
from stockade.guards.git_config import Settings
from stockade.guards.git_directories import pointer_in, read_small
from stockade.history.worker import disk
from stockade_policy.paths import join, within

# Each is a whole `key=value`. A remote's name can be a URL with a login, so only plain ones pass.
_PASSED_ON = re.compile(
    r"""(core\.(repositoryformatversion|filemode|symlinks|ignorecase|precomposeunicode|autocrlf|eol|safecrlf|quotepath
        |abbrev|commentchar|whitespace|excludesfile|attributesfile)
    |extensions\.objectformat | (user|author|committer)\.(name|email) | diff\.(algorithm|renames|renamelimit)
    |remote\.[\w./-]+\.fetch | branch\..+\.merge)=.*
    |branch\..+\.remote=[\w./-]+""",
    re.VERBOSE,
)
# In a layer, a file has another inode and device than the index has noted.
_OWN = (("core.checkstat", "minimal"), ("core.trustctime", "false"), ("gc.auto", "0"), ("maintenance.auto", "false"))
_UNDER_WAY = ("MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "CHERRY_PICK_HEAD", "REVERT_HEAD")
_INFO = ("exclude", "attributes", "lefthook.checksum")
_DEFAULT_BRANCHES = ("HEAD", "main", "master")
_EVENT = re.compile(
    r"(pre|post)-(commit|push|merge|merge-commit|checkout|rebase|rewrite|receive|update|applypatch|auto-gc|index-change)"
    r"|(commit|prepare-commit|applypatch)-msg|update|reference-transaction"
)


def settings_of(stand_in: StandIn) -> Settings:
    return passed_on(stand_in.located.config)


def passed_on(config: Config) -> Settings:
    """For the stand-in, and for the git that builds or reads it. They name no filter, so none runs."""
    return tuple(pair for pair in config.settings if _PASSED_ON.fullmatch("=".join(pair)))


def for_reading(config: Config) -> Settings:
    """For the git that reads the real repository."""
    return (*passed_on(config), *(pair for pair in config.settings if pair[0] == "extensions.refstorage"))


def writer_env(layout: Layout, place: str) -> dict[str, str]:
    """For a git that reads the real repository, but has the index and the object folder at `place`."""
    real_objects = join(layout.common_dir, "objects").replace("\\", "\\\\").replace('"', '\\"')
    return {
        "GIT_INDEX_FILE": join(place, "index"),
        "GIT_OBJECT_DIRECTORY": join(place, "objects"),
        "GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{real_objects}"',  # in quotes, it may hold a colon
    }


def build(real: Repository, writer: Repository, stand_in: StandIn) -> str:
    """`writer` reads the real repository too, but has the stand-in's index and object folder. Returns a notice."""
    place = Path(stand_in.place)
    settings = settings_of(stand_in)
    if not stand_in.copies_hooks:
        settings += (("core.hooksPath", _hooks_path(stand_in)),)
    start(place, real.layout, Config(settings, stand_in.located.config.files), join(real.top, ".git"))
    if stand_in.message is not None:
        (place / MESSAGE_FILE).write_bytes(as_in_file(stand_in.message))
    if stand_in.copies_hooks:
        _copy_hooks(stand_in, place / "hooks")

    head = real.find_commit("HEAD")
    branch = real.branch()
    write_head(place, branch, head)
    tree = objects.tree_of(real, head) if head else {}
    staged, notice = _index_for_hook(writer, stand_in, objects.without_folders(tree))

    refs = refs_of(real)
    others = " ".join(pointer_in(read_small(str(place / name))) for name in _UNDER_WAY if name.endswith("_HEAD"))
    own = [commit for commit in (head, *map(real.find_commit, others.split())) if commit]
    commits = objects.needed_commits(real, stand_in, own, _bases(stand_in, branch, refs))
    in_order = sorted(commits, key=lambda commit: commit != head)
    first = tree if head or not commits else objects.tree_of(real, in_order[0])
    kept = {name: ref for name, ref in refs.items() if ref.commit in commits}
    named = chain(staged.items(), objects.named_in(real, in_order, first))
    objects.copy(writer, place, commits, named, (ref.id for ref in kept.values()))
    objects.mark_shallow(place, commits)
    write_refs(place, kept)
    return notice


def copy_file(source: str, target: Path) -> None:
    """If it is a file, and no link leads to it."""
    state = disk.state_of(source)
    if state and state.kind == "file":
        disk.make(str(target), state, source)


def start(place: Path, layout: Layout, config: Config, shown_at: str) -> None:
    """The folders, the state of a merge, and the configuration. `shown_at` is where the sandbox has `place`."""
    for name in ("objects/pack", "refs/heads", "refs/tags", "info", "hooks"):
        (place / name).mkdir(parents=True)
    for name in _UNDER_WAY:
        copy_file(join(layout.git_dir, name), place / name)
    for name in _INFO:
        copy_file(join(layout.common_dir, f"info/{name}"), place / "info" / name)
    settings = [*config.settings, *_OWN]
    for key, content in config.files.items():
        if content:
            (place / key).write_bytes(content)
            settings.append((key, join(shown_at, key)))
    write_config(str(place / "config"), settings)


def write_head(place: Path, branch: str, head: str) -> None:
    (place / "HEAD").write_bytes(os.fsencode(f"ref: refs/heads/{branch}\n" if branch else f"{head}\n"))


def as_in_file(message: str) -> bytes:
    return f"{message.rstrip()}\n".encode()


def _hooks_path(stand_in: StandIn) -> str:
    top = stand_in.located.layout.top
    folder = stand_in.hooks_folder
    return os.path.relpath(folder, top) if within(folder, top) else folder


def _copy_hooks(stand_in: StandIn, target: Path) -> None:
    """The hook and its helpers. Other hooks stay out: one that deploys may hold a token."""
    folder = stand_in.located.hooks.folder
    found = [join(folder, stand_in.event)]
    if os.path.basename(folder) == "hooks":  # any other folder may hold the repository's own files
        found = [path for path, _ in disk.below_folder(folder)]
    for path in found:
        name = os.path.relpath(path, folder)
        event = name.partition("/")[0].partition(".")[0]
        if name.endswith(".sample") or (_EVENT.fullmatch(event) and event != stand_in.event):
            continue
        if os.path.islink(path):  # it is followed in the hook's sandbox, where nothing hidden is
            end = os.path.realpath(path)
            os.symlink(os.readlink(path) if within(end, folder) else end, target / name)
        elif os.path.isdir(path):
            (target / name).mkdir()
        else:
            copy_file(path, target / name)


def write_index(
    writer: Repository, place: Path, head: dict[str, index.Entry]
) -> tuple[dict[str, index.Entry], dict[str, index.Entry | None]]:
    """A copy of the real one, in which each hidden path is as in HEAD, and is not looked for on the disk.

    Returns what is really staged, and what the copy has for each hidden path.
    """
    copy_file(os.path.realpath(join(writer.layout.git_dir, "index")), place / "index")
    writer.forced += [("index.sparse", "false"), ("core.splitIndex", "false"), ("core.untrackedCache", "false")]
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
    staged, hidden = write_index(writer, Path(stand_in.place), head)
    conflicts = [path for path, entry in staged.items() if entry.mode == index.UNMERGED]
    if conflicts and not stand_in.update:  # a hook that stages files would mark them as resolved
        names = listed(path for path in conflicts if not writer.hidden(path)) or "hidden files"
        raise Failure(f"Nothing was committed, since these have conflicts: {names}. Resolve them, and use git_add.")
    with suppress(FileNotFoundError):
        shutil.copyfile(join(stand_in.place, "index"), join(stand_in.scratch, index.FIRST_INDEX))
    unseen = not stand_in.update and any(staged.get(path) != entry for path, entry in hidden.items())
    return staged, "Hooks do not see the hidden files that are staged." if unseen else ""


class Ref(NamedTuple):
    id: str
    commit: str  # differs from `id` for an annotated tag
    target: str  # of a symbolic one


def refs_of(real: Repository) -> dict[str, Ref]:
    """Without the stash, notes and replacements."""
    form = "--format=%(refname) %(objectname) %(*objectname) %(symref)"
    rows = os.fsdecode(real.run("for-each-ref", form, "refs/heads", "refs/remotes", "refs/tags")).split("\n")[:-1]
    fields = (row.split(" ") for row in rows)
    return {name: Ref(own, peeled or own, target) for name, own, peeled, target in fields}


def _bases(stand_in: StandIn, branch: str, refs: dict[str, Ref]) -> list[str]:
    """The remote's branches that hooks compare with."""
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
