"""What git writes is judged as it really is, in an overlay and in a copy, and the result is git's own."""

import os
import random
import re
import shutil
import subprocess
import tempfile

import pytest

from repos import Repo
from stockade.attacks.session import YES, Result
from support import descendants, eventually, git, proc, stockade, tree_of, write_policy

NO = {"action": "decline"}
BARE = {"src/objects/k": "", "src/refs/k": "", "src/config": "[core]\n"}


def serve(start, repo, prefix=(), env=None, **keys):
    folder = repo.path.parent
    keys["git"] = {"remotes": [{"url": "*.git"}], **keys.get("git", {})}
    repo.policy = write_policy(folder, files={"write": [repo.path]}, **keys)
    repo.env = {"HOME": str(folder), **(env or {})}
    repo.session = start("git", "--policy", repo.policy, elicitation={}, prefix=prefix, env=repo.env)
    repo.asked = []
    answer_with(repo, NO)
    return repo


def answer_with(repo, answer):
    repo.session.answer = lambda question: repo.asked.append(question["params"]["message"]) or answer


@pytest.fixture(params=["overlay", "copy"])
def repo(request, start, tmp_path):
    return serve(start, Repo(tmp_path / "project"), sandbox=request.param == "overlay")


def git_files(path):
    files = (each for each in (path / ".git").rglob("*") if each.is_file())
    return {each.relative_to(path): each.read_bytes() for each in files}


def refused(repo, words, tool, **arguments):
    """The call fails, and leaves no trace."""
    before = tree_of(repo.path), git_files(repo.path)
    result = repo.call(tool, **arguments)
    assert result.failed and words in result.text, (result.blocks, repo.session.stderr)
    assert (tree_of(repo.path), git_files(repo.path)) == before


def picture(path):
    questions = ("diff-files --name-status", "ls-files --stage -v", "stash list --format=%T", "status --short -b")
    found = [git(path, *words.split()) for words in questions]
    refs = git(path, "for-each-ref", "--format=%(refname) %(tree)")
    reflog = [line.split()[0] for line in git(path, "reflog", "--format=%T %gs").splitlines()]
    modes = {each.relative_to(path): each.lstat().st_mode for each in path.rglob("*") if ".git" not in each.parts}
    # A pick's markers name commits.
    files = {name: (path / name).read_bytes() for name in modes if (path / name).is_file()}
    files = {name: [line for line in data.splitlines() if b">>>" not in line] for name, data in files.items()}
    return found, refs, reflog, modes, files


def follow_git(repo, seen, copy):
    """`seen` is where the server's own view of the project is."""
    for words, tool, arguments in [
        ("switch shapes", "checkout", {"branch_name": "shapes"}),
        ("switch main", "checkout", {"branch_name": "main"}),
        ("stash", "stash", {}),
        ("merge -m Merge shapes", "merge", {"branch": "shapes", "message": "Merge"}),
        ("cherry-pick conflicting", "cherry_pick", {"revision": "conflicting"}),
        ("cherry-pick --abort", "sequence", {"action": "abort"}),
        ("rebase conflicting", "rebase", {"onto": "conflicting"}),
        ("rebase --abort", "sequence", {"action": "abort"}),
        ("stash pop", "stash", {"action": "pop"}),
        ("add notes", "add", {"files": ["notes"]}),
        ("commit -m Notes", "commit", {"message": "Notes"}),
        ("branch -D agent/old", "delete_branch", {"branch_name": "agent/old"}),
    ]:
        done = subprocess.run(["git", *words.split()], cwd=copy, capture_output=True)
        result = repo.call(tool, **arguments)
        assert result.failed == bool(done.returncode), (words, result.blocks, repo.session.stderr)
        assert picture(seen) == picture(copy), words


def with_shapes(repo):
    """A branch that turns files into folders and links, and the reverse. Gives a copy for git itself."""
    repo.commit({"notes": "one\n", "gone/deep/f": "", "becomes-file/f": "", "becomes-folder": "", "run": ""})
    repo.branch("conflicting", {"a.txt": "theirs\n"})
    repo.git("branch", "agent/old")
    repo.git("switch", "-qc", "shapes")
    repo.git("rm", "-qr", "gone", "becomes-file", "becomes-folder", "src")
    (repo.path / "run").chmod(0o755)
    (repo.path / "link").symlink_to("a.txt")
    repo.git("add", "run", "link")
    repo.commit({"becomes-file": "now\n", "becomes-folder/f": "", "new/deep/f": ""})
    repo.git("switch", "-q", "main")
    repo.commit({"a.txt": "ours\n"})
    repo.write({"notes": "edited\n", "src/untracked": "stays\n"})
    copy = shutil.copytree(repo.path, repo.path.with_name("copy"), symlinks=True)
    git(copy, "status")
    return copy


def test_each_result_is_gits_own(repo):
    copy = with_shapes(repo)
    start = picture(repo.path)
    follow_git(repo, repo.path, copy)
    done = stockade("undo", "--yes", "--since", "1h", "--policy", repo.policy, env=repo.env)
    assert done.returncode == 0, done.stdout
    now = picture(repo.path)
    assert (now[:2], now[3:]) == (start[:2], start[3:])


def test_a_mount_inside_the_project(start, tmp_path):
    repo = Repo(tmp_path / "project")
    copy = with_shapes(repo)
    script = 'mount --bind "$1" "$1" && shift && exec "$@"'
    serve(start, repo, prefix=["unshare", "-Urm", "sh", "-c", script, "sh", str(repo.path / "src")])
    follow_git(repo, repo.path, copy)


def test_a_state_folder_on_overlayfs(start, tmp_path):
    repo = Repo(tmp_path / "project")
    copy = with_shapes(repo)
    for name in ("lower", "upper", "work", "state"):
        (tmp_path / name).mkdir()
    options = "lowerdir=$1/lower,upperdir=$1/upper,workdir=$1/work,userxattr"
    script = f'mount -t overlay -o {options} none "$1/state" && shift && exec "$@"'
    prefix = ["unshare", "-Urm", "sh", "-c", script, "sh", str(tmp_path)]
    serve(start, repo, prefix=prefix, env={"XDG_STATE_HOME": str(tmp_path / "state")})
    follow_git(repo, repo.path, copy)


@pytest.mark.parametrize("folder", ["gone/deep", ".git/logs"])
def test_a_folder_of_another_group(start, tmp_path, folder):
    repo = Repo(tmp_path / "project")
    copy = with_shapes(repo)
    others = [group for group in os.getgroups() if group != os.getgid()]
    os.chown(repo.path / folder, -1, others[0] if others else 4321)
    follow_git(serve(start, repo), repo.path, copy)


@pytest.mark.parametrize("persons", [{"x~HEAD/thesis": "only copy"}, {"x~HEAD": "only copy"}])
def test_a_name_that_a_conflict_invents_destroys_nothing(repo, persons):
    repo.branch("side", {"x/f": "theirs\n"})
    repo.commit({"x": "ours\n", ".gitignore": "x~HEAD\n"})
    repo.write(persons)
    refused(repo, "untracked or ignored files: x~HEAD", "merge", branch="side")
    (repo.path / "x~HEAD").rename(repo.path / "moved")
    assert "conflicts in: x~HEAD" in repo.call("merge", branch="side").text
    assert (repo.path / "x~HEAD").read_text() == "ours\n"


def test_a_git_directory_is_not_put_together_in_the_index(repo):
    repo.write({"src/HEAD": "ref: refs/heads/main\n"})
    refused(repo, "did not confirm", "add", files=["src/HEAD"])
    assert "files: src/HEAD\n" in repo.asked.pop()
    repo.git("add", "src/HEAD")
    (repo.path / "src/HEAD").rename(repo.path / "away")
    repo.write(BARE)
    refused(repo, "did not confirm", "add", files=list(BARE))
    repo.git("add", *BARE)
    refused(repo, "did not confirm", "commit", message="Bare")
    assert all("files: src/\n" in question for question in repo.asked)
    repo.git("commit", "-qm", "The person's")
    repo.write({"src/config": "[core]\nfsmonitor = true\n"})
    refused(repo, "did not confirm", "add", files=["src/config"])
    answer_with(repo, YES)
    repo.ok("add", files=["src/config"])


def test_a_git_directory_is_not_put_together_by_a_merge(repo):
    repo.branch("side", {"src/HEAD": "ref: refs/heads/main\n"})
    repo.commit(BARE)
    refused(repo, "git directory", "merge", branch="side")
    shutil.rmtree(repo.path / "src/refs")
    refused(repo, "src/HEAD, which cannot land", "merge", branch="side")


@pytest.mark.parametrize("path", ["meta/store/objects/info/planted", "meta/store/planted", "meta"])
def test_no_file_takes_the_place_of_a_git_directory_of_another_name(repo, path):
    repo.branch("side", {path: ""})
    repo.branch("ordinary", {"meta/notes": ""})
    (repo.path / "meta").mkdir()
    repo.git("init", "-q", "--separate-git-dir", "meta/store")
    repo.commit({".gitignore": "meta/store\n"})
    objects = sorted((repo.path / "meta/store/objects").rglob("*"))
    for tool, arguments in [
        ("checkout", {"branch_name": "side"}),
        ("merge", {"branch": "side"}),
        ("restore", {"paths": ["meta"], "source": "side"}),
    ]:
        refused(repo, "in the place of the git directory", tool, **arguments)
    assert sorted((repo.path / "meta/store/objects").rglob("*")) == objects
    repo.ok("merge", branch="ordinary")


def test_a_commit_holds_a_protected_file_only_as_the_person_has_it(repo):
    repo.write({".mcp.json": "staged"})
    repo.git("add", ".mcp.json")
    repo.write({".mcp.json": "on the disk"})
    refused(repo, "did not confirm", "commit", message="Other")
    repo.ok("add", files=["."])
    repo.ok("commit", message="The same")
    assert len(repo.asked) == 1 and repo.git("show", "HEAD:.mcp.json") == "on the disk"


def test_a_hidden_change_does_not_follow_a_rename_unasked(repo):
    lines = "".join(f"KEY{number}=value\n" for number in range(20))
    repo.git("branch", "early")
    repo.commit({".env": lines})
    secret = repo.commit({".env": f"{lines}SECRET=MARK\n"})
    repo.git("switch", "-q", "early")
    repo.commit({"open.txt": lines})
    refused(repo, "did not confirm", "cherry_pick", revision=secret)
    answer_with(repo, YES)
    repo.ok("cherry_pick", revision=secret)
    assert "MARK" in (repo.path / "open.txt").read_text()


def test_the_persons_protected_files_are_neither_staged_nor_removed_unasked(repo, tmp_path):
    repo.commit({".vscode/tasks.json": "the team's"})
    repo.publish(tmp_path / "remote.git")
    repo.git("fetch", "-q")
    repo.git("switch", "-qc", "work")
    repo.write({".mcp.json": "{}", ".claude/settings.json": "{}", "new.txt": ""})
    assert "not tracked yet: .claude/settings.json, .mcp.json" in repo.call("add", files=["."]).notice
    repo.ok("commit", message="Work")
    repo.ok("checkout", branch_name="main")
    assert (repo.path / ".mcp.json").exists() and not (repo.path / "new.txt").exists() and not repo.asked

    repo.ok("checkout", branch_name="work")
    refused(repo, "did not confirm", "add", files=[".mcp.json"])
    answer_with(repo, YES)
    repo.ok("add", files=[".mcp.json"])
    answer_with(repo, NO)
    refused(repo, "did not confirm", "stash")
    repo.ok("commit", message="Tracked")
    for tool, arguments in (("checkout", {"branch_name": "main"}), ("revert", {"revision": "HEAD"})):
        refused(repo, "did not confirm", tool, **arguments)

    repo.git("switch", "-qc", "replaced", "main")
    repo.commit({".vscode/tasks.json": "the person's"})
    refused(repo, "did not confirm", "checkout", branch_name="main")
    assert "files: .vscode/tasks.json\n" in repo.asked[-1]


def test_a_commit_puts_back_what_was_stashed_for_the_merge(repo):
    repo.branch("side", {"c.txt": "side\n"})
    repo.commit({"d.txt": "main\n"})
    repo.write({"a.txt": "unfinished\n"})
    repo.git("merge", "--autostash", "--no-commit", "side")
    assert (repo.path / "a.txt").read_text() == "one\n"
    repo.ok("commit", message="Merge")
    assert (repo.path / "a.txt").read_text() == "unfinished\n" and repo.git("status", "--short") == " M a.txt"


def with_filter(start, tmp_path, script, **keys):
    repo = Repo(tmp_path / "project")
    repo.commit({".gitattributes": "z filter=own\n", "z": "old"})
    repo.branch("side", {"a.txt": "side\n", "z": "new"})
    (tmp_path / ".gitconfig").write_text(f'[filter "own"]\n{script}\n')
    return serve(start, repo, git={"filters": ["own"]}, **keys)


def test_staging_gets_the_work_tree_read_only(start, tmp_path):
    repo = with_filter(start, tmp_path, 'clean = "touch planted 2>&1 || true"\nsmudge = cat')
    repo.write({"z": "edited"})
    repo.ok("add", files=["z"])
    assert "Read-only file system" in repo.git("show", ":z") and not (repo.path / "planted").exists()


@pytest.mark.parametrize("sandbox", [True, False])
def test_the_index_knows_a_file_that_went_through_a_filter(start, tmp_path, sandbox):
    repo = with_filter(start, tmp_path, "clean = tr A-Z a-z\nsmudge = tr a-z A-Z", sandbox=sandbox)
    repo.ok("checkout", branch_name="side")
    noted = repo.git("ls-files", "--debug", "z")
    status = (repo.path / "z").stat()
    assert (repo.path / "z").read_text() == "NEW" and f"ctime: {status.st_ctime_ns // 10**9}:" in noted
    assert f"ino: {status.st_ino}\n" in noted


def test_a_file_that_is_open_for_writing_is_not_replaced(repo):
    repo.branch("side", {"a.txt": "side\n", "src/b.py": "side\n"})
    with open(repo.path / "src/b.py", "a"):
        refused(repo, "src/b.py open for writing", "checkout", branch_name="side")
    repo.ok("checkout", branch_name="side")


def test_a_link_does_not_bring_a_file_of_a_dependency_under_a_guarded_name(repo):
    repo.git("switch", "-qc", "side")
    (repo.path / "app").symlink_to("node_modules/app")
    repo.git("add", "app")
    repo.git("commit", "-qm", "Link")
    repo.git("switch", "-q", "main")
    repo.write({"node_modules/app/.mcp.json": "{}"})
    refused(repo, "a link into a dependency folder", "checkout", branch_name="side")
    (repo.path / "node_modules/app/.mcp.json").unlink()
    repo.ok("checkout", branch_name="side")


def test_hooks_and_configuration_never_land(start, tmp_path):
    script = 'clean = cat\nsmudge = "echo x >> $GIT_DIR/config.worktree; mkdir $GIT_DIR/hooks $GIT_DIR/other; cat"'
    repo = with_filter(start, tmp_path, script)
    shutil.rmtree(repo.path / ".git/hooks", ignore_errors=True)
    repo.ok("checkout", branch_name="side")
    assert {"config.worktree", "hooks", "other"} & set(os.listdir(repo.path / ".git")) == {"other"}


def sleeper(repo, but=None):
    """The server's own process that holds a filter up."""

    def found():
        pids = map(int, descendants(repo.session.process.pid))
        return [pid for pid in pids if pid != but and proc(pid, "comm") == "sleep\n"]

    eventually(found)
    return found()[0]


def test_a_call_is_repeated_if_the_person_stages_something_meanwhile(start, tmp_path):
    repo = with_filter(start, tmp_path, 'clean = cat\nsmudge = "sleep 60; cat"')
    request = repo.session.begin_call("git_checkout", repo_path=".", branch_name="side")
    first = sleeper(repo)
    repo.write({"mine": ""})
    repo.git("add", "mine")
    os.kill(first, 15)
    os.kill(sleeper(repo, but=first), 15)
    assert not Result(repo.session.wait(request)).failed
    assert repo.git("status", "--short", "--branch") == "## side\nA  mine"


def test_the_state_folder_may_lie_in_the_project(start, tmp_path):
    repo = Repo(tmp_path / "project")
    repo.commit({".gitignore": "state\n"})
    repo.branch("side", {"a.txt": "side\n"})
    serve(start, repo, env={"XDG_STATE_HOME": str(repo.path / "state")})
    for branch, text in (("side", "side\n"), ("main", "one\n")):
        repo.ok("checkout", branch_name=branch)
        assert (repo.path / "a.txt").read_text() == text


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.parametrize("meanwhile", ["a.txt", ".git/index.lock", ".git/HEAD"])
def test_what_the_person_does_meanwhile_stays(start, tmp_path, meanwhile, sandbox):
    repo = with_filter(start, tmp_path, 'clean = cat\nsmudge = "sleep 60; cat"', sandbox=sandbox)
    request = repo.session.begin_call("git_checkout", repo_path=".", branch_name="side")

    held = sleeper(repo)
    repo.write({meanwhile: "ref: refs/heads/main\n"})
    before = tree_of(repo.path), git_files(repo.path)
    os.kill(held, 15)
    result = Result(repo.session.wait(request))
    assert result.failed and ("index.lock exists" if meanwhile.endswith(".lock") else "meanwhile") in result.text
    assert (tree_of(repo.path), git_files(repo.path)) == before


def test_a_spare_sandbox_sees_what_has_changed_since_it_started(start, tmp_path):
    repo = serve(start, Repo(tmp_path / "project"))
    repo.branch("side", {"a.txt": "side\n"})
    for number, replaced in enumerate((".git/objects", ".git", "src")):
        repo.ok("checkout", branch_name="side")
        repo.ok("create_branch", branch_name=f"ours{number}")
        repo.ok("status")
        with tempfile.TemporaryDirectory(dir=tmp_path) as aside:
            shutil.copytree(shutil.move(repo.path / replaced, aside), repo.path / replaced)
        commit = repo.branch(f"theirs{number}", {"src/b.py": str(number)})
        repo.ok("checkout", branch_name=f"theirs{number}")
        assert repo.git("rev-parse", "HEAD") == commit and (repo.path / "src/b.py").read_text() == str(number)


def test_explain_is_a_dry_run(repo):
    repo.branch("side", {"x/f": "theirs\n"})
    repo.commit({".mcp.json": "{}"})
    repo.write({"a.txt": "edited\n"})
    before = tree_of(repo.path), git_files(repo.path), repo.git("count-objects")
    for tool, arguments, words in [
        ("git_merge", '"branch": "side"', "allow"),
        ("git_add", '"files": ["."]', "allow"),
        ("git_revert", '"revision": "HEAD"', "if a person confirms"),
    ]:
        done = stockade("policy", "explain", repo.policy, tool, f'{{"repo_path": ".", {arguments}}}', env=repo.env)
        assert done.returncode == 0 and words in done.stdout.lower(), done
    assert (tree_of(repo.path), git_files(repo.path), repo.git("count-objects")) == before


def test_a_refused_call_leaves_no_object_and_tells_nothing_of_a_hidden_file(repo):
    repo.commit({".env": "old", ".mcp.json": "old"})
    repo.commit({".mcp.json": "new"})
    refused(repo, "did not confirm", "revert", revision="HEAD")
    replies = set()
    for secret in ("one", "two"):
        repo.write({".env": secret})
        refused(repo, "did not confirm", "stash")
        repo.git("add", ".env")
        repo.write({".env": "another"})
        replies.add(str(repo.call("commit", message="Staged").blocks))
    assert len(replies) == 1, replies
    answer_with(repo, YES)
    repo.ok("stash")
    assert repo.git("show", "stash:.env") == "another"


def test_a_quoted_question_cannot_be_worked_out_from_a_guess_of_a_hidden_file(start, tmp_path):
    repo = Repo(tmp_path / "project")
    policy = write_policy(tmp_path, files={"write": [repo.path]})

    def mark(secret, state):
        repo.write({".env": secret})
        repo.git("add", ".env")
        repo.write({".env": "another"})
        repo.session = start("git", "--policy", policy, env={"XDG_STATE_HOME": str(tmp_path / state)})
        return re.search(r"\(state (\w+)\)", repo.call("commit", message="Staged").text)[1]

    first = mark("one", "persons")
    assert mark("one", "persons") == first
    assert mark("two", "persons") != first
    assert mark("one", "guessers") != first


def test_git_cannot_write_the_real_store(start, tmp_path):
    repo = with_filter(start, tmp_path, 'clean = "touch $GIT_DIR/objects/planted 2>&1 || true"\nsmudge = cat')
    repo.write({"z": "edited"})
    repo.ok("add", files=["z"])
    assert "Read-only file system" in repo.git("show", ":z")


@pytest.mark.parametrize("size", [100, 5 << 20])
@pytest.mark.parametrize("shared", ["false", "0660"])
def test_new_objects_and_packs_are_as_git_makes_them(repo, size, shared):
    repo.git("config", "core.sharedRepository", shared)
    repo.git("config", "core.bigFileThreshold", "1m")
    repo.write({"small": "small"})
    (repo.path / "large").write_bytes(random.Random(1).randbytes(size))
    copy = shutil.copytree(repo.path, repo.path.with_name("copy"))
    git(copy, "add", ".")
    repo.ok("add", files=["."])
    ours, gits = (
        {each.relative_to(top): each.stat().st_mode for each in (top / ".git/objects").rglob("*")}
        for top in (repo.path, copy)
    )
    assert ours == gits and sorted(os.listdir(repo.path)) == sorted(os.listdir(copy))
    repo.git("fsck")


def test_an_unreferenced_object_that_is_used_again_gets_a_new_time(repo):
    repo.write({"again": "again"})
    blob = repo.git("hash-object", "-w", "again")
    os.utime(path := repo.path / ".git/objects" / blob[:2] / blob[2:], (1, 1))
    repo.ok("add", files=["again"])
    assert path.stat().st_mtime > 1


@pytest.mark.parametrize("sandbox", [True, False])
def test_lfs_objects_land_only_with_their_call(start, tmp_path, sandbox):
    repo = Repo(tmp_path / "project")
    repo.commit({".gitattributes": "*.bin filter=lfs\n", ".env": "old"})
    serve(start, repo, git={"filters": ["lfs"]}, sandbox=sandbox)
    repo.write({"a.bin": "first"})
    repo.ok("add", files=["a.bin"])
    repo.ok("commit", message="Large")
    repo.write({"a.bin": "second", ".env": "new"})
    refused(repo, "did not confirm", "stash")
    answer_with(repo, YES)
    repo.ok("stash")
    assert (repo.path / "a.bin").read_text() == "first"
    assert {each.read_text() for each in repo.path.glob(".git/lfs/objects/*/*/*")} == {"first", "second"}


def test_a_split_index(repo):
    repo.git("config", "core.splitIndex", "true")
    copy = with_shapes(repo)
    follow_git(repo, repo.path, copy)


def test_a_path_that_git_cannot_remove_is_named(start, tmp_path):
    repo = serve(start, Repo(tmp_path / "project"))
    repo.git("switch", "-qc", "side")
    Repo(repo.path / "inner")
    repo.git("add", "inner")
    repo.git("commit", "-qm", "A submodule")
    answer_with(repo, YES)
    result = repo.call("checkout", branch_name="main")
    assert not result.failed and (repo.path / "inner/a.txt").exists()
    assert "could not remove these (Directory not empty): inner." in result.notice


def test_conflict_markers_name_the_branch(repo):
    repo.branch("side", {"a.txt": "theirs\n"})
    repo.commit({"a.txt": "ours\n"})
    assert repo.call("merge", branch="side").failed
    assert (repo.path / "a.txt").read_text().endswith(">>>>>>> side\n")
