"""Resolving a remote's name to the one place that it leads to, and asking the policy about that place."""

import os
import re
from dataclasses import dataclass

from msgspec.structs import replace

from stockade.calls.tool import Denied, require
from stockade.git.job import Located
from stockade.git.person import PersonalConfig
from stockade.git.remotes.local_remote import LocalRemote, inspect_remote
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

_REMOTE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")


@dataclass(frozen=True)
class Destination:
    name: str
    location: Location  # as the repository spells it, except that a local path is resolved
    rule: Remote
    rule_name: str
    tracked: bool  # whether the remote's fetches use this same URL
    person: PersonalConfig
    ssh: dict[str, list[str]]  # the output of `ssh -G`; empty unless the remote uses SSH
    local: LocalRemote | None


class Remotes:
    def __init__(self, person: PersonalConfig, located: Located, readers: Pool) -> None:
        self._person = person
        self._policy = person.policy
        self._settings = [*person.settings, *located.remotes]
        self._top = located.layout.top
        self._readers = readers

    def lfs_settings(self, name: str) -> Settings:
        keys = ("lfs.url", "lfs.pushurl", f"remote.{name}.lfsurl", f"remote.{name}.lfspushurl")
        return tuple((key, value) for key, value in self._settings if key in keys)

    def _rewritten(self, url: str, name: str) -> str | None:
        """Apply the `url.BASE.<name>` setting with the longest prefix that matches the URL. None if none matches."""
        rules = git_config.by_subsection(self._settings, "url", name)
        matching = [(base, start) for base, start in rules if url.startswith(start)]
        if not matching:
            return None
        base, start = max(matching, key=lambda rule: len(rule[1]))
        return base + url.removeprefix(start)

    def effective_url(self, name: str, *, push: bool) -> str:
        """Return the remote's URL as git would find it, after `pushurl`, `pushInsteadOf` and `insteadOf`."""
        urls = git_config.get_all(self._settings, f"remote.{name}.url")
        if not urls or not _REMOTE_NAME.fullmatch(name) or ".." in name:
            names = ", ".join(git_config.subsections(self._settings, "remote", "url")) or "none"
            raise Denied(
                deny("git.remotes", "`remote` must be the name of a remote, never a URL", f"Remotes: {names}.")
            )
        push_urls = git_config.get_all(self._settings, f"remote.{name}.pushurl") if push else []
        if push and len(push_urls or urls) > 1:
            reason = f"the remote '{name}' pushes to several URLs"
            raise Denied(deny("git.remotes", reason, "The user can give each URL a remote of its own."))
        url = (push_urls or urls)[0]
        rewritten_for_push = self._rewritten(url, "pushinsteadof") if push and not push_urls else None
        return rewritten_for_push or self._rewritten(url, "insteadof") or url

    async def _local(self, named: str) -> LocalRemote:
        writable = self._policy.writable
        local = inspect_remote(os.path.join(self._top, os.path.expanduser(named)), writable)
        if not local.looked_at:
            local = await self._readers.step(LOCAL_REMOTE, local.path)
            # A link leads out of the grants again, where the worker cannot look.
            if not within_any(local.path, writable):
                local = inspect_remote(local.path, writable)
        return local

    async def resolve(self, name: str, branch: str | None) -> Destination:
        """Return where a remote leads, or raise if the policy denies the call. `branch` is None for a fetch."""
        url = self.effective_url(name, push=branch is not None)
        try:
            location = remotes.parse(url)
        except BadValue as bad:
            raise Denied(deny("git.remotes", f"in the remote '{name}', {bad.problem}", bad.fix)) from None
        local = None
        if location.scheme == "file":
            local = await self._local(location.path)
            location = Location("file", local.path)
        spellings = [location]
        ssh = {}
        if location.scheme == "ssh":
            ssh = await self._person.ssh_options(location)
            port = int(ssh["port"][0])
            real_host = ssh["hostname"][0].lower()
            spellings.append(replace(location, host=real_host, port=None if port == 22 else port))
        decision, rule = remotes.decide_remote(self._policy.git, spellings, branch)
        require(decision)
        assert rule
        tracked = url == self.effective_url(name, push=False)
        return Destination(name, location, rule, decision.rule, tracked, self._person, ssh, local)
