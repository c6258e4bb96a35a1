"""Which values of a server's entry are secrets. No name exempts a value that does not look harmless."""

import base64
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import pairwise
from urllib.parse import SplitResult, unquote, unquote_plus, urlsplit

from stockade.calls.secrets import is_secret_variable, secrets_in
from stockade.wrapped import harmless
from stockade.wrapped.blanking import CommonWord
from stockade_policy.model import Server

MIN_SECRET_CHARS = 8  # a shorter one would turn up in ordinary text

_HARMLESS_WORD = re.compile(r"author(?!i[sz])|authority|key(board|word|space)|tokeniz|max.?tokens|(by|com)pass", re.I)
_SECRET_WORD = re.compile(r"(?<![a-z])(pat|jwt|dsn|sig|signature|webhook|bearer)(?![a-z])|.pwd", re.I)
_PASSWORD = re.compile(r"(?<!by)(?<!com)pass|pwd", re.I)
# Such a name may tell about a secret, and hold none: AUTH_MODE, AUTH_USER, AUTH_HOST, KEY_FILE, TOKEN_URL.
_ABOUT_A_SECRET = re.compile(r"[_-](mode|type|method|provider|scopes?|enabled)$", re.I)
_USER_NAME = re.compile(r"user(name)?$", re.I)
_HOST_NAME = re.compile(r"[_-](host|domain)$", re.I)
_PLACE_NAME = re.compile(r"[_-](file|path|dir|url|uri|endpoint|credentials)$", re.I)
# A header or a part of a URL's query is taken for a secret, unless its name ends in one of these.
_SETTING = re.compile(
    r"(^|[_-])(accept|encoding|language|charset|type|agent|version|control|origin|referer|format|transport|mode"
    r"|region|locale|lang|timezone|tools|toolsets|features|read.?only|env|environment"
    r"|(project|org|organization|workspace|tenant|team|repo|database)([_-]?((?P<id>id|ref)|name))?)$",
    re.I,
)
_STANDARD_HEADER = re.compile(r"accept.*|content-type|user-agent|.*-version", re.I)
_FLAG = re.compile(r"--[\w.-]+")
_SWITCH = re.compile(r"--(no|enable|disable|use|with|without|require|skip|allow|ignore)-.*|.*-(required|disabled)")
_AFTER_SCHEME = re.compile(r"(?<=\w):(?=(//[^\s\"]*))")
_JSON_START = re.compile(r'\{\s*"|\[\s*["{]')
_LOOSE_LOGIN = re.compile(r"\w://([^/:\s]*):([^/\s]*)@")  # drivers take a `#`, `?` or `[` that urlsplit does not


def _only_describes_a_secret(name: str, value: str) -> bool:
    if _ABOUT_A_SECRET.search(name):
        return harmless.is_plain(value)
    if _HOST_NAME.search(name) and harmless.is_host(value):
        return True
    if _USER_NAME.search(name) or _HOST_NAME.search(name):  # TOKEN_USER is rather the user's token
        return not re.search("pass|pwd|secret|token|key", name, re.I) and harmless.is_plain(value)
    if _PLACE_NAME.search(name) and not _SECRET_WORD.search(name):  # SECRET_URL is rather a secret URL
        return harmless.is_on_disk(value) if "secret" in name.lower() else harmless.is_location(value)
    return False


def _names_a_secret(name: str, value: str) -> bool:
    if _only_describes_a_secret(name, value):
        return False
    if harmless.is_plain(value) or harmless.is_location(value):
        name = _HARMLESS_WORD.sub("", name)
    return bool(_SECRET_WORD.search(name)) or is_secret_variable(name)


def _is_setting(name: str, value: str) -> bool:
    setting = _SETTING.search(name)
    if not setting or _names_a_secret(name, value):
        return False
    is_an_id = setting["id"] and harmless.is_identifier(value)
    return bool(is_an_id or _STANDARD_HEADER.fullmatch(name) or harmless.is_plain(value))


def _password(value: str, users: Collection[str | None] = ()) -> str:
    """Mark a password as a `CommonWord` if it is an ordinary word, or the same as a user's name."""
    is_common = harmless.is_word(value) or (value in users and not harmless.is_token(value))
    return CommonWord(value) if is_common else value


def _urls(text: str) -> Iterator[SplitResult]:
    for rest in _AFTER_SCHEME.findall(text):
        with suppress(ValueError):
            yield urlsplit(rest)


def _secrets_in_url(url: SplitResult, *, is_secret: bool) -> Iterator[str]:
    """Yield the secrets in a URL. If the URL itself `is_secret`, yield each part that could be what makes it so."""
    for password in (url.password or "", unquote(url.password or "")):
        yield _password(password, [url.username])
    for part in (url.username or "", *url.path.split("/"), url.fragment):
        if harmless.is_token(part) or (is_secret and not harmless.is_plain(unquote(part))):
            yield from (part, unquote(part))
    for name, _, value in (pair.partition("=") for pair in url.query.split("&")):
        if _names_a_secret(name, value) or (is_secret and not _is_setting(name, value)):
            for spelling in (value, unquote_plus(value)):
                yield _password(spelling) if _PASSWORD.search(name) else spelling


def _secrets_in_member(name: str, value: object, *, in_a_secret: bool) -> Iterator[str]:
    """Yield the secrets in a part of a JSON value. `name` is that part's key."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in_member(key, item, in_a_secret=in_a_secret or _names_a_secret(name, ""))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in_member(name, item, in_a_secret=in_a_secret)
    elif isinstance(value, str):
        for text in dict.fromkeys((value, value.strip())):
            yield from _secrets_in_variables({name: text})
        if in_a_secret and not (harmless.is_plain(value) or harmless.is_location(value) or _is_setting(name, value)):
            yield value


def _secrets_in_json(text: str, *, is_secret: bool) -> Iterator[str]:
    """Yield the secrets in JSON that the text holds, which may follow a flag or a name."""
    if start := _JSON_START.search(text):
        with suppress(ValueError, RecursionError):
            value, _ = json.JSONDecoder(parse_int=str, strict=False).raw_decode(text, start.start())
            yield from _secrets_in_member("", value, in_a_secret=is_secret)


def _secrets_in_text(text: str, *, is_secret: bool = False) -> Iterator[str]:
    """Yield the secrets inside a text: a connection string, JSON, or headers that are given as one text."""
    yield from _secrets_in_json(text, is_secret=is_secret)
    users = re.findall(r"\b(?:user(?:name| id)?|uid) ?= ?([^\s&;]+)", text, re.I)
    yield from (_password(value, users) for value in secrets_in(text))
    yield from (_password(password, [user]) for user, password in _LOOSE_LOGIN.findall(text))
    for url in _urls(text):
        yield from _secrets_in_url(url, is_secret=is_secret)


def _secrets_in_variables(env: dict[str, str]) -> Iterator[str]:
    users = [value for name, value in env.items() if _USER_NAME.search(name) and not _names_a_secret(name, value)]
    for name, value in env.items():
        if is_secret := _names_a_secret(name, value):
            yield _password(value, users) if _PASSWORD.search(name) else value
        yield from _secrets_in_text(value, is_secret=is_secret)


def _secrets_in_command(command: tuple[str, ...]) -> Iterator[str]:
    for before, word in pairwise(command):
        if word.startswith("-"):
            flag, _, value = word.partition("=")
        else:
            flag, value = before, word
        follows_a_switch = value == word and _SWITCH.fullmatch(flag) and not harmless.is_token(value)
        is_exempt = follows_a_switch or harmless.is_location(value)
        if _FLAG.fullmatch(flag) and _names_a_secret(flag, value) and not is_exempt:
            yield _password(value)
        yield from _secrets_in_text(word)


def _secrets_in_header(name: str, value: str) -> Iterator[str]:
    scheme, _, credential = value.rpartition(" ")
    yield from (value, credential)
    yield from _secrets_in_json(value, is_secret=False)
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(credential).decode().partition(":")
            yield _password(password, [user])
    if name.lower() == "cookie":
        yield from (cookie.partition("=")[2] for cookie in value.split(";"))


def _candidates(entry: Server) -> Iterator[str]:
    yield from _secrets_in_variables(entry.env)
    yield from _secrets_in_command(entry.command)
    for name, value in entry.headers.items():
        if not _is_setting(name, value):
            yield from _secrets_in_header(name, value)
    yield from _secrets_in_text(entry.url or "")
    for url in _urls(entry.url or ""):
        yield from _secrets_in_url(url._replace(path=""), is_secret=True)


def secrets_of(entry: Server) -> list[str]:
    """Return the secrets in a server's entry. A value found both as a `CommonWord` and not is blanked everywhere."""
    found = [value for value in _candidates(entry) if len(value) >= MIN_SECRET_CHARS]
    words = [value for value in found if isinstance(value, CommonWord)]
    others = [value for value in found if not isinstance(value, CommonWord)]
    return list(dict.fromkeys([*others, *words]))
