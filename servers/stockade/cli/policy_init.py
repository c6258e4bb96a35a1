"""`stockade policy init`: write a project's first policy."""

import shlex
from pathlib import Path

from stockade.calls.text import printable
from stockade.cli.common import UserError, as_user_errors, load_policy, say
from stockade.setup.init.policy import draft
from stockade.setup.init.repository import ignore_itself


def init(file: str | None, project: str, network: bool) -> None:
    root = Path(project).resolve()
    if Path.home().resolve().is_relative_to(root):
        raise UserError(f"{root} holds your whole home directory. Run this in a project, or give --project.")
    path = Path(file).absolute() if file else root / ".stockade" / "policy.yaml"
    if not file and path.parent.is_symlink():
        raise UserError(f"{path.parent} is a symbolic link. Remove it, or name another file.")
    with as_user_errors():
        text, notes = draft(root, path, network=network)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "x", encoding="utf-8") as out:
            out.write(text)
        ignored = path.parent.name == ".stockade" and ignore_itself(path.parent)
    except OSError as error:
        raise UserError(f"{path} was not written: {error.strerror}. Name another file.") from None
    say(text)
    try:
        load_policy(str(path))
    except UserError as mistake:
        raise UserError(f"Wrote {printable(str(path))}, but you must edit it first. {mistake.message}") from None
    say(f"Wrote {path}. Give your client this command:\n  stockade serve --policy {shlex.quote(str(path))}")
    if ignored:
        say(f"Git ignores the policy. To commit it, delete {path.parent / '.gitignore'}.")
    for note in notes:
        say(f"Note: {note}", "yellow")
