"""The programs, hooks and third-party servers of a policy, under the ceiling."""

import os
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from stockade_policy import commands, scalars
from stockade_policy.ceiling.entries import GRAMMAR, Entries, with_read_only_folders
from stockade_policy.ceiling.listed import ANY, as_listed
from stockade_policy.ceiling.reading import Ceiling
from stockade_policy.decision import allow
from stockade_policy.loading.reader import Where
from stockade_policy.model import Command, Document, Git, Program, Server


def programs_of(ceiling: Ceiling) -> dict[str, Program] | None:
    """For each call to be decided by too. An entry that says nothing of its arguments allows any."""
    if not ceiling.document.command or not ceiling.reader.has(("command", "programs")):
        return None
    return {
        key: program
        if any(ceiling.reader.has(("command", "programs", key, name)) for name in GRAMMAR)
        else replace(program, arguments="any")
        for key, program in ceiling.document.command.programs.items()
    }


def _subcommands(key: str, programs: Mapping[str, Program], listed: Mapping[str, Program]) -> Iterator[str]:
    """The ceiling's longer keys, such as `npm publish`, whose commands would run under the policy's rule `key`."""
    program, words = programs[key], key.split()
    for longer in listed:
        argv = (*words[:1], *longer.split()[1:])
        rest = argv[len(words) :]
        if rest and commands.find(programs, argv) == key and commands.find(listed, as_listed(listed, argv)) == longer:
            is_exact = any(form[: len(rest)] == rest for form in program.exact or ())
            if is_exact or not commands.decide_command({key: program}, argv, allow).denied:
                yield longer


class Programs(Entries):
    def apply(self, document: Document) -> Document:
        if git := document.git:
            where = ("git", "hooks")
            hooks = self._entry(git.hooks, (self._top.git or Git()).hooks, where, where)
            document = replace(document, git=replace(git, hooks=hooks))
        if document.command:
            listed = programs_of(self._ceiling)
            programs = {key: self._program(key, document.command.programs, listed) for key in document.command.programs}
            document = replace(document, command=Command(programs))
        self._check_groups(document)
        return replace(document, servers={name: self._server(name, each) for name, each in document.servers.items()})

    def _program(self, key: str, programs: dict[str, Program], listed: dict[str, Program] | None) -> Program:
        section = ("command", "programs")
        program = programs[key]
        words = as_listed(listed, key.split()) if listed and key.split() else ()
        above = commands.find(listed or {}, words) or ANY
        self._require(listed is None or above in listed, (*section, key), "this program", section)
        entry = (listed or {}).get(above, Program(arguments="any"))
        if entry.arguments != "any":
            self._check_arguments(key, words, program, {above: entry}, (*section, above))
        program = self._sandbox(key, program, above, entry)
        for longer in _subcommands(key, programs, listed or {}):
            program = self._sandbox(key, program, longer, (listed or {})[longer])
        return program

    def _sandbox(self, key: str, program: Program, above: str, entry: Program) -> Program:
        section = ("command", "programs")
        # The history has every file that was ever committed, hidden or not.
        shows_hidden = program.git == "read" and entry.git != "read" and self._top.files.hide
        self._require(not shows_hidden, (*section, key, "git"), "reading git's history", ("files", "hide"))
        # A shared file is written in place and unrecorded, which a bound of `write: staged` forbids.
        if self._says((*section, above, "write")) and not self._says((*section, above, "shared")):
            is_allowed = not program.shared or entry.write is True
            self._require(is_allowed, (*section, key, "shared"), "writing in place", (*section, above, "write"))
        return self._entry(program, entry, (*section, key), (*section, above))

    def _check_arguments(
        self, key: str, start: Sequence[str], program: Program, above: dict[str, Program], bound: Where
    ) -> None:
        """For a clear error. Each call is decided by the ceiling's entry too."""
        where = ("command", "programs", key)
        (entry,) = above.values()
        for index, words in enumerate(program.exact or ()):
            decision = commands.decide_command(above, (*start, *words), allow)
            self._require(not decision.denied, (*where, "exact", index), "this command", bound)
        self._require(set(program.flags) <= set(entry.flags), (*where, "flags"), "a flag", bound)
        self._require(program.options.keys() <= entry.options.keys(), (*where, "options"), "an option", bound)
        is_wider = program.arguments == "any" or (program.arguments and not entry.arguments)
        self._require(not is_wider, (*where, "arguments"), "this kind of argument", bound)

    def _server(self, name: str, server: Server) -> Server:
        listed = self._top.servers
        where = ("servers", name)
        above = name if name in listed else ANY
        self._require(above in listed or not self._says(("servers",)), where, "this server", ("servers",))
        entry = listed.get(above, Server())
        bound = ("servers", above)
        is_named = self._says((*bound, "command")) or self._says((*bound, "url"))
        for key in ("command", "url") if is_named else ():
            self._require(getattr(server, key) == getattr(entry, key), (*where, key), "this", (*bound, key))
        self._check_kind(server, where, bound)
        self._check_lone_files(server, entry, where, bound)
        for tool, rules in entry.arguments.items():
            kept = rules.items() <= server.arguments.get(tool, {}).items()
            self._require(kept, (*where, "arguments"), f"not limiting {tool}", (*bound, "arguments", tool))
        if (entry.read_only or entry.arguments) and not self._says((*bound, "prefix")):
            # These rules also match a tool by its offered name, so a chosen prefix could turn them to other tools.
            self._require(server.prefix in (None, "", f"{name}_"), (*where, "prefix"), "another prefix", bound)
        if server.url and not entry.url:
            self._check_endpoints([scalars.endpoint_of(server.url)], (*where, "url"), entry, bound)
        return with_read_only_folders(self._entry(server, entry, where, bound), entry)

    def _check_kind(self, server: Server, where: Where, bound: Where) -> None:
        """`env` does not bind a remote server, nor `headers` a local one."""
        kind, own, other = ("command", "env", "headers") if server.url is None else ("url", "headers", "env")
        is_bound = self._says((*bound, own)) or not self._says((*bound, other))
        self._require(is_bound, (*where, kind), f"a server with a `{kind}`, which has no `{other}`,", (*bound, other))

    def _check_lone_files(self, server: Server, entry: Server, where: Where, bound: Where) -> None:
        """A single file gets no layer."""
        if entry.in_place or not self._says((*bound, "in_place")):
            return
        listed = set(map(os.path.realpath, entry.write))
        for index, path in enumerate(server.write):
            is_allowed = not os.path.isfile(path) or os.path.realpath(path) in listed
            what = "a single file, which is written in place,"
            self._require(is_allowed, (*where, "write", index), what, (*bound, "in_place"))

    def _check_groups(self, document: Document) -> None:
        """Before any member comes, and with the group's own line."""
        for group_name, group in document.http.groups.items():
            for name, own in group.servers.items():
                above = name if name in self._top.servers else ANY
                entry = self._top.servers.get(above, Server())
                where = ("http", "groups", group_name, "servers", name)
                self._variables(own.env, entry.env, (*where, "env"), ("servers", above, "env"))
                self._variables(own.headers, entry.headers, (*where, "headers"), ("servers", above, "headers"))
