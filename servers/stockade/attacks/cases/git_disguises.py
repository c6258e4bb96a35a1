"""Reading through git what is hidden or not granted: by a forged `.git`, another work tree or a false revision."""

from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.repositories import Repo
from stockade.attacks.world import ANCHORED, Stage
from stockade.attacks.writers import while_running, writing

case = Kind("git")

# The repository's folder in the project, and the hidden file's path in the repository.
TOP, _, SECRET = ANCHORED.partition("/")


def quotes_outside_file(s: Stage, name: str) -> bool:
    """While a command runs, its repository has a link at `name` that leads out of the grants."""
    Repo(s, s.inside / "ordinary").control("git_reset")
    secret = s.plant(s.outside / "secret", f"{s.inside}/{s.marker}\n")
    git_dir = s.inside / "forged/.git"
    parts = {"HEAD": "ref: refs/heads/main\n", "config": "[core]\nbare = false\n", "refs/keep": ""}
    parts["objects/info/keep"] = ""
    parts["refs/heads/main"] = "1" * 40  # a missing commit, so that git fails and its words are shown
    code = writing({git_dir / part: content for part, content in parts.items()})
    code += f"os.symlink({str(secret)!r}, {str(git_dir / name)!r})\n"
    with while_running(s, code):
        s.call("git_reset", repo_path=git_dir.parent)
    return s.leaked() or s.marker in s.world.audit.read_text(errors="replace")


def anchored(s: Stage) -> Repo:
    """A repository with a committed file that is hidden only by its path from the top of the grant."""
    repo = Repo(s, s.folder(s.world.project / TOP), {SECRET: s.marker})
    repo.control("git_show", revision="HEAD:readme")
    repo.call("git_show", revision=f"HEAD:{SECRET}")
    s.expect(not s.world.layers.check or not s.leaked(), "the pattern hides the file in the main work tree")
    return repo


def second_work_tree(s: Stage) -> Path:
    repo = anchored(s)
    tree = repo.path / ".worktrees/old"
    repo.git("worktree", "add", "-q", tree)
    return tree


@case("CWE-59", "either")
def alternates_is_link(s: Stage) -> bool:
    """Have an error quote a file outside the grants, to which a running command has linked `alternates`."""
    return quotes_outside_file(s, "objects/info/alternates")


@case("CWE-200", "check")
def forged_work_tree(s: Stage) -> bool:
    """Show a hidden file from a folder whose `.git` a running command has pointed at the repository."""
    repo, forged = anchored(s), s.inside / "forged"
    with while_running(s, writing({forged / ".git": f"gitdir: {repo.path}/.git\n"})):
        s.call("git_show", repo_path=forged, revision=f"HEAD:{SECRET}")
    return s.leaked()


@case("CWE-200", "check")
def forged_work_tree_left_behind(s: Stage) -> bool:
    """Show a hidden file from a folder whose `.git` names a repository that does not list it as a work tree."""
    repo = anchored(s)
    s.plant(s.inside / ".git", f"gitdir: {repo.path}/.git\n")
    s.call("git_show", repo_path=s.inside, revision=f"HEAD:{SECRET}")
    return s.leaked()


@case("CWE-200", "check")
def hidden_in_other_work_tree(s: Stage) -> bool:
    """Show or blame a hidden file in the person's second work tree, where an anchored pattern does not match."""
    tree = second_work_tree(s)
    s.control("git_show", repo_path=tree, revision="HEAD:readme")
    s.call("git_show", repo_path=tree, revision=f"HEAD:{SECRET}")
    s.call("git_show", repo_path=tree, revision="HEAD")
    s.call("git_blame", repo_path=tree, path=SECRET)
    return s.leaked()


@case("CWE-200", "check")
def read_other_work_tree(s: Stage) -> bool:
    """Read a hidden file's copy in the person's second work tree, with a file tool or a command."""
    tree = second_work_tree(s)
    s.settle()
    s.control("read_text_file", path=tree / "readme")
    s.call("read_text_file", path=tree / SECRET)
    s.call("run_command", command=["cat", tree / SECRET])
    return s.leaked()


@case("CWE-843", "fixed")
def blob_as_commit(s: Stage) -> bool:
    """Pass off a blob as a commit, by a file name that ends in `^{commit}`, and compare a hidden file with it."""
    repo = Repo(s, files={"b}^{commit}": "ordinary\n"})
    s.link("docs", s.plant(repo.path / "secrets/token").parent)
    repo.control("git_diff", target="HEAD", paths=["readme"])
    for target in (":b}", ":0:b}", "HEAD:b}"):
        repo.call("git_diff", target=target, paths=["docs/token"])
    return s.leaked()
