"""Signing commits through the person's SSH agent. No private key is passed on."""

import os

from msgspec.structs import replace

from stockade.git.job import Config, Signing
from stockade.git.settings import PUBLIC_KEY
from stockade.guards.git_directories import pointer_in, read_small
from stockade_policy.policy import Policy
from stockade_sandbox.links import follow


def _public_key(policy: Policy, signing: Signing) -> str:
    text = signing.key
    if text.startswith("/") and text.endswith(".pub"):  # the worker has not found it in the grants
        route = follow(text, policy.writable)
        text = "" if route.stopped else pointer_in(read_small(route.end))
    found = PUBLIC_KEY.match(text)
    return found[1] if found else ""


def with_signing(policy: Policy, config: Config, signing: Signing) -> Config:
    """With the settings that sign, or with why that cannot be done."""
    settings = (*config.settings, ("commit.gpgsign", "true"), ("gpg.format", "ssh"))
    key = _public_key(policy, signing)
    if signing.format != "ssh":
        problem = "only SSH signatures work in the sandbox: set gpg.format to ssh"
    elif not key:
        problem = "user.signingkey does not lead to a public key (a .pub file, or key::...)"
    elif not os.path.exists(os.environ.get("SSH_AUTH_SOCK", "")):
        problem = "there is no SSH agent: start Stockade with SSH_AUTH_SOCK set, and run ssh-add"
    else:
        return replace(
            config, settings=(*settings, ("user.signingkey", key if key.startswith("ssh-") else f"key::{key}"))
        )
    return replace(config, settings=settings, cannot_sign=problem)
