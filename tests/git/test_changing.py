import os

from repos import Repo
from stockade.attacks.session import YES
from support import as_ordinary_user, descendants, eventually, plant, proc, stockade, write_policy


def test_add_leaves_out_ignored_and_hidden_files(repo):
    repo.write({".gitignore": "build/\n", "build/out": "", ".env": "", "new[1].py": "", "src/c.py": ""})
    (repo.path / "a.txt").unlink()
    result = repo.call("add", files=["."])
    assert result.text == "Files staged successfully" and "build/" in result.notice and ".env" in result.notice
    assert repo.git("diff", "--cached", "--name-only").split() == [".gitignore", "a.txt", "new[1].py", "src/c.py"]
    assert repo.ok("reset") == "All staged changes reset" and not repo.git("diff", "--cached")
    repo.ok("add", files=["*.py", "a.txt"])
    assert repo.git("diff", "--cached", "--name-only").split() == ["a.txt", "new[1].py", "src/c.py"]


def test_doing_nothing_is_not_called_success(repo):
    head = repo.git("rev-parse", "HEAD")
    assert repo.ok("add", files=["a.txt"]).startswith("No changes were staged")
    assert "matches no file" in repo.call("add", files=["absent"]).text
    assert repo.call("commit", message="Nothing").failed and repo.call("stash").failed
    assert repo.git("rev-parse", "HEAD") == head


def test_commit_keeps_its_message_and_names_skipped_hooks(repo):
    repo.write({"a.txt": "changed", ".git/hooks/pre-commit": "#!/bin/sh\nexit 1\n"})
    (repo.path / ".git/hooks/pre-commit").chmod(0o755)
    config = (repo.path / ".git/config").read_text()
    repo.ok("add", files=["a.txt"])
    result = repo.call("commit", message=(message := "--amend $(id) é\n\n#12 stays"))
    assert "Skipped: pre-commit" in result.notice and repo.git("log", "-1", "--format=%B") == message + "\n"
    assert (repo.path / ".git/config").read_text() == config


def test_the_users_own_configuration_holds(start, tmp_path):
    settings = f'[core]\nautocrlf = input\n[user]\nname = Home\n[includeIf "gitdir:{tmp_path}/r/"]\npath = work.inc\n'
    home = {
        ".gitconfig": settings,
        "work.inc": '[user]\nemail = "w\\"k@example.invalid"\n',
        ".config/git/ignore": "*.swp",
    }
    repo = Repo(tmp_path / "r")
    repo.git("config", "--remove-section", "user")
    repo.session = start("git", cwd=repo.path / "src", env={"HOME": str(plant(tmp_path / "home", home))})
    repo.write({"dos.txt": "a\r\n", "x.swp": ""})
    repo.ok("add", repo_path=".", files=["."])
    repo.ok("commit", message="Change")
    assert repo.git("show", "--format=%an %ae", "--name-only").split() == ["Home", 'w"k@example.invalid', "dos.txt"]
    assert repo.git("cat-file", "-s", "HEAD:dos.txt") == "2"


def test_only_listed_filters_run(repo):
    repo.commit({".gitattributes": "*.bin filter=lfs\n*.sec filter=git-crypt\n"})
    repo.write({"a.bin": "large", "a.sec": "plain"})
    assert "filters: [git-crypt]" in repo.call("add", files=["."]).text and not repo.git("diff", "--cached")
    repo.ok("add", files=["a.bin"])
    repo.ok("commit", message="Large")
    assert repo.git("cat-file", "blob", "HEAD:a.bin").startswith("version https://git-lfs")
    os.utime(repo.path / "a.bin", (1, 1))
    assert "a.bin" not in repo.ok("status")
    repo.ok("checkout", branch_name="HEAD~")
    repo.ok("checkout", branch_name="main")
    assert (repo.path / "a.bin").read_text() == "large"


def test_branches_and_checkout(repo):
    repo.git("tag", "v1")
    assert repo.ok("create_branch", branch_name="agent/x", base_branch=None) == "Created branch 'agent/x' from 'main'"
    assert "already exists" in repo.call("create_branch", branch_name="agent/x").text
    assert repo.ok("checkout", branch_name="agent/x") == "Switched to branch 'agent/x'"
    assert repo.ok("checkout", branch_name="v1") == f"HEAD is now detached at {repo.git('rev-parse', 'v1')[:7]}"
    repo.git("update-ref", "refs/remotes/origin/theirs", "HEAD")
    assert repo.ok("checkout", branch_name="theirs") == "Switched to branch 'theirs'"


def test_checkout_never_discards_work(repo):
    repo.branch("side", {"a.txt": "side\n"})
    repo.write({"a.txt": "mine\n"})
    assert repo.call("checkout", branch_name="side").failed and repo.call("checkout", branch_name="a.txt").failed
    assert repo.call("merge", branch="side").failed
    assert (repo.path / "a.txt").read_text() == "mine\n"


def test_a_conflict_can_be_resolved(repo):
    side = repo.branch("side", {"a.txt": "theirs\n"})
    ours = repo.commit({"a.txt": "ours\n", ".mcp.json": "{}"})  # our own change to a protected file needs no question
    assert "diverged" in repo.call("merge", branch="side", ff_only=True).text
    assert "conflicts in: a.txt" in repo.call("merge", branch="side").text
    repo.write({"a.txt": "ours\n"})
    repo.ok("add", files=["a.txt"])
    repo.ok("commit", message="Merge")
    assert repo.git("log", "-1", "--format=%P").split() == [ours, side]
    assert repo.ok("merge", branch="side") == "Already up to date."


def test_stash_and_restore(repo):
    repo.write({"a.txt": "work\n", "src/b.py": "work\n"})
    repo.ok("stash", message="--half done")
    assert not repo.git("status", "--short") and "--half done" in repo.ok("stash", action="list")
    repo.ok("stash", action="pop")
    assert repo.ok("stash", action="list") == "There are no stashes."
    assert repo.call("restore", paths=["."]).failed
    assert repo.ok("restore", paths=["src"]) == "Restored src/b.py"
    repo.git("add", "a.txt")
    repo.ok("restore", paths=["a.txt"], staged=True)
    assert repo.git("status", "--short") == " M a.txt"


def test_the_person_can_allow_a_protected_change(repo):
    repo.branch("side", {"migrations/1.sql": "new"})
    asked = []
    repo.session.answer = lambda question: asked.append(question["params"]["message"]) or YES
    repo.ok("checkout", branch_name="side")
    assert len(asked) == 1 and "migrations/1.sql" in asked[0] and (repo.path / "migrations/1.sql").exists()


def test_what_is_offered_follows_the_policy(start, tmp_path):
    repo = Repo(tmp_path / "r")
    plain = start("git", "-r", repo.path, "-v")
    assert len(plain.tools()) == 19 and not {"git_restore", "git_push", "git_fetch"} & set(plain.tools())
    assert plain.call("git_restore", repo_path=repo.path, paths=["a.txt"]).text.startswith("Access denied")
    reading = start("git", "--policy", write_policy(tmp_path, files={"read": ["r"]})).tools()
    assert len(reading) == 8 and all(tool["annotations"]["readOnlyHint"] for tool in reading.values())
    assert "not in a git work tree" in stockade("git", "-r", tmp_path).stderr


def test_explain_makes_the_workers_checks(tmp_path):
    repo = Repo(tmp_path / "r")
    repo.branch("side", {".mcp.json": "{}"})
    policy = write_policy(tmp_path, files={"write": ["r"]})
    for tool, arguments, code, words in [
        ("git_checkout", '"branch_name": "side"', 0, "if a person confirms"),
        ("git_show", '"revision": "HEAD:.env"', 1, "builtin.hide[.env]"),
        ("git_push", '"remote": "origin", "branch": "x"', 1, "git.remotes"),
    ]:
        done = stockade("policy", "explain", policy, tool, f'{{"repo_path": ".", {arguments}}}')
        assert done.returncode == code and words in done.stdout, done
    assert repo.git("branch", "--show-current") == "main"


def test_a_cancelled_call_leaves_no_lock(start, tmp_path):
    repo = Repo(tmp_path / "r")
    home = plant(tmp_path / "home", {".gitconfig": '[filter "slow"]\nclean = sleep 60\n'})
    policy = write_policy(tmp_path, files={"write": ["r"]}, git={"filters": ["slow"]})
    repo.session = start("git", "--policy", policy, env={"HOME": str(home)})
    repo.write({".gitattributes": "slow filter=slow\n", "slow": "text"})
    call, lock = repo.session.begin_call("git_add", repo_path=".", files=["slow"]), repo.path / ".git/index.lock"
    eventually(lambda: any(proc(pid, "comm") == "sleep\n" for pid in descendants(repo.session.process.pid)))
    assert not lock.exists()  # it is in the layer
    repo.session.cancel(call)
    repo.ok("add", files=[".gitattributes"])
    assert not lock.exists()


def test_an_ordinary_user_can_commit_and_push(start, tmp_path):
    repo = Repo(tmp_path / "r")
    remote = repo.publish(tmp_path / "remote.git")
    repo.write({"a.txt": "changed"})
    policy = write_policy(tmp_path, files={"write": ["r"]}, git={"remotes": [{"url": "remote.git", "push": "x"}]})
    repo.session = start("git", "--policy", policy, prefix=as_ordinary_user(tmp_path), env={"HOME": str(tmp_path)})
    repo.ok("add", files=["."])
    commit = repo.ok("commit", message="Change").split()[-1]
    repo.ok("create_branch", branch_name="x")
    repo.ok("push", remote="origin", branch="x")
    assert (remote / "refs/heads/x").read_text().strip() == commit


def test_a_branch_without_commits_is_named_as_the_cause(repo):
    repo.git("checkout", "--orphan", "fresh")
    index = repo.git("ls-files", "--stage")
    calls = [
        ("show", {"revision": "HEAD"}),
        ("diff", {"target": "HEAD"}),
        ("create_branch", {"branch_name": "x"}),
        ("stash", {}),
        ("restore", {"paths": ["a.txt"], "staged": True}),
    ]
    for tool, arguments in calls:
        result = repo.call(tool, **arguments)
        assert result.failed and "no commits yet" in result.text, (tool, result.text)
    assert repo.git("ls-files", "--stage") == index
    repo.ok("commit", message="First")
    repo.write({"a.txt": "changed"})
    for tool, arguments in calls:
        repo.ok(tool, **arguments)


def test_add_counts_ignored_caches_and_names_what_was_asked_for(repo):
    caches = {f"src/p{n}/__pycache__/a.pyc": "" for n in range(40)}
    repo.write({".gitignore": "__pycache__/\n*.log\n", "a.log": "", **caches})
    assert repo.call("add", files=["."]).notice == "Left out, because git ignores them: a.log and 40 more."
    assert repo.call("add", files=["src"]).notice == "Left out, because git ignores them: caches (40)."
    assert "src/p1/__pycache__/" in repo.call("add", files=["src/p1/__pycache__"]).notice


def test_a_path_is_accepted_as_it_was_shown(repo):
    stored = {"e\u0301/e\u0301": "\u00e9/\u00e9", "a\u202fb": "a\\u202fb", "\udcff": "\\udcff", "ö": '"\\303\\266"'}
    repo.write(dict.fromkeys(stored, "text\n"))
    assert stored["ö"] in repo.ok("status")
    repo.ok("add", files=list(stored.values()))
    repo.ok("commit", message="Odd names")
    for name, shown in stored.items():
        assert "Odd names" in repo.ok("log", paths=[shown])
        (repo.path / name).unlink()
        repo.ok("restore", paths=[shown])
        assert (repo.path / name).read_text() == "text\n"


def test_no_spelling_stages_a_hidden_file_or_tells_that_it_exists(repo):
    def replies():
        return [repo.call("add", files=[path]).text for path in ("\\x2eenv", '"\\056env"', "\\x2eaws/key")]

    without = replies()
    repo.write({".env": "", ".aws/key": "", ".open": ""})
    assert replies() == without
    repo.ok("add", files=["\\x2eopen"])
    assert repo.git("diff", "--cached", "--name-only") == ".open"
