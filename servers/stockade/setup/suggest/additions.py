"""The policy change that allows one folder, file, remote or table, for `stockade audit --suggest`.

The model chose these names, and the policy reads globs, variables and links in what it is given. So a name is
suggested only in a spelling that means that one thing. Anything else becomes a comment.

This runs outside any sandbox, so it resolves those names and never opens them.
"""

import os
import re
from pathlib import Path
from typing import Any

from stockade_policy import remotes
from stockade_policy.model import Document, Remote
from stockade_policy.paths import within
from stockade_policy.policy import Policy
from stockade_policy.scalars import BadValue, endpoints, escape
from stockade_sandbox.network import PUBLIC, Endpoint, as_address, is_loopback, is_public

Change = dict[str, Any]  # a part of a policy document

SHORTENED = re.compile(r"<\d+ (more|characters)>|\*\*\*")  # how the log marks what it left out


class ByHand(Exception):
    """Nothing is suggested. The message says what the person can do."""


def require_resolved(path: str) -> None:
    if any(within(path, folder) for folder in remotes.KERNEL_FOLDERS):
        raise ByHand(f"{path} is not an ordinary path, and can lead anywhere")
    real = os.path.realpath(path)
    if real != path:
        raise ByHand(f"{path} leads to {real}; ask for it by that name")


def _holds_home(folder: str) -> bool:
    """Compared by inode, since a bind mount or a Windows drive gives a folder more than one name."""
    if not os.path.exists(folder):
        return False
    home = Path.home()
    holders = (home, *home.parents, *home.resolve().parents)
    return any(holder.exists() and holder.samefile(folder) for holder in holders)


def grant(path: str, access: str) -> Change:
    require_resolved(path)
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    if not os.path.isdir(folder):
        raise ByHand(f"create {folder}, and add it to files.{access}")
    if _holds_home(folder):
        raise ByHand(f"this would take all of {folder}; move {path} to a folder of its own")
    return {"files": {access: [escape(folder)]}}


def exception(path: str) -> Change:
    require_resolved(path)
    # A pattern covers all that is below it, and ignores case: a made-up `.ENV` would open `.env`.
    if not os.path.isfile(path):
        raise ByHand(f"{path} is not an existing file; name the files that you mean under files.except")
    pattern = re.sub(r"[*?\[\\]", r"\\\g<0>", path)
    if pattern.endswith(" "):  # the policy strips it, even after a backslash
        pattern = pattern.removesuffix(" ") + "[ ]"
    return {"files": {"except": [escape(pattern)]}}


def remote(url: str, branch: str | None, fetching: Remote | None) -> Change:
    """`fetching` is the rule that already covers this remote."""
    if SHORTENED.search(branch or "") or not remotes.can_name(url, branch):
        raise ByHand("no rule can name just this remote and this branch")
    if url.startswith("/"):
        require_resolved(url)
        if _holds_home(url.removesuffix("/.git") or "/"):
            raise ByHand(f"the remote {url} is your home folder, or holds it")
    rule: dict[str, object] = {"url": escape(url)}
    if branch:
        rule["push"] = [escape(branch)]
    # A push uses the credentials of the rule that allows it.
    for key in ("token_env", "username", "ssh_key"):
        if fetching and (value := getattr(fetching, key)):
            rule[key] = escape(value)
    return {"git": {"remotes": [rule]}}


def database_object(database: str, key: str, name: str) -> Change:
    parts = name.split(".")
    if len(parts) != 2 or not all(parts):
        raise ByHand(f"the log does not show which schema {name} is in")
    # Without quotes, a part is a glob and ignores case.
    quoted = escape(".".join('"' + part.replace('"', '""') + '"' for part in parts))
    rules = {"writes": {"tables": [quoted]}} if key == "writes.tables" else {key: [quoted]}
    return {"postgres": {"databases": {database: rules}}}


def _network_of(rule: str, document: Document) -> tuple[str, ...]:
    networks = {f"servers.{name}.network": server.network for name, server in document.servers.items()}
    if document.command:
        programs = document.command.programs
        networks |= {f"command.programs.{key}.network": program.network for key, program in programs.items()}
    if document.git:
        networks["git.hooks.network"] = document.git.hooks.network
    if rule not in networks:
        raise ByHand(f"the policy no longer has {rule.removesuffix('.network')}")
    return networks[rule]


def endpoint(rule: str, text: str, policy: Policy | None) -> Change:
    """Nothing if the policy grants it by now."""
    try:
        host, port = endpoints(text)[0]
    except BadValue:
        raise ByHand(f"no rule can name {text}") from None
    if "*" in host or host == PUBLIC:
        raise ByHand(f"no rule can name just {text}")
    address = as_address(host)
    if is_loopback(host) or (address and not is_public(address)):
        raise ByHand(f"{text} is on this machine or its own network; if you mean that, add it to {rule}")
    granted = _network_of(rule, policy.document) if policy else ()
    if any(Endpoint(*pair).covers(host, port) for each in granted for pair in endpoints(each)):
        return {}
    section, _, name = rule.removesuffix(".network").partition(".")
    if section == "command":
        return {"command": {"programs": {name.removeprefix("programs."): {"network": [text]}}}}
    return {section: {name: {"network": [text]}}}
