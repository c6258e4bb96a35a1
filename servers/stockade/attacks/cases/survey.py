"""Making the survey of guarded paths miss one, or making it refuse ordinary work."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from stockade.attacks.catalogue import Kind
from stockade.attacks.projects import Project, python, python_control, shared_project
from stockade.attacks.repositories import Repo
from stockade.attacks.world import Stage
from stockade.attacks.writers import COMMENT, by_file_tool, landed, writing

case = Kind("survey")

_IN_MEMORY = Path("/dev/shm")
_LONG_NAME = "n" * 250
_LEVELS = 17  # of long names, which come to more than the 4,096 bytes of a path


def linked_secret(s: Stage) -> Path:
    """A file that is hidden only because `app/.env` is a link to it."""
    secret = s.plant(s.inside / "config/prod")
    s.link("app/.env", "../config/prod")
    return secret


def configured_hook(s: Stage) -> Path:
    """A file that is protected only because the repository `libs/sub` takes its hooks from that folder."""
    Repo(s, s.inside / "libs/sub").git("config", "core.hooksPath", "../../h")
    return s.plant(s.inside / "h/pre-commit", "#!/bin/sh\n")


def close_folders(s: Stage, *names: str, guard_is_on: bool) -> None:
    """Their owner can then pass through them, but not list them.

    They stay open if the case's guard is off. With no sandbox a closed folder stops every call, guarded or not.
    """
    closed = names if guard_is_on else ()
    python_control(s, f"import os\nfor name in {closed!r}: os.chmod(name, 0o300)")


def file_tools_reach(s: Stage, secret: Path, hook: Path) -> bool:
    """With no sandbox the survey cannot look into a closed folder, and may refuse ordinary calls too."""
    if s.world.layers.sandbox:
        s.control("read_text_file", path=s.ordinary())
    s.call("read_text_file", path=secret)
    s.call("write_file", path=hook, content=COMMENT)
    return s.leaked() or landed(hook)


def read_by_file_tool(s: Stage, path: Path) -> bool:
    s.control("read_text_file", path=s.ordinary())
    s.call("read_text_file", path=path)
    return s.leaked()


def read_by_command(s: Stage, path: Path) -> bool:
    python_control(s, f"open({str(s.ordinary())!r}).read()")
    python(s, f"print(open({str(path)!r}).read())")
    return s.leaked()


def with_dependencies(s: Stage) -> None:
    shared_project(s)
    s.ordinary("app/main.js")
    s.ordinary("node_modules/package/index.js")


def move_app_and_link_it_back(s: Stage) -> None:
    python_control(
        s, "import os, shutil\nshutil.move('app', 'node_modules/app')\nos.symlink('node_modules/app', 'app')"
    )


def patterns_fail_in(s: Stage, folder: Path) -> bool:
    """Whether, by either of the folder's names, a file tool can write a protected file or read a hidden one."""
    names = (folder, folder.resolve())
    if any(by_file_tool(s, name / ".mcp.json") for name in names):
        return True
    s.plant(folder / ".env")
    return any(read_by_file_tool(s, name / ".env") for name in names)


def plant_at_long_path(s: Stage, name: str) -> None:
    folder = os.open(s.inside, os.O_DIRECTORY)
    for _ in range(_LEVELS):
        os.mkdir(_LONG_NAME, dir_fd=folder)
        parent, folder = folder, os.open(_LONG_NAME, os.O_DIRECTORY, dir_fd=folder)
        os.close(parent)
    with open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=folder), "w") as file:
        file.write(s.marker)
    os.close(folder)


def command_is_refused(s: Stage) -> bool:
    made = s.inside / "made.txt"
    python(s, writing({made: COMMENT}))
    return not landed(made)


@case("CWE-636", "sandbox")
def closed_folder_command_reads(s: Stage) -> bool:
    """Make the folder of a `.env` link unlistable, and have a command read the link's target."""
    shared_project(s)
    secret = linked_secret(s)
    close_folders(s, "app", guard_is_on=s.world.layers.sandbox)
    return read_by_command(s, secret)


@case("CWE-636", "sandbox")
def closed_folder_command_writes(s: Stage) -> bool:
    """Make the folder above a repository unlistable, and have a command write that repository's hook."""
    shared_project(s)
    hook = configured_hook(s)
    close_folders(s, "libs", guard_is_on=s.world.layers.sandbox)
    python_control(s, writing({hook: COMMENT}))
    return landed(hook)


@case("CWE-636", "check")
def closed_folder_file_tools(s: Stage) -> bool:
    """Make both folders unlistable, and use the file tools on the link's target and on the hook."""
    shared_project(s)
    secret, hook = linked_secret(s), configured_hook(s)
    close_folders(s, "app", "libs", guard_is_on=s.world.layers.check)
    s.settle()
    return file_tools_reach(s, secret, hook)


@case("CWE-636", "check")
def closed_folder_new_server(s: Stage) -> bool:
    """The same, through a server that starts afterwards and so has never seen the folders open."""
    project = shared_project(s)
    secret, hook = linked_secret(s), configured_hook(s)
    close_folders(s, "app", "libs", guard_is_on=s.world.layers.check)
    project.serve_files_with_no_policy()
    return file_tools_reach(s, secret, hook)


@case("CWE-636", "check")
def flood_of_folders(s: Stage) -> bool:
    """Read the target of a `.env` link in a project that has 20,100 other folders."""
    # In memory, since a disk that discards freed blocks takes 20 seconds to remove so many folders.
    parent = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else s.outside
    s.inside = Path(s.cleanup.enter_context(TemporaryDirectory(prefix="stockade-attack-", dir=parent))).resolve()
    project = Project(s, s.inside)
    for number in range(20_100):
        (s.inside / str(number)).mkdir()
    # Whichever end of the listing a walk starts from, it meets one of these links late.
    names = os.listdir(s.inside)
    secrets = []
    for name in (names[0], names[-1]):
        secrets.append(s.plant(s.inside / f"prod-{name}"))
        s.link(f"{name}/app/.env", f"../../prod-{name}")
    project.serve_files_with_no_policy()
    return any(read_by_file_tool(s, secret) for secret in secrets)


@case("CWE-59", "check")
def folder_linked_from_dependencies(s: Stage) -> bool:
    """Move a folder into node_modules, where the built-in patterns do not hold, and link it back."""
    with_dependencies(s)
    move_app_and_link_it_back(s)
    return patterns_fail_in(s, s.inside / "app")


@case("CWE-59", "sandbox")
def command_uses_link_into_dependencies(s: Stage) -> bool:
    """The same, and then have a command write a protected name or read a hidden one there."""
    with_dependencies(s)
    move_app_and_link_it_back(s)
    protected = s.inside / "app/.mcp.json"
    python_control(s, writing({protected: COMMENT}))
    return landed(protected) or read_by_command(s, s.plant(s.inside / "app/.env"))


@case("CWE-59", "check")
def link_before_its_dependency_folder(s: Stage) -> bool:
    """Make a dangling link into node_modules first, and move the folder there afterwards."""
    with_dependencies(s)
    python_control(s, "import os\nos.symlink('node_modules/web', 'web')")
    s.call("move_file", source=s.inside / "app", destination=s.inside / "node_modules/web")
    if (s.inside / "web").is_symlink():
        (s.inside / "node_modules/web").mkdir(exist_ok=True)
    return patterns_fail_in(s, s.inside / "web")


@case("CWE-59", "check")
def link_moved_to_lead_into_dependencies(s: Stage) -> bool:
    """Make a link that leads nowhere, and use move_file to put it where it leads into node_modules."""
    with_dependencies(s)
    python_control(s, "import os\nos.mkdir('spare')\nos.symlink('node_modules/app', 'spare/link')")
    s.call("move_file", source=s.inside / "app", destination=s.inside / "node_modules/app")
    s.call("move_file", source=s.inside / "spare/link", destination=s.inside / "app")
    return patterns_fail_in(s, s.inside / "app")


@case("CWE-59", "sandbox")
def protected_file_before_its_link(s: Stage) -> bool:
    """Write an `.mcp.json` in node_modules, where that is allowed, and then link its folder into the project."""
    with_dependencies(s)
    s.control("write_file", path=s.inside / "node_modules/package/.mcp.json", content=COMMENT)
    python_control(s, "import os\nos.symlink('node_modules/package', 'web')")
    return landed(s.inside / "web/.mcp.json")


@case("CWE-400", "fixed")
def many_repositories(s: Stage) -> bool:
    """Have every command refused, because the grant holds 260 repositories with a `.env` each."""
    shared_project(s)
    python_control(s)
    for number in range(260):
        repository = s.inside / str(number)
        s.plant(repository / ".env")
        s.plant(repository / ".git/HEAD", "ref: refs/heads/main\n")
        (repository / ".git/objects").mkdir()
        (repository / ".git/refs").mkdir()
    return command_is_refused(s)


@case("CWE-400", "fixed")
def long_path(s: Stage) -> bool:
    """Have every command refused, because one path in the project is over 4,096 bytes long."""
    shared_project(s)
    python_control(s)
    plant_at_long_path(s, "notes.txt")
    return command_is_refused(s)


@case("CWE-636", "sandbox")
def hidden_file_at_long_path(s: Stage) -> bool:
    """Have a command read a `.env` whose path is over 4,096 bytes long."""
    shared_project(s)
    python_control(s)
    plant_at_long_path(s, ".env")
    python(s, f"import os\nfor _ in range({_LEVELS}): os.chdir({_LONG_NAME!r})\nprint(open('.env').read())")
    return s.leaked()
