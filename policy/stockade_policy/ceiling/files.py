"""Checks a policy's directories and patterns against the ceiling's."""

import os
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from stockade_policy.ceiling.reading import Ceiling
from stockade_policy.files import CEILING_HIDE, CEILING_PROTECT, Denial, Files, Grant
from stockade_policy.loading.grants import anchor, waypoints
from stockade_policy.loading.reader import Reader, Where
from stockade_policy.model import Document, FilesSection, Hooks, Program, Server
from stockade_policy.paths import within, within_any
from stockade_policy.patterns import Pattern, Patterns, gitignore

_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")  # every sandbox can read these
_PATH_KEYS = ("write", "read", "stores", "path")

SectionWithPaths = FilesSection | Program | Hooks | Server


def sections_with_paths(document: Document) -> Iterator[tuple[Where, SectionWithPaths]]:
    """Yield each section that can name directories, with its position."""
    for name, group in document.http.groups.items():
        yield ("http", "groups", name, "files"), group.files
    yield ("files",), document.files
    if document.git:
        yield ("git", "hooks"), document.git.hooks
    if document.command:
        for name, program in document.command.programs.items():
            yield ("command", "programs", name), program
    for name, server in document.servers.items():
        yield ("servers", name), server


def _paths(path_section: SectionWithPaths, key: str) -> tuple[str, ...]:
    paths = getattr(path_section, key, ())
    return paths if isinstance(paths, tuple) else ()  # a program's `write` is a mode, not a list of paths


class CeilingFiles:
    def __init__(self, ceiling: Ceiling) -> None:
        self._ceiling = ceiling
        section = ceiling.document.files
        self._limits_folders = ceiling.reader.has(("files", "read")) or ceiling.reader.has(("files", "write"))
        writable = list(map(os.path.realpath, section.write))
        readable = [path for path in map(os.path.realpath, section.read) if path not in writable]
        self._granted = Files(
            (*(Grant(path, write=True) for path in writable), *(Grant(path, write=False) for path in readable))
        )
        # A path that the ceiling lists for one program or server may be read by any of them.
        self._listed_paths = [
            os.path.realpath(path)
            for _, path_section in sections_with_paths(ceiling.document)
            for key in _PATH_KEYS
            for path in _paths(path_section, key)
            if path.startswith("/")
        ]
        self._bases = tuple(self._listed_paths) if self._limits_folders else ("/",)
        self._anchored: list[tuple[tuple[str, ...], str]] = []
        self._hidden = self._patterns("hide")
        self._protected = self._patterns("protect")
        self._lifted = Patterns(tuple(gitignore(text, ("/",)) for text in map(_at_any_depth, section.lift)))

    def _patterns(self, key: str) -> Patterns:
        """Compile the ceiling's `hide` or `protect` list. Each pattern is labelled with its text as written.

        The patterns match at any depth, since a policy chooses where its grants begin.
        """
        patterns: list[Pattern] = []
        for index, text in enumerate(getattr(self._ceiling.document.files, key)):
            spellings = [(self._bases, _at_any_depth(text))]
            if text.lstrip("!").startswith("/"):
                spellings.append(anchor(text.strip(), ("/",), "/"))
            try:
                patterns += [gitignore(body, bases, text) for bases, body in spellings]
            except ValueError:
                problem = f"'{text}' is not a valid pattern"
                raise self._ceiling.reader.error(("files", key, index), problem, "Leave out `..`.") from None
            self._anchored += spellings
        return Patterns(tuple(patterns))

    def apply(self, files: Files) -> Files:
        """Add the ceiling's denials to `files`, and its read-only folders that lie inside write grants."""
        inner = [
            grant
            for grant in self._granted.grants
            if not grant.write and grant.path not in files.roots and within_any(grant.path, files.write_roots)
        ]
        denials = Denial(CEILING_HIDE, "hidden", self._hidden), Denial(CEILING_PROTECT, "protected", self._protected)
        return replace(
            files,
            grants=(*files.grants, *inner),
            denials=(*denials, *files.denials),
            waypoints=Patterns((*files.waypoints.patterns, *waypoints(self._anchored))),
        )

    def lets_programs_read(self, path: str) -> bool:
        return not self._limits_folders or within_any(path, (*self._listed_paths, *_SYSTEM_FOLDERS))

    def check(self, document: Document, reader: Reader) -> None:
        self._check_local_remotes(document, reader)
        for where, path_section in sections_with_paths(document):
            for key in _PATH_KEYS:
                for index, path in enumerate(_paths(path_section, key)):
                    self._check_path(reader, (*where, key, index), path, document)
            if isinstance(path_section, FilesSection):
                self._check_lifts(reader, (*where, "except"), path_section.lift, ())
            elif isinstance(path_section, Program):
                programs = self._ceiling.document.command.programs if self._ceiling.document.command else {}
                self._check_program(reader, where, path_section, programs.get(str(where[-1]), Program()))

    def _check_local_remotes(self, document: Document, reader: Reader) -> None:
        """Check local remotes like grants, since a fetch reads a folder and a push writes one.

        If the ceiling lists remotes, `settings.py` checks them against that list instead.
        """
        if not document.git or self._ceiling.reader.has(("git", "remotes")):
            return
        for index, rule in enumerate(document.git.remotes):
            if not rule.url.startswith("/"):
                continue
            where = ("git", "remotes", index, "url")
            folder = os.path.dirname(rule.url.partition("*")[0]) if "*" in rule.url else rule.url
            self._refuse_match(reader, where, rule.url, "hide", self._hidden.match(folder, is_dir=True))
            grant = self._granted.grant_for(folder)
            if self._limits_folders and not (grant and (grant.write or not rule.push)):
                raise self._ceiling.exceeded(reader, where, f"the remote {rule.url}", ("files",))

    def _check_path(self, reader: Reader, where: Where, spelt: str, document: Document) -> None:
        is_grant = where[0] in ("files", "http")
        starts = [""] if spelt.startswith("/") else [*document.files.write, *document.files.read]
        for path in (os.path.realpath(os.path.join(start, spelt)) for start in starts if spelt):
            self._refuse_match(reader, where, spelt, "hide", self._hidden.match(path, is_dir=True))
            if not self._limits_folders:
                continue
            grant = self._granted.grant_for(path)
            if where[-2] == "write":
                servers = self._ceiling.document.servers
                server_grants = servers[str(where[1])].write if where[0] == "servers" and where[1] in servers else ()
                if not (grant and grant.write) and not within_any(path, map(os.path.realpath, server_grants)):
                    raise self._ceiling.exceeded(reader, where, f"writing {spelt}", ("files", "write"))
            elif not (grant if is_grant else self.lets_programs_read(path)):
                key = "read" if self._ceiling.reader.has(("files", "read")) else "write"
                raise self._ceiling.exceeded(reader, where, f"reading {spelt}", ("files", key))

    def _refuse_match(self, reader: Reader, where: Where, text: str, key: str, match: Pattern | None) -> None:
        if match:
            index = getattr(self._ceiling.document.files, key).index(match.text)
            raise self._ceiling.exceeded(reader, where, f"'{text}'", ("files", key, index))

    def _check_program(self, reader: Reader, where: Where, program: Program, listed: Program) -> None:
        self._check_lifts(reader, (*where, "reveal"), program.reveal, listed.reveal)
        for index, text in enumerate(program.unprotect):
            match = self._protected.match(self._example_path(text), is_dir=True)
            self._refuse_match(reader, (*where, "unprotect", index), text, "protect", match)

    def _check_lifts(self, reader: Reader, where: Where, texts: Iterable[str], listed: tuple[str, ...]) -> None:
        """Refuse to lift a pattern that the ceiling enforces.

        That includes the built-in patterns, unless the ceiling's own `except` lifts them or they are among `listed`.
        """
        for index, text in enumerate(texts):
            sample = self._example_path(text)
            self._refuse_match(reader, (*where, index), text, "hide", self._hidden.match(sample, is_dir=True))
            is_plain = not set(text) & set("*?[!\\")
            is_listed = text in (*listed, *self._ceiling.document.files.lift)
            if is_listed or (is_plain and self._lifted.match(sample, is_dir=True)):
                continue
            raise self._ceiling.exceeded(reader, (*where, index), f"lifting '{text}'", ("files", "except"))

    def _example_path(self, text: str) -> str:
        """Return an example of a path that the pattern matches.

        It serves only to give a clear error: the denials hold in any case.
        """
        is_absolute = any(within(text, base) for base in self._bases)
        return os.path.normpath(text if is_absolute else os.path.join("/", *self._bases[:1], text.strip("/")))


def _at_any_depth(text: str) -> str:
    body = text.strip()
    sign = "!" if body.startswith("!") else ""
    return f"{sign}**/{body.removeprefix('!').lstrip('/')}"
