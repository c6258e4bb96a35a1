"""Detects a credential in a policy's text. The raw text is searched, so that comments and broken files count too."""

import re

# A reference to a value that is kept elsewhere: ${NAME}, $NAME, %NAME% or a template's {{name}}.
REFERENCE = rb"(?-i:\$\{|\$[A-Z_]{2}|%[A-Za-z_]\w{2,80}%|\{\{)"
# A dummy value that only marks where a secret belongs, such as `your_token` or `changeme`.
_PLACEHOLDER = (
    rb"(?i:(?:your[_-]?(?:[a-z]{1,12}[_-]){0,3}(?:token|password|key|secret)|(?:[a-z]{1,12}[_-]){1,5}here"
    rb"|(?:change|replace)[_-]?me|placeholder|todo|(?:[a-z]{1,6}_)?x{3,80}|\*{3,80}|\.\.\.)(?=[\s\"'<]|@[\w.-]+[:/]|$))"
)
NO_VALUE = REFERENCE + b"|" + _PLACEHOLDER
# A password, or a token in the user's place.
LOGIN_IN_URL = rb"://(?:[^\s:@/]{0,200}:(?!" + NO_VALUE + rb")[^\s\"']{1,500}?|[\w.=+-]{20,500}:?)@"
KNOWN_TOKEN = (
    rb"(?-i:\b(?:gh[pousr]_|github_pat_|glpat-|npm_|pypi-|xox[a-z]-|sk-|[sr]k_live_|hf_|AKIA|AIza|eyJ)"
    rb"(?=[\w-]{0,40}[A-Z])(?=[\w-]{0,40}\d)[\w-]{16})"
)

_SECRET_WORDS = rb"token|secret|pass(?:word|wd|phrase)?|pwd|pat|key|auth|authorization|credentials?|cookie|session|sig"
_SECRET_NAME = re.compile(
    rb"(?:.*[_.-])?(?:" + _SECRET_WORDS + rb")(?:[_-]?\d+)?|.*(?:token|secret|password|api_?key)(?!s|izer).*"
    rb"|.*(?:(?<!by)(?<!com)pass(?:wd|phrase)?|pwd|(?:access|private|license|auth)key)",
    re.IGNORECASE,
)
_NAMES_SOMETHING_ELSE = re.compile(rb".*[_-](?:env|file|path|dir|url|sha256|ttl|limit)", re.IGNORECASE)
# A name with its value: in YAML, in JSON, in a URL's query, or as an option and the next argument.
_SETTING = re.compile(
    rb"""(?<![\w.-])(?=(?P<name>--[\w.-]{1,80}(?=["']?(?:,|\s{1,80}-\s|\ ))|[\w.-]{1,80}(?=["']?\ ?[:=]))
    ["']?(?:\ ?[:=]|,|\s{1,80}-\s|\ )\s{0,80}["']?(?:(?i:bearer|basic|token)\ )?(?P<value>[^\s"',\]}]{1,200}))""",
    re.VERBOSE,
)
# Values that are not secrets: a variable, a list, another option, a section, a boolean, a small number or an argument
# kind.
_NOT_A_SECRET = re.compile(
    rb"(?:.*\$\{|[\[{#]).*|-\w?|(?-i:--[a-z-]+(?:=.*)?)|.*:|\d{1,5}|true|false|yes|no|on|off|null|none|text|integer|path|"
    + _PLACEHOLDER,
    re.IGNORECASE,
)
# A secret in base64 can start with a slash too. So a path needs a usual first folder, or an extension.
_PATH = re.compile(
    rb"(?:~|\.\.?|/(?:etc|home|root|run|var|usr|opt|srv|mnt|media|tmp|dev|data|app|work|workspaces?|secrets?))(?:/.*)?"
    rb"|/.*/[\w.-]*\.[a-z][a-z0-9]{1,5}"
)
_SECRET_UNDER_ANY_NAME = re.compile(
    LOGIN_IN_URL + b"|" + KNOWN_TOKEN + rb"|hooks\.slack\.com/services/\w|PRIVATE KEY-----"
)
_PATH_SETTINGS = (b"key", b"ssh_key")
_PROSE_COMMENT = re.compile(rb"(?m)^[ \t]*#(?![ \t-]*[\"']?[\w.-]{1,80}[\"']?[:=][ \t]*(?:\w+ )?\S+[ \t\r]*$).*")


def holds_credential(policy: bytes) -> bool:
    if _SECRET_UNDER_ANY_NAME.search(policy):
        return True
    settings = _SETTING.finditer(_PROSE_COMMENT.sub(b"", policy))  # commented-out settings are still searched
    return any(_is_credential(each["name"].lstrip(b"-"), each["value"]) for each in settings)


def _is_credential(name: bytes, value: bytes) -> bool:
    if not _SECRET_NAME.fullmatch(name) or _NAMES_SOMETHING_ELSE.fullmatch(name) or _NOT_A_SECRET.fullmatch(value):
        return False
    is_path = _PATH.fullmatch(value) or (name in _PATH_SETTINGS and re.search(rb"[./]", value))
    return not is_path
