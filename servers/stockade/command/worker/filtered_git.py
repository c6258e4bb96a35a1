"""The `.git` of a program with `git: filtered`.

It is a hook's stand-in with every commit and tag, so `git describe` counts as it does outside. Only the index and the
latest commits have their files.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path

from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Failure
from stockade.command.tools import FilteredGit
from stockade.command.worker.parts_cache import PartsCache
from stockade.git.hooks.worker import building, objects
from stockade.git.job import Config, Job, Layout, Setup
from stockade.git.territory import Territory
from stockade.git.worker import discovery
from stockade.git.worker.configuration import Configuration
from stockade.git.worker.repository import Repository
from stockade.guards.facts import with_facts
from stockade.guards.git_directories import read_small
from stockade.guards.git_settings import Personal
from stockade.guards.setup import GuardSetup
from stockade.history.steps import HistorySetup
from stockade_policy.model import Limits
from stockade_policy.paths import below, join, within

_IDENTITY = ("user.", "author.", "committer.")  # nothing can be committed here
_ALSO_PASSED_ON = re.compile(r"submodule\.[\w./-]+\.(active|ignore)|status\.(showuntrackedfiles|renames)")

Opener = Callable[[dict[str, str]], Repository]


def build(guards: GuardSetup, request: FilteredGit) -> dict[str, str]:
    """Build the stand-ins. Return each path of the sandbox, with the file or folder to show there."""
    setup = Setup(guards, HistorySetup("", (), None), Limits(), (), request.external_git_dirs, request.personal)
    territory = Territory(guards.files, request.external_git_dirs)
    stand_ins: dict[str, str] = {}
    try:
        for number, top in enumerate(request.tops):
            layout = discovery.checked_layout(guards.git, territory, top, "read")
            place = Path(request.folder, str(number))
            shown_at = dot_git = join(top, ".git")
            if dot_git in request.files:  # no folder can be mounted on it, so it points to one
                shown_at = layout.git_dir
                pointer = place.with_suffix(".pointer")
                pointer.parent.mkdir(exist_ok=True)
                pointer.write_bytes(os.fsencode(f"gitdir: {shown_at}\n"))
                stand_ins[dot_git] = str(pointer)
                _make_mount_point(shown_at, stand_ins)
            _build_one(setup, request, layout, place, shown_at)
            stand_ins[shown_at] = str(place)
    except OSError as error:
        raise Failure(f"The filtered .git cannot be built: {error.strerror or error}. Try again.") from None
    return stand_ins


def _make_mount_point(path: str, stand_ins: dict[str, str]) -> None:
    """Make the mount point of a submodule's git directory now, since its parent's will be read-only at mount time."""
    for outer, source in stand_ins.items():
        if within(path, outer):
            os.makedirs(join(source, below(path, outer)), exist_ok=True)


def _build_one(setup: Setup, request: FilteredGit, layout: Layout, place: Path, shown_at: str) -> None:
    config = Configuration(setup, unpack(request.personal, Personal), layout).for_git
    files = with_facts(setup.guards.files, request.facts)

    def opened(env: dict[str, str]) -> Repository:
        return Repository(setup, Job(env=env), layout, layout.top, Config(building.reader_settings(config)), files)

    with opened({}) as real:
        head = real.find_commit("HEAD")
        branch = real.branch()
        refs = building.refs_of(real)
        tips = objects.only_commits(real, {ref.id for ref in refs.values()})
        settings = [pair for pair in building.stand_in_settings(config) if not pair[0].startswith(_IDENTITY)]
        settings += [pair for pair in config.settings if _ALSO_PASSED_ON.fullmatch(pair[0])]
        if head:  # git shortens ids by the number of objects, which is smaller in the stand-in
            settings.append(("core.abbrev", str(len(real.run_text("rev-parse", "--short", head)))))
            tips.add(head)

    building.write_skeleton(place, layout, Config(tuple(settings), config.files), shown_at)
    building.write_head(place, branch, head)
    building.write_refs(place, {name: ref for name, ref in refs.items() if ref.id in tips})
    building.copy_file(join(layout.common_dir, "shallow"), place / "shallow")

    cache = PartsCache(Path(request.cache))
    history = (sorted(tips), read_small(str(place / "shallow")))
    cache.link(f"commits of {layout.top}", pack(history), partial(_write_history, opened, layout, tips), place)
    contents = (head, _index_version(layout), files)
    cache.link(f"files of {layout.top}", pack(contents), partial(_write_contents, opened, layout, head), place)


def _index_version(layout: Layout) -> tuple[int, ...]:
    try:
        status = os.stat(join(layout.git_dir, "index"))
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_ctime_ns, status.st_size


def _write_history(opened: Opener, layout: Layout, tips: set[str], part: Path) -> None:
    (part / "objects/pack").mkdir(parents=True)
    with opened(building.writer_env(layout, str(part))) as writer:
        objects.copy_history(writer, part, tips)


def _write_contents(opened: Opener, layout: Layout, head: str, part: Path) -> None:
    (part / "objects/pack").mkdir(parents=True)
    with opened(building.writer_env(layout, str(part))) as writer:
        tree = objects.tree_of(writer, head) if head else {}
        staged, _ = building.write_index(writer, part, objects.without_folders(tree))
        commits = objects.recent_commits(writer, [head] if head else [])
        named = chain(staged.items(), objects.entries_in(writer, list(commits), tree))
        objects.copy(writer, part, commits, named, ())
