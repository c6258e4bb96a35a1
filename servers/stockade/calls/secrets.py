"""Telling secrets by their names, where nothing else is known of a value."""

import re
from typing import Any

HIDDEN = "***"

_IN_A_VARIABLE = re.compile("TOKEN|KEY|SECRET|PASS|AUTH|CREDENTIAL|COOKIE", re.IGNORECASE)
_WORDS = (
    r"pass(word|wd|phrase|code)?s?|pwd|pin|otp|totp|cvv|secrets?|token|jwt|bearer|credentials?|cookies?"
    r"|auth|authorization|(api|access|private|secret|signing|license|encryption) ?keys?"
)
# A bare `key`, an `author` and `max_tokens` are not secrets.
_SECRET_NAME = re.compile(rf"\b({_WORDS})\b|passw|secret|token\b")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+")
_IN_TEXT = re.compile(
    r"""(\b(?:bearer|basic) +(?=[\w.~+/=-]{8})"""
    r"""|(?:pass(?:w(?:or)?d|phrase)|pwd|secret|token|(?:api|access|account|private|secret)[_-]?key)["']? *[=:] *)"""
    r"""("[^"]*"?|'[^']*'?|[^\s&;,]+)""",
    re.IGNORECASE,
)
# A form's field, or a header, is often given as its name beside its value.
_NAMING = ("name", "key", "label", "field", "element", "selector", "target", "type")
_HOLDING = ("value", "values", "text")


def is_secret_variable(name: str) -> bool:
    return bool(_IN_A_VARIABLE.search(name))


def secrets_in(text: str) -> list[str]:
    """What follows `Bearer`, `password=` and the like."""
    return [found[2].strip("\"'}") for found in _IN_TEXT.finditer(text)]


def _names_a_secret(name: object) -> bool:
    return isinstance(name, str) and bool(_SECRET_NAME.search(_WORD_BREAK.sub(" ", name).lower()))


def without_secrets(value: Any) -> Any:
    """For a third party's arguments, once they are shortened."""
    if isinstance(value, str):
        return _IN_TEXT.sub(rf"\g<1>{HIDDEN}", value)
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    holds_one = any(_names_a_secret(value.get(key)) for key in _NAMING)
    return {
        name: HIDDEN if _names_a_secret(name) or (holds_one and name in _HOLDING) else without_secrets(item)
        for name, item in value.items()
    }
