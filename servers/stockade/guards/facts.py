"""Facts about paths that are guarded for what they are, and how those facts are added to the policy's rules."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stockade.calls.step import NOTHING, Step
from stockade_policy.files import Denial, Files
from stockade_policy.paths import overlaps, within
from stockade_policy.patterns import Pattern, Patterns, gitignore, literal

GIT_DIRECTORY = "builtin.hide[a git directory]"

# What each grant's `.git` file says. Only the monitor can see where that leads, if it is outside the grants.
POINTERS = Step("git pointers", NOTHING, dict[str, bytes], "reads")


class Lead(Struct, frozen=True):
    """A path that still has to be followed.

    The monitor hands those that enter a write grant to the watcher's sandbox.
    """

    role: Literal["target", "twin", "program", "hooks", "git config", "ssh config"]
    path: str
    rule: str
    top: str = ""  # the work tree at which relative paths start; for a link, the link


class Facts(Struct):
    guarded: set[tuple[str, str]] = set()  # a path, and a rule on it, such as builtin.protect[core.hooksPath]
    globs: list[tuple[str, str, str]] = []  # a folder, a pattern below it, and the rule
    waypoints: dict[str, str] = {}  # each path on the way to one of those, and the rule
    other_names: list[tuple[str, str]] = []  # a folder, and a link to it that a pattern passes through
    work_trees: dict[str, str] = {}  # the top of each, and the git directory that its repository's work trees share
    hook_paths: list[str] = []  # the person's own relative core.hooksPath, which holds in every repository
    leads: list[Lead] = []

    def add(self, other: "Facts") -> None:
        self.guarded |= other.guarded
        self.waypoints |= other.waypoints
        self.work_trees |= other.work_trees
        self.globs += [glob for glob in other.globs if glob not in self.globs]
        self.other_names += [pair for pair in other.other_names if pair not in self.other_names]
        self.hook_paths += [path for path in other.hook_paths if path not in self.hook_paths]


class Found(Struct):
    """The guarded paths that exist, for a sandbox in which the kernel must guard them."""

    facts: Facts
    hidden: dict[str, bool] = {}  # each path, and whether it is a directory
    protected: set[str] = set()
    links: dict[str, str] = {}  # guarded links, with their targets; no mount can cover a link
    closed: set[str] = set()  # folders that could not be looked into

    @property
    def paths(self) -> set[str]:
        return {*self.hidden, *self.protected, *self.links}

    def classify(self, files: Files, path: str, is_dir: bool) -> None:
        """Add a path that exists and is no link, if `files` guards it."""
        if files.denial_for(path, "read", is_dir) and not (is_dir and holds_revealed(files, path)):
            self.hidden[path] = is_dir
        elif files.denial_for(path, "write", is_dir):
            self.protected.add(path)


def holds_revealed(files: Files, folder: str) -> bool:
    """Whether this is a hidden folder that holds a path revealed to the program.

    Such a folder is not covered as a whole. Each of its other entries is covered instead.
    """
    revealed = (base.rstrip("/") + pattern.text for pattern in files.revealed.patterns for base in pattern.bases)
    return any(within(path, folder) for path in revealed) and bool(files.denial_for(folder, "read", is_dir=True))


def for_program(found: Found, own_files: Files) -> Found:
    """Reclassify the watcher's findings for a program to which some paths are revealed or unprotected."""
    if not own_files.revealed.patterns and not own_files.unprotected.patterns:
        return found
    files = with_facts(own_files, found.facts)
    links = {
        path: text
        for path, text in found.links.items()
        if files.denial_for(path, "write", is_dir=True) or files.waypoint_at(path)
    }
    reclassified = Found(found.facts, links=links, closed=found.closed)
    for path, is_dir in (dict.fromkeys(found.protected, True) | found.hidden).items():
        reclassified.classify(files, path, is_dir)
    return reclassified


def with_facts(files: Files, facts: Facts) -> Files:
    """Return the policy's file rules with the facts added. Every server decides by the result."""

    def is_relevant(path: str) -> bool:
        return path != "/" and "/.git/" not in f"{path}/" and overlaps(path, files.roots)

    patterns_by_key: dict[tuple[str, bool], list[Pattern]] = {}
    for path, rule in sorted(facts.guarded):
        if is_relevant(path):
            key, label = _split_rule(rule)
            if rule == GIT_DIRECTORY and files.shows_git:
                key = "command.reveal"
            liftable = key.startswith("builtin.") and rule != GIT_DIRECTORY
            patterns_by_key.setdefault((key, liftable), []).append(literal(path, label))
    for folder, glob, rule in facts.globs:
        key, label = _split_rule(rule)
        patterns_by_key.setdefault((key, True), []).append(gitignore(f"/{glob}", (folder,), label))
    denials = [
        Denial(key, "hidden" if key.endswith(".hide") else "protected", Patterns(tuple(patterns)), liftable)
        for (key, liftable), patterns in patterns_by_key.items()
    ]
    denials.sort(key=lambda denial: (denial.kind != "hidden", denial.liftable))  # a refusal names the strictest
    waypoints = [literal(path, _split_rule(rule)[1]) for path, rule in facts.waypoints.items() if is_relevant(path)]
    return replace(
        files,
        denials=(*files.denials, *denials),
        waypoints=Patterns((*files.waypoints.patterns, *waypoints)) if waypoints else files.waypoints,
        twins=_twins(facts),
    )


def _split_rule(rule: str) -> tuple[str, str]:
    """Split a rule such as `builtin.hide[label]` into its key and its label."""
    key, _, label = rule.removesuffix("]").partition("[")
    return key, label


def _twins(facts: Facts) -> dict[str, tuple[str, ...]]:
    """Map each folder to the others whose rules hold in it too: its repository's other work trees, and links to it."""
    repositories: dict[str, list[str]] = {}
    for top, common_dir in facts.work_trees.items():
        repositories.setdefault(common_dir, []).append(top)
    twins: dict[str, tuple[str, ...]] = {}
    for tops in repositories.values():
        if len(tops) > 1:
            twins |= {top: tuple(other for other in tops if other != top) for top in tops}
    for folder, link in facts.other_names:
        twins[folder] = (*twins.get(folder, ()), link)
    return twins
