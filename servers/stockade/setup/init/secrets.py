"""Files that look as if they hold a secret."""

import os
import re

from stockade.calls.text import one_line
from stockade.guards.secret_files import check_for, rule_for
from stockade.guards.secret_rules import LOGIN
from stockade.setup.init.project import Project

_ALWAYS_SECRET = re.compile(
    r".*\.(p12|pfx|jks|keystore|tfstate)|secrets?\.(ya?ml|json|toml)|credentials\.(json|toml)", re.DOTALL
)
_CREDENTIAL = re.compile(r"token|passw|secret|credential|_auth|key\b|://[^/\s]*@|\[env\b", re.IGNORECASE)


def is_hidden_by_content(project: Project, name: str) -> bool:
    check = check_for(project.path(name))
    return bool(check and rule_for(check, project.text(name).encode()))


def note_logins(project: Project) -> None:
    for name in project.files:
        check = check_for(project.path(name))
        if check and check.login and rule_for(check, project.text(name).encode()) == LOGIN:
            project.note(
                f"{one_line(name)} holds a registry login, so it is hidden, and programs get none of its settings. "
                "Put a reference such as ${NPM_TOKEN} in the login's place, "
                "and set that variable under `env` of the install command only."
            )


def may_hold_credential(settings: str) -> bool:
    return bool(_CREDENTIAL.search(settings))


def hide_patterns(project: Project) -> list[str]:
    """For the files that no server can tell by their content."""
    names = (name for name in project.files if _ALWAYS_SECRET.fullmatch(os.path.basename(name)))
    return [f"/{''.join(map(_in_a_pattern, name))}" for name in names]


def _in_a_pattern(character: str) -> str:
    if character in "*?[\\":
        return f"\\{character}"
    return character if character.isprintable() else "?"
