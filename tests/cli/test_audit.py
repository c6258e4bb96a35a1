import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from databases import SHOP
from support import STOCKADE, audit_lines, eventually, git, plant, stockade, uv, write_policy


@pytest.fixture
def policy(tmp_path):
    project = plant(tmp_path, {"p/a": "", "p/.env.test": "", "notes/${HOME}/b": ""}) / "p"
    for words in (
        "init",
        "add a",
        "commit -m a",
        "branch agent/x",
        "init --bare ../r.git",
        "remote add origin ../r.git",
    ):
        git(project, *words.split())
    sections = {"filesystem": {}, "git": {}, "command": {"programs": {"ls": {}}}}
    return write_policy(tmp_path, files={"write": ["p"]}, audit={"path": "audit.jsonl", "max_bytes": 2000}, **sections)


def test_filters_summary_and_a_safe_terminal(start, policy):
    session = start("serve", "--policy", policy)
    for path in ("a", "/\x1b[2J\x9b\n", *["a"] * 6):
        session.call("read_file", path=path)
    session.request("tools/call", {"name": "\x1b]0;x\a", "_meta": {"traceparent": f"00-{'ab' * 16}-{'c' * 16}-01"}})

    def audit(*words):
        done = stockade("audit", "--policy", policy, *words)
        assert done.returncode == 0 and done.stdout.replace("\n", "").isprintable()
        return done.stdout.splitlines()

    assert len(audit()) == 9 and len(audit("-n", 2)) == 2 and len(audit("--tool", "read_*", "--since", "1h")) == 8
    assert len(audit("--trace", "abab")) == 1 and audit("--until", "2020-01-01") == []
    assert [json.loads(line)["rule"] for line in audit("--verdict", "deny", "--json")] == ["files.read"]
    assert {"Calls: 9", "Refusals: 1"} <= set(audit("--summary")) and audit("--suggest")

    with subprocess.Popen([*STOCKADE, "audit", "-f", "-n1", "--policy", policy], stdout=subprocess.PIPE) as following:
        try:
            following.stdout.readline()
            for number in range(8):  # the log rotates on the way
                session.call("read_file", path=f"new{number}")
                assert f"new{number}".encode() in following.stdout.readline()
        finally:
            following.kill()


def test_what_is_suggested_allows_the_calls_and_is_not_applied(start, policy, tmp_path):
    calls = [
        ("read_file", {"path": tmp_path / "notes/${HOME}/b"}),
        ("read_file", {"path": ".env.test"}),
        ("run_command", {"command": ["ls", "-l"]}),
        ("run_command", {"command": ["echo", "no"]}),
        ("git_push", {"repo_path": ".", "remote": "origin", "branch": "agent/x"}),
    ]
    session, before = start("serve", "--policy", policy), policy.read_text()
    assert all(session.call(tool, **arguments).text.startswith("Access denied") for tool, arguments in calls)
    change = stockade("audit", "--suggest", "--policy", policy).stdout
    assert policy.read_text() == before
    session = start(
        "serve", "--policy", plant(tmp_path, {"more.yaml": f"extends: policy.yaml\n{change}"}) / "more.yaml"
    )
    assert [session.call(tool, **arguments).failed for tool, arguments in calls] == [False] * 5, change
    assert (
        session.call("run_command", command=["ls", "-a"]).failed
        and not session.call("run_command", command=["ls"]).failed
    )
    session.call("write_file", path=calls[0][1]["path"], content="")
    session.call("read_file", path="/nothing")
    change = stockade("audit", "--suggest", "-n2", "--policy", policy).stdout
    change = change.partition(f"# For {tmp_path}/more.yaml.")[2]
    assert "#   write: [" in change and "read:" not in change and "would take all of /;" in change


def follow_the_advice(output, answers="y\n" * 30):
    """Run the command that the output names."""
    words = shlex.split(re.search(r"^#   stockade (.*)", output, re.MULTILINE)[1])
    return subprocess.run([*STOCKADE, *words], input=answers, capture_output=True, text=True)


def suggested(*words):
    done = stockade("audit", "--suggest", *words)
    assert done.returncode == 0, done.stderr
    return done.stdout


COMMENTED = """\
version: 1
files:
  write: [p]   # the project
  read:
    - shelf
audit: {path: audit.jsonl}

# The servers.
filesystem: {}
git: {}
command:
  programs:
    ls: {}   # harmless
"""


def test_each_kind_of_change_goes_into_the_policy_and_allows_its_call(start, policy, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "home/.local/bin"), prepend=":")
    plant(tmp_path, {"shelf/a": "", "more/a": "", "most/a": "", "home/.local/bin/greet": "#!/bin/sh\necho hello\n"})
    uv("venv", "--python", sys.executable, tmp_path / "p/.venv")
    plant(tmp_path, {"p/.venv/bin/lint": f"#!{tmp_path}/p/.venv/bin/python\nimport json\n"})
    for name in ("home/.local/bin/greet", "p/.venv/bin/lint"):
        os.chmod(tmp_path / name, 0o755)
    git(tmp_path, "init", "--bare", "other.git")
    git(tmp_path / "p", "remote", "add", "other", "../other.git")
    policy.write_text(COMMENTED)
    calls = [
        ("read_file", {"path": tmp_path / "notes/${HOME}/b"}),
        ("write_file", {"path": tmp_path / "shelf/a", "content": "new"}),
        ("read_file", {"path": ".env.test"}),
        ("read_multiple_files", {"paths": ["../more/a", "../most/a"]}),
        ("git_fetch", {"repo_path": ".", "remote": "other"}),
        ("git_push", {"repo_path": ".", "remote": "origin", "branch": "agent/x"}),
        ("run_command", {"command": ["ls", "-l"]}),
        ("run_command", {"command": ["ls", "-1"]}),
        ("run_command", {"command": ["greet"]}),
        ("run_command", {"command": ["lint", "--all"]}),
    ]
    session = start("serve", "--policy", policy)
    assert all("Access denied" in session.call(tool, **arguments).text for tool, arguments in calls)
    output = suggested("--policy", policy)
    assert "`arguments: any`" in output and policy.read_text() == COMMENTED

    done = follow_the_advice(output)
    assert done.returncode == 0, done.stderr
    assert re.findall("#.*", policy.read_text()) == re.findall("#.*", COMMENTED)
    eventually(lambda: not session.call("read_file", path=".env.test").failed)
    before = len(audit_lines(tmp_path))
    for tool, arguments in calls:
        session.call(tool, **arguments)
    ended = [line for line in audit_lines(tmp_path)[before:] if line["event"] == "call"]
    assert [(line["outcome"], line.get("exit_code", 0)) for line in ended] == [("ok", 0)] * len(calls), output
    assert (tmp_path / "shelf/a").read_text() == "new" and git(tmp_path / "r.git", "branch").strip() == "agent/x"
    assert suggested("--policy", policy).startswith("# No refusal")


def test_tables_and_functions_go_into_the_policy_and_allow_their_calls(start, cluster, tmp_path):
    two = "CREATE FUNCTION two() RETURNS int LANGUAGE plpgsql AS $$BEGIN EXECUTE 'SELECT'; RETURN 2; END$$"
    url = cluster.url(name := cluster.database(SHOP + two))
    rules = {"tables": ["users"], "enforce": "statement", "allow_privileged_role": True, "writes": {"url": url}}
    policy = write_policy(tmp_path, postgres={"databases": {name: {"url": url, **rules}}})
    calls = [
        ("query", "SELECT count(*) FROM orders"),
        ("query", "SELECT two()"),
        ("execute", "UPDATE users SET name = 'Al' WHERE id = 1"),
        ("execute", "INSERT INTO notes (body) VALUES ('second')"),  # neither offered nor writable
    ]
    session = start("postgres", "--policy", policy)
    assert all(session.call(tool, sql=sql).text.startswith("Access denied") for tool, sql in calls)
    assert follow_the_advice(suggested("--policy", policy)).returncode == 0
    assert json.loads(policy.read_text())["version"] == 1
    eventually(lambda: not session.call("query", sql=calls[0][1]).failed)
    assert [session.call(tool, sql=sql).failed for tool, sql in calls] == [False] * 4
    assert session.call("query", sql="TABLE sessions").failed


@pytest.fixture
def two_projects(start, tmp_path, monkeypatch):
    """They share the default log. Each was refused the folders `NAME-1` and `NAME-2`."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("shop", "blog"):
        text = f"version: 1\nfiles: {{write: [{name}]}}\n"
        plant(tmp_path, {f"{name}/a": "", f"{name}-1/a": "", f"{name}-2/a": "", f"{name}.yaml": text})
        session = start("filesystem", "--policy", tmp_path / f"{name}.yaml")
        assert all(session.call("read_file", path=f"../{name}-{number}/a").failed for number in (1, 2))
    return tmp_path / "shop.yaml", tmp_path / "blog.yaml"


def folders_in(text):
    return [os.path.basename(path) for path in yaml.safe_load(text)["files"]["read"]]


def test_suggestions_are_for_one_policy_and_only_what_is_agreed_is_written(two_projects, tmp_path):
    shop, blog = two_projects
    output = suggested("--policy", shop)
    assert folders_in(output) == ["shop-1", "shop-2"] and "blog" not in output
    both = suggested()
    assert folders_in(both) == ["blog-1", "blog-2"] and f"# For {blog}." in both
    assert "shop-1" in both.partition(f"# For {shop}.")[2]

    before = shop.read_text()
    assert follow_the_advice(output, "y\n").returncode == 2 and shop.read_text() == before
    assert follow_the_advice(output, "n\ny\n").returncode == 0 and folders_in(shop.read_text()) == ["shop-2"]
    assert stockade("audit", "--suggest", "--write").returncode == 2

    # Lines of an older server are known by their digest, until the policy changes.
    lines = audit_lines(tmp_path / "state/stockade")
    assert [line.pop("policy_file") for line in lines] == [str(shop)] * 2 + [str(blog)] * 2
    plant(tmp_path, {"state/stockade/audit.jsonl": "".join(json.dumps(line) + "\n" for line in lines)})
    output = suggested("--policy", blog)
    assert folders_in(output) == ["blog-1", "blog-2"] and "older lines" in output
