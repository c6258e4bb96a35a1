import json
import subprocess

import pytest

from support import STOCKADE, git, plant, stockade, write_policy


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
    assert "  write: [" in change and "read:" not in change and "would take all of /;" in change
