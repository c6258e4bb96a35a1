"""Finds the paths that the person's own files, outside the write grants, make guarded.

The monitor tells the workers.
"""

import os
from dataclasses import dataclass, field

from stockade.guards import git_config, git_inputs, ssh_config
from stockade.guards.facts import Facts, Lead
from stockade.guards.finder import Finder
from stockade.guards.git_directories import exists, git_dir_named, pointer_in
from stockade.guards.stamp import Stamp
from stockade_policy import builtin
from stockade_policy.paths import join, upwards, within, within_any
from stockade_policy.policy import Policy

_WAYPOINT_LEVELS = 5
_PROGRAM_VARIABLES = ("GIT_SSH_COMMAND", "GIT_SSH", "GIT_ASKPASS", "SSH_ASKPASS", "GIT_EDITOR", "GIT_PAGER")
_USER_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}


@dataclass(frozen=True)
class HostView:
    facts: Facts
    git_settings: list[git_inputs.Setting]
    git_files: dict[str, bytes]  # the person's ignore and attribute files, by the path that names each
    damaged: list[str]  # git configuration that cannot be parsed
    external_git_dirs: dict[str, str]  # of grants that are linked work trees or submodules, and each one's grant
    consulted: dict[str, Stamp] = field(compare=False)


def read_host(policy: Policy, git: str, pointers: dict[str, bytes]) -> HostView:
    """Read the person's git and ssh configuration and home folder, and return what they make guarded.

    `pointers` has the content of the `.git` file of each grant that has one, as a sandbox read it.
    """
    finder = Finder(policy.files, git, policy)
    walker = _walk_git_configuration(finder)
    ssh = ssh_config.SshReader(finder)
    ssh.read(join(policy.files.home, ".ssh/config"))
    ssh.read(ssh_config.SYSTEM)
    commands = git_config.get_all(git_inputs.as_pairs(walker.settings), "core.sshcommand")
    for command in (*commands, os.environ.get("GIT_SSH_COMMAND", "")):
        if os.path.isabs(path := finder.expand(ssh_config.file_named_in(command))):
            ssh.read(path)
    for name in _PROGRAM_VARIABLES:
        finder.command_line(os.environ.get(name, ""), git_inputs.CONFIG_RULE)
    _guard_home_links(finder)
    _guard_enclosing_repositories(finder, policy)
    external = {}
    for top, dot_git in pointers.items():
        git_dir = git_dir_named(top, dot_git)
        if common_dir := _external_common_dir(finder, top, git_dir):
            external[common_dir] = top
            git_inputs.git_directory(finder, git_dir, top)
    files = _read_ignore_and_attribute_files(finder, walker.settings)
    return HostView(finder.facts, walker.settings, files, walker.damaged, external, finder.consulted)


def _walk_git_configuration(finder: Finder) -> git_inputs.ConfigWalker:
    walker = git_inputs.ConfigWalker(finder)
    for path in git_config.personal_files(finder.git):
        walker.read(path)
    for key, value in git_config.read_environment(finder.git):
        if not key.startswith("include"):
            walker.note(key, value)
    return walker


def _read_ignore_and_attribute_files(finder: Finder, settings: list[git_inputs.Setting]) -> dict[str, bytes]:
    """Read the person's ignore and attribute files, except those in a write grant, which a worker reads.

    A default file is listed under its configuration key, and any other under its configured path.
    """
    paths = {key: join(git_config.personal_folder(), name) for key, name in _USER_FILES.items()}
    paths |= {each.value: finder.expand(each.value) for each in settings if each.key in _USER_FILES}
    routes = {name: finder.route(path, personal=True) for name, path in paths.items() if os.path.isabs(path)}
    return {name: finder.read(route) for name, route in routes.items() if not route.stopped}


def _guard_links_in(finder: Finder, folder: str, levels: int = _WAYPOINT_LEVELS) -> None:
    """Guard the targets of links with guarded names, in a folder and the subfolders that a pattern passes through."""
    files = finder.files
    for entry in finder.entries(finder.route(folder)):
        if files.every_pattern.may_match(entry.name):
            path = join(folder, entry.name)
            finder.entry(path, is_dir=entry.is_dir(follow_symlinks=False), is_link=entry.is_symlink())
            if levels > 1 and files.waypoint_at(path):
                _guard_links_in(finder, path, levels - 1)


def _guard_home_links(finder: Finder) -> None:
    """Guard the targets of guarded names in the home folder, which are often links into a dotfiles project."""
    files = finder.files
    _guard_links_in(finder, files.home)
    for variable, name in builtin.MOVABLE.items():
        folder, usual = os.environ.get(variable, ""), join(files.home, name)
        if os.path.isabs(folder) and os.path.normpath(folder) != usual:
            finder.twin(Lead("twin", folder, f"builtin.protect[{variable}]", usual))


def _guard_enclosing_repositories(finder: Finder, policy: Policy) -> None:
    """Guard what is named by each repository that contains a grant. No sandbox sees such a repository's `.git`."""
    roots = [root for files in (policy.files, *policy.server_files.values()) for root in files.roots]
    above = {folder for root in roots for folder in upwards(os.path.dirname(root))}
    for folder in sorted(above):
        if not within_any(folder, policy.writable) and exists(join(folder, ".git")):
            git_inputs.work_tree(finder, folder)
            for between in above:
                if within(between, folder):
                    _guard_links_in(finder, between)


def _external_common_dir(finder: Finder, top: str, named: str) -> str | None:
    """Return the common git directory of the work tree `top`, if it lies outside the grants.

    The git directory must point back to this work tree. The model could forge a `.git` file, but not that pointer.
    """
    git_dir = finder.route(named)
    if git_dir.stopped:
        return None

    def read(name: str) -> bytes:
        return finder.read(finder.route(join(git_dir.end, name)))

    def pointer(name: str) -> str:
        return pointer_in(read(name))

    def resolved(text: str) -> str:
        return finder.route(os.path.join(git_dir.end, text)).end

    common_dir = resolved(pointer("commondir"))
    if finder.files.grant_for(common_dir):
        return None
    if back_pointer := pointer("gitdir"):
        is_registered = os.path.dirname(git_dir.end) == join(common_dir, "worktrees")
        return common_dir if is_registered and resolved(back_pointer) == join(top, ".git") else None
    trees = [resolved(path) for path in git_config.work_trees_named(finder.git, read)]
    return common_dir if common_dir == git_dir.end and top in trees else None
