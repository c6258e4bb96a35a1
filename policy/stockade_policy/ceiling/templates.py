"""A ceiling's value under `env` or `headers`, whose variables stand for what a policy chooses."""

import re
from urllib.parse import unquote

from stockade_policy import scalars

ANY_VALUE = "${any}"  # what each variable becomes


def template_of(text: str, user: str) -> str:
    names = [each for name in re.findall(r"\$\{([^}]*)\}", text) for each in (name, name.removesuffix(":-"))]
    return scalars.expand(text, dict.fromkeys(names, ANY_VALUE) | {"user": user})


def _variable_regex_after(start: str) -> str:
    """Return the regular expression for a variable that follows `start`.

    In a URL, a variable must stay within its own part, so that it cannot change the host or add a parameter.
    """
    if re.search(r"://[^/?#\s]*$", start):
        return r"([^/?#@\\\s]*)"
    return r"([^?#&\\\s]*)" if re.search(r"://\S*$", start) else "(.*)"


def fits(template: str, value: str) -> bool:
    """Whether the value is the template with its variables filled in. In a path, a variable may not contain `..`."""
    parts = template.split(ANY_VALUE)
    pattern = re.escape(parts[0])
    for count, part in enumerate(parts[1:], 1):
        pattern += _variable_regex_after("".join(parts[:count])) + re.escape(part)
    found = re.fullmatch(pattern, value, re.DOTALL)
    if not found:
        return False
    has_parent_step = any(".." in unquote(filled).split("/") for filled in found.groups())
    return not (has_parent_step and "/" in template)
