"""Which files are secrets by their content. Pure: the caller reads them."""

import os
import re
from typing import NamedTuple

from stockade.guards.secret_rules import LOGIN, POLICY, PRIVATE_KEY, UNCHECKED, VARIABLES
from stockade_policy.backups import original_names
from stockade_policy.builtin import TRANSIT
from stockade_policy.credentials import KNOWN_TOKEN, LOGIN_IN_URL, NO_VALUE, holds_credential
from stockade_policy.model import KB, MB

# Code, documents, media and what is built from them. Every other file is read, since a key can have any name.
_SKIPPED_EXTENSIONS = frozenset({
    "c", "h", "cc", "cpp", "cxx", "hh", "hpp", "m", "mm", "s", "rs", "go", "zig", "swift", "java", "kt", "kts", "scala",
    "cs", "fs", "py", "pyi", "pyx", "rb", "php", "pl", "pm", "lua", "r", "jl", "dart", "ex", "exs", "erl", "hs", "ml",
    "clj", "el", "js", "jsx", "mjs", "cjs", "ts", "tsx", "mts", "cts", "vue", "svelte", "astro", "sql", "proto",
    "html", "htm", "css", "scss", "sass", "less", "md", "mdx", "rst", "tex", "po", "mo", "snap", "csv", "tsv", "log",
    "lock", "map", "diff", "patch", "ipynb", "pdf", "png", "jpg", "jpeg", "gif", "webp", "avif", "ico", "svg", "mp3",
    "mp4", "wav", "ttf", "otf", "woff", "woff2", "o", "a", "d", "so", "dll", "exe", "pyc", "class", "jar", "rlib",
    "rmeta", "beam", "wasm", "gz", "xz", "zst", "zip", "whl", "npy", "parquet",
})  # fmt: skip
_KEY_EXTENSIONS = frozenset({"pem", "key", "crt", "cer", "asc", "gpg", "pgp", "ppk", "p8"})  # also for whole bundles

# A heading alone is not a key. In JSON, the lines are joined by escapes.
_KEY = re.compile(
    rb"PRIVATE KEY(?: BLOCK)? ?----.{0,400}?(?:[A-Za-z0-9+/]|\\/){40}"
    rb"|Private-Lines: \d+\s+[A-Za-z0-9+/]{20}|AGE-SECRET-KEY-1[A-Z0-9]{50}|client-key-data\"?: \"?LS0t",
    re.DOTALL,
)
_KEY_MARKERS = (b"PRIVATE KEY", b"Private-Lines", b"AGE-SECRET", b"client-key-data")  # far quicker to look for

_LITERAL_VALUE = rb"""[ \t]*["']?(?!""" + NO_VALUE + rb""")[^\s"'<]"""
_NPM = rb"""\b_(?:auth|authToken|password)["']?(?:[ \t]*=|[ \t](?=[ \t]*[^\s=]))""" + _LITERAL_VALUE
_ASSIGNED = rb"""(?:token|password|secret|api_?key)["']?[ \t]*[=:]""" + _LITERAL_VALUE
_DOCKER = rb""""(?:auth|password|identitytoken|registrytoken)"\s*:\s*(?=")""" + _LITERAL_VALUE
# Composer and Podman keep logins by host, in sections of their own. Translations go by the same file name.
_COMPOSER = (
    rb""""(?:github-oauth|gitlab-oauth|gitlab-token|forgejo-token|bearer)"\s*:\s*\{\s*"|"consumer-secret"|"""
    rb"""(?s:\A(?=.*"(?:http-basic|auths)"\s*:\s*\{).*?)""" + _DOCKER
)  # fmt: skip
_NUGET = (
    rb"""<add\s(?=[^>]{0,500}key\s*=\s*["'](?:ClearText)?Password["'])[^>]{0,500}value\s*=""" + _LITERAL_VALUE
    + rb"""|<apikeys>\s*<add\s[^>]{0,500}value\s*=""" + _LITERAL_VALUE
)  # fmt: skip
_GRADLE = (
    rb"(?:(?<!by)pass(?:wd|phrase)?|pwd|[._]pat|credentials?|(?:gpr|api|access|secret|private|signing|publish|auth"
    rb"|deploy|license|memory)[._-]?key)[ \t]*[=:](?![ \t]*(?:true|false)\b)" + _LITERAL_VALUE + b"|" + _ASSIGNED
)  # fmt: skip
# Bundler names a login after its host, with `__` for each dot. Only a few of its own settings have that too.
_BUNDLER = (
    rb"""(?m:^)BUNDLE_(?!(?:BUILD|LOCAL|MIRROR)__\S{1,200}: ["']?(?:[-/~.]|https?:|\d{1,4}\b)"""
    rb"""|GEM__(?:TEST|CI|LINTER|PUSH_KEY):)(?:\S{1,200}__\S{1,200}|LOCALHOST\S{0,9}):(?= )(?! ["']?(?:true|false)\b)"""
) + _LITERAL_VALUE
_FILES_BY_LOGIN_REGEX = {
    _NPM: (".npmrc", "npmrc", ".yarnrc"),
    rb"""npmAuth(?:Token|Ident)["']?:""" + _LITERAL_VALUE: (".yarnrc.yml",),
    _ASSIGNED: (
        "pip.conf", "pip.ini", "uv.toml", "pdm.toml", "auth.toml", ".condarc", "bunfig.toml", ".bunfig.toml",
        "credentials.toml", ".cargo/credentials", ".cargo/config.toml", ".cargo/config", "gem/credentials",
        ".gem/credentials", ".gemrc", ".terraformrc", "credentials.tfrc.json",
    ),
    _GRADLE: ("gradle.properties",),
    _BUNDLER: (".bundle/config",),
    _DOCKER: (".dockercfg", ".dockerconfigjson"),
    rb"""(?s:"auths"\s*:.{0,4000}?)""" + _DOCKER: ("config.json",),
    _COMPOSER: ("auth.json",),
    rb"<(?:password|passphrase)>\s{0,80}(?:<!\[CDATA\[)?" + _LITERAL_VALUE: ("settings.xml",),
    _NUGET: ("nuget.config",),
}  # fmt: skip
_LOGIN_REGEX_BY_FILE = {name: login_regex for login_regex, names in _FILES_BY_LOGIN_REGEX.items() for name in names}
_COMMON_NAMES = ("config.json", "auth.json", "settings.xml")  # other programs keep data and test passwords there

# Variants of `.env`. A pattern could not hide these without also hiding a virtual environment of the same name.
_ENV_FILE_VARIANT = re.compile(
    r"\.env(?!.*(?:example|sample|template))(?:[-_\d].*|bak|backup|old|orig|local|(?:prod|dev|stag|test)\w*)", re.DOTALL
)

_VERSION_1 = re.compile(rb"""version["']?: *["']?1\b(?!\.)""")  # it starts with a word, so a search for it is quick
_POLICY_VERSION = re.compile(rb"""(?:^|[\n{,])(?:\xef\xbb\xbf)?[ "']{0,9}""" + _VERSION_1.pattern)
_POLICY_SECTION = re.compile(rb"""(?:^|\n|[{,]\s{0,9}["']?)(?:servers|command|postgres|git|http)["']?:\s*[\n{#]""")
# Other programs have a version and such sections too. A policy also has a key of its own in one, or beside it.
_POLICY_KEYS = {
    b"servers": b"command|url|env|headers|arguments",
    b"command": b"programs",
    b"postgres": b"databases",
    b"git": b"remotes|hooks|protected_branches|filters",
    b"http": b"users|groups|state|oauth|hosts|origins|tls|idle",
}
_POLICY_ELSEWHERE = re.compile(
    rb"""(?:^|\n|[{,]\s{0,9})["']?(?:(?:files|filesystem|extends|tools|tests|audit)["']?\s*:"""
    rb"""|(?:servers|command|postgres|git|http)["']?:\s*\{\s*\})"""
)


class Check(NamedTuple):
    """What to look for in a file, besides a key and a policy."""

    most_bytes: int  # a larger file is not read
    login: bytes = b""  # a regular expression
    if_larger: str = ""  # the rule that hides a larger file, if any
    always: str = ""  # the rule that hides it, whatever it holds
    is_likely: bool = True  # whether its name suggests that it could hold a secret other than a key
    is_for_keys: bool = False  # whether its extension is one that is used for keys


_ANY_FILE = Check(64 * KB, is_likely=False)


def is_checked(name: str) -> bool:
    _, dot, extension = name.rpartition(".")
    return not (dot and extension.lower() in _SKIPPED_EXTENSIONS) and not name.startswith(TRANSIT)


def check_for(path: str) -> Check | None:
    """Return how to check the file at this path, or None if it is not read. A backup is checked like its original."""
    folder, _, name = path.rpartition("/")
    if not is_checked(name):
        return None
    name = name.lower()
    folder = os.path.basename(folder).lower()
    for each in (name, *original_names(name)):
        if login_regex := _LOGIN_REGEX_BY_FILE.get(each) or _LOGIN_REGEX_BY_FILE.get(f"{folder}/{each}"):
            if each in _COMMON_NAMES:
                return Check(MB, login_regex)
            return Check(MB, b"|".join((login_regex, LOGIN_IN_URL, KNOWN_TOKEN)), if_larger=UNCHECKED)
        if _ENV_FILE_VARIANT.fullmatch(each):
            return Check(MB, if_larger=VARIABLES, always=VARIABLES)
        extension = each.rpartition(".")[2]
        if extension in ("yaml", "yml"):
            return Check(MB)
        if extension in _KEY_EXTENSIONS:
            return Check(MB, is_likely=False, is_for_keys=True)
    if name.endswith(".json"):
        return Check(64 * KB)
    return _ANY_FILE


def rule_for(check: Check, content: bytes) -> str:
    """Return the rule that hides this content, or an empty string.

    Private keys are checked last: a committed key is not hidden, and that must not expose another secret in the file.
    """
    if check.always:
        return check.always
    if b"\0" in content[:4]:  # UTF-16 or UTF-32
        content = content.replace(b"\0", b"").lstrip(b"\xff\xfe")
    if check.login and re.search(check.login, content, re.IGNORECASE):
        return LOGIN
    if _is_policy(content) and holds_credential(content):
        return POLICY
    if any(sign in content for sign in _KEY_MARKERS) and _KEY.search(content):
        return PRIVATE_KEY
    return ""


def _is_policy(content: bytes) -> bool:
    if not (_VERSION_1.search(content) and _POLICY_VERSION.search(content) and _POLICY_SECTION.search(content)):
        return False
    has_own_key = any(_has_key(content, section) and _has_key(content, keys) for section, keys in _POLICY_KEYS.items())
    return has_own_key or bool(_POLICY_ELSEWHERE.search(content))


def _has_key(content: bytes, names: bytes) -> bool:
    return bool(re.search(rb"""(?<![\w-])(?:%s)["']?\s*:""" % names, content))
