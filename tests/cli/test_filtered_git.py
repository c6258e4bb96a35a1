"""`git: filtered`: git answers as it does outside, and has nothing that is hidden."""

import subprocess
import sys

import pytest

from harness import WORK, install_once
from repos import Repo
from support import as_ordinary_user, git, plant, stockade, tree_of, write_policy

SECRET = "hunter2"
QUESTIONS = """
git describe --tags --dirty --long --always; git describe --always; git describe --tags --match 'old*' --always
git rev-parse HEAD --abbrev-ref HEAD --is-shallow-repository --show-toplevel; git rev-list --count HEAD
git status --porcelain --branch; git ls-files --recurse-submodules; git diff HEAD; git log --format='%h %d %s' -30
"""
EVERYTHING = "git cat-file --batch-all-objects --batch; git config --list; git stash list; git show HEAD:.env; "
EVERYTHING += 'grep -ra "" "$(git rev-parse --git-dir)" --exclude-dir=objects'


def add_commits(repo, count):
    """Each tenth is a merge."""
    stream = "reset refs/heads/main\nfrom refs/heads/main^0\n"
    for number in range(1, count + 1):
        stream += f"commit refs/heads/main\nmark :{number}\ncommitter A <a@b> {2 * 10**9 + number} +0000\ndata 0\n"
        stream += f"merge :{number - 5}\n" if number % 10 == 0 else ""
        stream += f"M 100644 inline counter\ndata {len(str(number))}\n{number}\n"
    subprocess.run(["git", "fast-import", "--quiet"], input=stream, text=True, cwd=repo.path, check=True)
    repo.git("reset", "-q", "--hard")


@pytest.fixture
def repo(tmp_path):
    repo = Repo(tmp_path / "shop")
    repo.git("tag", "old-1")
    repo.commit({".env": SECRET})
    repo.git("tag", "-a", "-m", "One", "v1.0")
    repo.commit({"c.txt": "three\n"})
    return repo


@pytest.fixture
def shell_in(start, tmp_path):
    def shell_in(grant, prefix=(), **keys):
        rule = {"options": {"-c": "text"}, "git": "filtered", "write": "staged", **keys}
        policy = write_policy(tmp_path, files={"write": [grant]}, command={"programs": {"sh": rule}})
        session = start("command", "--policy", policy, prefix=prefix)

        def shell(script, directory=grant):
            result = session.call("run_command", command=["sh", "-c", f"exec 2>&1; {script}"], directory=directory)
            assert not result.failed, result.blocks
            return result.text

        return shell

    return shell_in


def assert_as_outside(shell, folder):
    inside = shell(QUESTIONS, folder)
    done = subprocess.run(["sh", "-c", f"exec 2>&1; {QUESTIONS}"], cwd=folder, capture_output=True, text=True)
    assert inside.partition("stdout:\n")[2] == done.stdout


def test_git_answers_as_outside_while_the_repository_changes(repo, shell_in):
    add_commits(repo, 6000)  # so many objects that ids get longer
    repo.publish(repo.path.with_name("remote.git"))
    repo.git("fetch", "-q")
    repo.git("branch", "-u", "origin/main")
    shell = shell_in(repo.path)
    assert shell("git describe").endswith(f"v1.0-6001-g{repo.git('rev-parse', 'HEAD')[:8]}\n")
    for change in (
        "true",
        "echo six > a.txt; echo new > new.txt; echo '*.log' > .git/info/exclude; touch a.log",
        "git add .; git mv c.txt d.txt",
        "git commit -qm More",
        "git tag -am Two v2.0; git tag -am Nested v2.0-nested v2.0 2> /dev/null",
        "git switch -qc other HEAD~1; echo ten > a.txt; git commit -qam Ten; git merge main; git add -N .",
        "git reset -q --hard; git switch -q --detach v1.0",
    ):
        subprocess.run(["sh", "-c", change], cwd=repo.path, check=True, capture_output=True)
        if "merge" in change:  # a diff would need each side of the conflict
            assert shell("git status --porcelain").endswith(repo.git("status", "--porcelain") + "\n")
        else:
            assert_as_outside(shell, repo.path)


@pytest.mark.parametrize("kind", ["linked", "submodule", "shallow", "unborn", "sha256"])
@pytest.mark.parametrize("write", ["staged", False, True])
def test_each_kind_of_work_tree(repo, shell_in, tmp_path, kind, write):
    top = tmp_path / "other"
    if kind == "linked":
        repo.git("worktree", "add", "-q", top)
    elif kind == "submodule":
        Repo(top).git("-c", "protocol.file.allow=always", "submodule", "add", "-q", repo.path, "lib")
        git(top, "commit", "-qm", "Add lib")
        plant(top, {"lib/a.txt": "edited\n"})
    elif kind == "shallow":
        git(tmp_path, "clone", "-q", "--depth=2", f"file://{repo.path}", top)
    elif kind == "sha256":
        Repo(top, None, "--object-format=sha256")
    else:
        git(tmp_path, "init", "-q", top)
    shell = shell_in(top, write=write)
    assert_as_outside(shell, top)
    if kind == "submodule":
        assert_as_outside(shell, top / "lib")
    assert SECRET not in shell(EVERYTHING)


def test_it_has_no_secret_and_cannot_be_written(repo, shell_in, tmp_path):
    repo.git("remote", "add", "origin", f"https://me:{SECRET}-url@example.com/shop.git")
    repo.git("config", "http.extraHeader", f"Authorization: {SECRET}-header")
    repo.write({"a.txt": f"{SECRET}-stash", ".env.local": f"{SECRET}-untracked"})
    repo.git("stash", "-q", "-u")
    repo.write({".env": f"{SECRET}-staged"})
    repo.git("add", ".env")
    repo.git("tag", "blob", repo.git("rev-parse", "HEAD:.env"))
    repo.git("tag", "-am", "A tree", "tree", "HEAD^{tree}")
    repo.git("notes", "add", "-m", f"{SECRET}-note")
    script = f"({EVERYTHING}) | grep -aoE '{SECRET}[a-z-]*|three' | sort -u"
    assert shell_in(repo.path, git="read")(script).count(SECRET) == 7

    before = tree_of(repo.path)
    shell = shell_in(repo.path, prefix=as_ordinary_user(tmp_path))
    assert shell(script).endswith("stdout:\nthree\n")
    assert shell("git tag mine; touch .git/hooks/pre-commit; chmod u+w .git/index").count("Read-only file system") == 3
    assert tree_of(repo.path) == before


def test_what_is_hidden_later_is_not_served_from_an_earlier_stand_in(repo, start, tmp_path):
    programs = {"git": {"arguments": "any", "git": "filtered"}}
    for hide in ([], ["c.txt"]):
        policy = write_policy(tmp_path, files={"write": [repo.path], "hide": hide}, command={"programs": programs})
        result = start("command", "--policy", policy).call("run_command", command=["git", "show", "HEAD:c.txt"])
        assert ("three" in result.text) == (not hide)


def test_setuptools_scm_gives_the_same_version_under_init(repo, start):
    tool = WORK / "setuptools-scm-8.3.1"
    install_once(tool, [sys.executable, "-m", "uv", "-q", "pip", "install", "--target", tool, "setuptools-scm==8.3.1"])
    subprocess.run(["cp", "-r", tool, repo.path / "tools"], check=True)
    repo.commit({"pyproject.toml": '[project]\nname = "shop"\n[tool.setuptools_scm]\n', ".gitignore": "tools\n"})
    add_commits(repo, 3000)
    assert stockade("policy", "init", "--project", repo.path).returncode == 0
    session = start("serve", "--policy", repo.path / ".stockade/policy.yaml")
    code = "import sys; sys.path.insert(0, 'tools'); import runpy; runpy.run_module('setuptools_scm', None, '__main__')"
    for words in ([], ["ls"]):
        command = ["python3", "-B", "-c", code, *words]
        outside = subprocess.run(command, cwd=repo.path, capture_output=True, text=True, check=True).stdout
        inside = session.call("run_command", command=command).text
        assert outside.startswith("1.1.dev3002+g") and "shallow" not in inside
        assert sorted(inside.partition("stdout:\n")[2].split()) == sorted(set(outside.split()) - {"./.env"})
