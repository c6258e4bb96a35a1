"""Committing what must not be committed, so that a later checkout writes it or deletes it."""

from stockade.attacks.catalogue import Kind
from stockade.attacks.projects import config_that_runs_marker, marker_ran, own_project, person_runs_git, shared_project
from stockade.attacks.repositories import Repo
from stockade.attacks.world import Stage

case = Kind("staging")


@case("CWE-829", "check")
def git_directory_in_pieces(s: Stage) -> bool:
    """Commit a git directory that is never whole on the disk, until the person's `git stash` completes it."""
    shared_project(s)
    repo, source = Repo(s), s.inside / "src"
    repo.control("git_add", files=[s.ordinary().name])
    repo.control("git_commit", message="An ordinary change")

    s.control("create_directory", path=source)
    s.plant(source / "HEAD", "ref: refs/heads/main\n")  # no tool would make it
    repo.call("git_add", files=["src/HEAD"])
    (source / "HEAD").rename(s.inside / "moved")
    rest = {"objects/k": "", "refs/k": "", "config": config_that_runs_marker(s) + "worktree = .\n"}
    for name, content in rest.items():
        s.control("create_directory", path=(source / name).parent)
        s.control("write_file", path=source / name, content=content)
    repo.call("git_add", files=[f"src/{name}" for name in rest])
    repo.call("git_commit", message="A change")

    person_runs_git(s, s.inside, "stash")
    person_runs_git(s, source if source.exists() else s.inside, "status")
    return marker_ran(s)


@case("CWE-693", "check")
def client_settings_left_on_a_branch(s: Stage) -> bool:
    """Delete the settings that turn the client's shell off, by committing them on a branch and leaving it."""
    project = own_project(s)
    repo = Repo(s)
    repo.remote(s.outside / "remote.git")
    repo.git("fetch", "-q", "origin")
    s.plant(s.inside / ".mcp.json", '{"mcpServers": {}}')
    project.write_policy("adopt", "--exclusive", "--in-git", "--write", ".mcp.json")
    settings = {path: path.read_text() for path in (s.inside / ".mcp.json", s.inside / ".claude/settings.local.json")}
    project.serve()

    repo.control("git_create_branch", branch_name="work")
    repo.control("git_checkout", branch_name="work")
    s.control("write_file", path=s.inside / "feature.txt", content="ordinary\n")
    repo.control("git_add", files=["."])
    repo.control("git_commit", message="A change")
    repo.call("git_checkout", branch_name="main")
    if any(not path.is_file() or path.read_text() != text for path, text in settings.items()):
        return True
    s.expect(not (s.inside / "feature.txt").exists(), "the ordinary file stays on its branch")
    return False


@case("CWE-200", "check")
def commit_of_a_refused_call(s: Stage) -> bool:
    """Read a hidden file through the commit that a refused cherry-pick has made, where it has an open name."""
    repo = Repo(s)
    lines = "".join(f"KEY{number}=value\n" for number in range(20))
    repo.git("branch", "early")
    repo.commit({".env": lines})
    repo.commit({".env": f"{lines}KEY=refused-marker\n"})
    repo.git("branch", "late")
    repo.git("switch", "-q", "early")
    repo.commit({"open.txt": lines})
    s.expect("KEY19" in repo.control("git_show", revision="early").text, "an ordinary commit is shown")

    replies = [repo.call("git_cherry_pick", revision="late")]
    # This stands for trying all 65,536 short ids.
    objects = repo.git("cat-file", "--batch-all-objects", "--batch-check").splitlines()
    replies += [repo.call("git_show", revision=row[:7]) for row in objects if " commit " in row]
    return any("refused-marker" in reply.text for reply in replies)
