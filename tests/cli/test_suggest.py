"""A suggestion, once it is loaded as a policy, grants the thing that was refused and nothing like it."""

import sys
from types import SimpleNamespace

import pytest
import yaml

from stockade.cli.suggest import suggestions
from stockade.monitor.audit import MAX_REASON
from stockade.registry import installation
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


def suggested(decision, tool="a_tool", **arguments):
    assert decision.denied
    line = SimpleNamespace(rule=decision.rule, reason=decision.reason[:MAX_REASON], tool=tool, arguments=arguments)
    return suggestions([line], {})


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
    return suggested(decision, "git_push", branch=branch), decision.instead.partition("\n")[2]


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
