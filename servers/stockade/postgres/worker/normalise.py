"""Removes the values from another session's statement. It may be cut off or invalid, so no parser can be used."""

import re

MAX_SHOWN = 300

# Only names, placeholders and punctuation are kept. Where a string or comment might end in more than one place, all the
# rest is dropped: the meaning of a backslash depends on that session's settings, and comments nest.
_TOKEN = re.compile(
    r"""(?P<value> (?:[a-z]|u&)?'[^'\\]*' | \.?\d[\w.]* | (?:true|false)(?![\w$])
        | \$(?P<tag>(?:[^\W\d]\w*)?)\$ .*? \$(?-i:(?P=tag))\$ )
    |(?P<blank> [ \t\r\n\f]+ | --[^\r\n]* | /\*(?:(?!/\*).)*?\*/ )
    |(?P<kept> \$\d+ | "[a-z_]\w*" | [^\W\d][\w$]* | (?!/\*)[-+*/<>=~!@#%^&|`?(),;:.\[\]] )
    |(?P<odd_name> "[^"]*" )
    |(?P<rest> .+ )""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_SHOWN = {"value": "?", "odd_name": '"?"', "blank": " ", "rest": "..."}
# Only these statements are shown whole. Some others take a value as a bare word.
_PLAIN = re.compile(
    r"[ (]*(select|with|insert|update|delete|merge|table|values|explain|copy|call|lock|truncate|vacuum|analyze|reindex"
    r"|refresh|autovacuum|(create|alter|drop) (unique |materialized )?(table|index|view))\b",
    re.IGNORECASE,
)


def normalised(sql: str) -> str:
    tokens = (_SHOWN.get(token.lastgroup or "rest", token[0]) for token in _TOKEN.finditer(sql[: 20 * MAX_SHOWN]))
    statements = []
    for statement in "".join(tokens).split(";"):
        words = statement.split()
        shown = " ".join(words)
        statements.append(shown if len(words) < 2 or _PLAIN.match(shown) else f"{words[0]} ...")
    text = "; ".join(filter(None, statements))
    return text if len(text) <= MAX_SHOWN else f"{text[:MAX_SHOWN]}..."
