"""Which values of a server's entry are secrets, and blanking them in what the server says."""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, unquote_plus

from stockade.calls.secrets import HIDDEN, is_secret_variable, secrets_in
from stockade.calls.text import redact
from stockade_policy.model import Server

MIN_SECRET = 8  # a shorter one would turn up in ordinary text

_HARMLESS_WORD = re.compile(r"author(?!i[sz])|authority|key(board|word|space)|tokeniz|max.?tokens|(by|com)pass", re.I)
_SECRET_WORD = re.compile(r"(?<![a-z])(pat|jwt|dsn|sig|signature|webhook|bearer)(?![a-z])|.pwd", re.I)
# Such a name tells about a secret, and holds none: AUTH_MODE, KEY_FILE, TOKEN_URL.
_ABOUT_A_SECRET = re.compile(r"[_-](mode|type|method|provider|scopes?|user(name)?|host|domain|enabled)$", re.I)
_PLACE_NAME = re.compile(r"[_-](file|path|dir|url|uri|endpoint|credentials)$", re.I)
_PLACE = re.compile(r"[~.]{0,2}/[\w./ -]*|https?://.*")
# A header or a part of a URL's query is taken for a secret, unless its name ends in one of these.
_SETTING = re.compile(
    r"(^|[_-])(accept|encoding|language|charset|type|agent|version|control|origin|referer|format|transport|mode"
    r"|region|locale|lang|timezone|tools|toolsets|features|read.?only|env|environment"
    r"|(project|org|organization|workspace|tenant|team|repo|database)([_-]?(id|ref|name))?)$",
    re.I,
)
_FLAG = re.compile(r"--(?!no-)[\w.-]+")
_URL = re.compile(r"\w://(?:[^/:@\s]*:(?P<password>[^/\s]*)@)?(?P<path>[^?#\s]*)(?:\?(?P<query>[^#\s]*))?")
_GENERATED = re.compile(r"(?=[\w=-]*\d)(?=[\w=-]*[A-Za-z])(?=[\w=-]*[A-Za-z0-9]{12})[\w=-]{20,}")


def _names_a_secret(name: str, value: str) -> bool:
    if _ABOUT_A_SECRET.search(name):
        return False
    if _SECRET_WORD.search(name):
        return True
    is_a_place = _PLACE_NAME.search(name) and _PLACE.fullmatch(value)
    return not is_a_place and is_secret_variable(_HARMLESS_WORD.sub("", name))


def _is_setting(name: str, value: str) -> bool:
    return bool(_SETTING.search(name)) and not _names_a_secret(name, value)


def _query(url: re.Match[str]) -> list[tuple[str, str]]:
    """As it is spelt."""
    return [pair.partition("=")[::2] for pair in (url["query"] or "").split("&")]


def _inside(text: str) -> Iterator[str]:
    """In a connection string, or in headers that are given as one text."""
    yield from secrets_in(text)
    for url in _URL.finditer(text):
        yield from (url["password"] or "", unquote(url["password"] or ""))
        yield from filter(_GENERATED.fullmatch, url["path"].split("/")[1:])
        for name, value in _query(url):
            if _names_a_secret(name, value):
                yield from (value, unquote_plus(value))


def _of_header(name: str, value: str) -> Iterator[str]:
    scheme, _, credential = value.rpartition(" ")
    yield from (value, credential)
    if scheme.lower() == "basic":
        with suppress(ValueError):
            yield base64.b64decode(credential).decode().partition(":")[2]
    if name.lower() == "cookie":
        yield from (cookie.partition("=")[2] for cookie in value.split(";"))


def _candidates(entry: Server) -> Iterator[str]:
    for name, value in entry.env.items():
        if _names_a_secret(name, value):
            yield value
        yield from _inside(value)
    for before, word in zip(entry.command, entry.command[1:], strict=False):
        flag, _, value = word.partition("=") if word.startswith("-") else (before, "", word)
        if _FLAG.fullmatch(flag) and _names_a_secret(flag, value) and not _PLACE.fullmatch(value):
            yield value
        yield from _inside(word)
    for name, value in entry.headers.items():
        if not _is_setting(name, value):
            yield from _of_header(name, value)
    if url := _URL.search(entry.url or ""):
        yield from _inside(entry.url or "")
        for name, value in _query(url):
            if not _is_setting(name, value):
                yield from (value, unquote_plus(value))


def secrets_of(entry: Server) -> list[str]:
    """Each also as it is spelt inside JSON."""
    found = [value for value in _candidates(entry) if len(value) >= MIN_SECRET]
    return list(dict.fromkeys([*found, *(json.dumps(value, ensure_ascii=False)[1:-1] for value in found)]))


def blanked(value: Any, secrets: Sequence[str]) -> Any:
    """A JSON value without them."""
    if not secrets:
        return value
    if isinstance(value, dict):
        return {redact(key, secrets): blanked(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [blanked(item, secrets) for item in value]
    if isinstance(value, str):
        return redact(value, secrets)
    return HIDDEN if str(value) in secrets else value


def blanked_bytes(data: bytes, secrets: Sequence[str]) -> bytes:
    for secret in sorted(secrets, key=len, reverse=True):
        data = data.replace(secret.encode(errors="surrogateescape"), HIDDEN.encode())
    return data
