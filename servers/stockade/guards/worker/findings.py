"""From the notable entries of a tree to the facts that they add to the rules, and to the guarded paths that exist."""

import os
import stat
from contextlib import suppress

from stockade.guards import git_inputs
from stockade.guards.facts import Facts, Found, Lead, with_facts
from stockade.guards.finder import Finder
from stockade.guards.ssh_config import SshReader
from stockade.guards.worker.links import in_dependency_folder, leads_into_dependencies
from stockade.guards.worker.tree import Entry, Tree
from stockade_policy.files import Files
from stockade_policy.paths import within_any


def _suspects(tree: Tree) -> list[Entry]:
    roots = [Entry(root, is_dir=True, is_link=False) for root in tree.roots]
    return roots + sorted(entry for notable in tree.notable.values() for entry in notable.suspects)


def git_directories(tree: Tree) -> list[str]:
    """Return the git directories that have a name other than `.git`."""
    return sorted(folder for folder, notable in tree.notable.items() if notable.is_git_directory)


def find_facts(finder: Finder, host: Facts, tree: Tree) -> None:
    """Add the tree's facts to `finder.facts`. `host` has what the monitor found outside the write grants."""
    files = finder.files
    finder.facts.add(host)
    for lead in host.leads:
        _follow(finder, lead)
    suspects = _suspects(tree)
    for entry in suspects:
        if entry.path.endswith("/.git"):
            git_inputs.work_tree(finder, os.path.dirname(entry.path))
    for folder in git_directories(tree):
        git_inputs.git_directory(finder, folder, folder)
    links = sorted(link for notable in tree.notable.values() for link in notable.links)
    # A link can give a folder another name, under which a link inside it is guarded or gives yet another.
    # So repeat until no new name is found.
    name_count = -1
    while name_count != len(finder.facts.other_names):
        name_count = len(finder.facts.other_names)
        finder.files = with_facts(
            files, Facts(work_trees=finder.facts.work_trees, other_names=finder.facts.other_names)
        )
        for entry in suspects:
            if entry.is_link or (entry.is_dir and not entry.path.endswith("/.git")):
                finder.entry(entry.path, is_dir=entry.is_dir, is_link=entry.is_link)
        for link in links:
            _name_dependency_folder(finder, link)


def _name_dependency_folder(finder: Finder, link: str) -> None:
    """Record a link into a dependency folder as another name of its target.

    The built-in patterns do not hold in node_modules. But with `app -> node_modules/x`, they must hold under `app`.
    """
    files = finder.files
    names = (link, *(name for _, name in files.other_names(link)))
    if name := next((name for name in names if not in_dependency_folder(files, name)), None):
        end = finder.route(link).end
        known = [other for folder, other in finder.facts.other_names if folder == end]
        # A loop of links would give the folder ever longer names, so skip a name below a known one.
        if leads_into_dependencies(files, end) and not within_any(name, known):
            finder.facts.other_names.append((end, name))


def _follow(finder: Finder, lead: Lead) -> None:
    match lead.role:
        case "target":
            finder.target(lead)
        case "twin":
            finder.twin(lead)
        case "program":
            finder.program(lead)
        case "hooks":
            git_inputs.hooks(finder, lead)
        case "git config":
            git_inputs.ConfigWalker(finder, lead.top).read(lead.path)
        case "ssh config":
            SshReader(finder).matching(lead.path)


def named_by(files: Files, facts: Facts) -> list[str]:
    """Return the paths that the facts mention, under all their names. `files` must include those facts."""
    named = [*(path for path, _ in facts.guarded), *facts.waypoints]
    return named + [name for path in named for _, name in files.other_names(path)]


def guarded_paths(policy_files: Files, facts: Facts, tree: Tree) -> Found:
    files = with_facts(policy_files, facts)
    found = Found(facts, closed={folder for folder, notable in tree.notable.items() if notable.is_closed})
    named = named_by(files, facts)
    entries = {entry.path: entry for entry in (*_suspects(tree), *tree.backups_of(named))}
    for path in named:
        if path not in entries and files.grant_for(path) and (entry := _entry_at(path, files)):
            entries[path] = entry
    for path, is_dir, is_link in entries.values():
        if is_link:
            if files.denial_for(path, "write", is_dir=True) or files.waypoint_at(path):
                with suppress(OSError):
                    found.links[path] = os.readlink(path)
        else:
            found.classify(files, path, is_dir)
    return found


def _entry_at(path: str, files: Files) -> Entry | None:
    """Return the entry at a path.

    None if it is missing, lies behind a link, or is in a folder that is hidden anyway.
    """
    folder = os.path.dirname(path)
    if "/.git/" in path or os.path.realpath(folder) != folder:
        return None
    if files.grant_for(folder) and files.denial_for(folder, "read", is_dir=True):
        return None
    try:
        mode = os.lstat(path).st_mode
    except (OSError, ValueError):
        return None
    return Entry(path, stat.S_ISDIR(mode), stat.S_ISLNK(mode))
