"""The one answer to "is this path guarded?": the policy's rules, with all that the disk adds to them."""

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Reply
from stockade.guards import git_config, running
from stockade.guards.facts import Facts, Found, Lead, with_facts
from stockade.guards.finder import Finder
from stockade.guards.git_directories import exists, is_git_directory, read_small
from stockade.guards.setup import GuardSetup
from stockade.guards.ssh_config import SshReader
from stockade.guards.stamp import Stamp, unchanged
from stockade.guards.worker.folders import Entry, Folders, Walked, holds_revealed
from stockade_policy.files import Files
from stockade_policy.paths import join, overlaps, upwards, within_any

# For the file and git tools, which cannot wait for a walk of a whole home directory. A program's walk has no bounds.
FRESH_SECONDS = 1.0
WALK_SECONDS = 1.0
MAX_FOLDERS = 20_000
MAX_REMEMBERED = 1000

_CLOCK_TICK_NS = 50 * 10**6


class Survey:
    def __init__(self, setup: GuardSetup) -> None:
        self.setup = setup
        self._host = unpack(setup.host_facts, Facts)
        self._folders = Folders(with_facts(setup.files, Facts(globs=self._host.globs)))
        self._roots = setup.files.roots
        self._due = 0.0
        self._asked_about: dict[str, None] = {}  # repositories and git directories above the paths of recent calls
        self._consulted: dict[str, dict[str, Stamp]] = {}  # for each of those that the facts cover
        self.facts = Facts()
        self.files = setup.files

    def rules_for(self, path: str, *, changing: bool) -> Files:
        """They cover each repository at and above `path`, and for a change its configuration as it is now.

        What links and other repositories add can be older.
        """
        outdated = time.monotonic() > self._due
        for folder in upwards(path):
            if folder in self._consulted:
                outdated = outdated or (changing and not unchanged(self._consulted[folder]))
                self._asked_about[folder] = None
            elif not within_any(folder, self._roots):
                break
            elif exists(f"{folder}/.git") or (exists(f"{folder}/HEAD") and is_git_directory(folder)):
                outdated = True
                self._asked_about[folder] = None
        if outdated:
            self.refresh()
        return self.files

    def refresh(self) -> None:
        began = time.monotonic()
        started_ns = time.time_ns()

        def enough(folders: int) -> bool:
            return folders > MAX_FOLDERS or time.monotonic() - began > WALK_SECONDS

        walked = self._folders.walk(self.setup.files, self._roots, enough=enough)
        self._asked_about = dict.fromkeys(list(self._asked_about)[-MAX_REMEMBERED:])
        for folder in self._asked_about:
            if exists(dot_git := join(folder, ".git")):
                walked.suspects.append(Entry(dot_git, False, False))
            elif is_git_directory(folder):
                walked.git_directories.append(folder)
        facts = self._facts(self.setup.files, walked, started_ns)
        if facts != self.facts:  # `files` remembers its decisions
            self.facts = facts
            self.files = with_facts(self.setup.files, facts)
        now = time.monotonic()
        self._due = now + max(FRESH_SECONDS, 20 * (now - began))

    def scan(self, files: Files) -> Found:
        """All that must be guarded now from a program that meets the rules as `files`."""
        started_ns = time.time_ns()
        walked = self._folders.walk(files, files.roots)
        return _classify(files, self._facts(files, walked, started_ns), walked)

    def rescan(self, files: Files, earlier: Facts) -> tuple[Found, list[str]]:
        """By the facts of an earlier scan, since what a program has made says nothing. Also the git directories."""
        walked = self._folders.walk(files, files.roots)
        return _classify(files, earlier, walked), walked.git_directories

    def hidden_near_the_top(self, files: Files, folders: Iterable[str], levels: int) -> dict[str, bool]:
        return _classify(files, Facts(), self._folders.walk(files, folders, levels)).hidden

    def _facts(self, files: Files, walked: Walked, started_ns: int) -> Facts:
        finder = Finder(files, self.setup.git)
        finder.facts.add(self._host)
        for lead in self._host.leads:
            _follow(finder, lead)
        self._consulted = {}
        tops = [os.path.dirname(entry.path) for entry in walked.suspects if entry.path.endswith("/.git")]
        for folder in dict.fromkeys([*tops, *walked.git_directories]):
            finder.consulted = self._consulted[folder] = {}
            if folder in tops:
                git_config.work_tree(finder, folder)
            if folder in walked.git_directories:
                git_config.git_directory(finder, folder, folder)
        finder.consulted = {}
        # Twice: a link can give a folder another name, under which a link inside it is guarded.
        for _ in range(2):
            names = len(finder.facts.other_names)
            finder.files = with_facts(
                files, Facts(work_trees=finder.facts.work_trees, other_names=finder.facts.other_names)
            )
            for entry in walked.suspects:
                if entry.is_link or (entry.is_dir and not entry.path.endswith("/.git")):
                    finder.entry(entry.path, is_dir=entry.is_dir, is_link=entry.is_link)
            if len(finder.facts.other_names) == names:
                break
        self._add_records(finder.facts, started_ns)
        return finder.facts

    def _add_records(self, facts: Facts, started_ns: int) -> None:
        """A program that writes in place can remove a guarded link for as long as it runs. Its target stays guarded."""
        # In this order, so that a record that is moved meanwhile is still seen.
        for state in (running.RUNNING, running.ENDED):
            with suppress(FileNotFoundError), os.scandir(join(self.setup.programs_folder, state)) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError, ValueError):
                        if state == running.RUNNING or entry.stat().st_ctime_ns > started_ns - _CLOCK_TICK_NS:
                            record = unpack(read_small(entry.path), running.Record)
                            if any(overlaps(root, self._roots) for root in record.files.write_roots):
                                facts.add(record.before.facts)


def _follow(finder: Finder, lead: Lead) -> None:
    match lead.role:
        case "target":
            finder.target(lead)
        case "twin":
            finder.twin(lead)
        case "program":
            finder.program(lead)
        case "hooks":
            git_config.hooks(finder, lead)
        case "git config":
            git_config.ConfigReader(finder, lead.top).read(lead.path)
        case "ssh config":
            SshReader(finder).matching(lead.path)


def _classify(policy_files: Files, facts: Facts, walked: Walked) -> Found:
    files = with_facts(policy_files, facts)
    found = Found(facts, closed=walked.closed)
    entries = {entry.path: entry for entry in walked.suspects}
    named = [*(path for path, _ in facts.guarded), *facts.waypoints]
    named += [name for path in named for _, name in files.other_names(path)]
    for path in named:
        if path not in entries and files.grant_for(path) and (entry := _entry_at(path, files)):
            entries[path] = entry
    for path, is_dir, is_link in entries.values():
        if is_link:
            if files.denial_for(path, "write", True) or files.waypoint_at(path):
                with suppress(OSError):
                    found.links[path] = os.readlink(path)
        elif files.denial_for(path, "read", is_dir) and not (is_dir and holds_revealed(files, path)):
            found.hidden[path] = is_dir
        elif files.denial_for(path, "write", is_dir):
            found.protected.add(path)
    return found


def _entry_at(path: str, files: Files) -> Entry | None:
    """Nothing, if it is missing, or lies beyond a link or in a folder that is covered anyway."""
    folder = os.path.dirname(path)
    if "/.git/" in path or os.path.realpath(folder) != folder:
        return None
    if files.grant_for(folder) and files.denial_for(folder, "read", True):
        return None
    try:
        mode = os.lstat(path).st_mode
    except (OSError, ValueError):
        return None
    return Entry(path, stat.S_ISDIR(mode), stat.S_ISLNK(mode))


def git_pointers(roots: Iterable[str]) -> Reply:
    found = {root: read_small(join(root, ".git"))[:5000] for root in roots}
    return Reply(data=pack({root: text for root, text in found.items() if text}))
