"""Checks a policy's programs, hooks and third-party servers against the ceiling."""

import os
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from stockade_policy import commands, scalars
from stockade_policy.ceiling.entries import COMMAND_LINE_KEYS, Entries, with_read_only_folders
from stockade_policy.ceiling.listed import ANY, as_listed
from stockade_policy.ceiling.reading import Ceiling
from stockade_policy.decision import allow
from stockade_policy.loading.reader import Where
from stockade_policy.model import Command, Document, Git, Program, Server


def programs_of(ceiling: Ceiling) -> dict[str, Program] | None:
    """Return the ceiling's program rules, which each call must pass too. None if the ceiling does not limit programs.

    An entry that says nothing about arguments allows any.
    """
    if not ceiling.document.command or not ceiling.reader.has(("command", "programs")):
        return None
    programs = {}
    for key, program in ceiling.document.command.programs.items():
        limits_arguments = any(ceiling.reader.has(("command", "programs", key, name)) for name in COMMAND_LINE_KEYS)
        programs[key] = program if limits_arguments else replace(program, arguments="any")
    return programs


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
            hooks = self._apply_entry(git.hooks, (self._ceiling_document.git or Git()).hooks, where, where)
            document = replace(document, git=replace(git, hooks=hooks))
        if document.command:
            listed = programs_of(self._ceiling)
            programs = {
                key: self._apply_to_program(key, document.command.programs, listed) for key in document.command.programs
            }
            document = replace(document, command=Command(programs))
        self._check_groups(document)
        return replace(
            document, servers={name: self._apply_to_server(name, each) for name, each in document.servers.items()}
        )

    def _apply_to_program(self, key: str, programs: dict[str, Program], listed: dict[str, Program] | None) -> Program:
        section = ("command", "programs")
        program = programs[key]
        words = as_listed(listed, key.split()) if listed and key.split() else ()
        ceiling_key = commands.find(listed or {}, words) or ANY
        self._require(listed is None or ceiling_key in listed, (*section, key), "this program", section)
        entry = (listed or {}).get(ceiling_key, Program(arguments="any"))
        if entry.arguments != "any":
            self._check_arguments(key, words, program, {ceiling_key: entry}, (*section, ceiling_key))
        program = self._apply_to_sandbox(key, program, ceiling_key, entry)
        for longer in _subcommands(key, programs, listed or {}):
            program = self._apply_to_sandbox(key, program, longer, (listed or {})[longer])
        return program

    def _apply_to_sandbox(self, key: str, program: Program, ceiling_key: str, entry: Program) -> Program:
        section = ("command", "programs")
        # The history has every file that was ever committed, hidden or not.
        shows_hidden = program.git == "read" and entry.git != "read" and self._ceiling_document.files.hide
        self._require(not shows_hidden, (*section, key, "git"), "reading git's history", ("files", "hide"))
        # A shared file is written in place and unrecorded, which a bound of `write: staged` forbids.
        bound = (*section, ceiling_key)
        if self._ceiling_sets((*bound, "write")) and not self._ceiling_sets((*bound, "shared")):
            is_allowed = not program.shared or entry.write is True
            self._require(is_allowed, (*section, key, "shared"), "writing in place", (*bound, "write"))
        return self._apply_entry(program, entry, (*section, key), bound)

    def _check_arguments(
        self, key: str, start: Sequence[str], program: Program, entries: dict[str, Program], bound: Where
    ) -> None:
        """Refuse arguments that exceed the ceiling at load, for a clear error.

        Each call is checked against the ceiling too.
        """
        where = ("command", "programs", key)
        (entry,) = entries.values()
        for index, words in enumerate(program.exact or ()):
            decision = commands.decide_command(entries, (*start, *words), allow)
            self._require(not decision.denied, (*where, "exact", index), "this command", bound)
        self._require(set(program.flags) <= set(entry.flags), (*where, "flags"), "a flag", bound)
        self._require(program.options.keys() <= entry.options.keys(), (*where, "options"), "an option", bound)
        is_wider = program.arguments == "any" or (program.arguments and not entry.arguments)
        self._require(not is_wider, (*where, "arguments"), "this kind of argument", bound)

    def _apply_to_server(self, name: str, server: Server) -> Server:
        listed = self._ceiling_document.servers
        where = ("servers", name)
        ceiling_key = name if name in listed else ANY
        self._require(ceiling_key in listed or not self._ceiling_sets(("servers",)), where, "this server", ("servers",))
        entry = listed.get(ceiling_key, Server())
        bound = ("servers", ceiling_key)
        is_named = self._ceiling_sets((*bound, "command")) or self._ceiling_sets((*bound, "url"))
        if is_named:
            for key in ("command", "url"):
                self._require(getattr(server, key) == getattr(entry, key), (*where, key), "this", (*bound, key))
        self._check_kind(server, where, bound)
        self._check_lone_files(server, entry, where, bound)
        for tool, rules in entry.arguments.items():
            keeps_rules = rules.items() <= server.arguments.get(tool, {}).items()
            self._require(keeps_rules, (*where, "arguments"), f"not limiting {tool}", (*bound, "arguments", tool))
        if (entry.read_only or entry.arguments) and not self._ceiling_sets((*bound, "prefix")):
            # These rules also match a tool by its offered name, so a chosen prefix could turn them to other tools.
            self._require(server.prefix in (None, "", f"{name}_"), (*where, "prefix"), "another prefix", bound)
        if server.url and not entry.url:
            self._check_endpoints([scalars.endpoint_of(server.url)], (*where, "url"), entry, bound)
        return with_read_only_folders(self._apply_entry(server, entry, where, bound), entry)

    def _check_kind(self, server: Server, where: Where, bound: Where) -> None:
        """Refuse a kind of server that would escape the ceiling.

        `env` does not limit a remote server, nor `headers` a local one.
        """
        kind, own, other = ("command", "env", "headers") if server.url is None else ("url", "headers", "env")
        is_bound = self._ceiling_sets((*bound, own)) or not self._ceiling_sets((*bound, other))
        self._require(is_bound, (*where, kind), f"a server with a `{kind}`, which has no `{other}`,", (*bound, other))

    def _check_lone_files(self, server: Server, entry: Server, where: Where, bound: Where) -> None:
        """If the ceiling forbids `in_place`, refuse write grants on single files, which get no layer."""
        if entry.in_place or not self._ceiling_sets((*bound, "in_place")):
            return
        listed = set(map(os.path.realpath, entry.write))
        for index, path in enumerate(server.write):
            is_allowed = not os.path.isfile(path) or os.path.realpath(path) in listed
            what = "a single file, which is written in place,"
            self._require(is_allowed, (*where, "write", index), what, (*bound, "in_place"))

    def _check_groups(self, document: Document) -> None:
        """Check each group's variables and headers before any member connects, so an error names the group's line."""
        for group_name, group in document.http.groups.items():
            for name, own in group.servers.items():
                ceiling_key = name if name in self._ceiling_document.servers else ANY
                entry = self._ceiling_document.servers.get(ceiling_key, Server())
                where = ("http", "groups", group_name, "servers", name)
                self._variables(own.env, entry.env, (*where, "env"), ("servers", ceiling_key, "env"))
                self._variables(own.headers, entry.headers, (*where, "headers"), ("servers", ceiling_key, "headers"))
