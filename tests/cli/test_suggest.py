"""A suggestion, once it is loaded as a policy, grants the thing that was refused and nothing like it."""

import sys
from datetime import UTC, datetime

import pytest
import yaml

from stockade.calls.tool import Failure
from stockade.monitor.audit.log import MAX_REASON, Line
from stockade.registry import installation
from stockade.setup.suggest.calls import Draft
from stockade.setup.suggest.policy_text import as_yaml, with_change
from stockade_policy import tables
from stockade_policy.commands import decide_command
from stockade_policy.decision import deny
from stockade_policy.files import decide_path
from stockade_policy.loading.load import load
from stockade_policy.model import Git, Remote
from stockade_policy.remotes import Location, decide_remote, parse
from support import plant, write_policy

URL = "https://example.test/acme/shop"
VARIABLES = ["${HOME}", "$${HOME}", "${user}", "${open", "${a${HOME}", "~"]


def suggestion(decision, tool="a_tool", policy=None, **arguments):
    assert decision.denied
    reason = decision.reason[:MAX_REASON]
    line = Line(datetime.now(UTC), "me", "call", "", tool, "refused", arguments, "deny", decision.rule, {}, reason)
    return Draft(policy).suggestion(line)


def suggested(decision, tool="a_tool", **arguments):
    change = suggestion(decision, tool, **arguments).change
    return as_yaml(change) if change else ""


def grants_nothing(change):
    return yaml.safe_load(change) is None


@pytest.fixture
def accept(tmp_path, monkeypatch):
    """Load the policy with a change."""
    plant(tmp_path, {"project/a": "", "users/me/diary": ""})
    (tmp_path / "home").symlink_to("users/me")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    database = {"url": "postgresql://localhost/shop", "tables": [], "writes": {"url": "postgresql://localhost/shop"}}
    write_policy(tmp_path, files={"write": ["project"]}, postgres={"databases": {"shop": database}})

    def accept(change=""):
        plant(tmp_path, {"more.yaml": f"extends: policy.yaml\n{change}"})
        return load(str(tmp_path / "more.yaml"), installation())

    return accept


def reading(policy, path):
    return decide_path(policy.files, str(path), "read")


@pytest.mark.parametrize("name", ["notes", "*", "a ", *VARIABLES])
def test_a_folder_is_granted_by_its_literal_name(accept, tmp_path, name):
    plant(tmp_path, {f"{name}/a": ""})
    policy = accept(suggested(reading(accept(), tmp_path / name / "a")))
    assert [grant.path for grant in policy.files.grants if not grant.write] == [str(tmp_path / name)]


@pytest.mark.parametrize(
    "path",
    [
        "/a",
        "{root}/users",
        "{root}/users/me/diary",
        "{root}/home/diary",
        "{root}/link/a",
        "/proc/self/root{root}/users/me/diary",
        "/proc/self/root{root}/notes/a",
        "/proc/self/cwd/a",
        "/proc/self/environ",
        "/dev/fd/0",
        "/proc/version",
        "/dev/null",
        "{root}/notes/a\nfiles: {{read: [/]}}",
    ],
)
def test_neither_the_home_nor_a_path_that_leads_elsewhere_is_granted(accept, tmp_path, path):
    plant(tmp_path, {"notes/a": ""})
    (tmp_path / "link").symlink_to("notes")
    assert grants_nothing(suggested(reading(accept(), path.format(root=tmp_path))))


def test_a_reason_that_the_log_cut_is_not_believed(accept, tmp_path):
    plant(tmp_path, {"notes/a": ""})
    path = f"{tmp_path}/notes/".ljust(MAX_REASON - len(" is read-only"), "a") + " is read-only"
    assert grants_nothing(suggested(reading(accept(), path)))


@pytest.mark.parametrize(
    "name", [".env", ".env.a ", ".env.a\\ ", ".env.*", ".env.?", ".env.[a]", "!/.env", "*/.env", ".env.${HOME}"]
)
def test_an_exception_lifts_one_file(accept, tmp_path, name):
    names = {name, ".env", ".env.a", "sub/.env", f"sub/{name}"}
    project = plant(tmp_path / "project", dict.fromkeys(names, ""))
    policy = accept(suggested(reading(accept(), project / name)))
    assert [each for each in names if not reading(policy, project / each).denied] == [name]


@pytest.mark.parametrize("name", [".ENV", ".env.a ", ".env.a\t", ".aws", "link/.env"])
def test_no_exception_is_made_for_a_folder_or_another_spelling(accept, tmp_path, name):
    project = plant(tmp_path / "project", {".env": "", ".env.a": "", ".aws/credentials": "", "sub/.env": ""})
    (project / "link").symlink_to("sub")
    assert grants_nothing(suggested(decide_path(accept().files, str(project / name), "read", name == ".aws")))


def proposals(remote, branch, rules=()):
    """What `audit --suggest` prints, and the rule in the refusal itself."""
    decision, _ = decide_remote(Git(remotes=rules), [remote], branch)
    return suggested(decision, "git_push" if branch else "git_fetch", branch=branch), decision.instead.partition("\n")[
        2
    ]


@pytest.mark.parametrize("rules", [(), (Remote(URL),)])
@pytest.mark.parametrize("branch", ["agent/x", "grün/🌱", *VARIABLES])
def test_a_branch_is_allowed_by_its_literal_name(accept, branch, rules):
    for change in proposals(parse(URL), branch, rules):
        assert accept(change).document.git.remotes == (Remote(URL, push=(branch,)),)


@pytest.mark.parametrize("rules", [(), (Remote(URL),)])
@pytest.mark.parametrize("branch", ["*", "agent/*", "releas?", "[a-z]"])
def test_a_glob_is_no_branch(branch, rules):
    assert all(map(grants_nothing, proposals(parse(URL), branch, rules)))


@pytest.mark.parametrize(
    "remote",
    [
        parse("https://example.test/**"),
        parse("https://example.test/acme/%2A"),
        parse("git@example.test:*/shop"),
        parse("ssh://file//srv/shop"),  # written without its scheme, it reads as file://srv/shop
        Location("file", "/srv/*"),
        Location("file", "~/shop"),
    ],
    ids=lambda remote: remote.url,
)
def test_a_url_that_stands_for_other_remotes_is_not_proposed(remote):
    assert all(map(grants_nothing, proposals(remote, "agent/x")))


def test_a_local_remote_is_named_literally_and_is_never_the_home(accept, tmp_path):
    path = f"{tmp_path}/${{HOME}}.git"
    for change in proposals(Location("file", path), None):
        assert accept(change).document.git.remotes == (Remote(path),)
    for path in ("users/me", "users/me/.git", "users", "home/shop.git"):
        assert grants_nothing(proposals(Location("file", f"{tmp_path}/{path}"), None)[0])


@pytest.mark.parametrize("path", ["/", "{root}", "{root}/home", "{root}/home/.git", "/proc/self/root{root}/shop.git"])
def test_a_refusal_proposes_no_remote_that_holds_the_home_or_leads_elsewhere(accept, tmp_path, path):
    assert all(map(grants_nothing, proposals(Location("file", path.format(root=tmp_path)), "agent/x")))


def test_names_are_resolved_but_never_opened(accept, tmp_path):
    plant(tmp_path, {"notes/a": "", "project/.env": "", "shop.git/HEAD": ""})
    policy = accept()
    opened = []

    def record(event, arguments):
        if event in ("open", "os.listdir", "os.scandir") and str(tmp_path) in str(arguments[0]):
            opened.append(arguments[0])

    sys.addaudithook(record)
    changes = [suggested(reading(policy, tmp_path / name)) for name in ("notes/a", "project/.env")]
    changes += proposals(Location("file", f"{tmp_path}/shop.git"), "agent/x")
    assert not any(map(grants_nothing, changes))
    assert opened == []


def test_a_refused_fetch_allows_no_push(accept):
    decision, _ = decide_remote(Git(), [parse(URL)], None)
    assert accept(suggested(decision, "git_fetch", branch="agent/x")).document.git.remotes == (Remote(URL),)


@pytest.mark.parametrize("name", ["users", "Users", "*", "user?", "users old", 'a"b', "${HOME}"])
@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("tables", "the table {} is not offered"),
        ("writes.tables", "{} may not be changed"),
        ("functions", "the function {} is volatile, so it may have side effects"),
    ],
)
def test_a_table_or_function_is_allowed_by_its_literal_name(accept, key, reason, name):
    change = suggested(deny(f"postgres.databases.shop.{key}", reason.format(f"public.{name}")))
    database = accept(change).document.postgres.databases["shop"]
    (pattern,) = (*database.tables, *database.writes.tables, *database.functions)
    assert {each for each in (name, "users", "USERS") if tables.matches(pattern, "public", each)} == {name}


def test_a_table_whose_schema_is_unclear_is_not_proposed():
    assert grants_nothing(suggested(deny("postgres.databases.shop.tables", "the table a.b.c is not offered")))


def test_a_command_is_allowed_word_for_word(accept):
    command = ["echo", "*", *VARIABLES]
    change = suggested(decide_command({}, command, None), command=command)
    assert accept(change).document.command.programs["echo"].exact == (tuple(command[1:]),)
    for command in (["/proc/self/exe"], ["echo", "password=***"]):
        assert grants_nothing(suggested(decide_command({}, command, None), command=command))


@pytest.fixture
def with_programs(accept):
    return lambda **programs: accept(as_yaml({"command": {"programs": programs}}))


def running(policy, *command, **more):
    decision = decide_command(policy.document.command.programs, command, lambda word: reading(policy, word))
    return suggestion(decision, "run_command", policy, command=list(command), **more)


def programs_in(found):
    return found.change.get("command", {}).get("programs", {})


def program(path, text="#!/bin/sh\n"):
    plant(path.parent, {path.name: text})
    path.chmod(0o755)
    return path


def test_the_arguments_go_under_the_key_that_decides(with_programs):
    policy = with_programs(**{"ls": {"exact": [["a"]]}, "ls -l": {"write": "staged"}, "echo -n": {}})
    found = running(policy, "ls", "-l", "b")
    assert programs_in(found) == {"ls -l": {"exact": [[], ["b"]]}} and "has under write" in found.notes[0]
    assert programs_in(running(policy, "ls", "b")) == {"ls": {"exact": [["b"]]}}
    assert programs_in(running(policy, "echo", "b"))["echo"]["exact"] == [["b"]]


def test_a_listed_program_that_cannot_be_found_gets_only_what_it_lacks(with_programs, tmp_path):
    program(tmp_path / "project/.venv/bin/tool")
    rule = programs_in(running(with_programs(tool={"exact": [["a"]], "write": False}), "tool", "b"))["tool"]
    assert rule["exact"] == [["b"]] and rule["path"] == [f"{tmp_path}/project/.venv/bin"] and "write" not in rule
    assert programs_in(running(with_programs(tool={"path": [".venv/bin"]}), "tool", "b"))["tool"].keys() == {"exact"}


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (["echo", *"a" * 19, "<3 more>"], "arguments: any"),
        (["echo", "a" * 200 + "...<300 characters>"], "arguments: any"),
        (["no-such-program"], "not installed"),
        ([".venv/bin/pytest"], "ask for it as pytest"),
        (["echo hello"], "no shell"),
        (["/etc"], "not a program"),
    ],
)
def test_a_command_that_no_rule_would_make_work_gets_advice(with_programs, command, advice):
    found = running(with_programs(), *command)
    assert not found.change and advice in found.notes[0]


@pytest.mark.parametrize("way", ["link", "interpreter", "absolute", "on the path", "link on the path", "other grant"])
def test_no_program_opens_a_private_folder(accept, tmp_path, monkeypatch, way):
    private = tmp_path / "users/me/private"
    real = program(private / "bin/tool")
    own = program(tmp_path / "project/.venv/bin/other").with_name("tool")
    if way == "link":
        own.symlink_to(real)
    elif way == "interpreter":
        program(own, f"#!{real}\n")
    elif way == "on the path":
        monkeypatch.setenv("PATH", str(real.parent), prepend=":")
    elif way == "link on the path":
        program(own, f"#!{program(private / 'tool')}\n")
        (tmp_path / "project/bin").symlink_to(private)
        monkeypatch.setenv("PATH", str(tmp_path / "project/bin"), prepend=":")
    elif way == "other grant":
        monkeypatch.setenv("PATH", str(program(tmp_path / "other/tool", f"#!{real}\n").parent), prepend=":")
    found = running(accept("files: {write: [other]}\ncommand: {}"), str(real) if way == "absolute" else "tool")
    folders = [each for rule in programs_in(found).values() for each in (*rule.get("read", ()), *rule.get("path", ()))]
    assert found.change or found.notes
    assert [each for each in folders if "private" in each] == ([str(real)] if way == "on the path" else [])


def test_all_that_one_call_lacks_is_suggested_at_once(with_programs, tmp_path):
    plant(tmp_path, {"one/a": "", "two/.envrc": ""})
    one, two = str(tmp_path / "one"), str(tmp_path / "two")
    policy = with_programs(cat={"arguments": "path"})
    assert running(policy, "cat", f"{one}/a", f"{two}/.envrc").change == {"files": {"read": [one, two]}}
    found = running(policy, "ls", directory=one)
    assert found.change["files"] == {"read": [one]} and "ls" in programs_in(found)
    refusal = decide_path(policy.files, f"{one}/a", "write")
    found = suggestion(refusal, "move_file", policy, source=f"{one}/a", destination=f"{two}/.envrc")
    assert found.change == {"files": {"write": [one, two], "except": [f"{two}/.envrc"]}}


def test_no_folder_is_granted_for_a_call_that_would_still_be_refused(accept, tmp_path):
    plant(tmp_path, {"users/me/.ssh/id_rsa": "", "notes/a": "", "notes/mine": ""})
    policy = accept("files: {protect: [mine]}")
    for path, access in (("users/me/.ssh/id_rsa", "read"), ("notes/mine", "write")):
        found = suggestion(decide_path(policy.files, str(tmp_path / path), access), policy=policy)
        assert not found.change and found.notes
    assert suggestion(decide_path(policy.files, str(tmp_path / "notes/a"), "write"), policy=policy).change


def test_a_change_with_which_the_policy_would_not_load_is_not_suggested(with_programs):
    found = running(with_programs(ls={"examples": {"deny": [["-R"]]}}), "ls", "-R")
    assert not found.change and "would not load" in found.notes[0]


def test_a_push_keeps_the_credentials_of_the_rule_that_fetches(accept):
    policy = accept("git: {remotes: [{url: 'https://example.test/acme/*', token_env: TOKEN}]}")
    decision, _ = decide_remote(policy.document.git, [parse(URL)], "agent/x")
    change = suggestion(decision, "git_push", policy, branch="agent/x").change
    assert change == {"git": {"remotes": [{"url": URL, "push": ["agent/x"], "token_env": "TOKEN"}]}}


@pytest.mark.parametrize(
    ("rule", "reason", "mended"),
    [
        ("tools.deny[delete_*]", "denied", "tools: {deny: []}"),
        ("git.protected_branches[main]", "'main' is a protected branch", "git: {protected_branches: []}"),
        ("builtin.protect[a git hook]", "{project}/a is protected", "files: {except: [a]}"),
    ],
)
def test_a_refusal_is_left_out_once_its_cause_is_gone(accept, tmp_path, rule, reason, mended):
    refusal = deny(rule, reason.format(project=tmp_path / "project"))
    before = suggestion(refusal, policy=accept("tools: {deny: [delete_*]}"))
    after = suggestion(refusal, policy=accept(mended))
    assert (before.change or before.notes) and not (after.change or after.notes)


CHANGE = {"files": {"read": ["/a, b", "no"]}, "command": {"programs": {"ls": {"exact": [["-l"]], "cache": True}}}}


@pytest.mark.parametrize(
    "text",
    [
        "version: 1",
        "files:\n  read: [/x]  # mine\n\n# mine\ncommand:\n  programs:\n    ls:\n      exact: [[]]\n# mine\n",
        "files:\n    read:\n    - /x  # mine\n    write:\n        - /y\ncommand:\n    programs:\n        ls:  # mine",
        "files:\n  read: /x,y  # mine\ncommand: {}  # mine\n",
        "files: {read: [], }\ncommand: {programs: {ls: , cat: {}}}\n",
        "\ufefffiles:\r\n  read:\r\ncommand:\r\n  programs: {ls: {}}\r\n",
        "files:\n  read: [\n    /x,  # mine\n  ]\ncommand:\n  programs:\n    a: &a {}\n    b: *a\n",
        "command:\n  programs:\n    ls:\n      env:\n        A: |\n          text\nversion: 1\n",
        '{"version": 1, "files": {"write": ["/y"]}}',
    ],
)
def test_a_change_fits_into_any_layout_and_keeps_its_comments(text):
    new = with_change(text, CHANGE)
    document = yaml.safe_load(new)
    assert document["files"]["read"][-2:] == ["/a, b", "no"]
    assert document["command"]["programs"]["ls"]["exact"][-1] == ["-l"]
    assert new.count("# mine") == text.count("# mine") and new.count("\r") in (0, new.count("\n"))


def test_what_an_anchor_shares_is_not_edited():
    with pytest.raises(Failure, match="anchor"):
        with_change("files:\n  write: &both [/x]\n  read: *both\n", CHANGE)


def test_git_gets_the_filtered_repository_and_a_neighbour_is_not_taken_for_found(with_programs, tmp_path, monkeypatch):
    rule = programs_in(running(with_programs(), "git", "describe"))["git"]
    assert (rule["git"], rule["write"]) == ("filtered", "staged")
    lint, tool = program(tmp_path / "bin/lint"), program(tmp_path / "bin/tool")
    monkeypatch.setenv("PATH", str(tool.parent), prepend=":")
    assert programs_in(running(with_programs(tool={"path": [str(lint)]}), "tool", "b"))["tool"]["path"] == [str(tool)]
