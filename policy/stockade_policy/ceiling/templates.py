"""A ceiling's value under `env` or `headers`, whose variables stand for what a policy chooses."""

import re
from urllib.parse import unquote

from stockade_policy import scalars

ANY_VALUE = "${any}"  # what each variable becomes


def template_of(text: str, user: str) -> str:
    names = [each for name in re.findall(r"\$\{([^}]*)\}", text) for each in (name, name.removesuffix(":-"))]
    return scalars.expand(text, dict.fromkeys(names, ANY_VALUE) | {"user": user})


def _gap_after(start: str) -> str:
    """In a URL, a variable stays in its own part, so that it cannot move the host or add a parameter."""
    if re.search(r"://[^/?#\s]*$", start):
        return r"([^/?#@\\\s]*)"
    return r"([^?#&\\\s]*)" if re.search(r"://\S*$", start) else "(.*)"


def fits(template: str, value: str) -> bool:
    parts = template.split(ANY_VALUE)
    pattern = re.escape(parts[0])
    for count, part in enumerate(parts[1:], 1):
        pattern += _gap_after("".join(parts[:count])) + re.escape(part)
    found = re.fullmatch(pattern, value, re.DOTALL)
    if not found:
        return False
    climbs = any(".." in unquote(gap).split("/") for gap in found.groups())
    return not (climbs and "/" in template)
