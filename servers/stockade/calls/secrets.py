"""Recognises secrets by their names, for values of which nothing else is known."""

import re
from typing import Any

HIDDEN = "***"

_SECRET_VARIABLE_NAME = re.compile("TOKEN|KEY|SECRET|PASS|AUTH|CREDENTIAL|COOKIE", re.IGNORECASE)
_SECRET_WORDS = (
    r"pass(word|wd|phrase|code)?s?|pwd|pin|otp|totp|cvv|secrets?|token|jwt|bearer|credentials?|cookies?"
    r"|auth|authorization|(api|access|private|secret|signing|license|encryption) ?keys?"
)
# A bare `key`, an `author` and `max_tokens` are not secrets.
_SECRET_NAME = re.compile(rf"\b({_SECRET_WORDS})\b|passw|secret|token\b")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+")
_SECRET_IN_TEXT = re.compile(
    r"""(\b(?:bearer|basic) +(?=[\w.~+/=-]{8})"""
    r"""|(?:pass(?:w(?:or)?d|phrase)|pwd|secret|token|(?:api|access|account|private|secret)[_-]?key)["']? *[=:] *)"""
    r"""("[^"]*"?|'[^']*'?|[^\s&;,]+)""",
    re.IGNORECASE,
)
# A form's field, or a header, is often given as its name beside its value.
_FIELD_NAME_KEYS = ("name", "key", "label", "field", "element", "selector", "target", "type")
_FIELD_VALUE_KEYS = ("value", "values", "text")


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_VARIABLE_NAME.search(name))


def secrets_in(text: str) -> list[str]:
    """Return the values that follow `Bearer`, `password=` and the like."""
    return [found[2].strip("\"'}") for found in _SECRET_IN_TEXT.finditer(text)]


def _names_a_secret(name: object) -> bool:
    return isinstance(name, str) and bool(_SECRET_NAME.search(_WORD_BREAK.sub(" ", name).lower()))


def without_secrets(value: Any) -> Any:
    """Mask the secrets in a third party's arguments. The caller has already shortened them."""
    if isinstance(value, str):
        return _SECRET_IN_TEXT.sub(rf"\g<1>{HIDDEN}", value)
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    is_secret_field = any(_names_a_secret(value.get(key)) for key in _FIELD_NAME_KEYS)
    return {
        name: HIDDEN
        if _names_a_secret(name) or (is_secret_field and name in _FIELD_VALUE_KEYS)
        else without_secrets(item)
        for name, item in value.items()
    }
