"""`stockade approve`, for a client that cannot ask."""

import json
import os
import time

import pytest

from stockade.attacks.web import WebClient, WebServer, entry_for
from support import STOCKADE, approve, plant, stockade, write_policy


@pytest.fixture
def policy(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "work/state"))
    plant(tmp_path, {"work/a": "old"})
    sh = {"programs": {"sh": {"options": {"-c": "text"}, "write": True}}}
    return write_policy(
        tmp_path, files={"write": ["work"]}, filesystem={}, command=sh, tools={"confirm": ["write_file"]}
    )


def test_the_same_call_goes_through_once(policy, start, tmp_path):
    session, file = start("serve", "--policy", policy), tmp_path / "work/a"

    def write(content):
        return session.call("write_file", path="a", content=content)

    assert f"stockade approve --policy {policy}" in write("new\x1b[2J").text
    assert write("refused").failed
    shown = approve("y", "n", options=["--policy", policy])
    assert "write_file" in shown and "new" in shown and "\x1b" not in shown
    assert write("refused").failed and write("other").failed and file.read_text() == "old"
    assert not write("new\x1b[2J").failed and file.read_text() == "new\x1b[2J"
    file.write_text("old")
    assert write("new\x1b[2J").failed and file.read_text() == "old"


@pytest.mark.parametrize(("minutes", "content"), [(9, "new"), (11, "old")])
def test_an_approval_lasts_ten_minutes(policy, start, tmp_path, minutes, content):
    session = start("serve", "--policy", policy)
    session.call("write_file", path="a", content="new")
    approve("y")
    (answer,) = tmp_path.glob("work/state/stockade/questions/*/*.approved")
    os.utime(answer, (time.time() - minutes * 60,) * 2)
    session.call("write_file", path="a", content="new")
    assert (tmp_path / "work/a").read_text() == content


def test_nothing_answers_for_the_person(policy):
    assert "needs a terminal" in stockade("approve", "--policy", policy).stderr
    assert "No such option" in stockade("approve", "--yes").stderr


def test_no_sandbox_reaches_the_questions_even_in_a_write_grant(policy, start, tmp_path):
    session = start("serve", "--policy", policy)
    session.call("write_file", path="a", content="new")
    (question,) = tmp_path.glob("work/state/stockade/questions/*/*.waiting")
    answer = question.with_suffix(".approved")
    assert session.call("read_text_file", path=question).failed
    session.call("move_file", source=question, destination=answer)
    session.call("copy_file", source="a", destination=answer)
    ran = session.call("run_command", command=["sh", "-c", f"touch ran; mkdir -p {answer.parent}; touch {answer}"])
    assert (tmp_path / "work/ran").exists() and question.exists() and not answer.exists(), ran
    assert session.call("write_file", path="a", content="new").failed


def test_over_http_the_operator_approves_for_one_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    users = {name: entry_for(name) for name in ("alice", "bob")}
    keys = {"files": {"write": ["work"]}, "filesystem": {}, "tools": {"confirm": ["write_file"]}}
    policy = write_policy(plant(tmp_path, {"work/a": "old"}), http={"users": users}, **keys)
    with WebServer([*STOCKADE, "serve", "--http", "127.0.0.1:0", "--policy", policy]) as server:
        alice, bob = (WebClient(server.port, name).initialize() for name in users)
        assert "operator" in alice.call("write_file", path="a", content="new").text
        assert "alice called write_file" in approve("y", options=["--policy", policy])
        assert bob.call("write_file", path="a", content="new").failed and (tmp_path / "work/a").read_text() == "old"
        assert not alice.call("write_file", path="a", content="new").failed
    assert (tmp_path / "work/a").read_text() == "new"


@pytest.mark.parametrize("variable", ["PROJECT", "TARGET"])
def test_a_yes_holds_only_with_the_same_variables_and_outlasts_a_restart(start, tmp_path, monkeypatch, variable):
    plant(tmp_path, {"one/a": "old", "two/a": "old"})
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PROJECT", "one")
    monkeypatch.setenv("TARGET", "marker-of-a-secret")
    keys = {"files": {"write": ["${PROJECT}"]}, "filesystem": {}, "tools": {"confirm": ["write_file"]}}
    policy = write_policy(tmp_path, command={"programs": {"ls": {"env": {"X": "${TARGET}"}}}}, **keys)

    def write():
        return start("serve", "--policy", policy).call("write_file", path="a", content="new")

    assert write().failed
    (question,) = tmp_path.glob("state/stockade/questions/*/*.waiting")
    assert "marker" not in question.read_text()
    assert f"in {tmp_path / 'one'}\n" in approve("y")
    with monkeypatch.context() as other:
        other.setenv(variable, "two")
        assert "stockade approve" in write().text
    assert not write().failed
    assert [(tmp_path / name).read_text() for name in ("one/a", "two/a")] == ["new", "old"]


def test_a_question_without_folders_and_groups_opens(policy, tmp_path):
    question = {"version": 1, "user": "ada", "policy_file": "", "tool": "write_file", "rule": "r", "text": "Allow?"}
    plant(tmp_path, {"work/state/stockade/questions/user/call.waiting": json.dumps(question)})
    assert "ada called write_file" in approve("n")
