"""Deadlines, cancellation, retries and limits. A stopped worker stands for a slow one."""

import json
import os
import re
import signal
import time

import pytest

from stockade.attacks.session import Result
from stockade.calls import schema
from stockade.calls.tool import Failure
from stockade.command.tools import TOOLS as COMMAND_TOOLS
from stockade.filesystem.tools import TOOLS as FILE_TOOLS
from stockade.protocol import wire
from support import alive, audit_lines, eventually, plant, stockade, workers, write_policy


@pytest.fixture
def serve(start, tmp_path):
    plant(tmp_path, {"app/a": "text"})
    return lambda **keys: start("filesystem", "--policy", write_policy(tmp_path, files={"write": ["app"]}, **keys))


def stall(session):
    assert session.call("read_file", path="a").text == "text"
    [worker] = workers(session)
    os.kill(worker, signal.SIGSTOP)
    return worker


def test_a_slow_call_blocks_no_other_and_cancelling_stops_it(serve, tmp_path):
    session = serve()
    worker = stall(session)
    slow = session.begin_call("write_file", path="a", content="new")
    assert session.call("read_file", path="a").text == "text"
    session.cancel(slow)
    eventually(lambda: not alive(worker))
    assert not session.call("write_file", path="b", content="").failed
    assert (tmp_path / "app/a").read_text() == "text"
    assert [line["outcome"] for line in audit_lines(tmp_path) if line["request_id"] == slow] == ["started", "cancelled"]


def test_each_tier_has_its_deadline_and_a_long_call_reports_progress(serve, tmp_path):
    session = serve(limits={"timeouts": {"quick": 1.5, "long": 2.5}})
    for tool, words in (("read_file", "1.5 s (limits.timeouts.quick)"), ("directory_tree", "(limits.timeouts.long)")):
        worker = stall(session)
        params = {"name": tool, "arguments": {"path": "a"}, "_meta": {"progressToken": tool}}
        assert words in Result(session.request("tools/call", params)).text
        assert not alive(worker)
        assert any(note["params"]["progressToken"] == tool for note in session.notifications)
    assert audit_lines(tmp_path)[-1]["outcome"] == "timeout"


def test_when_a_worker_dies_a_read_is_retried_and_a_write_is_not(serve, tmp_path):
    session = serve()

    def kill_during(tool, **arguments):
        worker = stall(session)
        request = session.begin_call(tool, path="a", **arguments)
        session.request("ping")
        time.sleep(0.1)
        os.kill(worker, signal.SIGKILL)
        return Result(session.wait(request)).text

    assert kill_during("read_file") == "text"
    assert "not repeated" in kill_during("write_file", content="new")
    assert (tmp_path / "app/a").read_text() == "text"


def test_a_worker_that_died_while_idle_costs_no_call(serve):
    session = serve()
    os.kill(stall(session), signal.SIGKILL)
    time.sleep(0.3)
    assert not session.call("write_file", path="a", content="new").failed


def test_the_rate_limit(serve, tmp_path):
    session = serve(limits={"calls_per_minute": 3})
    replies = [session.call("write_file", path=f"n{n}", content="").text for n in range(4)]
    assert "limits.calls_per_minute" in replies[3]
    assert sorted(os.listdir(tmp_path / "app")) == ["a", "n0", "n1", "n2"]


def test_a_denied_tool_is_unlisted_and_refused_under_each_of_its_names(serve, tmp_path):
    session = serve(tools={"deny": ["delete_file", "read_text_file"]})
    assert not {"delete_file", "read_text_file", "read_file"} & set(session.tools())
    assert "tools.deny[delete_file]" in session.call("delete_file", path="a").text
    assert "tools.deny[read_text_file]" in session.call("read_file", path="a").text
    assert (tmp_path / "app/a").exists()
    assert not serve().call("delete_file", path="a").failed
    assert not (tmp_path / "app/a").exists()


def test_a_mutating_call_is_logged_before_and_after_without_content(serve, tmp_path):
    session = serve()
    meta = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    session.request(
        "tools/call", {"name": "write_file", "arguments": {"path": "b", "content": "PRIVATE"}, "_meta": meta}
    )
    session.call("write_file", path="b", contents="PRIVATE")
    session.call("read_file", path=".env")
    session.call("search_text", path=".", pattern="https://me:PRIVATE@host\n" + "x" * 5000)
    before, after, invalid, refused, search = audit_lines(tmp_path)
    assert "PRIVATE" not in (tmp_path / "audit.jsonl").read_text()
    assert (before["event"], after["event"], after["outcome"], after["version"]) == ("start", "call", "ok", 1)
    assert (after["trace_id"], after["arguments"]) == ("ab" * 16, {"path": "b", "content": "<7 characters>"})
    assert (after["decision"], after["rule"]) == ("allow", f"files.write[{tmp_path}/app]")
    assert set(after["ms"]) == {"validate", "decide", "wait", "run"}
    assert all(after[key] for key in ("time", "host", "user", "policy", "request_id", "tool"))
    assert invalid["outcome"] == "invalid"
    assert (refused["decision"], refused["rule"], refused["outcome"]) == ("deny", "builtin.hide[.env]", "refused")
    assert len(search["arguments"]["pattern"]) < 250
    assert (tmp_path / "audit.jsonl").stat().st_mode & 0o777 == 0o600


def test_arguments_can_be_kept_out_of_the_log(serve, tmp_path):
    serve(audit={"path": "audit.jsonl", "arguments": "none"}).call("read_file", path="a")
    assert audit_lines(tmp_path)[0]["arguments"] is None


def test_servers_share_a_log_that_rotates_and_lose_no_line(serve, tmp_path):
    sessions = [serve(audit={"path": "audit.jsonl", "max_bytes": "20KB", "keep": 1}) for _ in range(2)]
    requests = [(session, session.begin_call("read_file", path="a")) for _ in range(150) for session in sessions]
    assert all(Result(session.wait(request)).text == "text" for session, request in requests)
    eventually(lambda: len(list(tmp_path.glob("audit.jsonl.*.gz"))) > 3)
    assert len(set(stockade("audit", "--json", "-n", 999, tmp_path / "audit.jsonl").stdout.splitlines())) == 300
    assert "records 1 to 300 are intact" in stockade("audit", "--verify", tmp_path / "audit.jsonl").stdout


@pytest.mark.parametrize("path", ["/dev/full", "app/a/audit.jsonl"])
def test_without_a_log_no_call_has_an_effect(serve, tmp_path, path):
    session = serve(audit={"path": path})
    for result in (session.call("write_file", path="b", content=""), session.call("read_file", path="a")):
        assert result.text.startswith("Access denied") and "audit.path" in result.text
    assert not (tmp_path / "app/b").exists()


def test_a_list_in_a_string_is_understood_and_its_content_is_not_logged(serve, tmp_path):
    session = serve()
    edit = {"oldText": "text", "newText": "PRIVATE text"}
    for edits in (json.dumps([edit]), [json.dumps(edit)]):
        assert not session.call("edit_file", path="a", edits=edits).failed
    for edits in (json.dumps([edit])[:-1], json.dumps([edit | {"extra": "PRIVATE"}])):
        assert session.call("edit_file", path="a", edits=edits).failed
    assert (tmp_path / "app/a").read_text() == "PRIVATE PRIVATE text"
    assert "PRIVATE" not in (tmp_path / "audit.jsonl").read_text()
    assert audit_lines(tmp_path)[0]["arguments"]["edits"] == [
        {"oldText": "<4 characters>", "newText": "<12 characters>"}
    ]
    assert not session.call("write_file", path="b", content='["a"]').failed
    assert (tmp_path / "app/b").read_text() == '["a"]'


def test_a_forwarded_call_in_a_string_meets_the_same_rules(start, tmp_path):
    plant(tmp_path, {"app/a": "text", "app/.env": "kept"})
    policy = write_policy(tmp_path, files={"write": ["app"]}, filesystem={}, tools={"mode": "search"})
    session = start("serve", "--policy", policy)
    for path in ("a", ".env"):
        arguments = json.dumps({"path": path, "content": "PRIVATE"})
        result = session.call("call_tool", name="write_file", arguments=arguments)
    assert result.text.startswith("Access denied")
    assert [(tmp_path / "app" / name).read_text() for name in ("a", ".env")] == ["PRIVATE", "kept"]
    again = json.dumps({"name": "write_file", "arguments": arguments})
    assert "Invalid arguments" in session.call("call_tool", name="call_tool", arguments=again).text
    assert "PRIVATE" not in (tmp_path / "audit.jsonl").read_text()


@pytest.mark.parametrize(
    ("tool", "name", "value", "words"),
    [
        (FILE_TOOLS["read_multiple_files"], "paths", "a.txt", '`paths` must be a list, such as ["src/main.py"]'),
        (FILE_TOOLS["edit_file"], "edits", "{}", 'such as [{"oldText": "text", "newText": "text"}]'),
        (FILE_TOOLS["search_files"], "excludePatterns", "*.log", 'such as ["**/*.log"]'),
        (COMMAND_TOOLS["run_command"], "command", "ls -l", '`command` must be a list, such as ["pytest", "-q"].'),
        (FILE_TOOLS["edit_file"], "edits", "[" * 62 + "]" * 62, "64 levels"),
        (FILE_TOOLS["edit_file"], "edits", json.dumps([0] * 100_002), "100000 values"),
        (FILE_TOOLS["edit_file"], "edits", [json.dumps({"a": [0] * 60_000})] * 2, "100000 values"),
    ],
    ids=range(7),
)
def test_a_string_that_will_not_do_is_named(tool, name, value, words):
    assert (schema.MAX_DEPTH, schema.MAX_VALUES) == (wire.MAX_DEPTH, wire.MAX_VALUES)
    with pytest.raises(Failure, match=re.escape(words)):
        schema.parse_strings(tool, {name: value})


def test_punctuation_in_content_does_not_count_against_the_limits():
    edits = [{"oldText": '\\"[,' * 110_000, "newText": "\\"}]
    assert schema.parse_strings(FILE_TOOLS["edit_file"], {"edits": json.dumps(edits)}) == {"edits": edits}
