"""Builds `Files` from the `files` section. This is where grants meet the disk, once, at load."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from stockade_policy import builtin
from stockade_policy.files import Denial, Files, Grant
from stockade_policy.loading.reader import Reader, Where
from stockade_policy.model import Document, FilesSection
from stockade_policy.paths import join, within
from stockade_policy.patterns import Pattern, Patterns, gitignore, literal
from stockade_policy.scalars import BadValue

_WILDCARD = re.compile(r"[*?\[\\]")


class GroupFolders(NamedTuple):
    """The folders of HTTP groups, at which patterns are anchored as they are at the grants.

    A pattern that denies is anchored at `every` group's folders, so that leaving a group escapes no denial. A pattern
    that allows is anchored only at those of the user's `own` groups.
    """

    own: Sequence[str] = ()
    every: Sequence[str] = ()


_NO_GROUPS = GroupFolders()


def build_files(
    section: FilesSection,
    never: Iterable[Pattern],
    reader: Reader,
    warnings: list[str],
    where: Where = ("files",),
    of_groups: GroupFolders = _NO_GROUPS,
) -> Files:
    """Build the file rules.

    `never` has the paths that are never writable, and `where` is the key that holds `read` and `write`.
    """
    grants, aliases = _grants(section, reader, warnings, where)
    bases = tuple(grant.path for grant in grants)
    home = os.path.realpath(os.path.expanduser("~"))

    def anchored_at(key: str, text: str) -> tuple[tuple[str, ...], str]:
        is_negated = text.strip().startswith("!")
        denies = is_negated if key == "except" else not is_negated
        starts = dict.fromkeys((*bases, *(of_groups.every if denies else of_groups.own)))
        return anchor(text.strip(), tuple(starts), home)

    def from_policy(key: str, texts: Sequence[str]) -> list[Patterns]:
        """Compile one list for each policy file, so that a `!` cannot cancel another file's denial."""
        by_file: dict[str, list[Pattern]] = {}
        for index, text in enumerate(texts):
            patterns = by_file.setdefault(reader.origin(("files", key, index)), [])
            try:
                starts, body = anchored_at(key, text)
                patterns.append(gitignore(body, starts, text))
            except ValueError:
                fix = 'Use gitignore syntax, such as secrets/ or "*.key", without `..`.'
                raise reader.error(("files", key, index), f"'{text}' is not a valid pattern", fix) from None
        return [Patterns(tuple(patterns)) for patterns in by_file.values()] or [Patterns()]

    def built_in(texts: Sequence[str]) -> Patterns:
        patterns: list[Pattern] = []
        dropped = {text.rstrip("/") for text in section.lift}
        for text in texts:
            if text.startswith("~/") and text not in dropped:
                patterns.append(gitignore(text[1:], (home,), text))
            elif text.rstrip("/") not in dropped:
                anywhere = gitignore(re.sub("^!?", r"\g<0>**/", text, count=1), ("/",), text)
                patterns.append(_outside_dependencies(anywhere, bases))
        return Patterns(tuple(patterns))

    always_hidden = gitignore(".git", ("/",)), literal("/proc", "/proc"), gitignore(f"{builtin.TRANSIT}*", ("/",))
    denials = (
        Denial("builtin.hide", "hidden", Patterns(always_hidden)),
        Denial("builtin.never", "never writable", Patterns((gitignore(".stockade", ("/",)), *never))),
        *(Denial("files.hide", "hidden", patterns) for patterns in from_policy("hide", section.hide)),
        Denial("builtin.hide", "hidden", built_in(builtin.HIDDEN), liftable=True),
        *(Denial("files.protect", "protected", patterns) for patterns in from_policy("protect", section.protect)),
        Denial("builtin.protect", "protected", built_in(builtin.PROTECTED), liftable=True),
    )
    anchored = [anchored_at(key, text) for key in ("hide", "protect") for text in getattr(section, key)]
    anywhere = [(("/",), f"**/{text}") for text in (*builtin.HIDDEN, *builtin.PROTECTED) if text[0] == "."]
    built_in_waypoints = [_outside_dependencies(pattern, bases) for pattern in waypoints(anywhere)]
    all_waypoints = Patterns((*waypoints(anchored), *built_in_waypoints))
    lifted = Patterns(tuple(p for each in from_policy("except", section.lift) for p in each.patterns))
    return Files(grants, aliases, denials, lifted, all_waypoints, home)


def _outside_dependencies(pattern: Pattern, grants: Sequence[str]) -> Pattern:
    """Make the pattern skip dependency folders inside the grants. It still holds in a grant that itself lies in one."""
    if not grants:
        return pattern
    roots = "|".join(re.escape(grant.rstrip("/")) for grant in grants)
    folders = "|".join(builtin.DEPENDENCY_FOLDERS)
    return replace(pattern, regex=f"(?![^/]+(?:{roots})/(?:.*/)?(?:{folders})/.){pattern.regex}")


def _grants(
    section: FilesSection, reader: Reader, warnings: list[str], where: Where
) -> tuple[tuple[Grant, ...], tuple[tuple[str, str], ...]]:
    """Return the grants, and the aliases from each path as it was spelt to its real path."""
    writable = [os.path.realpath(path) for path in section.write]
    grants: dict[str, Grant] = {}
    aliases: dict[str, str] = {}
    for key, paths in (("write", section.write), ("read", section.read)):
        for index, spelt in enumerate(paths):
            try:
                real = real_path(spelt, reader.writable)
                if os.path.exists(real) and not os.path.isdir(real):
                    raise BadValue(f"{spelt} is not a directory", "Grant the directory that holds it.")
            except BadValue as bad:
                raise reader.error((*where, key, index), bad.problem, bad.fix) from None
            if not os.path.isdir(real):
                warnings.append(f"{spelt} does not exist, so it is not granted. Create it and restart.")
                # A missing read grant inside a write grant is kept: it makes that path read-only.
                if key == "write" or not any(within(real, other) for other in writable):
                    continue
            grants.setdefault(real, Grant(real, write=key == "write"))
            if real != spelt:
                aliases[spelt] = real
    return tuple(grants.values()), _longest_first(aliases)


def real_path(spelt: str, writable: Sequence[str]) -> str:
    """Resolve a path from the policy, unless a link that the model could have made leads it elsewhere."""
    real = os.path.realpath(spelt)
    for link in _links_on_the_way(spelt):
        enclosing_grants = [other for other in writable if within(os.path.dirname(link), other)]
        if enclosing_grants and not any(within(real, other) for other in enclosing_grants):
            raise BadValue(
                f"{link} is a symbolic link inside a write grant or a program's home, "
                "where the model could redirect it",
                f"If you mean {real}, name that path.",
            )
    return real


def _links_on_the_way(spelt: str) -> list[str]:
    """Return every symbolic link that is followed to resolve the path, including those in other links' targets."""
    links: list[str] = []
    paths = [spelt]
    for path in paths:
        reached = "/"
        for name in filter(None, path.split("/")):
            step = join(reached, name)
            if os.path.islink(step) and step not in links:
                links.append(step)
                paths.append(os.path.join(reached, os.readlink(step)))
            reached = os.path.realpath(step)
    return links


def _longest_first(aliases: dict[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(aliases.items(), key=lambda alias: -len(alias[0])))


def anchor(text: str, bases: tuple[str, ...], home: str) -> tuple[tuple[str, ...], str]:
    """Return the folders that a pattern is anchored at, and the pattern relative to them."""
    sign, body = ("!", text[1:]) if text.startswith("!") else ("", text)
    if body.startswith(("~/", "/")):
        start, rest = (home, body[2:]) if body[0] == "~" else ("/", body[1:])
        names = rest.rstrip("/").split("/")
        literal_names = list(takewhile(lambda name: not _WILDCARD.search(name), names[:-1]))
        folder = os.path.realpath(os.path.join(start, *literal_names))
        tail = "/".join(names[len(literal_names) :])
        if body[0] == "~" or any(within(join(folder, tail), base) for base in bases):
            ending = "/" if body.endswith("/") else ""
            return (folder,), f"{sign}/{tail}{ending}"
    return bases, text


def waypoints(anchored: Iterable[tuple[tuple[str, ...], str]]) -> Iterator[Pattern]:
    """Yield a pattern for each folder that these patterns pass through, such as `.vscode` for `.vscode/tasks.json`."""
    for bases, text in anchored:
        names = text.rstrip("/").split("/")
        for count, name in enumerate(names[:-1], 1):
            if name not in ("", ".", "**") and not text.startswith("!"):
                yield gitignore("/" + "/".join(names[:count]), bases, text)


def narrow(files: Files, directories: Sequence[str], warnings: list[str]) -> Files:
    """Keep only what lies in `directories`. Patterns stay anchored where the policy put them."""
    grants: dict[str, Grant] = {}
    aliases = dict(files.aliases)
    for spelt in directories:
        real = os.path.realpath(spelt)
        outer = files.grant_for(real)
        if outer is None:
            allowed = ", ".join(grant.path for grant in files.grants) or "none"
            raise BadValue(f"{spelt} is outside the policy's grants", f"Name a directory inside: {allowed}.")
        if not os.path.isdir(real):
            warnings.append(f"{spelt} does not exist, so it is not granted. Create it and restart.")
            continue
        grants[real] = Grant(real, outer.write)
        grants |= {inner.path: inner for inner in files.grants if within(inner.path, real)}
        if real != files.absolute(spelt):
            aliases[spelt] = real
    return replace(files, grants=tuple(grants.values()), aliases=_longest_first(aliases))


def read_only(files: Files) -> Files:
    return replace(files, grants=tuple(Grant(grant.path, write=False) for grant in files.grants))


def with_real_remotes(document: Document, reader: Reader) -> Document:
    """Resolve the links in each local remote's path, since local remotes are compared by their real paths."""
    if not document.git:
        return document
    rules = list(document.git.remotes)
    for index, rule in enumerate(rules):
        if rule.url.startswith("/"):
            try:
                rules[index] = replace(rule, url=real_path(rule.url, reader.writable))
            except BadValue as bad:
                raise reader.error(("git", "remotes", index, "url"), bad.problem, bad.fix) from None
    return replace(document, git=replace(document.git, remotes=tuple(rules)))
