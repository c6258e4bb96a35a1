"""From a remote's name to the one place that it leads, and the policy's verdict on that."""

import os
import re
from dataclasses import dataclass

from msgspec.structs import replace

from stockade.calls.tool import Denied, require
from stockade.git.job import Located
from stockade.git.person import Person
from stockade.git.remotes.local_remote import LocalRemote, look_at
from stockade.git.tools import LOCAL_REMOTE
from stockade.guards import git_config
from stockade.guards.git_config import Settings
from stockade.monitor.sandboxes.pool import Pool
from stockade_policy import remotes
from stockade_policy.decision import deny
from stockade_policy.model import Remote
from stockade_policy.paths import within_any
from stockade_policy.remotes import Location
from stockade_policy.scalars import BadValue

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")


@dataclass(frozen=True)
class Destination:
    name: str
    location: Location  # as the repository spells it, but a local path is real
    rule: Remote
    rule_name: str
    tracked: bool  # fetches come from the same place
    person: Person
    ssh: dict[str, list[str]]  # what `ssh -G` said
    local: LocalRemote | None


class Remotes:
    def __init__(self, person: Person, located: Located, readers: Pool) -> None:
        self._person = person
        self._policy = person.policy
        self._settings = [*person.settings, *located.remotes]
        self._top = located.layout.top
        self._readers = readers

    def lfs_settings(self, name: str) -> Settings:
        keys = ("lfs.url", "lfs.pushurl", f"remote.{name}.lfsurl", f"remote.{name}.lfspushurl")
        return tuple((key, value) for key, value in self._settings if key in keys)

    def _rewritten(self, url: str, name: str) -> str | None:
        """By the longest `url.BASE.name` that the URL starts with."""
        rules = git_config.by_subsection(self._settings, "url", name)
        matching = [(base, start) for base, start in rules if url.startswith(start)]
        if not matching:
            return None
        base, start = max(matching, key=lambda rule: len(rule[1]))
        return base + url.removeprefix(start)

    def effective_url(self, name: str, *, push: bool) -> str:
        """As git would find it, after `pushurl`, `pushInsteadOf` and `insteadOf`."""
        urls = git_config.get_all(self._settings, f"remote.{name}.url")
        if not urls or not _NAME.fullmatch(name) or ".." in name:
            names = ", ".join(git_config.subsections(self._settings, "remote", "url")) or "none"
            raise Denied(
                deny("git.remotes", "`remote` must be the name of a remote, never a URL", f"Remotes: {names}.")
            )
        for_push = git_config.get_all(self._settings, f"remote.{name}.pushurl") if push else []
        if push and len(for_push or urls) > 1:
            reason = f"the remote '{name}' pushes to several URLs"
            raise Denied(deny("git.remotes", reason, "The user can give each URL a remote of its own."))
        url = (for_push or urls)[0]
        only_push = self._rewritten(url, "pushinsteadof") if push and not for_push else None
        return only_push or self._rewritten(url, "insteadof") or url

    async def _local(self, named: str) -> LocalRemote:
        writable = self._policy.writable
        local = look_at(os.path.join(self._top, os.path.expanduser(named)), writable)
        if not local.looked_at:
            local = await self._readers.step(LOCAL_REMOTE, local.path)
            if not within_any(local.path, writable):  # a link has led out again, where the worker sees nothing
                local = look_at(local.path, writable)
        return local

    async def resolve(self, name: str, branch: str | None) -> Destination:
        """Decide on a fetch, or with `branch` on a push."""
        url = self.effective_url(name, push=branch is not None)
        try:
            location = remotes.parse(url)
        except BadValue as bad:
            raise Denied(deny("git.remotes", f"in the remote '{name}', {bad.problem}", bad.mend)) from None
        local = None
        if location.scheme == "file":
            local = await self._local(location.path)
            location = Location("file", local.path)
        spellings = [location]
        ssh = {}
        if location.scheme == "ssh":
            ssh = await self._person.ask_ssh(location)
            port = int(ssh["port"][0])
            spellings.append(replace(location, host=ssh["hostname"][0].lower(), port=None if port == 22 else port))
        decision, rule = remotes.decide_remote(self._policy.git, spellings, branch)
        require(decision)
        assert rule
        tracked = url == self.effective_url(name, push=False)
        return Destination(name, location, rule, decision.rule, tracked, self._person, ssh, local)
