import base64
import os

import pytest

from repos import Repo, agent, keygen, smart_http, sshd
from stockade.attacks.session import YES
from support import certificate, git, plant, write_policy

PASSWORD = "s3cret/pass word"


def round_trip(repo, bare, folder):
    """Branch, stage, commit and push. Then somebody else adds a commit, and it is fetched and pulled."""
    repo.ok("create_branch", branch_name="agent/fix")
    repo.ok("checkout", branch_name="agent/fix")
    repo.write({"a.txt": "fixed\n"})
    repo.ok("add", files=["a.txt"])
    commit = repo.ok("commit", message="Fix").split()[-1]
    repo.ok("push", remote="origin", branch="agent/fix")
    assert git(bare, "rev-parse", "agent/fix") == commit == repo.git("rev-parse", "origin/agent/fix")
    git(folder, "clone", "-qb", "agent/fix", bare, "theirs")
    git(plant(folder / "theirs", {"a.txt": "theirs\n"}), "commit", "-qam", "More")
    git(folder / "theirs", "push", "-q")
    assert "agent/fix" in repo.ok("fetch")
    assert repo.git("rev-parse", "origin/agent/fix") == git(bare, "rev-parse", "agent/fix") != commit
    repo.ok("pull", remote="origin")
    assert (repo.path / "a.txt").read_text() == "theirs\n"


def serving(start, tmp_path, url, env, **rule):
    repo = Repo(tmp_path / "r")
    bare = repo.publish(tmp_path / "served/shop.git", url)
    rules = {"remotes": [{"url": url, "push": ["agent/*"], **rule}]}
    policy = write_policy(tmp_path, files={"write": ["r"]}, git=rules)
    repo.session = start("git", "--policy", policy, env={"HOME": str(tmp_path / "home"), **env})
    return repo, bare


@pytest.fixture
def published(repo):
    repo.bare = repo.publish(repo.remotes / f"{repo.path.name}.git")
    return repo


def test_a_local_remote(published, tmp_path):
    round_trip(published, published.bare, tmp_path)


def test_a_fetch_that_needs_pruning_says_so(published):
    git(published.bare, "branch", "a/b", "main")
    published.ok("fetch")
    git(published.bare, "branch", "-m", "a/b", "a")
    result = published.call("fetch")
    assert result.failed and "the user can run `git remote prune origin`" in result.text
    published.git("remote", "prune", "origin")
    published.ok("fetch")
    assert published.git("rev-parse", "origin/a") == git(published.bare, "rev-parse", "a")


@pytest.mark.parametrize("options", [["--object-format=sha256"], []], ids=["sha256", "shallow"])
def test_pushes_from_repositories_in_rarer_formats(repo, options):
    other = Repo(repo.path.with_name(repo.path.name + "-2"), repo.session, *options)
    other.commit({"second": ""})
    bare = other.publish(repo.remotes / f"{repo.path.name}.git")
    if not options:
        other.git("fetch", "-q", "--depth=1", f"file://{bare}")
    other.git("switch", "-qc", "agent/x")
    for name in ("third", "fourth"):
        commit = other.commit({name: name})
        other.ok("push", remote="origin", branch="agent/x")
        assert git(bare, "rev-parse", "agent/x") == commit
    other.git("reset", "-q", "--hard", "HEAD~")
    assert "would drop commits" in other.call("push", remote="origin", branch="agent/x").text


def test_https_with_the_users_credential_helper(start, tmp_path):
    pair = certificate(tmp_path, "server")
    with smart_http(tmp_path / "served", f"me:{PASSWORD}", pair) as port:
        stored = f"https://me:s3cret%2Fpass%20word@localhost:{port}\n"
        settings = f'[credential]\nhelper = store\n[http "https://localhost:{port}"]\nsslCAInfo = {pair[0]}\n'
        plant(tmp_path / "home", {".gitconfig": settings, ".git-credentials": stored})
        round_trip(*serving(start, tmp_path, f"https://localhost:{port}/shop.git", {"GIT_SSL_CAINFO": ""}), tmp_path)
    assert "s3cret" not in (tmp_path / "audit.jsonl").read_text()


def test_http_with_a_token_from_the_environment(start, tmp_path):
    with smart_http(tmp_path / "served", f"x-access-token:{PASSWORD}") as port:
        url = f"http://127.0.0.1:{port}/shop.git"
        round_trip(*serving(start, tmp_path, url, {"TOKEN": PASSWORD}, token_env="TOKEN"), tmp_path)


@pytest.mark.parametrize("rule", [{}, {"token_env": "TOKEN"}], ids=["none", "wrong"])
def test_a_failed_login_is_an_error_without_the_secret(start, tmp_path, rule):
    with smart_http(tmp_path / "served", "me:other") as port:
        repo, _ = serving(start, tmp_path, f"http://127.0.0.1:{port}/shop.git", {"TOKEN": PASSWORD}, **rule)
        result = repo.call("fetch")
    assert result.failed and ("you sent Basic ***" if rule else "wants a login") in result.text
    sent = base64.b64encode(f"x-access-token:{PASSWORD}".encode()).decode()
    assert not any(secret in result.text + repo.session.stderr for secret in (PASSWORD, sent))


def test_ssh_with_an_alias_and_the_agent(start, tmp_path):
    with (
        sshd(tmp_path / "sshd", keygen(tmp_path / "key")) as (port, user, known),
        agent(tmp_path, tmp_path / "key") as env,
    ):
        alias = f"Host work\n HostName 127.0.0.1\n Port {port}\n User {user}\n"
        plant(tmp_path / "home/.ssh", {"config": alias, "known_hosts": known})
        repo, bare = serving(start, tmp_path, f"ssh://127.0.0.1:{port}{tmp_path}/served/*", env)
        repo.git("remote", "set-url", "origin", f"work:{bare}")
        round_trip(repo, bare, tmp_path)


def test_ssh_with_a_named_key_needs_a_known_host(start, tmp_path):
    with sshd(tmp_path / "sshd", keygen(tmp_path / "key")) as (port, user, known):
        url = f"ssh://{user}@127.0.0.1:{port}{tmp_path}/served/shop.git"
        repo, bare = serving(start, tmp_path, url, {}, ssh_key="key")
        assert "check the host's key" in repo.call("fetch").text
        plant(tmp_path / "home/.ssh", {"known_hosts": known})
        round_trip(repo, bare, tmp_path)


def test_a_remote_that_rejects_gives_its_reason(published):
    plant(published.bare, {"hooks/pre-receive": "#!/bin/sh\necho frozen until Monday >&2\nexit 1\n"})
    os.chmod(published.bare / "hooks/pre-receive", 0o755)
    published.branch("agent/x", {"new": ""})
    result = published.call("push", remote="origin", branch="agent/x")
    assert result.failed and "frozen until Monday" in result.text and "agent/x" not in git(published.bare, "branch")


def test_new_lfs_pointers_are_not_pushed_without_their_objects(published):
    published.branch(
        "agent/x", {"a.bin": f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n"}
    )
    assert "LFS object of a.bin is missing" in published.call("push", remote="origin", branch="agent/x").text
    assert "agent/x" not in git(published.bare, "branch")


def test_a_confirmed_force_push_shows_what_is_lost(published):
    theirs = git(published.bare, "commit-tree", "-m", "Somebody's work", "-p", "main", "main^{tree}")
    git(published.bare, "branch", "agent/x", theirs)
    ours, asked = published.branch("agent/x", {"new": ""}), []
    assert "With force: true" in published.call("push", remote="origin", branch="agent/x").text
    published.session.answer = lambda question: asked.append(question["params"]["message"]) or YES
    published.ok("push", remote="origin", branch="agent/x", force=True)
    assert len(asked) == 1 and all(part in asked[0] for part in ("Somebody's work", "'agent/x'", str(published.bare)))
    assert git(published.bare, "rev-parse", "agent/x") == ours


def test_the_yaml_in_a_refusal_allows_the_push(start, tmp_path):
    repo = Repo(tmp_path / "r")
    bare, commit = repo.publish(tmp_path / "odd: name.git"), repo.branch("1.10", {"new": ""})
    repo.session = start("git", "-r", repo.path)
    yaml = repo.call("push", remote="origin", branch="1.10").text.partition("policy:\n")[2]
    plant(tmp_path, {"p.yaml": f"version: 1\nfiles: {{write: r}}\n{yaml}"})
    repo.session = start("git", "--policy", tmp_path / "p.yaml")
    repo.ok("push", remote="origin", branch="1.10")
    assert git(bare, "rev-parse", "1.10") == commit


def test_a_pull_is_guarded_and_only_fast_forwards(published, tmp_path):
    published.git("switch", "-qc", "agent/x")  # what a protected branch holds needs no question
    published.git("push", "-q", "origin", "agent/x")
    git(tmp_path, "clone", "-qb", "agent/x", published.bare, "theirs")
    git(plant(tmp_path / "theirs", {".mcp.json": "{}"}), "add", ".")
    git(tmp_path / "theirs", "commit", "-qm", "More")
    git(tmp_path / "theirs", "push", "-q")
    published.session.answer = lambda question: {"action": "decline"}
    assert "did not confirm" in published.call("pull").text and not (published.path / ".mcp.json").exists()
    published.commit({"ours": ""})
    assert "diverged" in published.call("pull").text
