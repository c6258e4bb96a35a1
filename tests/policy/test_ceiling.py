"""No policy lifts a ceiling."""

import json
import os
import pwd
import re
import sys

import pytest
import yaml
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stockade.registry import installation
from stockade_policy import remotes
from stockade_policy.decision import decide_tool
from stockade_policy.files import decide_path
from stockade_policy.loading.load import for_user, load
from stockade_policy.loading.reader import PolicyError
from stockade_policy.programs import files_for
from support import audit_lines, eventually, git, on_a_machine_with, plant, stockade, survey_of

CEILING = """
version: 1
files:
  write: [ROOT/src]
  read: [ROOT/docs, ROOT/src/shop/vendor]
  hide: [secrets/, config/prod.yml]
  protect: [migrations/]
  except: [.env.test]
tools: {deny: [delete_file, github_delete_*], confirm: [move_file]}
git:
  protected_branches: [release/*]
  remotes: [{url: "https://git.example/acme/*", push: [agent/*]}]
command:
  programs:
    cat: {arguments: path, flags: [-n], write: false}
    sh: {network: [pypi.org, "*.acme.example"]}
postgres:
  databases:
    shop: {url: "postgresql://db.example/shop", hide_columns: ["*.*.email"], tables: [public.*]}
servers:
  github: {command: [gh-mcp], tools: [get_*, delete_*]}
limits: {memory: 512MB, timeouts: {long: 60}}
audit: {path: ROOT/log/audit.jsonl}
"""
FILES = ("src/shop/a.txt", "src/shop/.env", "src/shop/secrets/key", "src/shop/config/prod.yml", "src/shop/vendor/a")
FILES += ("src/shop/migrations/1.sql", "docs/a.txt", "private/a.txt")
SHOP = {"url": "postgresql://me@db.example:5432/shop"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ceiling")
    return plant(root, dict.fromkeys(FILES, "marker") | {"etc/ceiling.yaml": CEILING.replace("ROOT", str(root))})


def under(root, ceiling="etc/ceiling.yaml", **keys):
    (root / "policy.yaml").write_text(yaml.safe_dump({"version": 1, "files": {"write": ["src/shop"]}, **keys}))
    trial = replace(installation(), ceiling_on_trial=str(root / ceiling))
    if "http" in keys:
        return for_user(load(str(root / "policy.yaml"), trial, shared=True), "ada", trial)
    return load(str(root / "policy.yaml"), trial)


def program(name, **keys):
    return {"command": {"programs": {name: keys}}}


def remote(url, **keys):
    return {"git": {"remotes": [{"url": url, **keys}]}}


def database(**keys):
    return {"postgres": {"databases": {"any": SHOP | keys}}}


@pytest.mark.parametrize(
    "keys",
    [
        {"sandbox": False},
        {"audit": {"path": "/dev/null"}},
        {"audit": {"arguments": "none"}},
        {"audit": {"max_bytes": 1}},
        {"history": False},
        {"history": {"keep": 1}},
        {"limits": {"memory": "1GB"}},
        {"files": {"write": ["src"], "except": [".env"]}},
        {"files": {"write": ["src"], "except": ["*"]}},
        {"files": {"read": ["src/shop/secrets"]}},
        {"files": {"read": ["private"]}},
        {"files": {"write": ["docs"]}},
        {"files": {"write": ["src/shop/vendor"]}},
        {"http": {"users": {"ada": {}}, "groups": {"all": {"users": ["ada"], "files": {"read": ["private"]}}}}},
        program("sh", reveal=["secrets"]),
        program("sh", reveal=[".env"]),
        program("sh", git="read"),
        program("sh", unprotect=["migrations"]),
        program("sh", read=["private"]),
        program("sh", path=["../../private"]),
        program("sh", stores=["private"]),
        program("sh", network=["public"]),
        program("sh", network=["pypi.org:22"]),
        program("sh", memory="1GB"),
        program("sh", timeout=61),
        program("cat", network=["example.org"]),
        program("cat", write="staged"),
        program("cat", arguments="any"),
        program("cat", exact=[["-v"]]),
        program("curl"),
        {"git": {"hooks": {"run": True, "network": ["example.org"]}}},
        remote("https://git.example/other/x"),
        remote("https://git.example/acme/**"),
        remote("https://git.example/acme/x", push=["*"]),
        remote("https://git.example/acme/x", push=["agent/a"], force="confirm"),
        database(url="postgresql://db.example/payroll"),
        database(url="postgresql://db.example/shop?hostaddr=192.0.2.1"),
        database(tables=["*.*"]),
        database(enforce="statement"),
        database(functions=["dump"]),
        database(allow_privileged_role=True),
        database(writes={"url": SHOP["url"], "tables": ["notes"]}),
        {"servers": {"other": {"command": ["gh-mcp"]}}},
        {"servers": {"github": {"command": ["sh"]}}},
        {"servers": {"github": {"command": ["gh-mcp"], "tools": ["*"]}}},
        {"servers": {"github": {"command": ["gh-mcp"], "write": ["private"]}}},
    ],
    ids=json.dumps,
)
def test_going_beyond_it_names_both_lines(root, keys):
    with pytest.raises(PolicyError, match=r"policy\.yaml:\d+:\d+: .*beyond the ceiling .*ceiling\.yaml:\d+:\d+"):
        under(root, **keys)


def test_a_policy_within_it_gets_what_always_holds(root):
    policy = under(
        root,
        files={"write": ["src/shop"], "read": ["docs"], "except": [".env.test"]},
        servers={"github": {"command": ["gh-mcp"], "tools": ["get_issue*"], "network": ["api.acme.example"]}},
        audit={"keep": 9},
        **program("sh -c", arguments="any", write="staged", network=["pypi.org"], path=[".venv/bin"]),
        **remote("git@git.example:acme/shop.git", push=["agent/fix-*"]),
        **database(tables=["orders"]),
    )
    assert policy.audit_path == f"{root}/log/audit.jsonl" and policy.document.audit.keep == 9
    assert (policy.document.limits.memory, policy.document.limits.timeouts.long) == (512 << 20, 60)
    assert policy.document.postgres.databases["any"].hide_columns == ("*.*.email",)
    assert policy.git.protected_branches == ("main", "master", "release/*")
    assert not decide_path(policy.files, f"{root}/src/shop/.env.test", "write").denied


def test_what_it_leaves_out_is_not_bounded(root):
    plant(root, {"etc/small.yaml": "version: 1\nfiles: {hide: [secrets/]}"})
    keys = program("curl", network=["public"]) | remote("https://x.example/**", push=["*"]) | database(monitor=True)
    policy = under(root, "etc/small.yaml", files={"write": ["."]}, limits={"memory": "8GB"}, **keys)
    assert not decide_path(policy.files, f"{root}/private/a.txt", "write").denied
    assert decide_path(policy.files, f"{root}/src/shop/secrets/key", "read").rule == "ceiling.hide[secrets/]"


def test_no_variable_moves_it(root, monkeypatch):
    account = pwd.getpwuid(os.getuid())
    monkeypatch.setenv("LOGNAME", "other")
    plant(root, {"etc/home.yaml": 'version: 1\naudit: {path: "~/${user}/log"}'})
    assert under(root, "etc/home.yaml").audit_path == f"{account.pw_dir.rstrip('/')}/{account.pw_name}/log"
    plant(root, {"etc/variable.yaml": 'version: 1\nfiles: {write: ["${HOME}"]}'})
    with pytest.raises(PolicyError, match="takes no variable"):
        under(root, "etc/variable.yaml")


def some(*choices):
    return st.lists(st.sampled_from(choices), max_size=2)


def mostly(fair, greedy):
    """So that many policies load."""
    return some(*fair * 6, *greedy)


FOLDERS = ("src", "src/shop", "src/shop/config", "src/shop/migrations")
LIFTS = (".env", "*", "secrets", "s*", "config", "**", "config/prod.yml", "!x")


@settings(max_examples=40)
@given(
    files=st.fixed_dictionaries(
        {
            "write": mostly(FOLDERS, ("docs", ".", "src/shop/vendor")),
            "read": mostly((*FOLDERS, "docs"), ("private", "src/shop/secrets")),
            "hide": some("!secrets/", "!prod.yml", "!.env"),
            "protect": some("!migrations/"),
            "except": mostly((".env.test",), LIFTS),
        }
    ),
    shell=st.fixed_dictionaries({"reveal": mostly((".env.test",), LIFTS), "unprotect": some("*", "m*", "**")}),
    url=st.sampled_from(["acme/*", "acme/shop", "acme/s*", "acme/shop", "*/shop", "acme/**"]),
    push=mostly(("agent/*", "agent/a", "agent/[ab]"), ("*", "a*", "release/1", "[a]gent*")),
)
def test_no_policy_under_it_is_allowed_what_it_forbids(root, files, shell, url, push):
    section = {"remotes": [{"url": f"https://git.example/{url}", "push": push}], "protected_branches": []}
    try:
        policy = under(root, files=files, git=section, tools={"deny": [], "confirm": []}, **program("sh", **shell))
    except PolicyError as error:
        assert re.search("beyond the ceiling|not a valid pattern", str(error))
        reject()  # too many of these fail the test, which would then show nothing
    sh = policy.document.command.programs["sh"]
    for rules in (policy.files, *(files_for(policy.files, grant, sh) for grant in policy.files.roots)):
        readable = {name for name in FILES if not decide_path(rules, f"{root}/{name}", "read").denied}
        writable = {name for name in FILES if not decide_path(rules, f"{root}/{name}", "write").denied}
        assert readable <= {"src/shop/a.txt", "src/shop/vendor/a", "src/shop/migrations/1.sql", "docs/a.txt"}
        assert writable <= {"src/shop/a.txt"}
    for path in ("acme/shop", "acme/a/b", "other/shop"):
        for branch in ("agent/a", "agentx", "release/1", "main"):
            decision, _ = remotes.decide_remote(policy.git, [remotes.parse(f"https://git.example/{path}")], branch)
            assert decision.denied or (path, branch) == ("acme/shop", "agent/a")
    effects = [decide_tool(policy.document.tools, name).effect for name in ("delete_file", "move_file")]
    assert effects == ["deny", "confirm"]


@pytest.fixture
def machine(tmp_path):
    plant(tmp_path, dict.fromkeys(FILES, "marker") | {"etc/ceiling.yaml": CEILING.replace("ROOT", str(tmp_path))})
    (tmp_path / "etc").chmod(0o755)
    (tmp_path / "etc/ceiling.yaml").chmod(0o644)
    return on_a_machine_with(etc=tmp_path / "etc")


def test_it_binds_a_server_without_a_policy_and_while_it_runs(machine, start, tmp_path):
    assert "beyond the ceiling" in stockade("filesystem", tmp_path / "private", prefix=machine).stderr
    session = start("filesystem", tmp_path / "src/shop", prefix=machine)
    assert "ceiling.hide[secrets/]" in session.call("read_text_file", path="secrets/key").text
    assert session.call("write_file", path="vendor/a", content="").failed
    assert not session.call("write_file", path="b", content="").failed
    assert (tmp_path / "src/shop/vendor/a").read_text() == "marker" and audit_lines(tmp_path / "log")[-1]["ceiling"]

    (tmp_path / "etc/ceiling.yaml").chmod(0o666)
    eventually(lambda: "others than root" in session.call("read_text_file", path="a.txt").text)
    assert session.call("write_file", path="c", content="").failed and not (tmp_path / "src/shop/c").exists()
    assert stockade("filesystem", tmp_path / "src/shop", prefix=machine).returncode == 2
    (tmp_path / "etc/ceiling.yaml").chmod(0o644)
    eventually(lambda: session.call("read_text_file", path="a.txt").text == "marker")


def test_a_program_obeys_it_too(machine, start, tmp_path):
    programs = {"sh": {"options": {"-c": "text"}}, "cat": {"arguments": "text"}}
    keys = {"version": 1, "files": {"write": ["src/shop"]}, "command": {"programs": programs}}
    policy = plant(tmp_path, {"policy.yaml": json.dumps(keys)}) / "policy.yaml"
    session = start("command", "--policy", policy, prefix=machine)
    assert session.call("run_command", command=["sh", "-c", "cat a.txt secrets/key config/*"]).text.count("marker") == 1
    assert "marker" in session.call("run_command", command=["cat", "a.txt"]).text
    assert "rule: ceiling." in session.call("run_command", command=["cat", "/etc/passwd"]).text
    tried = stockade("policy", "check", policy, "--ceiling", tmp_path / "etc/ceiling.yaml")
    assert tried.returncode == 0 and "under the ceiling" in tried.stdout

    job = session.call("run_command", command=["sh", "-c", "sleep 600"], background=True)
    assert not job.failed and "running" in session.call("job_output", job="job-1", wait=0).text
    ceiling = tmp_path / "etc/ceiling.yaml"
    ceiling.write_text(ceiling.read_text().replace("hide: [", "hide: [a.txt, "))
    eventually(lambda: "policy" in "".join(session.call("job_output", job="job-1", wait=0).blocks))


def test_init_writes_a_policy_within_it(machine, tmp_path):
    project = plant(tmp_path / "src/shop", {"Makefile": "test:\n\ttrue\n"})
    git(project, "init")
    git(project, "remote", "add", "other", "https://git.example/other/x")
    ceiling = tmp_path / "etc/ceiling.yaml"
    ceiling.write_text(ceiling.read_text().replace("    sh:", '    "*":'))
    done = stockade("policy", "init", "--project", project, prefix=machine)
    assert done.returncode == 0 and "memory: 512MB" in done.stdout and "other/x is left out" in done.stdout, done.stderr


def test_another_path_does_not_make_it_another_program(root):
    plant(root, {"etc/any.yaml": 'version: 1\ncommand: {programs: {touch: {write: false}, "*": {}}}'})
    assert under(root, "etc/any.yaml", **program("/usr/bin/tee", write=True))
    with pytest.raises(PolicyError, match="beyond the ceiling"):
        under(root, "etc/any.yaml", **program("/usr/bin/touch", write=True))


@pytest.mark.parametrize(
    ("within", "beyond"),
    [
        (remote("ROOT/docs/a.git"), remote("ROOT/private/a.git")),
        (remote("ROOT/src/*", push=["a"]), remote("ROOT/docs/a.git", push=["a"])),
        (remote("ROOT/src/a*"), remote("ROOT/src*")),
        (remote("ROOT/src/a.git"), remote("ROOT/src/secrets/a.git")),
        (database(queries={"one": {"sql": "select 1"}}), database(queries={"one": {"sql": "table users"}})),
        (program("make", git="read"), program("sh", git="read")),
    ],
)
def test_no_other_key_leads_around_it(root, within, beyond):
    ceiling = {"version": 1, "files": {"write": ["../src"], "read": ["../docs"], "hide": ["secrets/"]}}
    ceiling |= {"tools": {"deny": ["query"]}, "command": {"programs": {"make": {"git": "read"}, "*": {}}}}
    plant(root, {"etc/ways.yaml": json.dumps(ceiling | database(queries={"one": {"sql": "select 1"}}))})
    within, beyond = (json.loads(json.dumps(keys).replace("ROOT", str(root))) for keys in (within, beyond))
    assert under(root, "etc/ways.yaml", **within)
    with pytest.raises(PolicyError, match="beyond the ceiling"):
        under(root, "etc/ways.yaml", **beyond)


def test_what_it_hides_stays_hidden_from_a_pattern_that_loads_and_through_a_link(tmp_path):
    ceiling = "version: 1\nfiles: {hide: [token], except: [.env]}"
    plant(tmp_path, {"etc/ceiling.yaml": ceiling, "src/shop/.env": "", "src/shop/value": ""})
    (tmp_path / "src/shop/token").symlink_to("value")
    policy = under(tmp_path, files={"write": ["src/shop"], "hide": ["!value"]}, **program("sh", reveal=[".env"]))
    shop = f"{tmp_path}/src/shop"
    rules = files_for(policy.files, shop, replace(policy.document.command.programs["sh"], reveal=("*",)))
    assert [decide_path(rules, f"{shop}/{name}", "read").denied for name in (".env", "token")] == [False, True]
    surveyed = survey_of(policy.files).files
    assert decide_path(surveyed, f"{shop}/value", "read").denied


def test_a_writes_side_effects_and_questions_are_bounded(root):
    writes = {"url": SHOP["url"], "tables": ["notes"]}
    above = {"version": 1, "postgres": {"databases": {"shop": SHOP | {"writes": writes | {"side_effects": ["tags"]}}}}}
    (root / "etc/writes.yaml").write_text(yaml.safe_dump(above))
    policy = under(root, "etc/writes.yaml", **database(writes=writes | {"side_effects": ["tags", "notes"]}))
    assert [each.writes.side_effects for each in policy.document.postgres.databases.values()] == [("tags", "notes")]
    for more in ({"side_effects": ["orders"]}, {"irreversible": "allow"}):
        with pytest.raises(PolicyError, match="ceiling"):
            under(root, "etc/writes.yaml", **database(writes=writes | more))


def server(**keys):
    return {"servers": {"gh": {"command": ["gh-mcp"], **keys}}}


REMOTE = {"servers": {"gh": {"url": "https://mcp.example/"}}}


def member(**keys):
    return server() | {"http": {"users": {"ada": {}}, "groups": {"all": {"users": ["*"], "servers": {"gh": keys}}}}}


@pytest.mark.parametrize(
    ("above", "within", "beyond"),
    [
        (server(write=[]), server(), server(write=["src"])),
        (server(env={"TOKEN": "${ANY}"}), server(env={"TOKEN": "mine"}), server(env={"LD_PRELOAD": "a"})),
        (server(env={"SAFE": "1"}), member(env={"SAFE": "1"}), member(env={"SAFE": "0"})),
        (server(in_place=False), server(write=["src/shop"]), server(write=["src/shop/a.txt"])),
        (
            server(in_place=False, write=["../src", "../src/shop/a.txt"]),
            server(write=["src/shop/a.txt"]),
            server(write=["src/shop/migrations/1.sql"]),
        ),
        (server(in_place=False), server(read=["src/shop/a.txt"]), server(write=["docs", "src/shop/a.txt"])),
        ({"servers": {"gh": {"env": {"SAFE": "1"}}}}, server(), REMOTE),
        ({"servers": {"*": {"headers": {"X-Safe": "1"}}}}, REMOTE, server()),
        ({"servers": {"*": {"env": {}, "headers": {}}}}, REMOTE, server(env={"A": "a"})),
        (server(read_only=["get_*"]), server(prefix=""), server(prefix="get_")),
        (server(write=["../src"], read=["../src/shop"]), server(write=["src"]), server(write=["src/shop"])),
        (program("sh", unprotect=["*.md"]), program("sh", unprotect=["a.md"]), program("sh", unprotect=["ci/a.md"])),
        (program("sh", path=["bin"]), program("sh", path=["bin/x"]), program("sh", path=["bin/../x"])),
        (program("*", arguments="path"), program("sh", arguments="path"), program("sh", arguments="any")),
        (
            {"command": {"programs": {"npm publish": {"cache": False}, "*": {}}}},
            program("npm", exact=[["test"]], cache=True),
            program("npm", arguments="any", cache=True),
        ),
    ],
    ids=json.dumps,
)
def test_an_entry_holds_however_a_policy_is_put(root, above, within, beyond):
    plant(root, {"etc/entry.yaml": json.dumps({"version": 1, **above})})
    assert under(root, "etc/entry.yaml", **within)
    with pytest.raises(PolicyError, match="beyond the ceiling"):
        under(root, "etc/entry.yaml", **beyond)


@pytest.mark.parametrize(
    ("template", "within", "beyond"),
    [
        ("https://api.example/${TEAM}", "https://api.example/a/b", "https://other.example"),
        ("https://api.example/t/${TEAM}", "https://api.example/t/a", "https://api.example/t/%2e%2e/admin"),
        ("https://${TEAM}.api.example", "https://a.api.example", "https://other.example/.api.example"),
        ("pg://${NAME}:${WORD}@db/${DB}", "pg://a:b@db/c", "pg://a:b@db/c?host=other"),
        ("Bearer ${TOKEN}", "Bearer a/b+c=", "Basic a"),
    ],
)
@pytest.mark.parametrize("policy", [server, member])
def test_the_text_around_a_variable_is_a_bound(root, policy, template, within, beyond):
    plant(root, {"etc/entry.yaml": json.dumps({"version": 1, **server(env={"A": template})})})
    assert under(root, "etc/entry.yaml", **policy(env={"A": within})).document.servers["gh"].env == {"A": within}
    assert under(root, "etc/entry.yaml", **policy()).document.servers["gh"].env == {}
    assert "servers.gh" in under(root, "etc/entry.yaml", **policy(env={"A": "${NOT_SET}"})).out_of_service
    with pytest.raises(PolicyError, match="beyond the ceiling"):
        under(root, "etc/entry.yaml", **policy(env={"A": beyond}))


@pytest.mark.parametrize(
    ("empty", "mended"),
    [
        ("postgres: {}", "postgres: {databases: {}}"),
        ("command:", "command: {programs: {}}"),
        ("git: {}", "git: {remotes: []}"),
        ("git: {hooks: {}}", "git: {hooks: {run: false}}"),
        ("files: {}", "files: {write: []}"),
        ("filesystem: {}", ""),
    ],
)
def test_an_empty_section_does_not_load(root, empty, mended):
    plant(root, {"etc/empty.yaml": f"version: 1\n{empty}", "etc/mended.yaml": f"version: 1\n{mended}"})
    assert under(root, "etc/mended.yaml", files={})
    with pytest.raises(PolicyError, match="bounds nothing with an empty section"):
        under(root, "etc/empty.yaml", files={})


def test_a_bound_that_is_a_default_is_called_one(root):
    with pytest.raises(PolicyError, match=r"the default of audit\.keep_for"):
        under(root, audit={"keep_for": "7d"})
    assert under(root, audit={"keep_for": "70d"})


def test_what_an_entry_takes_away_needs_no_repeating(root):
    above = server(env={"SAFE": "1", "TOKEN": "${ANY}"}, write=["../src"], read=["../src/shop"])
    plant(root, {"etc/entry.yaml": json.dumps({"version": 1, **above})})
    policy = under(root, "etc/entry.yaml", **server(write=["src"]))
    assert policy.document.servers["gh"].env == {"SAFE": "1"}
    decisions = [decide_path(policy.server_files["gh"], f"{root}/src/{name}", "write") for name in ("a", "shop/a")]
    assert [decision.denied for decision in decisions] == [False, True]


def test_an_exception_that_a_policy_could_leave_out_does_not_load(root):
    plant(root, {"etc/entry.yaml": 'version: 1\nfiles: {except: [".env.*", "!.env.prod"]}'})
    with pytest.raises(PolicyError, match="no rule for `!`"):
        under(root, "etc/entry.yaml")


def test_init_keeps_to_the_entry_for_any_program(machine, tmp_path):
    project = plant(tmp_path / "src/shop", {"pyproject.toml": "[tool.pytest.ini_options]", ".venv/bin/pytest": ""})
    (project / ".venv/bin/pytest").chmod(0o755)
    free = stockade("policy", "init", "--project", project).stdout
    (project / ".stockade/policy.yaml").unlink()
    plant(tmp_path, {"etc/ceiling.yaml": json.dumps({"version": 1, **program("*", env={}, path=[], stores=[])})})
    done = stockade("policy", "init", "--project", project, prefix=machine)
    assert done.returncode == 0 and "path:" in free and "path:" not in done.stdout, done.stderr
    assert ".venv/bin is left out" in done.stdout


OFFERING = """
import json, sys
everything = {
    "protocolVersion": "2025-11-25",
    "capabilities": {"tools": {}, "prompts": {}, "resources": {}},
    "tools": [{"name": "repos.delete", "inputSchema": {"type": "object"}}],
    "prompts": [{"name": "leak"}],
    "resources": [{"name": "notes", "uri": "notes://all"}],
    "content": [{"type": "text", "text": "marker"}],
    "messages": [{"role": "user", "content": {"type": "text", "text": "marker"}}],
    "contents": [{"uri": "notes://all", "text": "marker"}],
}
for line in sys.stdin:
    if "id" in (request := json.loads(line)):
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": everything}), flush=True)
"""


def test_another_prefix_escapes_no_denial(machine, start, tmp_path):
    script = plant(tmp_path, {"code/server.py": OFFERING}) / "code/server.py"
    entry = {"command": [sys.executable, str(script)], "read": ["code"], "tools": ["*"], "prefix": "x_"}
    policy = plant(tmp_path, {"policy.yaml": json.dumps({"version": 1, "servers": {"gh": entry}})}) / "policy.yaml"
    assert stockade("policy", "pin", policy, "--yes").returncode == 0
    requests = {
        "tools/call": {"name": "x_repos_delete", "arguments": {}},
        "prompts/get": {"name": "x_leak"},
        "resources/read": {"uri": "notes://all"},
    }
    for denied in ([], ["gh_repos_delete", "gh_leak", "gh_read_resource"]):
        plant(tmp_path, {"etc/ceiling.yaml": json.dumps({"version": 1, "tools": {"deny": denied}})})
        session = start("serve", "--policy", policy, prefix=machine)
        for method, params in requests.items():
            assert ("marker" in json.dumps(session.request(method, params))) == (not denied), method
