import os
import shutil
import subprocess

import pytest

from repos import Repo
from stockade.attacks.session import YES
from stockade.git.worker.saved import linked, state
from support import as_ordinary_user, audit_lines, git


def collect_garbage(repo):
    repo.git("reflog", "expire", "--expire=now", "--all")
    repo.git("gc", "-q", "--prune=now")


def test_stashes_merges_and_conflicts_are_taken_back(desk):
    repo = desk.repo
    repo.branch("theirs", {"a.txt": "theirs\n"})
    repo.commit({"a.txt": "ours\n", ".envrc": "old"})
    repo.branch("guarded", {".envrc": "new"})
    repo.write({"src/b.py": "the person's stash\n"})
    repo.git("stash")
    repo.write({"src/b.py": "uncommitted\n"})
    first = desk.state()
    desk.serve().answer = lambda _: YES
    desk.ok("git_stash")
    desk.ok("git_stash", action="pop", index=1)
    desk.ok("git_checkout", branch_name="guarded")
    assert "conflicts" in desk.session.call("git_merge", repo_path=".", branch="theirs").text
    desk.undo_all()
    assert desk.state() == first and not (desk.project / ".git/MERGE_HEAD").exists()


def test_stashes_keep_their_dates(desk):
    repo = desk.repo
    dated = ["env", "GIT_COMMITTER_DATE=2020-02-02 12:00 +0530", "git", "-C", repo.path]
    stash = [*dated, "-c", "user.name=Me", "-c", "user.email=me@example.com", "stash", "-q"]
    repo.write({"a.txt": "stored later than it was made"})
    subprocess.run([*stash[:-1], "store", repo.git("stash", "create")], check=True)
    for name in ("dropped", "newest"):
        repo.write({"a.txt": name})
        subprocess.run(stash, check=True)
    listed = repo.git("stash", "list", "--date=iso")
    assert listed.count("2020-02-02 12:00:00 +0530") == 3
    desk.serve()
    desk.ok("git_stash", action="drop", index=1)
    desk.undo()
    assert repo.git("stash", "list", "--date=iso") == listed


def test_a_pruned_stash_does_not_keep_the_others_from_coming_back(desk):
    repo = desk.repo
    for name in ("keep", "old"):
        repo.write({"a.txt": name})
        repo.git("stash", "-m", name)
    repo.git("tag", "mine", "stash")  # so the drop makes nothing unreachable, and the history keeps nothing
    desk.serve()
    desk.ok("git_stash", action="drop")
    repo.git("tag", "-d", "mine")
    repo.git("gc", "-q", "--prune=now")
    desk.ok("git_stash", action="drop")
    said = desk.undo_all(code=1)
    assert repo.git("stash", "list", "--format=%gs") == "On main: keep" and repo.git("show", "stash:a.txt") == "keep"
    assert "(On main: old)" in said and "git has pruned" in said


@pytest.mark.parametrize("pruned", [False, True])
def test_a_pop_stays_if_its_stash_is_pruned(desk, pruned):
    repo = desk.repo
    repo.write({"a.txt": "precious"})
    repo.git("stash")
    repo.git("tag", "mine", "stash")
    desk.serve()
    desk.ok("git_stash", action="pop")
    if pruned:
        repo.git("tag", "-d", "mine")
        repo.git("gc", "-q", "--prune=now")
        assert "git has pruned the stash" in desk.undo_all(code=1)
    else:
        desk.undo_all()
        assert repo.git("show", "stash:a.txt") == "precious"
    assert ((desk.project / "a.txt").read_text() == "precious") == pruned


@pytest.mark.parametrize("pruned", [False, True])
def test_a_deleted_branch_comes_back_with_its_reflog(desk, pruned):
    repo = desk.repo
    repo.git("switch", "-qc", "topic/x")
    precious = repo.commit({"g": "precious"}, "Größe")
    repo.git("reset", "-q", "--hard", "HEAD~")
    repo.git("switch", "-q", "main")
    log = repo.git("reflog", "--format=%H %gs", "topic/x")
    repo.git("tag", "mine", precious)
    desk.serve()
    desk.ok("git_delete_branch", branch_name="topic/x")
    if pruned:
        repo.git("tag", "-d", "mine")
        collect_garbage(repo)
    desk.undo()
    if pruned:
        repo.git("fsck")
        assert repo.git("reflog", "--format=%H %gs", "topic/x") == "\n".join(log.splitlines()[::2])
    else:
        assert precious in log and repo.git("reflog", "--format=%H %gs", "topic/x") == log
        desk.undo()
        desk.undo()
        assert repo.git("reflog", "--format=%H %gs", "topic/x") == log


def test_a_commit_that_the_person_built_on_stays(desk):
    desk.serve()
    desk.ok("write_file", path="new", content="")
    desk.ok("git_add", files=["new"])
    desk.ok("git_commit", message="Agent")
    assert audit_lines(desk.folder)[-1]["commits"] == [desk.repo.git("rev-parse", "HEAD")]
    mine = desk.repo.commit({"a.txt": "mine"})
    assert "refs/heads/main" in desk.undo(code=1) and desk.repo.git("rev-parse", "HEAD") == mine


def test_what_git_has_moved_on_from_is_left_and_named(desk, tmp_path):
    repo = desk.repo
    repo.branch("other", {"other": ""})
    repo.write({"a.txt": "staged, and then pruned"})
    repo.git("add", "a.txt")
    repo.git("tag", "blob", ":a.txt")
    desk.serve()
    desk.ok("git_reset")
    desk.ok("git_create_branch", branch_name="used")
    repo.git("worktree", "add", "-q", tmp_path / "elsewhere", "used")
    repo.git("tag", "-d", "blob")
    collect_garbage(repo)
    before = desk.state()
    said = desk.undo_all(code=1)
    assert "git has pruned" in said and "another work tree" in said and desk.state() == before

    desk.ok("git_checkout", branch_name="other")
    (desk.project / ".git/index.lock").touch()
    assert "index.lock exists" in desk.undo(code=1)
    (desk.project / ".git/index.lock").unlink()
    repo.commit({"mine": ""})
    before = desk.state()
    assert "new commits since" in desk.undo(code=1) and desk.state() == before


def branches(repo):
    return repo.git("branch", "--format=%(refname:short)").split()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("old", "new"), [("feature", "feature/x"), ("feature/x", "feature")])
def test_a_branch_takes_its_name_back_from_one_in_its_way(desk, old, new, packed):
    desk.repo.branch(old, {"f": ""})
    if packed:
        desk.repo.git("pack-refs", "--all")
    first = desk.state()
    desk.serve()
    desk.ok("git_delete_branch", branch_name=old)
    desk.ok("git_create_branch", branch_name=new)
    desk.ok("write_file", path="a.txt", content="new")
    write, _, delete = (change["id"] for change in desk.changes())
    assert f"refs/heads/{new} is in its way" in desk.undo(write, delete, code=1)
    assert (desk.project / "a.txt").read_text() == "one\n" and branches(desk.repo) == [new, "main"]
    desk.undo_all()
    assert desk.state() == first
    desk.undo()
    assert branches(desk.repo) == [new, "main"]


ODD = ["\udcff\udcfe", "a\u2028b", "\x85", "é\xa0"]


def raw_git(repo, *words):
    return subprocess.run(["git", "-C", repo.path, *words], capture_output=True, check=True).stdout


def store_stashes(repo, stashes):
    """Git stores no commit twice in a row, so another goes between them for a moment."""
    for commit, message in stashes:
        raw_git(repo, "update-ref", "--create-reflog", "refs/stash", "HEAD")
        raw_git(repo, "update-ref", *(["-m", message] if message else []), "refs/stash", commit)
        raw_git(repo, "reflog", "delete", "--rewrite", "refs/stash@{1}")


def test_names_and_messages_of_any_spelling_survive(desk):
    repo = desk.repo
    repo.git("switch", "-qc", "theirs")
    repo.commit({"a.txt": "theirs\n"})
    repo.git("switch", "-q", "main")
    repo.commit({"a.txt": "ours\n"})
    repo.write({"src/b.py": "stashed"})
    stash = repo.git("stash", "create")
    repo.git("checkout", "src/b.py")
    store_stashes(repo, [(stash, message) for message in (*ODD, "a\x0bb\x0cc\x1cd", "--force", "", "same", "same")])
    questions = (["for-each-ref"], ["symbolic-ref", "HEAD"], ["ls-files", "-sz"], ["stash", "list", "--format=%H %gs"])
    message = desk.project / ".git/MERGE_MSG"
    desk.serve()
    for name in ODD:
        raw_git(repo, "switch", "-qc", f"x{name}")
        repo.write({f"-{name}\r\x0b": name.encode(errors="surrogateescape")})
        raw_git(repo, "add", "-A")
        raw_git(repo, "commit", "-qm", "Odd")
        subprocess.run(["git", "-C", repo.path, "merge", "theirs"], capture_output=True)
        message.write_bytes(os.fsencode(f"{name}\r\n\x0b\x1c"))
        first = [raw_git(repo, *words) for words in questions], message.read_bytes()
        known = len(desk.changes())
        desk.ok("git_sequence", action="abort")
        for index in (0, 1, 3):
            desk.ok("git_stash", action="drop", index=index)
        desk.ok("git_checkout", branch_name="main")
        desk.undo(*(change["id"] for change in desk.changes()[: -known or None]))
        assert ([raw_git(repo, *words) for words in questions], message.read_bytes()) == first
        raw_git(repo, "merge", "--abort")


def stash(repo, *names):
    for name in names:
        repo.write({"a.txt": name})
        repo.git("stash", "-m", name)


def stashes(repo):
    return [line.removeprefix("On main: ") for line in repo.git("stash", "list", "--format=%gs").splitlines()]


def test_a_dropped_stash_comes_back_in_its_place(desk):
    repo = desk.repo
    stash(repo, "oldest", "older", "middle", "newer")
    desk.serve()
    desk.ok("git_stash", action="drop", index=1)
    desk.ok("git_stash", action="drop", index=2)
    stash(repo, "later")
    desk.undo_all()
    assert stashes(repo) == ["later", "newer", "middle", "older", "oldest"]


def test_a_stash_whose_reflog_has_expired_is_not_lost(desk):
    repo = desk.repo
    stash(repo, "dropped", "stays")
    commits = repo.git("stash", "list", "--format=%H")
    desk.serve()
    desk.ok("git_stash", action="drop", index=1)
    collect_garbage(repo)
    desk.undo()
    assert repo.git("stash", "list", "--format=%H") == commits


@pytest.mark.parametrize("since", ["nothing", "edited", "open for writing"])
def test_a_stash_stays_unless_its_edits_come_back(desk, since):
    repo = desk.repo
    repo.write({"a.txt": "precious\n"})
    desk.serve()
    desk.ok("git_stash", message="mine")
    desk.ok("write_file", path="src/b.py", content="the agent's")
    desk.ok("git_stash", message="the agent's")
    if since == "edited":
        repo.write({"a.txt": "edited since\n"})
    with open(desk.project / "a.txt", "a" if since == "open for writing" else "r"):
        said = desk.undo_all(code=0 if since == "nothing" else 1)
    assert (desk.project / "src/b.py").read_text() == "two\n"
    if since == "nothing":
        assert not stashes(repo) and (desk.project / "a.txt").read_text() == "precious\n"
    else:
        assert stashes(repo) == ["mine"] and repo.git("show", "stash:a.txt") == "precious"
        assert "(On main: mine)" in said and "did not come back" in said


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("edited", ["a.txt", "other"])
def test_a_commit_or_an_entry_stays_unless_its_edits_come_back(desk, commits, edited):
    repo = desk.repo
    repo.write({"a.txt": "precious\n"})
    start = repo.git("rev-parse", "HEAD")
    desk.serve()
    desk.ok("git_add", files=["a.txt"])
    if commits:
        desk.ok("git_commit", message="The person's edit")
    for name in ("a.txt", "other"):
        desk.ok("write_file", path=name, content="the agent's\n")
    repo.write({edited: "edited since\n"})
    said = desk.undo_all(code=1)
    stays = edited == "a.txt"
    assert ("did not come back" in said) == stays
    assert repo.git("show", ":a.txt") == ("precious" if stays else "one")
    assert (repo.git("rev-parse", "HEAD") != start) == (stays and commits)


def test_a_commit_stays_once_the_person_has_left_its_branch(desk):
    repo = desk.repo
    repo.git("switch", "-qc", "topic")
    repo.write({"a.txt": "precious"})
    repo.git("add", "a.txt")
    desk.serve()
    desk.ok("git_commit", message="The person's edit")
    repo.git("switch", "-q", "main")
    assert "no longer checked out" in desk.undo(code=1) and repo.git("show", "topic:a.txt") == "precious"
    repo.git("switch", "-q", "topic")
    desk.undo()
    assert repo.git("show", "topic:a.txt") == "one" and repo.git("show", ":a.txt") == "precious"


def test_a_new_branch_stays_if_it_is_the_last_with_the_persons_commits(desk):
    repo = desk.repo
    repo.branch("mine", {"mine": "precious"})
    desk.serve()
    desk.ok("git_create_branch", branch_name="copy", base_branch="mine")
    desk.ok("git_create_branch", branch_name="needless")
    repo.git("branch", "-D", "mine")
    assert "on no other branch" in desk.undo_all(code=1) and branches(repo) == ["copy", "main"]


def test_applied_edits_stay_if_the_person_has_dropped_their_stash(desk):
    stash(desk.repo, "precious")
    desk.serve()
    desk.ok("git_stash", action="apply")
    desk.repo.git("stash", "drop")
    assert "dropped since" in desk.undo(code=1) and (desk.project / "a.txt").read_text() == "precious"


def test_one_path_of_a_pop_goes_back_into_its_stash(desk):
    repo = desk.repo
    repo.write({"src/b.py": "stays"})
    stash(repo, "precious")
    desk.serve()
    desk.ok("git_stash", action="pop")
    desk.ok("git_add", files=["."])
    desk.ok("git_create_branch", branch_name="stays")
    desk.undo("--since", desk.began, "--path", desk.project / "a.txt")
    assert repo.git("status", "--porcelain") == "M  src/b.py" and branches(repo) == ["main", "stays"]
    assert repo.git("show", "stash:a.txt") == "precious"


@pytest.mark.parametrize("base", ["topic", "main"])
def test_a_branch_that_was_deleted_and_made_again_gets_its_reflog_back(desk, base):
    repo = desk.repo
    repo.branch("topic", {"t": ""})
    commit = repo.git("rev-parse", base)
    log = repo.git("reflog", "topic")
    desk.serve()
    desk.ok("git_delete_branch", branch_name="topic")
    desk.ok("git_create_branch", branch_name="topic", base_branch=commit)
    new_log = repo.git("reflog", "topic")
    desk.undo_all()
    assert repo.git("reflog", "topic") == log
    desk.undo()
    assert repo.git("reflog", "topic") == new_log != log


@pytest.mark.parametrize("since", ["branch -D main", "branch -f main other", "worktree add ../elsewhere main"])
def test_head_does_not_go_back_to_a_branch_that_is_no_longer_as_it_was(desk, since):
    desk.repo.branch("other", {"other": ""})
    desk.serve()
    desk.ok("git_checkout", branch_name="other")
    desk.repo.git(*since.split())
    before = desk.state()
    assert "refs/heads/main" in desk.undo(code=1) and desk.state() == before


def test_an_entry_does_not_push_the_persons_out_of_the_index(desk):
    repo = desk.repo
    repo.write({"thing": "a file"})
    repo.git("add", "thing")
    desk.serve()
    desk.ok("git_reset")
    (desk.project / "thing").unlink()
    repo.write({"thing/inner": "mine"})
    repo.git("add", "thing")
    assert "thing/inner is in its way" in desk.undo(code=1) and repo.git("show", ":thing/inner") == "mine"


@pytest.mark.parametrize("trouble", ["index.lock", "refs/heads/main.lock", "gone", "damaged", "closed"])
def test_trouble_in_one_repository_leaves_only_its_changes(desk, trouble):
    repo = desk.repo
    inner = Repo(desk.project / "inner")
    stash(inner, "precious")
    desk.write_policy()
    desk.prefix = as_ordinary_user(desk.folder)
    desk.serve()
    desk.ok("write_file", path="a.txt", content="new")
    desk.ok("git_create_branch", branch_name="outer")
    assert not desk.session.call("git_stash", repo_path="inner", action="pop").failed
    git_dir = inner.path / ".git"
    if trouble == "gone":
        shutil.rmtree(git_dir)
    elif trouble == "damaged":
        (git_dir / "packed-refs").write_text("nonsense")
    elif trouble == "closed":
        (git_dir / "refs").chmod(0o500)
    else:
        (git_dir / trouble).touch()
    said = desk.undo_all(code=1)
    assert "inner" in said.partition("These were left")[2] and (inner.path / "a.txt").read_text() == "precious"
    assert (desk.project / "a.txt").read_text() == "one\n"
    assert repo.git("-c", "safe.directory=*", "branch") == "* main"
    if trouble.endswith(".lock"):
        assert f"{trouble} exists" in said
        (git_dir / trouble).unlink()
        desk.undo(desk.changes()[1]["id"])
        assert inner.git("-c", "safe.directory=*", "show", "stash:a.txt") == "precious"


def test_a_submodule_is_taken_back_and_the_index_is_fresh(desk, tmp_path):
    repo = desk.repo
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", Repo(tmp_path / "library").path, "library")
    repo.git("commit", "-qm", "A submodule")
    inner = desk.project / "library"
    git(inner, "config", "user.name", "Local")
    git(inner, "config", "user.email", "local@example.invalid")
    first = desk.state(), git(inner, "rev-parse", "HEAD")
    desk.serve()
    desk.ok("write_file", path="library/a.txt", content="new")
    assert not desk.session.call("git_add", repo_path="library", files=["a.txt"]).failed
    assert not desk.session.call("git_commit", repo_path="library", message="New").failed
    desk.ok("git_add", files=["library"])
    desk.undo_all()
    assert git(inner, "diff-files", "--name-only") == ""  # it goes by the times in the index alone
    assert (desk.state(), git(inner, "rev-parse", "HEAD")) == first


def test_a_record_follows_its_project_to_a_new_name():
    def record(top):
        saved = {"gitdir": linked.Saved(0o100644, linked._encoded(f"{top}/tree/.git\n".encode()))}
        before = {"worktree:tree": f"{top}/tree\0refs/heads/old\0abc", "index:old": "H 100644 abc 0\n"}
        settings = (("core.excludesfile", f"{top}/ignore"), ("user.name", "/old"))
        return state.GitChange(top, settings, before, dict.fromkeys(before, ""), git_dirs={"worktree:tree": saved})

    assert state.relocated(record("/old"), lambda path: path.replace("/old", "/new")) == record("/new")
