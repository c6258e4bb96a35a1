"""Two replicas, each with a state folder of its own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import load
import replicas
from stockade.attacks.session import Result
from stockade.attacks.web import WebClient
from support import approve, eventually

YES = {"confirm": {"action": "accept", "content": {"allow": True}}}


@pytest.fixture
def state(cluster):
    name = cluster.database("SELECT")
    return cluster.url(name, name)


@pytest.fixture
def pair(web, state, tmp_path):
    web.policy(http={"state": state}, tools={"confirm": ["create_directory"]}, audit={})
    return [WebClient(web(env={"XDG_STATE_HOME": str(tmp_path / name)}).port, "alice") for name in "ab"]


def test_behind_nginx_no_change_is_lost_or_doubled(state, tmp_path):
    tally = replicas.Trial(tmp_path, state, users=4, changes=40).run()
    assert tally["lost"] == tally["doubled"] == 0 and tally["acknowledged"] >= 160 - 4


def test_keys_and_confirmations_hold_on_either(cluster, pair, state, tmp_path):
    first, second = pair
    for client in pair:
        assert not client.call("write_file", "key", path="log", content="x", append=True).failed
        cluster.sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name ~ ' state'")
    assert (tmp_path / "users/alice/log").read_text() == "x"

    def make(client, path, state=None):
        answer = {"requestState": state, "inputResponses": YES} if state else {}
        return client.request("tools/call", {"name": "create_directory", "arguments": {"path": path}, **answer})

    made = tmp_path / "users/alice/new"
    asked = make(first, "new")["result"]["requestState"]
    assert "requestState" in make(second, "other", asked)["result"]
    assert not Result(make(second, "new", asked)).failed
    made.rmdir()
    for client in pair:
        assert "requestState" in make(client, "new", asked)["result"]
    assert not made.exists() and not made.with_name("other").exists()

    assert "stockade approve" in first.initialize().call("create_directory", path="new").text
    assert "alice called create_directory" in approve("y", options=["--policy", tmp_path / "policy.yaml"])
    second.headers |= first.headers
    second.call("create_directory", path="new")
    assert second.response.status == 404  # its session is the other's
    del second.headers["Mcp-Session-Id"]
    assert not second.initialize().call("create_directory", path="new").failed and made.exists()


def test_locks_hold_between_them_and_jobs_stay(pair, tmp_path):
    first, second = pair
    script = "echo in >> order; sleep 0.3; echo out >> order"
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda client: client.call("run_command", command=["sh", "-c", script]), pair))
    assert (tmp_path / "users/alice/order").read_text().split() == ["in", "out", "in", "out"]

    started = first.call("run_command", command=["sh", "-c", "touch up; sleep 600"], background=True)
    eventually(lambda: not first.call("read_text_file", path="up").failed)
    assert not second.call("run_command", command=["sh", "-c", "touch beside"]).failed  # the job holds no lock
    job = next(word.strip('.:,"') for word in json.dumps(started.blocks).split() if "job-" in word)
    assert "stay with the replica" in second.call("job_output", job=job).text
    assert "stay with the replica" in second.call("read_result", handle="none").text


def test_without_the_database_nothing_changes(web, cluster, tmp_path):
    client = WebClient(web(http={"state": cluster.url("absent")}).port, "alice")
    text = client.call("write_file", path="a", content="").text
    assert "http.state" in text and cluster.password not in text and not (tmp_path / "users/alice/a").exists()
    assert not client.call("list_directory", path=".").failed


def test_few_descriptors_get_clean_refusals(tmp_path):
    ends, _ = load.trial(tmp_path, users=24, descriptors=160, at_once=12)
    assert ends[200] == 24 and set(ends) == {200, 429}
