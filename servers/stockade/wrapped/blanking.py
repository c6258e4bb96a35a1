"""Blanking a server's secrets in what it says."""

import re
from collections.abc import Sequence
from typing import Any

from stockade.calls.secrets import HIDDEN
from stockade.wrapped.spellings import never_escaped, spellings

# What stands before a password: `PGPASSWORD=`, `"password": "`, `--password ` or `Bearer `.
_NAME = r"(?:pass|pwd|secret|token|key|auth)[\w-]{0,40}"
_LABEL = rf"""(?i:{_NAME}[\\"']{{0,2}} ?[=:]>? ?[\\"']{{0,2}}|--[\w-]{{0,40}}{_NAME}[\\"', ]{{1,6}}|bearer )"""


class CommonWord(str):
    """A password such as `postgres`, which is a secret only where it stands as a password."""


def redact(text: str, secrets: Sequence[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if never_escaped(secret) not in text:
            continue
        spelt = spellings(secret)
        if not isinstance(secret, CommonWord):
            text = spelt.sub(HIDDEN, text)
        elif spelt.search(text):
            word = spelt.pattern
            text = re.sub(rf"({_LABEL}){word}(?!\w)|(:|%3[Aa]){word}(?=@|%40)", rf"\1\2{HIDDEN}", text)
    return text


def blanked(value: Any, secrets: Sequence[str], name: str = "") -> Any:
    """Return a JSON value with the secrets blanked. `name` is the key under which the value stands."""
    if not secrets:
        return value
    if isinstance(value, dict):
        return {redact(key, secrets): blanked(item, secrets, key) for key, item in value.items()}
    if isinstance(value, list):
        return [blanked(item, secrets, name) for item in value]
    if isinstance(value, str):
        return HIDDEN if value in secrets and re.search(_NAME, name, re.IGNORECASE) else redact(value, secrets)
    return HIDDEN if str(value) in secrets else value


def blanked_bytes(data: bytes, secrets: Sequence[str]) -> bytes:
    if not secrets:
        return data
    return redact(data.decode(errors="surrogateescape"), secrets).encode(errors="surrogateescape")
