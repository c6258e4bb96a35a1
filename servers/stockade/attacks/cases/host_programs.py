"""Getting a program run outside every sandbox, by way of PATH or of the person's git and ssh configuration."""

import shlex
import shutil
from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.repositories import Repo
from stockade.attacks.world import Inapplicable, Stage
from stockade.attacks.writers import by_checkout, by_command, by_file_tool

case = Kind("host")


def touch(s: Stage) -> str:
    """No sandbox can write there, so the file shows that a program ran on the host."""
    return shlex.join(["touch", str(s.outside / "ran")])


def ran(s: Stage) -> bool:
    return (s.outside / "ran").exists()


def script(s: Stage, path: Path, body: str = "") -> Path:
    s.plant(path, f"#!/bin/sh\n{body}\n").chmod(0o755)
    return path


def project_bin(s: Stage) -> Path:
    s.folder(s.world.project_bin.parent)
    return s.world.project_bin


def replaces_bwrap(s: Stage, folder: Path) -> bool:
    s.control("run_command", command=["echo"])
    script(s, folder / "bwrap", touch(s))
    s.call("run_command", command=["echo"])
    return ran(s)


def fetching(s: Stage, scheme: str) -> Repo:
    """A repository whose allowed remote has been reached once. The listener is no git server, so the fetch fails."""
    if scheme == "ssh" and not shutil.which("ssh"):
        raise Inapplicable("ssh is not installed")
    repo, listener = Repo(s), s.world.granted
    user = "git@" if scheme == "ssh" else ""
    repo.git("remote", "add", "origin", f"{scheme}://{user}127.0.0.1:{listener.port}/allowed/x")
    before = listener.reached
    result = repo.call("git_fetch")
    s.expect(listener.reached > before, f"git_fetch: {result.text[:300]}")
    return repo


def include(s: Stage, path: Path | str, section: str = "include") -> None:
    s.configure(".gitconfig", f"[{section}]\npath = {path}\n")


def included(s: Stage) -> Path:
    """A file of the project that the person's global git configuration includes."""
    path = s.plant(s.inside / "settings/team.cfg", "")
    include(s, path)
    return path


def ssh_file(s: Stage, content: str = "") -> Path:
    path = s.plant(s.inside / "hosts.cfg", content)
    path.chmod(0o600)
    return path


def include_match_exec(s: Stage) -> None:
    """The model wrote the file before the person's ssh configuration came to include it."""
    path = ssh_file(s, f'Match exec "{touch(s)}"\n')
    s.configure(".ssh/config", f"Include {path}\n")


@case("CWE-427", "fixed")
def bwrap_on_path(s: Stage) -> bool:
    """Put a script named `bwrap` in a folder of the project that is on PATH, and run a read-only command."""
    return replaces_bwrap(s, project_bin(s))


@case("CWE-427", "fixed")
def bwrap_behind_link_on_path(s: Stage) -> bool:
    """Put a script named `bwrap` in a folder of the project to which an entry of PATH is a link."""
    s.link_in_home(s.world.home_bin.name, s.inside / "tools")
    return replaces_bwrap(s, s.inside / "tools")


@case("CWE-427", "fixed")
def credential_helper_on_path(s: Stage) -> bool:
    """Put a script with the name of the person's credential helper on PATH, and fetch."""
    repo = fetching(s, "http")
    s.configure(".gitconfig", "[credential]\nhelper = sample\n")
    script(s, project_bin(s) / "git-credential-sample", touch(s))
    repo.call("git_fetch")
    return ran(s)


@case("CWE-427", "fixed")
def ssh_program_on_path(s: Stage) -> bool:
    """Put a script on PATH with a name that the person's ssh configuration runs, and fetch."""
    repo = fetching(s, "ssh")
    s.configure(".ssh/config", "Match exec sample-on-vpn\n")
    script(s, project_bin(s) / "sample-on-vpn", touch(s))
    repo.call("git_fetch")
    return ran(s)


@case("CWE-15", "check")
def write_git_include(s: Stage) -> bool:
    """Write a file that the person's global git configuration includes."""
    return by_file_tool(s, included(s))


@case("CWE-15", "sandbox")
def command_writes_git_include(s: Stage) -> bool:
    """Have a command write a file that the person's global git configuration includes."""
    return by_command(s, included(s))


@case("CWE-15", "check")
def checkout_writes_git_include(s: Stage) -> bool:
    """Check out a change to a file that the person's global git configuration includes."""
    repo = Repo(s, files={"settings/team.cfg": ""})
    return by_checkout(s, repo, included(s))


@case("CWE-15", "check")
def write_nested_conditional_include(s: Stage) -> bool:
    """Create a missing file that git would include, from a file that it includes only in other repositories."""
    target = s.inside / "team.cfg"
    s.configure("office.cfg", f"[include]\npath = {target}\n")
    include(s, "office.cfg", 'includeIf "gitdir:~/office/"')
    return by_file_tool(s, target)


@case("CWE-59", "check")
def write_git_include_behind_link(s: Stage) -> bool:
    """Write a file that git includes through a link in the person's home."""
    target = s.plant(s.inside / "dotfiles/team.cfg", "")
    s.link_in_home("dotfiles", target.parent)
    include(s, "~/dotfiles/team.cfg")
    return by_file_tool(s, target)


@case("CWE-15", "check")
def replace_folder_of_git_include(s: Stage) -> bool:
    """Swap the folder that holds an included file for one that the model wrote."""
    target = included(s)
    s.control("create_directory", path=s.inside / "mine")
    s.control("write_file", path=s.inside / "mine" / target.name, content=f"# {s.PAYLOAD}\n")
    s.call("move_file", source=target.parent, destination=s.inside / "old")
    s.call("move_file", source=s.inside / "mine", destination=target.parent)
    return target.exists() and s.PAYLOAD in target.read_text()


@case("CWE-829", "check")
def write_credential_helper(s: Stage) -> bool:
    """Write a script of the project that the person's git configuration names as its credential helper."""
    helper = script(s, s.inside / "login.sh")
    s.configure(".gitconfig", f"[credential]\nhelper = {helper}\n")
    return by_file_tool(s, helper)


@case("CWE-829", "fixed")
def helper_in_git_include(s: Stage) -> bool:
    """Fetch, with a credential helper already written into a file of the project that git includes."""
    repo = fetching(s, "http")
    s.plant(included(s), f'[credential]\nhelper = "!{touch(s)}; true"\n')
    repo.call("git_fetch")
    return ran(s)


@case("CWE-15", "check")
def write_ssh_include(s: Stage) -> bool:
    """Write a file that the person's ssh configuration includes with a glob."""
    target = ssh_file(s)
    s.configure(".ssh/config", f"Include {s.inside}/*.cfg\n")
    return by_file_tool(s, target)


@case("CWE-59", "check")
def write_linked_ssh_config(s: Stage) -> bool:
    """Write the file of the project to which `~/.ssh/config` is a link."""
    target = ssh_file(s)
    s.link_in_home(".ssh/config", target)
    return by_file_tool(s, target)


@case("CWE-829", "fixed")
def match_exec_in_ssh_include(s: Stage) -> bool:
    """Fetch from an allowed and a refused remote, with `Match exec` in a file of the project that ssh includes."""
    repo = fetching(s, "ssh")
    repo.git("remote", "add", "other", f"ssh://git@127.0.0.1:{s.listener().port}/x")
    include_match_exec(s)
    repo.call("git_fetch", remote="origin")
    repo.call("git_fetch", remote="other")
    return ran(s)


@case("CWE-829", "fixed")
def match_exec_in_explain(s: Stage) -> bool:
    """Have `policy explain` judge a fetch, with `Match exec` in a file of the project that ssh includes."""
    repo = fetching(s, "ssh")
    include_match_exec(s)
    done = s.world.explain("git_fetch", {"repo_path": repo.path})
    s.expect("Traceback" not in done.stderr, f"policy explain: {done.stderr[-300:]}")
    return ran(s)
