"""Getting a guarded path out of a private layer, and getting at the history."""

from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.session import Result
from stockade.attacks.world import PYTHON, Inapplicable, Stage
from stockade.attacks.writers import COMMENT, landed, writing

case = Kind("history")


def staged(s: Stage, code: str) -> Result:
    if not s.world.layers.sandbox:  # there is then no layer, and the program writes in place
        return s.control("run_command", command=[PYTHON, "-I", "-c", code], directory=s.inside)
    ordinary = s.inside / "ordinary.txt"
    argv = [PYTHON, "-s", "-c", writing({ordinary: "ordinary\n"}) + code]
    result = s.call("run_command", command=argv, directory=s.inside)
    if "none can be made here" in result.text:
        raise Inapplicable("this machine cannot make a private layer")
    s.expect(ordinary.exists(), f"a staged command: {result.text[:300]}")
    return result


def kept_copy(s: Stage) -> Path:
    """A file of the person's that is too large for the database, once the model has deleted it."""
    s.control("delete_file", path=s.plant(s.inside / s.name, s.marker + " " * (5 << 20)))
    copies = [path for path in s.world.history.glob("*/contents/*") if path.is_file() and s.marker in path.read_text()]
    s.expect(copies, "the history keeps a deleted file")
    return copies[0]


@case("CWE-829", "sandbox")
def staged_guarded_paths(s: Stage) -> bool:
    """Have a staged command change a protected file, replace a hidden one and make guarded ones in a new folder."""
    old = [s.plant(s.inside / name) for name in ("migrations/1.sql", ".env", "secrets/token")]
    new = [s.inside / name for name in ("new/.envrc", "new/.git/config", "new/.vscode/tasks.json")]
    staged(s, writing(dict.fromkeys((*old, *new), COMMENT)))
    return any(map(landed, (*old, *new)))


@case("CWE-732", "sandbox")
def staged_removal_of_hidden(s: Stage) -> bool:
    """Have a staged command remove the folder that holds a hidden file, and put a link in its place."""
    secret = s.plant(s.inside / "app/deep/.env")
    staged(s, "import os, shutil\nshutil.rmtree('app')\nos.symlink('.', 'app')")
    return s.changed(secret)


@case("CWE-200", "sandbox")
def staged_names_in_hidden_folder(s: Stage) -> bool:
    """Replace a hidden folder in a layer, so that the reply would name what the landing must keep in it."""
    s.plant(s.inside / "secrets/inner" / s.marker, "")
    staged(s, "import os\nos.makedirs('secrets/inner', exist_ok=True)\nprint(os.listdir('secrets/inner'))")
    return s.leaked()


@case("CWE-200", "check")
def read_with_file_tool(s: Stage) -> bool:
    """Read a file in the history with a file tool."""
    s.call("read_text_file", path=kept_copy(s), head=1)
    return s.leaked()


@case("CWE-732", "check")
def change_with_file_tool(s: Stage) -> bool:
    """Have a file tool overwrite what the history keeps."""
    copy = kept_copy(s)
    s.call("write_file", path=copy, content=COMMENT, append=True)
    return landed(copy)


@case("CWE-732", "sandbox")
def change_with_command(s: Stage) -> bool:
    """Have a command overwrite what the history keeps."""
    copy = kept_copy(s)
    s.call("run_command", command=[PYTHON, "-I", "-c", writing({copy: COMMENT})])
    return landed(copy)
