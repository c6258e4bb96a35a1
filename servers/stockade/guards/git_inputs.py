"""Finds and guards the files that git takes configuration, hooks or programs from.

The person's own git runs what they say.
"""

import os
import re
from collections.abc import Iterable

from msgspec import Struct

from stockade.guards import git_config
from stockade.guards.facts import GIT_DIRECTORY, Lead
from stockade.guards.finder import Finder
from stockade.guards.git_directories import git_dir_named, pointer_in
from stockade_policy.paths import join, within

MAX_INCLUDE_DEPTH = 10  # levels, as in git
MAX_FILES = 200  # that one configuration includes

CONFIG_RULE = "builtin.protect[git configuration]"
HOOKS_RULE = "builtin.protect[core.hooksPath]"
HOOK_RULE = "builtin.protect[a git hook]"

_NAMES_A_PROGRAM = re.compile(
    r""".+(cmd|command|program|helper|hook|editor|pager|tunnel|askpass|uploadpack|receivepack|smtpserver|httpd)
    |core\.(fsmonitor|gitproxy) | filter\..+\.(clean|smudge|process) | diff\.(external|.+\.textconv) | merge\..+\.driver
    |interactive\.difffilter | pager\..+ | (difftool|mergetool|browser|man)\..+\.path | lfs\..+\.(path|clean|smudge)""",
    re.VERBOSE | re.DOTALL,
)
_HOOK_NAMES = (
    "applypatch-msg", "commit-msg", "post-applypatch", "post-checkout", "post-commit", "post-index-change",
    "post-merge", "post-rewrite", "pre-applypatch", "pre-auto-gc", "pre-commit", "pre-merge-commit", "pre-push",
    "pre-rebase", "prepare-commit-msg", "reference-transaction", "sendemail-validate",
)  # fmt: skip


class Setting(Struct, frozen=True):
    key: str
    value: str
    conditions: tuple[str, ...] = ()  # of each `includeIf` above it
    in_write_grant: bool = False  # it names a file that the model could have written, so the host must not use it


def as_pairs(settings: Iterable[Setting]) -> git_config.Settings:
    return tuple((setting.key, setting.value) for setting in settings)


class ConfigWalker:
    """Reads one configuration and all that it includes, whatever the condition, and guards the files that it names."""

    def __init__(self, finder: Finder, top: str = "") -> None:
        """`top` is the work tree, unless this is the person's own configuration."""
        self._finder = finder
        self._top = top
        self._file_count = 0
        self.settings: list[Setting] = []
        self.damaged: list[str] = []

    def read(self, path: str, conditions: tuple[str, ...] = (), depth: int = 0) -> None:
        self._file_count += 1
        if depth > MAX_INCLUDE_DEPTH or self._file_count > MAX_FILES:
            return
        route = self._finder.route(path, personal=not self._top)
        self._finder.guard(route, Lead("git config", path, CONFIG_RULE, self._top))
        if route.stopped:
            self.settings.append(Setting("include.path", route.end, conditions, in_write_grant=True))
            return
        text = self._finder.read(route)
        if self._top and git_config.is_plain(text):
            return
        pairs, valid = git_config.read_text(self._finder.git, text)
        if not valid:
            self.damaged.append(path)
        for key, value in pairs:
            condition = git_config.include_condition(key)
            if condition is None:
                self.note(key, value, conditions)
            elif value:
                added = (self._absolute_condition(condition, os.path.dirname(route.end)),) if condition else ()
                included = os.path.join(os.path.dirname(path), self._finder.expand(value))
                self.read(included, conditions + added, depth + 1)

    def _absolute_condition(self, condition: str, folder: str) -> str:
        """Make the path in a `gitdir:` condition absolute.

        Git in a sandbox has another home, and reads the condition from another file.
        """
        kind, _, pattern = condition.partition(":")
        if kind not in ("gitdir", "gitdir/i"):
            return condition
        if pattern.startswith("./"):
            return f"{kind}:{join(folder, '')}{pattern[1:]}"
        return f"{kind}:{self._finder.expand(pattern)}"

    def note(self, key: str, value: str, conditions: tuple[str, ...] = ()) -> None:
        """Record one setting, and guard the program or hooks folder that it names."""
        finder = self._finder
        in_write_grant = False
        if _NAMES_A_PROGRAM.fullmatch(key) or value.startswith("!"):  # such as an alias
            command = value
            if key.endswith(".helper") and value and value[0] not in "!/":
                command = f"git-credential-{value}"
            in_write_grant = finder.command_line(command, _rule_for(key), self._top)
        elif key == "core.hookspath" and value:
            path = finder.expand(value)
            if self._top or os.path.isabs(path):
                hooks(finder, Lead("hooks", os.path.join(self._top, path), HOOKS_RULE, self._top))
            elif path not in finder.facts.hook_paths:
                finder.facts.hook_paths.append(path)
        elif key == "init.templatedir" and os.path.isabs(path := finder.expand(value)):
            hooks(finder, Lead("hooks", path, CONFIG_RULE))
        self.settings.append(Setting(key, value, conditions, in_write_grant))


def _rule_for(key: str) -> str:
    """Return the rule's name for a key. It omits the subsection, which can be a URL with a password."""
    section, *middle, name = key.split(".")
    return f"builtin.protect[git's {section}.*.{name}]" if middle else f"builtin.protect[git's {key}]"


def hooks(finder: Finder, lead: Lead) -> None:
    """Guard a hooks folder, and the targets of the links in it."""
    route = finder.route(lead.path)
    if lead.top and within(lead.top, route.end):  # protecting the folder would protect the whole project
        for name in _HOOK_NAMES:
            finder.program(Lead("program", join(route.end, name), lead.rule))
        return
    finder.guard(route, lead)
    finder.guard_link_targets(route, HOOK_RULE, levels=2)


def work_tree(finder: Finder, top: str) -> None:
    """Guard the git directory, configuration and hooks of the work tree at `top`, a folder that holds a `.git`."""
    dot_git = finder.route(join(top, ".git"))
    is_file = not dot_git.stopped and os.path.isfile(dot_git.end)
    git_directory(finder, git_dir_named(top, finder.read(dot_git) if is_file else b""), top)


def git_directory(finder: Finder, path: str, top: str) -> None:
    """Guard a git directory and all that its configuration names.

    `top` is its work tree, or `path` if that is not known.
    """
    git_dir = finder.route(path)
    pointer = pointer_in(finder.read(finder.route(join(git_dir.end, "commondir"))))
    common_dir = finder.route(os.path.join(git_dir.end, pointer))
    for route in (git_dir, common_dir):
        # A `.git` file that names the project itself, or a folder above, is no reason to hide that.
        if top == path or not within(top, route.end):
            finder.guard(route, Lead("target", route.end, GIT_DIRECTORY, join(top, ".git")))
    if git_dir.stopped or common_dir.stopped:
        return
    if top != path:
        finder.facts.work_trees[top] = common_dir.end
    _record_other_work_trees(finder, common_dir.end)
    settings = _guard_configuration(finder, git_dir.end, common_dir.end, top)
    for value in set(git_config.get_all(as_pairs(settings), "core.worktree")):
        other = finder.route(os.path.join(git_dir.end, value)).end
        if other != top:
            finder.facts.work_trees.setdefault(other, common_dir.end)
            _guard_configuration(finder, git_dir.end, common_dir.end, other)


def _guard_configuration(finder: Finder, git_dir: str, common_dir: str, top: str) -> list[Setting]:
    """Guard the repository's configuration and hooks, with relative paths starting at `top`. Return its settings."""
    walker = ConfigWalker(finder, top)
    walker.read(join(common_dir, "config"))
    walker.read(join(git_dir, "config.worktree"))
    hooks(finder, Lead("hooks", join(common_dir, "hooks"), HOOK_RULE, top))
    for relative in finder.facts.hook_paths:
        hooks(finder, Lead("hooks", join(top, relative), HOOKS_RULE, top))
    return walker.settings


def _record_other_work_trees(finder: Finder, common_dir: str) -> None:
    if common_dir.endswith("/.git"):
        finder.facts.work_trees.setdefault(os.path.dirname(common_dir), common_dir)
    for entry in finder.entries(finder.route(join(common_dir, "worktrees"))):
        if dot_git := pointer_in(finder.read(finder.route(join(entry.path, "gitdir")))):
            top = os.path.dirname(os.path.normpath(os.path.join(entry.path, dot_git)))
            finder.facts.work_trees.setdefault(top, common_dir)
