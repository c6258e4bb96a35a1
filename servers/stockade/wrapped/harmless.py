"""Whether a value looks like a setting, and not like something that was generated to be kept secret."""

import os
import re
from urllib.parse import urlsplit

MAX_WORD = 14  # letters

_TOKEN_START = re.compile(r"(?<![\w-])(gh[pousr]_|github_pat_|glpat-|xox[a-z]-|sk-|[sr]k_(live|test)_|hf_|AKIA|eyJ)")
_GENERATED = re.compile(r"(?=[\w=-]*\d)(?=[\w=-]*[A-Za-z])(?=[\w=-]*[A-Za-z0-9]{12})[\w=-]{20,}")
_CAMEL_CASE = re.compile(r"[A-Z]{0,2}[a-z]{1,13}([A-Z][a-z]{2,13}){0,2}")
_HOST = re.compile(r"(localhost|[a-z\d-]+(\.[a-z\d-]+)+)(:\d+)?")
_ADDRESS = re.compile(r"[a-z\d_.+-]+@[a-z\d-]+(\.[a-z\d-]+)+")
_PATH = re.compile(r"[~.]{0,2}/[\w./ -]*")


def is_token(value: str) -> bool:
    return bool(_TOKEN_START.match(value) or _GENERATED.fullmatch(value))


def is_word(value: str) -> bool:
    return value.isalpha() and len(value) <= MAX_WORD and (value.islower() or value.istitle())


def _is_plain_piece(piece: str) -> bool:
    if piece.isdigit():
        return len(piece) <= 5
    letters = re.sub(r"\d{1,3}$", "", piece)
    return is_word(letters.lower() if letters.isupper() else letters) or bool(_CAMEL_CASE.fullmatch(letters))


def is_plain(value: str) -> bool:
    """Return whether the value is a mail address, or has only words and small numbers."""
    pieces = re.findall(r"[^\W_]+", value)
    return not _TOKEN_START.search(value) and bool(_ADDRESS.fullmatch(value) or all(map(_is_plain_piece, pieces)))


def is_identifier(value: str) -> bool:
    """Return whether the value looks like an id, such as a UUID."""
    return not _TOKEN_START.match(value) and bool(re.fullmatch(r"[a-z\d-]{1,36}", value))


def is_host(value: str) -> bool:
    return bool(_HOST.fullmatch(value))


def is_on_disk(value: str) -> bool:
    return bool(_PATH.fullmatch(value)) and os.path.lexists(value)


def is_location(value: str) -> bool:
    """Return whether the value is a path or a URL that carries nothing but a location."""
    if _PATH.fullmatch(value):
        return is_on_disk(value) or is_plain(value)
    try:
        url = urlsplit(value)
    except ValueError:
        return False
    has_more = "@" in url.netloc or url.query or url.fragment
    return url.scheme in ("http", "https") and not has_more and is_plain(url.path)
