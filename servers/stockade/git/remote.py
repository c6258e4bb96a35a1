"""From a remote's name to the one place that it leads, and the policy's verdict on that."""

import os
import pwd
import re
import shlex
from dataclasses import dataclass

from msgspec.structs import replace

from stockade.calls.tool import Denied, Failure, require
from stockade.git.configuration import Configuration
from stockade.git.worker.discovery import small_file
from stockade.monitor import host
from stockade_policy import remotes
from stockade_policy.decision import deny
from stockade_policy.model import Git, Remote
from stockade_policy.paths import join, within
from stockade_policy.policy import Policy
from stockade_policy.remotes import Location
from stockade_policy.scalars import BadValue

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")


@dataclass(frozen=True)
class Destination:
    name: str
    location: Location  # as the repository spells it, but a local path is real
    ssh: dict[str, list[str]]  # what `ssh -G` said
    rule: Remote
    rule_name: str


def default_name(configuration: Configuration) -> str:
    branch = small_file(join(configuration.layout.git_dir, "HEAD")).removeprefix("ref: refs/heads/")
    return configuration.get(f"branch.{branch}.remote") or "origin"


def _rewritten(configuration: Configuration, url: str, suffix: str) -> str | None:
    rules = [e for e in configuration.entries if e.key.startswith("url.") and e.key.endswith(suffix)]
    rule = max((e for e in rules if url.startswith(e.value)), key=lambda entry: len(entry.value), default=None)
    return rule.key.removeprefix("url.").removesuffix(suffix) + url.removeprefix(rule.value) if rule else None


def effective_url(configuration: Configuration, name: str, *, push: bool) -> str:
    """As git would find it, after `pushurl`, `pushInsteadOf` and `insteadOf`."""
    urls = configuration.values(f"remote.{name}.url")
    if not urls or not _NAME.fullmatch(name) or ".." in name:
        keys = (re.fullmatch(r"remote\.(.+)\.url", entry.key) for entry in configuration.entries)
        names = ", ".join(dict.fromkeys(key[1] for key in keys if key)) or "none"
        raise Denied(deny("git.remotes", "`remote` must be the name of a remote, never a URL", f"Remotes: {names}."))
    for_push = configuration.values(f"remote.{name}.pushurl") if push else []
    if push and len(for_push or urls) > 1:
        reason = f"the remote '{name}' pushes to several URLs"
        raise Denied(deny("git.remotes", reason, "The user can give each URL a remote of its own."))
    url = (for_push or urls)[0]
    only_push = _rewritten(configuration, url, ".pushinsteadof") if push and not for_push else None
    return only_push or _rewritten(configuration, url, ".insteadof") or url


async def _ask_ssh(configuration: Configuration, location: Location) -> dict[str, list[str]]:
    own = os.environ.get("GIT_SSH_COMMAND") or configuration.get("core.sshcommand", trusted=True)
    try:
        options = [os.path.expanduser(word) for word in shlex.split(own)[1:]]
    except ValueError as error:
        raise Failure(f"The user's own SSH command for git cannot be read: {error}.") from None
    # ssh finds the home directory in the password file. Git, and the rest of Stockade, go by HOME.
    home, listed = os.path.expanduser("~"), pwd.getpwuid(os.getuid()).pw_dir
    if home != listed and "-F" not in options:
        options += ["-F", path if os.path.exists(path := join(home, ".ssh/config")) else "none"]
    options += ["-p", str(location.port)] * bool(location.port) + ["-l", location.user] * bool(location.user)
    code, out, errors = await host.ask([host.program("ssh"), *options, "-G", "--", location.host])
    if code:
        raise Failure(f"ssh cannot read its configuration: {errors.strip()[-500:]}")
    answers: dict[str, list[str]] = {}
    for key, _, value in (line.partition(" ") for line in out.splitlines()):
        for word in value.split() if key.endswith("knownhostsfile") else [value]:
            word = "~" + word.removeprefix(listed) if within(word, join(listed, ".ssh")) else word
            answers.setdefault(key, []).append(os.path.expanduser(word))
    return answers


async def resolve(rules: Policy, configuration: Configuration, name: str, branch: str | None) -> Destination:
    """Decide on a fetch, or with `branch` on a push."""
    try:
        location = remotes.parse(effective_url(configuration, name, push=branch is not None))
    except BadValue as bad:
        raise Denied(deny("git.remotes", f"in the remote '{name}', {bad.problem}", bad.mend)) from None
    if location.scheme == "file":
        path = os.path.join(configuration.layout.top, os.path.expanduser(location.path))
        path += ".git" * (not os.path.exists(path))
        location = Location("file", os.path.realpath(path))
    spellings, ssh = [location], {}
    if location.scheme == "ssh":
        ssh = await _ask_ssh(configuration, location)
        port = int(ssh["port"][0])
        spellings.append(replace(location, host=ssh["hostname"][0].lower(), port=None if port == 22 else port))
    if not rules.checked:
        return Destination(name, location, ssh, Remote(location.url, force="confirm"), "unchecked")
    decision, rule = remotes.decide_remote(rules.document.git or Git(), spellings, branch)
    require(decision)
    assert rule
    return Destination(name, location, ssh, rule, decision.rule)
