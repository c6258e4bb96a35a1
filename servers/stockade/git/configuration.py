"""The user's and the repository's git configuration, and the part of it that git may see in a sandbox.

Keys pass only if they are listed here. None of them names a program, and a path passes only if it is checked.
"""

import os
import re
from dataclasses import dataclass
from functools import cached_property

from stockade.calls.text import encodable
from stockade.calls.tool import Failure
from stockade.git.job import Config, Layout
from stockade.git.worker.discovery import Territory, small_file
from stockade.guards.stamp import stamp
from stockade.monitor import host
from stockade_policy.files import decide_path
from stockade_policy.paths import join, within

_HARMLESS = re.compile(
    r"""core\.(repositoryformatversion|filemode|symlinks|ignorecase|precomposeunicode|autocrlf|eol|safecrlf|quotepath
        |abbrev|sparsecheckout(cone)?|logallrefupdates|sharedrepository|trustctime|checkstat|splitindex|commentchar
        |untrackedcache|whitespace|compression|bigfilethreshold|preloadindex)
    |extensions\.(?!worktreeconfig$)\w+ | index\.\w+ | feature\.manyfiles | advice\.\w+
    |(user|author|committer)\.(name|email|useconfigonly)
    |diff\.(algorithm|renames|renamelimit|indentheuristic|noprefix|mnemonicprefix|ignoresubmodules|interhunkcontext)
    |diff\..+\.(xfuncname|binary) | status\.(showuntrackedfiles|renames|showstash|aheadbehind)
    |branch\.sort | branch\..+\.(remote|merge) | remote\..+\.(fetch|promisor|partialclonefilter|tagopt)
    |merge\.(ff|conflictstyle|renames|renamelimit|renormalize|log) | submodule\..+\.(ignore|active)""",
    re.VERBOSE,
)
_FILTER = re.compile(r"filter\.(.+)\.(?:clean|smudge|process|required)")
# These tools write their definitions into the repository, where we do not take a program from.
_KNOWN_FILTERS = {
    "lfs": {"clean": "git-lfs clean -- %f", "smudge": "git-lfs smudge -- %f", "process": "git-lfs filter-process"},
    "git-crypt": {"clean": "git-crypt clean", "smudge": "git-crypt smudge"},
}
_USER_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
_PUBLIC_KEY = re.compile(r"(?:key::)?((?:ssh|ecdsa|sk)-[\w@.-]+ AAAA[\w+/=]+)")


@dataclass(frozen=True)
class Entry:
    key: str
    value: str
    trusted: bool  # the user's, not the repository's


def _user_folder() -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")


class Configuration:
    def __init__(self, listing: str, layout: Layout, territory: Territory, filters: tuple[str, ...]) -> None:
        self.layout, self._territory, self._filters = layout, territory, filters
        self.entries: list[Entry] = []
        self.notice = ""
        sources = [join(layout.git_dir, name) for name in ("HEAD", "config.worktree")]
        sources += [os.path.expanduser("~/.gitconfig"), join(_user_folder(), "config")]
        fields = listing.split("\0")
        allowed: dict[str, bool] = {}
        for scope, origin, pair in zip(fields[0::3], fields[1::3], fields[2::3], strict=False):
            key, has_value, value = pair.partition("\n")
            source, trusted = origin.removeprefix("file:"), scope not in ("local", "worktree")
            if source not in allowed:
                allowed[source] = self._readable(os.path.realpath(source))
            if trusted or allowed[source]:
                self.entries.append(Entry(key, value if has_value else "true", trusted))
            else:
                self.notice = "The repository includes configuration from outside the grants. That was ignored."
        self._sources = [*sources, *allowed, *map(self._user_file, _USER_FILES)]
        self._stamps = list(map(stamp, self._sources))

    @property
    def current(self) -> bool:
        return list(map(stamp, self._sources)) == self._stamps

    def _readable(self, path: str) -> bool:
        ours = any(within(path, folder) for folder in (self.layout.git_dir, self.layout.common_dir))
        return ours or not decide_path(self._territory.files, path, "read").denied

    def values(self, key: str, *, trusted: bool = False) -> list[str]:
        return [entry.value for entry in self.entries if entry.key == key and (entry.trusted or not trusted)]

    def get(self, key: str, *, trusted: bool = False) -> str:
        return ["", *self.values(key, trusted=trusted)][-1]

    def _user_file(self, key: str) -> str:
        return os.path.expanduser(self.get(key, trusted=True)) or join(_user_folder(), _USER_FILES[key])

    @cached_property
    def hooks(self) -> str:
        setting = os.path.expanduser(self.get("core.hookspath"))
        folder = os.path.join(self.layout.top, setting) if setting else join(self.layout.common_dir, "hooks")
        return os.path.normpath(folder)

    @property
    def signs(self) -> bool:
        return self.get("commit.gpgsign").lower() not in ("", "false", "no", "off", "0")

    def _signing(self) -> tuple[list[tuple[str, str]], str]:
        """The settings that sign through the agent, or why that cannot be done. No private key is passed on."""
        if not self.signs:
            return [], ""
        named = self.get("user.signingkey")
        path = os.path.join(self.layout.top, os.path.expanduser(named.removesuffix(".pub") + ".pub"))
        key = _PUBLIC_KEY.match(named) or _PUBLIC_KEY.match(small_file(path))
        settings = [("commit.gpgsign", "true"), ("gpg.format", "ssh")]
        if self.get("gpg.format") != "ssh":
            return settings, "only SSH signatures work in the sandbox: set gpg.format to ssh"
        if not key:
            return settings, "user.signingkey does not lead to a public key (a .pub file, or key::...)"
        if not os.path.exists(os.environ.get("SSH_AUTH_SOCK", "")):
            return settings, "there is no SSH agent: start Stockade with SSH_AUTH_SOCK set, and run ssh-add"
        return [*settings, ("user.signingkey", key[1] if key[1].startswith("ssh-") else f"key::{key[1]}")], ""

    @cached_property
    def for_worker(self) -> Config:
        settings = [(entry.key, entry.value) for entry in self.entries if _HARMLESS.fullmatch(entry.key)]
        defined = [(found[1], entry) for entry in self.entries if (found := _FILTER.fullmatch(entry.key))]
        runnable = []
        for name in self._filters:
            own = [(entry.key, entry.value) for owner, entry in defined if owner == name and entry.trusted]
            if own := own or [(f"filter.{name}.{step}", line) for step, line in _KNOWN_FILTERS.get(name, {}).items()]:
                settings += [*own, (f"filter.{name}.required", "true")]
                runnable.append(name)
        files = {}
        for key in _USER_FILES:
            named = os.path.realpath(os.path.join(self.layout.top, os.path.expanduser(self.get(key))))
            if self.get(key) != self.get(key, trusted=True) and self._readable(named):
                settings.append((key, named))
            else:
                files[key] = os.fsencode(small_file(self._user_file(key)))
        signing, cannot_sign = self._signing()
        folders = {self.hooks, os.path.realpath(self.hooks)} - {self.layout.top}
        return Config(
            tuple((encodable(key), encodable(value)) for key, value in (*settings, *signing)),
            files,
            tuple(runnable),
            tuple({encodable(name) for name, _ in defined} - set(runnable)),
            tuple(map(encodable, folders)) if self.get("core.hookspath") else (),
            cannot_sign,
        )


async def read(layout: Layout, territory: Territory, filters: tuple[str, ...]) -> Configuration:
    """`git config --list` only parses. It is asked inside the repository so that `includeIf` holds."""
    listing = ("config", "--list", "--null", "--show-scope", "--show-origin")
    code, out, errors = await host.ask([host.program("git"), "--no-pager", f"--git-dir={layout.git_dir}", *listing])
    if code or "local\0" not in out:
        # Git's own message could quote an included file that is not granted.
        line = re.search(r"bad config line \d+", errors)
        cause = line[0] if line else "it is damaged, or too new for this git"
        raise Failure(f"Git cannot read the repository at {layout.top}: {cause}. The user can run `git status` there.")
    return Configuration(out, layout, territory, filters)
