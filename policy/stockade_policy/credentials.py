"""Whether a policy's text spells out a credential. It goes by the text, so that comments and broken files count."""

import re

# What stands for a value that is kept elsewhere, in one tool or another.
REFERENCE = rb"(?-i:\$\{|\$[A-Z_]{2}|%[A-Za-z_]\w{2,80}%|\{\{)"
# A whole value that only says where one belongs.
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

_WORDS = rb"token|secret|pass(?:word|wd|phrase)?|pwd|pat|key|auth|authorization|credentials?|cookie|session|sig"
_SECRET_NAME = re.compile(
    rb"(?:.*[_.-])?(?:" + _WORDS + rb")(?:[_-]?\d+)?|.*(?:token|secret|password|api_?key)(?!s|izer).*"
    rb"|.*(?:(?<!by)(?<!com)pass(?:wd|phrase)?|pwd|(?:access|private|license|auth)key)",
    re.IGNORECASE,
)
_NAMES_SOMETHING_ELSE = re.compile(rb".*[_-](?:env|file|path|dir|url|sha256|ttl|limit)", re.IGNORECASE)
# In YAML, in JSON, in a query, or as an option and the next argument.
_SETTING = re.compile(
    rb"""(?<![\w.-])(?=(?P<name>--[\w.-]{1,80}(?=["']?(?:,|\s{1,80}-\s|\ ))|[\w.-]{1,80}(?=["']?\ ?[:=]))
    ["']?(?:\ ?[:=]|,|\s{1,80}-\s|\ )\s{0,80}["']?(?:(?i:bearer|basic|token)\ )?(?P<value>[^\s"',\]}]{1,200}))""",
    re.VERBOSE,
)
# A variable, a list, a further option, a section, a switch, a small number or a kind of argument.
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
_UNDER_ANY_NAME = re.compile(LOGIN_IN_URL + b"|" + KNOWN_TOKEN + rb"|hooks\.slack\.com/services/\w|PRIVATE KEY-----")
_TAKES_A_PATH = (b"key", b"ssh_key")
_COMMENT = re.compile(rb"(?m)^[ \t]*#(?![ \t-]*[\"']?[\w.-]{1,80}[\"']?[:=][ \t]*(?:\w+ )?\S+[ \t\r]*$).*")


def holds_credential(policy: bytes) -> bool:
    if _UNDER_ANY_NAME.search(policy):
        return True
    settings = _SETTING.finditer(_COMMENT.sub(b"", policy))  # a setting that is commented out stays, and prose goes
    return any(_is_credential(each["name"].lstrip(b"-"), each["value"]) for each in settings)


def _is_credential(name: bytes, value: bytes) -> bool:
    if not _SECRET_NAME.fullmatch(name) or _NAMES_SOMETHING_ELSE.fullmatch(name) or _NOT_A_SECRET.fullmatch(value):
        return False
    return not (_PATH.fullmatch(value) or (name in _TAKES_A_PATH and re.search(rb"[./]", value)))
