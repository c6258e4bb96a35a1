"""Leaving a group never grants more."""

import json
from itertools import combinations

import pytest
from hypothesis import example, given, reject, settings
from hypothesis import strategies as st

from stockade.filesystem.tools import TOOLS
from stockade.monitor.checks import decide_by_tool_name
from stockade.registry import installation
from stockade_policy.files import decide_path
from stockade_policy.loading.load import for_user, load
from stockade_policy.loading.reader import PolicyError
from stockade_policy.schema import json_schema
from support import plant

FOLDERS = ("a", "a/b", "a/b/c", "d")
FILES = [f"{folder}/{name}" for folder in FOLDERS for name in ("x", ".env", "sub/x")]
PATTERNS = ("x", "/x", "sub/x", "b/", ".env", "!x", "!/x", "!.env")
SERVERS = {
    "local": {"command": ["server"], "env": {"TOKEN": "shared"}},
    "remote": {"url": "https://mcp.example/", "headers": {"TOKEN": "shared"}},
}
VALUES = st.dictionaries(st.sampled_from(["TOKEN", "MODE"]), st.sampled_from(["one", "two"]), min_size=1)
OAUTH = {"issuer": "https://login.example", "audience": "stockade"}


def some(choices):
    return st.lists(st.sampled_from(choices), max_size=2)


FILES_KEYS = {
    **dict.fromkeys(("read", "write"), some(FOLDERS)),
    **dict.fromkeys(("hide", "protect"), some(PATTERNS)),
    "except": some((".env", "/.env", "!.env", "!/.env")),
}
CREDENTIALS = {"local": {"env": VALUES}, "remote": {"headers": VALUES}}
GROUP_KEYS = {
    "files": st.fixed_dictionaries({}, optional=FILES_KEYS),
    "tools": some(("read_*", "write_file", "*")),
    "servers": st.fixed_dictionaries({}, optional={key: st.fixed_dictionaries(v) for key, v in CREDENTIALS.items()}),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("groups"), dict.fromkeys(FILES, ""))


def team(root, files, groups, user=None):
    groups = {name: {"claim": {"groups": name}} | group for name, group in groups.items()}
    http = {"oauth": OAUTH, "groups": groups, "users": {"ada": user or {}}}
    (root / "policy.yaml").write_text(json.dumps({"version": 1, "files": files, "servers": SERVERS, "http": http}))
    return load(str(root / "policy.yaml"), installation(), shared=True)


def rights(root, policy):
    accesses = ((access, name) for access in ("read", "write") for name in FILES)
    return {
        *(pair for pair in accesses if not decide_path(policy.files, f"{root}/{pair[1]}", pair[0]).denied),
        *(
            ("call", name)
            for name, tool in TOOLS.items()
            if not decide_by_tool_name(policy, tool, for_every_user=False).denied
        ),
        *(("use", name) for name in policy.server_files),
    }


def test_the_property_draws_every_key_of_a_group():
    group = json_schema()["properties"]["http"]["properties"]["groups"]["additionalProperties"]["properties"]
    assert group.keys() - {"users", "claim"} == GROUP_KEYS.keys()
    assert group["files"]["properties"].keys() == FILES_KEYS.keys()
    of_a_server = group["servers"]["additionalProperties"]["properties"]
    assert of_a_server.keys() == {key for keys in CREDENTIALS.values() for key in keys}


@settings(max_examples=30)
@given(
    files=st.fixed_dictionaries({}, optional=FILES_KEYS),
    groups=st.lists(st.fixed_dictionaries({}, optional=GROUP_KEYS), min_size=2, max_size=3),
    user=st.fixed_dictionaries({}, optional={"tools": GROUP_KEYS["tools"]}),
)
@example({}, [{"tools": ["read_*"]}], {})
@example({"write": ["a"]}, [{"files": {"read": ["a/b"]}}, {"files": {"hide": ["x"], "protect": ["sub/"]}}], {})
@example({}, [{"files": {"write": ["a", "a/b"]}}, {"files": {"read": ["a/b"]}}], {})
@example({"read": ["a"], "hide": ["sub/x"]}, [{"files": {"write": ["a/b"]}}], {})
@example({"except": ["/.env"]}, [{"files": {"write": ["a"], "read": ["a/b"]}}, {"files": {"read": ["a/b"]}}], {})
@example({"read": ["a"], "except": [".env"]}, [{"files": {"except": ["!.env"]}}], {})
def test_fewer_groups_never_give_more(root, files, groups, user):
    groups = {f"g{number}": group for number, group in enumerate(groups)}
    try:
        shared = team(root, files, groups, user)
    except PolicyError as error:
        assert "a member of both" in str(error)
        reject()
    granted = {}
    for claimed in (each for count in range(len(groups) + 1) for each in combinations(groups, count)):
        policy = for_user(shared, "ada", installation(), claimed)
        granted[claimed] = rights(root, policy)
        torn = {("use", key.removeprefix("servers.")) for key, why in policy.out_of_service.items() if "differ" in why}
        for fewer in combinations(claimed, len(claimed) - 1) if claimed else ():
            assert granted[fewer] - granted[claimed] <= torn
        # A value that a group sets is never replaced by the shared one, or left out.
        for name in policy.server_files:
            (key,) = CREDENTIALS[name]
            given = {each: group.get("servers", {}).get(name, {}).get(key, {}) for each, group in groups.items()}
            for variable in set().union(*given.values()):
                value = getattr(policy.document.servers[name], key)[variable]
                assert {value} == {given[each][variable] for each in claimed if variable in given[each]}


def test_members_get_what_their_groups_give(root):
    groups = {
        "editors": {"files": {"write": ["a", "a/b"], "read": ["a/b/c"], "except": [".env"]}, "tools": ["write_file"]},
        "readers": {"files": {"read": ["a/b", "d"]}, "servers": {"local": {"env": {"TOKEN": "own"}}}},
        "everyone": {"users": ["*"], "tools": ["read_file"]},
    }
    shared = team(root, {}, groups)
    both, neither = (rights(root, for_user(shared, "ada", installation(), claimed)) for claimed in (groups, ()))
    assert {("write", "a/b/x"), ("read", "a/.env"), ("read", "d/x"), ("call", "write_file"), ("use", "local")} <= both
    assert not {("write", "a/b/c/x"), ("write", "d/x"), ("call", "move_file")} & both
    assert neither == {("call", "read_file"), ("call", "read_text_file"), ("use", "remote")}


def test_what_a_group_means_for_others_is_warned_of(root):
    group = {"tools": ["read_*"], "files": {"hide": ["x"]}, "servers": {"local": {"env": {"TOKEN": "own"}}}}
    assert len(team(root, {}, {"some": group}).warnings) == 3
    everyone = {"users": ["*"], "tools": [], "servers": group["servers"]}
    assert team(root, {}, {"everyone": everyone, "some": group | {"files": {}}}).warnings == ()


def test_a_read_inside_another_groups_write_must_be_settled(root):
    def writes(staff, claimed, **more):
        groups = {"staff": {"files": staff}, "contractors": {"files": {"read": ["a/b"]}}, **more}
        return ("write", "a/b/x") in rights(root, for_user(team(root, {}, groups), "ada", installation(), claimed))

    both = ["staff", "contractors"]
    with pytest.raises(PolicyError, match=r"contractors\.files\.read: the group staff may write"):
        writes({"write": ["a"]}, both)
    assert not writes({"write": ["a"], "read": ["a/b"]}, both)
    assert writes({"write": ["a", "a/b"]}, both)
    assert writes({"write": ["a"], "read": ["a/b"]}, ["staff", "owners"], owners={"files": {"write": ["a/b"]}})


def test_groups_with_no_member_in_common_may_overlap(root):
    staff = {"claim": {}, "users": ["ada"], "files": {"write": ["a"]}}
    guests = {"claim": {}, "users": ["bob"], "files": {"read": ["a/b"]}}
    assert team(root, {}, {"staff": staff, "guests": guests})
    with pytest.raises(PolicyError, match="a member of both"):
        team(root, {}, {"staff": staff, "guests": guests | {"users": ["ada"]}})


def sets(*users, **env):
    return {"servers": {"local": {"env": env}}} | ({"users": users, "claim": {}} if users else {})


def env_of(shared, *claimed):
    policy = for_user(shared, "ada", installation(), claimed)
    return policy.document.servers["local"].env if "local" in policy.server_files else None


@pytest.mark.parametrize("name", ["READ_ONLY", "TOKEN"])
def test_a_user_with_two_values_gets_neither(root, name):
    groups = {"a": sets(**{name: "0"}), "b": sets(**{name: "1"}), "c": sets(**{name: "1"})}
    shared = team(root, {}, groups)
    assert [env_of(shared, *claimed)[name] for claimed in ("a", "b", "bc")] == ["0", "1", "1"]
    assert env_of(shared, "a", "b") is None
    settled = team(root, {}, groups | {"ada": sets("ada", **{name: "2"})})
    assert [env_of(settled, *claimed)[name] for claimed in ("", "a", "ab")] == ["2", "2", "2"]


def test_a_claim_replaces_everyones_login_but_not_their_settings(root):
    shared = team(root, {}, {"all": sets("*", TOKEN="0", DB_USER="0"), "a": sets(TOKEN="1", DB_USER="1")})
    assert [env_of(shared, *claimed)["TOKEN"] for claimed in ("", "a")] == ["0", "1"]
    with pytest.raises(PolicyError, match="without the claim would get the READ_ONLY"):
        team(root, {}, {"all": sets("*", READ_ONLY="0"), "a": sets(READ_ONLY="1")})
    assert (
        env_of(team(root, {}, {"all": sets("*", READ_ONLY="0"), "a": sets("ada", READ_ONLY="1")}))["READ_ONLY"] == "1"
    )


def test_a_header_replaces_one_of_another_case(root):
    spellings = {"a": "token", "b": "Token"}
    shared = team(root, {}, {key: {"servers": {"remote": {"headers": {name: key}}}} for key, name in spellings.items()})
    for group in spellings:
        policy = for_user(shared, "ada", installation(), [group])
        assert policy.document.servers["remote"].headers == {"TOKEN": group} and not policy.out_of_service
    assert "servers.remote" in for_user(shared, "ada", installation()).out_of_service


def test_a_header_replaces_an_inherited_one_of_another_case(tmp_path):
    own = {"local": {"env": {"token": "own"}}, "remote": {"headers": {"token": "own"}}}
    files = {"base.yaml": {"servers": SERVERS}, "policy.yaml": {"extends": ["base.yaml"], "servers": own}}
    plant(tmp_path, {name: json.dumps({"version": 1, **keys}) for name, keys in files.items()})
    servers = load(str(tmp_path / "policy.yaml"), installation()).document.servers
    assert servers["remote"].headers == {"TOKEN": "own"}
    assert servers["local"].env == {"TOKEN": "shared", "token": "own"}
