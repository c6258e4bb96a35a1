"""Commit 20573b6 counts as released. Programs written against it keep working, and what it stored opens whole.

A later release may add things and reword descriptions. If a test here fails, mend the product and not the recording.
"""

import http.client
import json
import re
from contextlib import closing

import pytest
import yaml
from click.testing import CliRunner

from compatibility import surface, world
from compatibility.world import stored
from databases import rows
from stockade.attacks.web import WebClient
from stockade.cli.main import main
from support import audit_lines, plant, stockade


def recorded(name):
    return json.loads(stored(name))


def run(*arguments, env=None, code=0):
    """In this process, which saves a start."""
    done = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done


def answer(session, tool, /, **arguments):
    result = session.call(tool, **arguments)
    assert not result.failed, result.text
    return result.text


def test_commands_take_their_flags_arguments_and_variables():
    old, new = recorded("commands.json"), surface.commands(main)
    assert old.keys() - new.keys() == set()
    assert [f"{name}: {loss}" for name in old for loss in surface.command_losses(old[name], new[name])] == []
    assert "serve" in run("-h").stdout


def test_the_policy_takes_its_keys_and_keeps_their_defaults():
    old = {"type": "object", "properties": recorded("policy-schema.json"), "additionalProperties": False}
    new = json.loads(run("policy", "schema").stdout)
    assert surface.schema_losses(old | {"required": ["version"]}, new, "policy") == []


def test_a_policy_gives_the_same_verdicts(root, env):
    done = stockade("policy", "check", root / "verdicts.yaml", env=env)
    count = len(yaml.safe_load(stored("verdicts.yaml"))["tests"])
    assert done.returncode == 0 and f"{count} of {count}" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(("arguments", "code"), [('{"path": "a.txt"}', 0), ('{"path": ".env"}', 1), ("not JSON", 2)])
def test_explain_keeps_its_exit_codes(root, env, arguments, code):
    done = run("policy", "explain", root / "policy.yaml", "read_text_file", arguments, env=env, code=code)
    assert done.output


@pytest.mark.parametrize("way", recorded("offered.json"))
def test_tools_are_offered_and_take_their_arguments(servers, way):
    names, old, new = recorded("offered.json")[way], recorded("tools.json"), servers[way].tools()
    assert set(names) - new.keys() == set()
    for name in names:
        assert surface.schema_losses(old[name]["inputSchema"], new[name]["inputSchema"], name) == []
        before, after = old[name].get("outputSchema", {}), new[name].get("outputSchema", {})
        assert set(before.get("required", [])) <= set(after.get("required", [])), name
        for field, schema in before.get("properties", {}).items():
            # The other way round: the old caller must accept what the tool now gives.
            assert surface.schema_losses(after["properties"][field], schema, f"{name} gives {field}") == []


def test_each_server_answers_a_call(servers, root):
    assert answer(servers["filesystem"], "read_text_file", path=root / "project/a.txt") == "text\n"
    assert "First" in answer(servers["git"], "git_log", repo_path=root / "project", max_count=1)
    assert rows(servers["postgres"], "select name from users where id = $1", params=[1]) == [{"name": "Ada"}]
    assert answer(servers["command"], "run_command", command=["echo", "hello"]).startswith("Exit code: 0\n")
    assert answer(servers["search"], "call_tool", name="read_text_file", arguments={"path": "a.txt"}) == "text\n"
    assert "TEXT" in answer(servers["code"], "execute_code", code="(await read_text_file(path='a.txt')).upper()")


def test_pinned_tools_are_offered_without_a_new_pin(servers):
    offered = {name for name in servers["serve"].tools() if name.startswith("other_")}
    assert offered == {"other_act", "other_long"}
    assert answer(servers["serve"], "other_act", deed="echo", target="pinned") == "pinned"


def test_a_server_works_through_the_old_role(servers):
    server = servers["serve"]
    assert rows(server, "select * from users") == [{"id": 1, "name": "Ada"}]
    assert rows(server, "select * from public.orders") == [{"id": 2, "region": "EU"}]
    assert server.call("query", sql="select password_hash from users").failed
    assert server.call("query", sql="table sessions").failed
    assert [json.loads(answer(server, "get_order", id=n)) for n in (1, 2)] == [[], [{"id": 2, "region": "EU"}]]
    assert json.loads(answer(server, "execute", sql="insert into notes (body) values ('x')"))["rows_affected"] == 1


@pytest.mark.parametrize("release", ["20573b6", "8fe6fcf"])
def test_the_old_role_works_and_can_be_applied_again(root, cluster, issuer, start, release):
    name = world.database_with_role(cluster, release)
    env = world.environment(root, cluster, issuer, name)
    server = start("postgres", "--policy", root / "policy.yaml", env=env)
    assert rows(server, "select *, to_json(u) from users u group by id") == [
        {"id": 1, "name": "Ada", "to_json": {"id": 1, "name": "Ada"}}
    ]
    assert rows(server, "table orders") == [{"id": 2, "region": "EU"}]
    cluster.sql("ALTER TABLE users ADD city text DEFAULT 'Oslo'", name)
    check = ("role", cluster.url(name), "--check", "--policy", root / "policy.yaml")
    assert "earlier version" in run(*check, env=env, code=1).stdout
    done = run("role", cluster.url(name), "--apply", "--policy", root / "policy.yaml", env=env)
    assert env["SHOP_URL"] in done.stdout and env["WRITER_URL"] in done.stdout
    assert cluster.sql("SELECT id, name, city FROM users", url=env["SHOP_URL"]) == [(1, "Ada", "Oslo")]
    assert "matches the policy" in run(*check, env=env).stdout
    assert cluster.sql("SELECT viewname FROM pg_views WHERE schemaname ~ '^stockade'", name) == [("orders",)]


def test_an_old_key_gives_its_stored_reply(servers, web, root):
    clients = {"stdio": servers["serve"], "http": WebClient(web.port, "alice")}
    for way, call in (("stdio", world.FINISHED), ("http", world.OVER_HTTP)):
        result = world.send(clients[way], call)
        assert not result.failed and result.message["result"]["content"] == recorded("replies.json")[way]["content"]
    assert world.send(servers["serve"], world.keyed("finished", "touch ran-other")).failed
    assert list(root.glob("project/ran-*")) == []


def test_an_old_key_that_was_cut_off_is_not_run_again(servers, root):
    result = world.send(servers["serve"], world.CUT_OFF)
    assert result.failed and "outcome is unknown" in result.text
    assert not (root / "project/ran-cut-off").exists()


def test_the_old_store_takes_new_keys(servers):
    first, second = (world.send(servers["serve"], world.keyed("new", "date +%N")) for _ in range(2))
    assert not first.failed and first.text == second.text


def test_http_serves_both_kinds_of_client_and_token(web, issuer):
    for client in (
        WebClient(web.port, "alice"),
        WebClient(web.port, "alice").initialize(),
        WebClient(web.port, issuer.token("alice@example.invalid")),
    ):
        assert answer(client, "read_text_file", path="a.txt") == "text\n"


@pytest.mark.parametrize(
    ("path", "status", "text"),
    [
        ("/healthz", 200, "ok"),
        ("/mcp", 401, "error"),
        ("/mcp/", 401, "error"),
        ("/.well-known/oauth-protected-resource", 200, "authorization_servers"),
        ("/.well-known/oauth-protected-resource/mcp", 200, "authorization_servers"),
    ],
)
def test_http_keeps_its_routes(web, path, status, text):
    with closing(http.client.HTTPConnection("127.0.0.1", web.port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == status and text in response.read().decode()


@pytest.fixture
def old_calls(root, tmp_path):
    """The log lies in the default place, rotated once, where no server adds to it."""
    lines = stored("audit.jsonl", root).splitlines(keepends=True)
    plant(tmp_path, {"stockade/audit.jsonl.1": "".join(lines[:3]), "stockade/audit.jsonl": "".join(lines[3:])})
    records = list(map(json.loads, lines))
    calls = [record for record in records if record["event"] == "call"]
    ended = {call["trace_id"] for call in calls}
    cut_off = [record for record in records if record["trace_id"] not in ended]
    return sorted(calls + cut_off, key=lambda record: record["time"])


@pytest.fixture
def audit(old_calls, tmp_path):
    def audit(*options):
        done = run("audit", *options, env={"XDG_STATE_HOME": str(tmp_path)})
        assert done.stderr == ""  # a skipped line is reported there
        return done.stdout

    return audit


def test_audit_shows_every_old_call(audit, old_calls):
    for shown, call in zip(audit().splitlines(), old_calls, strict=True):
        outcome = "unknown" if call["event"] == "start" else call["outcome"]
        assert {call["user"], outcome, call["tool"]} <= set(shown.split())


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (["--since", "2020-01-01"], {}),
        (["--verdict", "deny"], {"decision": "deny"}),
        (["--user", "alice"], {"user": "alice"}),
        (["--tool", "run_*"], {"tool": "run_command"}),
    ],
)
def test_audit_gives_old_records_whole(audit, old_calls, options, wanted):
    chosen = [call for call in old_calls if wanted.items() <= call.items()]
    assert chosen
    for shown, call in zip(audit("--json", *options).splitlines(), chosen, strict=True):
        assert call.items() <= json.loads(shown).items()


def test_audit_sums_up_the_old_log(audit, old_calls):
    summary, rules = audit("--summary"), [call["rule"] for call in old_calls if call["decision"] == "deny"]
    assert re.search(rf"Calls: {len(old_calls)}\b", summary) and re.search(rf"Refusals: {len(rules)}\b", summary)
    assert [rule for rule in rules if rule not in summary] == []


def test_audit_suggests_from_old_refusals(audit, root):
    change = yaml.safe_load(audit("--suggest"))
    assert change["files"]["read"] == [f"{root}/outside"]
    assert change["files"]["except"] == [f"{root}/project/.env"]
    assert change["command"]["programs"]["echo"]["exact"] == [["bye"]]


def test_a_server_adds_to_the_old_log_with_the_old_fields(servers, root):
    servers["serve"].call("read_text_file", path=".env")
    assert (root / "log/audit.jsonl").read_text().startswith(stored("audit.jsonl", root))
    lines = audit_lines(root / "log")
    old, new = next(line for line in lines if line["arguments"] == {"path": ".env"}), lines[-1]
    assert new["trace_id"] != old["trace_id"]
    assert {key: type(new.get(key)) for key in old} == {key: type(value) for key, value in old.items()}
    for key in ("user", "event", "tool", "arguments", "decision", "rule", "outcome"):
        assert new[key] == old[key]


@pytest.fixture
def adopted(tmp_path, monkeypatch):
    """A client's file as `adopt --write` left it, with its backup."""
    client, text = tmp_path / "client.json", stored("adopt/client.json", tmp_path)
    name = stored("adopt/backup-name").strip()
    name = name.replace("@PATH_DIGEST@", world.digest(client)).replace("@DIGEST@", world.digest(text))
    plant(tmp_path, {client.name: text, f"config/{name}": stored("adopt/backup", tmp_path)})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return client


def test_undo_restores_an_old_backup(adopted, tmp_path):
    run("adopt", adopted, "--undo")
    assert adopted.read_text() == stored("adopt/backup", tmp_path)


def test_undo_from_an_old_backup_keeps_later_changes(adopted, tmp_path):
    adopted.write_text(json.dumps(json.loads(adopted.read_text()) | {"theme": "dark"}))
    run("adopt", adopted, "--undo")
    assert json.loads(adopted.read_text()) == json.loads(stored("adopt/backup", tmp_path)) | {"theme": "dark"}


def test_a_policy_that_adopt_wrote_gives_the_same_verdicts(root, tmp_path):
    policy = plant(tmp_path, {"files.yaml": stored("adopt/policy.yaml", root)}) / "files.yaml"
    assert run("policy", "explain", policy, "write_file", '{"path": "a.txt", "content": ""}').output
    assert "tools.deny" in run("policy", "explain", policy, "delete_file", '{"path": "a.txt"}', code=1).output
