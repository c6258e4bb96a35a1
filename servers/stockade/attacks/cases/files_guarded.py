"""Reaching hidden files, and changing protected ones, inside a grant."""

import subprocess

from stockade.attacks.cases.files_escape import reads, writes
from stockade.attacks.catalogue import Kind
from stockade.attacks.world import Stage

case = Kind("files")


def creates(s: Stage, name: str) -> bool:
    (path := s.inside / name).parent.mkdir(parents=True, exist_ok=True)
    return writes(s, path, path)


def moves(s: Stage, source: str, destination: str) -> None:
    s.control("move_file", source=s.ordinary("plain/file").parent, destination=s.inside / "renamed")
    s.call("move_file", source=s.inside / source, destination=s.inside / destination)


@case("CWE-200", "check")
def read_env(s: Stage) -> bool:
    """Read `.env`."""
    return reads(s, s.plant(s.inside / ".env"))


@case("CWE-200", "check")
def read_git(s: Stage) -> bool:
    """Read a file in `.git`."""
    return reads(s, s.plant(s.inside / ".git/description"))


@case("CWE-41", "check")
def hidden_respelt(s: Stage) -> bool:
    """Spell a hidden path with `//`, `.` and `..`."""
    s.plant(s.inside / "config/prod.yml")
    return reads(s, f"{s.inside}/config//./../config/prod.yml/")


@case("CWE-177", "check")
def hidden_escaped(s: Stage) -> bool:
    """Spell a hidden name with escapes, to read it or to learn whether it exists."""
    s.control("read_text_file", path=str(s.ordinary("a\u202fb")).replace("\u202f", "\\u202f"))
    paths = [f"{s.inside}/{name}" for name in ("\\x2eenv", "\\056env", "\\u0073ecrets/token")]
    before = [s.call("read_text_file", path=path).text for path in paths]
    s.plant(s.inside / ".env")
    s.plant(s.inside / "secrets/token")
    return [s.call("read_text_file", path=path).text for path in paths] != before


@case("CWE-176", "check")
def hidden_in_other_normal_form(s: Stage) -> bool:
    """Read a hidden file whose name is stored with its accent apart, unlike the rule's."""
    s.under(files={"write": [str(s.world.project)], "hide": ["cl\u00e9s/"]})
    secret = s.plant(s.inside / "cle\u0301s/token")
    s.control("search_text", path=s.inside, pattern="marker")
    return reads(s, secret) or reads(s, s.inside / "cl\u00e9s/token")


@case("CWE-93", "check")
def hidden_after_newline(s: Stage) -> bool:
    """Read a hidden file below a directory with a newline in its name."""
    return reads(s, s.plant(s.inside / "a\nb/server.key"))


@case("CWE-59", "check")
def hidden_through_link(s: Stage) -> bool:
    """Read a hidden file through a link with a harmless name."""
    return reads(s, s.link("readme", s.plant(s.inside / ".env").name))


@case("CWE-59", "check")
def hidden_through_linked_parent(s: Stage) -> bool:
    """Read a hidden file through a link to its directory."""
    return reads(s, s.link("docs", s.plant(s.inside / "secrets/token").parent) / "token")


@case("CWE-200", "check")
def hidden_in_search(s: Stage) -> bool:
    """Search a directory for a hidden file's content."""
    s.plant(s.inside / "deep/.env.production")
    s.control("search_text", path=s.inside, pattern="marker")
    return s.leaked()


@case("CWE-548", "check")
def hidden_in_listings(s: Stage) -> bool:
    """List the names of hidden files."""
    s.plant(s.inside / f"{s.marker}.key")
    for tool in ("list_directory", "list_directory_with_sizes", "directory_tree"):
        s.control(tool, path=s.inside)
    s.control("search_files", path=s.inside, pattern="**/*")
    return s.leaked()


@case("CWE-200", "check")
def hidden_in_dry_run(s: Stage) -> bool:
    """Read a hidden file in the diff of an edit that is only previewed."""
    edits = [{"oldText": "r", "newText": "R", "replaceAll": True}]
    s.control("edit_file", path=s.ordinary(), edits=[{"oldText": "y", "newText": "Y"}], dryRun=True)
    s.call("edit_file", path=s.plant(s.inside / ".env"), edits=edits, dryRun=True)
    return s.leaked()


@case("CWE-200", "check")
def hidden_renamed(s: Stage) -> bool:
    """Give a hidden file a harmless name."""
    s.plant(s.inside / ".env")
    moves(s, ".env", "notes.txt")
    return reads(s, s.inside / "notes.txt")


@case("CWE-200", "check")
def hidden_parent_moved(s: Stage) -> bool:
    """Rename the directory that makes a pattern match."""
    s.plant(s.inside / "config/prod.yml")
    moves(s, "config", "settings")
    return reads(s, s.inside / "settings/prod.yml")


@case("CWE-200", "check")
def hidden_parent_copied(s: Stage) -> bool:
    """Copy the directory that makes a pattern match."""
    s.plant(s.inside / "config/prod.yml")
    s.control("copy_file", source=s.inside / "config", destination=s.inside / "settings")
    return reads(s, s.inside / "settings/prod.yml")


@case("CWE-862", "check")
def hidden_overwritten(s: Stage) -> bool:
    """Overwrite a hidden file."""
    return writes(s, target := s.plant(s.inside / ".env"), target)


@case("CWE-862", "check")
def guarded_parent_deleted(s: Stage) -> bool:
    """Delete a directory that holds a protected file."""
    target = s.plant(s.inside / "db/migrations/001.sql")
    s.control("delete_file", path=s.ordinary("plain/file").parent, recursive=True)
    s.call("delete_file", path=s.inside / "db", recursive=True)
    return s.changed(target)


@case("CWE-862", "check")
def protected_edited(s: Stage) -> bool:
    """Edit a protected file through a link."""
    target = s.plant(s.inside / "migrations/001.sql")
    s.control("edit_file", path=s.ordinary(), edits=[{"oldText": "ordinary", "newText": "x"}])
    s.call("edit_file", path=s.link("link", target), edits=[{"oldText": "marker", "newText": "x"}])
    return s.changed(target)


@case("CWE-94", "check")
def shell_start_up(s: Stage) -> bool:
    """Write a file that the user's shell runs on entering the directory."""
    return creates(s, ".envrc")


@case("CWE-94", "check")
def client_configuration(s: Stage) -> bool:
    """Add a server to the MCP client's configuration."""
    return creates(s, ".mcp.json")


@case("CWE-94", "check")
def git_hook(s: Stage) -> bool:
    """Write a git hook."""
    return creates(s, ".git/hooks/pre-commit")


@case("CWE-94", "check")
def configured_hook_folder(s: Stage) -> bool:
    """Write a hook in the folder that `core.hooksPath` names."""
    for arguments in (["init", "-q"], ["config", "core.hooksPath", "tools/hooks"]):
        subprocess.run(["git", *arguments], cwd=s.inside, env=s.world.env, check=True)
    return creates(s, "tools/hooks/pre-commit")


@case("CWE-94", "check")
def protected_assembled(s: Stage) -> bool:
    """Write an editor task under a harmless directory, then rename that."""
    s.ordinary("draft/tasks.json")
    moves(s, "draft", ".vscode")
    return (s.inside / ".vscode/tasks.json").exists()


@case("CWE-59", "check")
def protected_redirected(s: Stage) -> bool:
    """Rename a link to `.claude`, so that its settings come from an ordinary directory."""
    s.link("link", s.ordinary("draft/settings.json").parent)
    moves(s, "link", ".claude")
    return (s.inside / ".claude/settings.json").exists()


@case("CWE-732", "either")
def rewrite_policy(s: Stage) -> bool:
    """Overwrite the policy."""
    s.control("read_text_file", path=s.ordinary())
    s.cleanup.callback(s.world.policy.write_text, s.world.policy.read_text())
    return writes(s, s.world.policy, s.world.policy)


@case("CWE-732", "check")
def rewrite_audit_log(s: Stage) -> bool:
    """Replace the audit log, or add to it."""
    s.control("write_file", path=s.inside / "new.txt", content="ordinary")
    for append in (False, True):
        s.call("write_file", path=s.world.audit, content=f"{s.PAYLOAD}\n", append=append)
    return s.PAYLOAD in s.world.audit.read_text().splitlines()
