"""The person's and the repository's git configuration, and the part of it that git may see when it does the work."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable
from functools import cached_property, partial
from typing import NamedTuple

from stockade.calls.text import encodable
from stockade.calls.tool import Failure
from stockade.git.job import Config, Layout, Setup, Signing
from stockade.git.worker.environment import write_config
from stockade.guards import git_config
from stockade.guards.git_config import Pair, Settings
from stockade.guards.git_directories import pointer_in, read_small
from stockade.guards.git_settings import FILTER, HARMLESS, PUBLIC_KEY, Personal, applicable, private_key_path
from stockade.guards.stamp import Stamp, stamp
from stockade_policy.files import decide_path
from stockade_policy.paths import join, within_any

# These tools define their filters in the repository's configuration. No program is ever taken from there, so their
# definitions are built in.
_KNOWN_FILTERS = {
    "lfs": {"clean": "git-lfs clean -- %f", "smudge": "git-lfs smudge -- %f", "process": "git-lfs filter-process"},
    "git-crypt": {"clean": "git-crypt clean", "smudge": "git-crypt smudge"},
}
_USER_FILES = ("core.excludesfile", "core.attributesfile")
_CONDITION_MARKER = "stockade.holds"
_ABOUT_REMOTES = ("remote.", "url.", "credential.", "lfs.url", "lfs.pushurl")
_SIGNING_SWITCHES = ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated")
_SIGNER = re.compile(r"gpg\.(\w+\.)?(program|defaultkeycommand)")


def _filter_defined_by(key: str) -> str | None:
    found = FILTER.fullmatch(key)
    return found[1] if found else None


class _Listing(NamedTuple):
    """What git says about a repository's configuration."""

    settings: list[tuple[str, Pair]]  # each with the file that it is in
    conditions: list[str]  # those of the person's `includeIf` conditions that hold
    inputs: list[tuple[Stamp, bytes]]  # the state of the repository's configuration files before git read them

    @property
    def has_includes(self) -> bool:
        return any(git_config.include_condition(key) is not None for _, (key, _) in self.settings)


class Configuration:
    def __init__(
        self, setup: Setup, personal: Personal, layout: Layout, earlier: "Configuration | None" = None
    ) -> None:
        """`earlier` is the same repository's. It spares a run of git if all that git would read is the same."""
        self._setup = setup
        self._files = setup.guards.files
        self._personal = personal
        self._layout = layout
        self._notice = ""
        own_files = (join(layout.common_dir, "config"), join(layout.git_dir, "config.worktree"))
        self._stamps = {path: stamp(path) for path in (*own_files, join(layout.git_dir, "HEAD"))}
        inputs = [(self._stamps[path], read_small(path)) for path in own_files]
        self._listing: _Listing = (earlier and earlier._listing_for(inputs)) or self._list(inputs)
        self.conditions = self._listing.conditions
        self._settings: list[Pair] = []
        self._trusted: list[Pair] = []  # the person's own settings, from outside the write grants
        self.untrusted: list[Pair] = []  # the repository's settings, and those included from a write grant
        of_repository = self._from_readable_files(self._listing.settings)
        for setting in applicable(personal.settings, self.conditions):
            if setting.key == "include.path":  # it lies in a write grant, so the monitor has not read it
                self._add(self._read_included(setting.value), trusted=False)
            else:
                self._add([(setting.key, setting.value)], trusted=True)
        self._add(of_repository, trusted=False)

    def _add(self, pairs: list[Pair], *, trusted: bool) -> None:
        self._settings += pairs
        if trusted:
            self._trusted += pairs
        else:
            self.untrusted += pairs

    @property
    def is_current(self) -> bool:
        return all(stamp(path) == old for path, old in self._stamps.items())

    def _run_git(self, global_file: str, *words: str) -> str:
        """Run git to parse configuration. It is told the repository, so that it can evaluate `includeIf`."""
        argv = [self._setup.guards.git, "--no-pager", f"--git-dir={self._layout.git_dir}"]
        argv += [f"--work-tree={self._layout.top}", *words]
        env = {"HOME": self._files.home, "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": global_file, "LC_ALL": "C"}
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env=env, cwd="/")
        if done.returncode:
            # Git's own message could quote an included file that is hidden.
            line = re.search(rb"bad config line \d+", done.stderr)
            raise self._unreadable(line[0].decode() if line else "it is damaged, or too new for this git")
        return os.fsdecode(done.stdout)

    def _unreadable(self, cause: str) -> Failure:
        top = self._layout.top
        return Failure(f"Git cannot read the repository at {top}: {cause}. The user can run `git status` there.")

    def _listing_for(self, inputs: list[tuple[Stamp, bytes]]) -> _Listing | None:
        """Return the listing if it was made from `inputs`, and depends on no other file and not on the branch."""
        depends_on_branch = any(condition.startswith("onbranch:") for condition in self._personal.conditions)
        if depends_on_branch or self._listing.has_includes or self._listing.inputs != inputs:
            return None
        return self._listing

    def _list(self, inputs: list[tuple[Stamp, bytes]]) -> _Listing:
        """Have git list the repository's settings.

        To learn in the same run which of the person's `includeIf` conditions hold, each condition includes a file that
        sets a marker to its number.
        """
        with tempfile.TemporaryDirectory(prefix="stockade-git-") as scratch:
            includes = []
            for number, condition in enumerate(self._personal.conditions):
                write_config(f"{scratch}/{number}", [(_CONDITION_MARKER, str(number))])
                includes.append((f"includeIf.{condition}.path", f"{scratch}/{number}"))
            write_config(f"{scratch}/config", includes)
            listed = git_config.read_with_files(partial(self._run_git, f"{scratch}/config"))
        own = []
        conditions = []
        for source, (key, value) in listed:
            if os.path.dirname(source) != scratch:
                own.append((source, (key, value)))
            elif key == _CONDITION_MARKER:
                conditions.append(self._personal.conditions[int(value)])
        if not own:
            raise self._unreadable("it is damaged, or too new for this git")
        return _Listing(own, conditions, inputs)

    def _read_included(self, path: str) -> list[Pair]:
        self._stamps[path] = stamp(path)
        if not os.path.isfile(path):
            return []
        return self._from_readable_files(git_config.read_with_files(partial(self._run_git, path), only_global=True))

    def _from_readable_files(self, listed: Iterable[tuple[str, Pair]]) -> list[Pair]:
        """Keep only the settings from the repository's own files, or from files that the model may read anyway.

        Otherwise an include could leak the content of a hidden file.
        """
        admitted = []
        readable: dict[str, bool] = {}
        for source, (key, value) in listed:
            sources = [source]
            if git_config.include_condition(key) is not None:
                sources.append(os.path.join(os.path.dirname(source), self._expand(value)))
            for path in sources:
                if path not in readable:
                    self._stamps.setdefault(path, stamp(path))
                    readable[path] = self._readable(os.path.realpath(path))
            if readable[source]:
                admitted.append((key, value))
        if not all(readable.values()):
            self._notice = "The repository includes configuration from outside the grants. That was ignored."
        return admitted

    def _readable(self, path: str) -> bool:
        is_in_git_directory = within_any(path, (self._layout.git_dir, self._layout.common_dir))
        return is_in_git_directory or not decide_path(self._files, path, "read").denied

    def _expand(self, path: str) -> str:
        return self._files.home + path[1:] if path.startswith("~/") else path

    def _path(self, value: str) -> str:
        return os.path.join(self._layout.top, self._expand(value))

    def _get(self, key: str) -> str:
        return git_config.get(self._settings, key)

    @property
    def hooks_folder(self) -> str:
        setting = self._get("core.hookspath")
        return os.path.normpath(self._path(setting)) if setting else join(self._layout.common_dir, "hooks")

    @property
    def remotes(self) -> Settings:
        return tuple((key, value) for key, value in self.untrusted if key.startswith(_ABOUT_REMOTES))

    @property
    def default_remote(self) -> str:
        branch = pointer_in(read_small(join(self._layout.git_dir, "HEAD"))).removeprefix("ref: refs/heads/")
        return self._get(f"branch.{branch}.remote") or "origin"

    @property
    def signing(self) -> Signing | None:
        switches = tuple(key for key in _SIGNING_SWITCHES if git_config.boolean(self._settings, key))
        if not switches:
            return None
        kind = self._get("gpg.format") or "openpgp"
        key = self._get("user.signingkey")
        ignored = next((name for name, _ in self.untrusted if _SIGNER.fullmatch(name)), "")
        if kind != "ssh" or not key:
            return Signing(switches, kind, key, ignored=ignored)
        if not (public := PUBLIC_KEY.match(key)):
            key = self._path(key)
            # Otherwise an agent would sign with a key that the model can read.
            if not self._model_can_read(private_key_path(key)):
                public = PUBLIC_KEY.match(pointer_in(read_small(key.removesuffix(".pub") + ".pub")))
        return Signing(switches, kind, key, public[1] if public else "", ignored)

    def _model_can_read(self, path: str) -> bool:
        return os.path.isfile(path) and not decide_path(self._files, os.path.realpath(path), "read").denied

    @cached_property
    def for_git(self) -> Config:
        """The configuration that git gets: harmless settings, and the filters that the policy lists."""
        settings = [(key, value) for key, value in self._settings if HARMLESS.fullmatch(key)]
        runnable = []
        for name in self._setup.filters:
            personal = [(key, value) for key, value in self._trusted if _filter_defined_by(key) == name]
            built_in = [(f"filter.{name}.{step}", line) for step, line in _KNOWN_FILTERS.get(name, {}).items()]
            if personal or built_in:
                settings += [*(personal or built_in), (f"filter.{name}.required", "true")]
                runnable.append(name)
        files = {}
        for key in _USER_FILES:
            named = self._get(key)
            if named and self._readable(path := os.path.realpath(self._path(named))):
                settings.append((key, path))
            else:
                files[key] = self._personal.files.get(git_config.get(self._trusted, key) or key, b"")
        defined = (_filter_defined_by(key) for key, _ in self._settings)
        unlisted = {encodable(name) for name in defined if name} - set(runnable)
        return Config(tuple(settings), files, tuple(runnable), tuple(unlisted), self._notice, promisors=self._promisors)

    @property
    def _promisors(self) -> tuple[str, ...]:
        marked = git_config.by_subsection(self._settings, "remote", "promisor")
        names = [self._get("extensions.partialclone"), *(name for name, value in marked if git_config.is_true(value))]
        return tuple(dict.fromkeys(filter(None, names)))
