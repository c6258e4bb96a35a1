"""Every key of the policy is a bound in a ceiling, or else keeps the ceiling from loading.

The keys come from the policy's schema. Each gets a ladder of values, from the one that allows least to the one that
allows most. A policy on a higher rung than the ceiling must not load, or must get what the ceiling's rung gives.
"""

import json
from copy import deepcopy
from itertools import pairwise
from typing import NamedTuple

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect

from stockade.registry import installation
from stockade_policy.ceiling.listed import as_listed
from stockade_policy.commands import decide_command
from stockade_policy.decision import allow
from stockade_policy.files import decide_path
from stockade_policy.loading.load import load
from stockade_policy.loading.reader import PolicyError
from stockade_policy.model import Document
from support import plant

NAME = "one"  # of each program, server, database and query
URL = "postgresql://db.example/shop"
NO_BOUND = ("http", "tests", "command.programs.one.examples")
GRAMMAR = ("exact", "flags", "options", "arguments")
# Of the words that one key takes, a later one allows more.
WORDS = (
    *("hidden", "filtered", "read", "direct", "search", "code", "database", "statement", "short", "none"),
    *("never", "deny", "confirm", "allow", "drop"),
)
NOT_RULES = ("version", "extends")
FILES = [f"{folder}/{name}" for folder in "abw" for name in ("a", "b", ".env", ".env.b")]
COMMANDS = [(NAME, *words) for words in ((), ("a",), ("b",), ("1",), ("-a",), ("-b",), ("-a", "1"), ("-a", "a"))]


def leaves(kind, path=()):
    """The path of each key that holds a value, and its type."""
    match kind:
        case inspect.UnionType() if not any(isinstance(each, inspect.LiteralType) for each in kind.types):
            for member in kind.types:
                yield from () if isinstance(member, inspect.NoneType) else leaves(member, path)
        case inspect.StructType():
            for field in kind.fields:
                yield from leaves(field.type, (*path, field.encode_name))
        case inspect.DictType(value_type=inspect.StructType()):
            yield from leaves(kind.value_type, (*path, NAME))
        case inspect.VarTupleType(item_type=inspect.StructType()):
            yield from leaves(kind.item_type, (*path, 0))
        case _:
            yield path, kind


KEYS = {".".join(map(str, path)): (path, kind) for path, kind in leaves(inspect.type_info(Document))}
BOUNDS = [key for key in KEYS if key not in NOT_RULES and not key.startswith(NO_BOUND)]


def by_type(kind, form=""):
    match kind:
        case inspect.Metadata():
            return by_type(kind.type, kind.extra["form"])
        case inspect.BoolType():
            return [False, True]
        case inspect.LiteralType():
            return sorted(kind.values, key=WORDS.index)
        case inspect.IntType() | inspect.FloatType():
            return [kind.ge or 1, 1 << 40]  # the default lies between
        case inspect.VarTupleType():
            a, b = by_type(kind.item_type)[:2]
            return [[], [a], [a, b]]
        case inspect.DictType():
            return [{}, {"A": "a"}, {"A": "a", "B": "b"}]
    return {"url": [URL, f"{URL}2"], "endpoint": ["a.example", "b.example"]}.get(form, ["a", "b"])


# By the end of the key. Unless a key is listed, a larger or later value allows more, and a lower rung is allowed.
DESCENDING = (
    *("hide", "protect", "protected_branches", "hide_tables", "hide_columns", "row_filters", "verify_tls", "sandbox"),
    *("deny", "confirm", "keep", "keep_for", "max_total", "audit.max_bytes", "history.max_bytes", "syslog"),
    "history",
)
# The ceiling chooses the value, so the rungs have no order.
EXACT = (
    *("url", "token_env", "username", "ssh_key", "one.command", "prefix", "sql", "description", "parameters"),
    *("audit.path", "audit.arguments"),
)
# Where values of the right type would not be valid.
LADDERS = {
    "files.except": [[], [".env"], [".env", ".env.b"]],
    "reveal": [[], [".env"], [".env", ".env.b"]],
    "tools.deny": [[], ["move_file"], ["move_file", "copy_file"]],
    "tools.confirm": [[], ["move_file"], ["move_file", "copy_file"]],
    "remotes.0.url": ["https://git.example/a", "https://git.example/b"],
    "servers.one.url": ["https://a.example", "https://b.example"],
    "one.command": [["a"], ["b"]],
    "programs.one.write": [False, "staged", True],
    "exact": [[], [["a"]], [["a"], ["b"]]],
    "flags": [[], ["-a"], ["-a", "-b"]],
    "options": [{}, {"-a": "integer"}, {"-a": "text"}],
    "programs.one.arguments": [["a"], {"matches": "a|b"}, "text", "any"],
    "servers.one.arguments": [{"a": {"a": "integer", "b": "path"}}, {"a": {"a": "integer"}}, {}],
    "ports": [[], [8000], [8000, 8001]],
    "audit.path": ["a/log", "b/log"],
    "hide_columns": [[], ["t.a"], ["t.a", "t.b"]],
    "sql": ["select %(a)s", "select %(a)s, 2"],
    "parameters": [{"a": "integer"}, {"a": "text"}],
    "stores": [[], ["ROOT/a"], ["ROOT/a", "ROOT/b"]],
}
# What a key needs beside it, in the ceiling and in the policy.
DATABASE = ("postgres", "databases", NAME)
NEEDS = {
    "git.": {("git", "protected_branches"): []},
    "git.remotes.": {("git", "remotes", 0, "url"): "https://git.example/a", ("git", "remotes", 0, "push"): ["a"]},
    "postgres.": {(*DATABASE, "url"): URL},
    "postgres.databases.one.writes.": {(*DATABASE, "writes", "url"): URL},
    "postgres.databases.one.export.": {(*DATABASE, "export", "max_rows"): 2},
    "postgres.databases.one.queries.": {
        (*DATABASE, "queries", NAME, "sql"): "select %(a)s",
        (*DATABASE, "queries", NAME, "parameters"): {"a": "integer"},
    },
    "command.programs.one.shared": {("command", "programs", NAME, "write"): True},
    "command.programs.one.reveal": {("files", "except"): [".env", ".env.b"]},
    "servers.one.in_place": {("servers", NAME, "write"): ["a"]},
    "http.oauth.": {("http", "oauth"): {"issuer": "a", "audience": "a"}},
    "http.tls.": {("http", "tls"): {"certificate": "a", "key": "a"}},
    "tests.": {("tests", 0): {"tool": "a", "expect": "deny"}},
}


def ends_in(key, endings):
    return any(f".{key}".endswith(f".{ending}") for ending in endings)


def ladder(key):
    rungs = next((rungs for end, rungs in LADDERS.items() if ends_in(key, [end])), None) or by_type(KEYS[key][1])
    return rungs[::-1] if ends_in(key, DESCENDING) else rungs


REMOTE = ("url", "headers")


def document(values, *, is_ceiling=False):
    """With a value for each of these keys, or with none where it is `None`."""
    places = {} if is_ceiling else {("files", "write"): ["w"]}
    for key in values:
        places |= {
            path: value for start, more in NEEDS.items() if key.startswith(start) for path, value in more.items()
        }
        if key.startswith("servers.") and not is_ceiling:
            is_remote = ends_in(key, REMOTE)
            places["servers", NAME, "url" if is_remote else "command"] = "https://a.example" if is_remote else ["a"]
        elif key.startswith("command.") and not is_ceiling:
            places = {("command", "programs", NAME): {}} | places
    if any(key.startswith("files.") for key in values) and not is_ceiling:
        places["files", "write"] = ["w"] if values.keys().isdisjoint(("files.read", "files.write")) else []
    places |= {KEYS[key][0]: value for key, value in values.items() if value is not None}
    top = {"version": 1}
    for path, value in places.items():
        section = top
        for name, below in pairwise(path):
            section = section[0] if name == 0 else section.setdefault(name, [{}] if below == 0 else {})
        section[path[-1]] = deepcopy(value)
    return top


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("keys"), {f"top/{name}": "" for name in FILES}) / "top"


def loaded(root, ceiling, policy):
    for name, keys in (("ceiling", document(ceiling, is_ceiling=True)), ("policy", document(policy))):
        (root / f"{name}.yaml").write_text(json.dumps(keys).replace("ROOT", str(root)))
    trial = msgspec.structs.replace(installation(), ceiling_on_trial=str(root / "ceiling.yaml"))
    return load(str(root / "policy.yaml"), trial)


class Effect(NamedTuple):
    value: object  # of the key, once loaded
    paths: frozenset[tuple[str, str]]
    commands: frozenset[tuple[str, ...]]


def effect(root, key, policy):
    """Some bounds are kept beside the document, and are met when a call is decided."""
    paths = {(name, access) for name in FILES for access in ("read", "write")}
    paths = {each for each in paths if not decide_path(policy.files, f"{root}/{each[0]}", each[1]).denied}
    programs, listed = policy.document.command.programs if policy.document.command else {}, policy.ceiling.programs
    commands = {argv for argv in COMMANDS if programs and not decide_command(programs, argv, allow).denied}
    if listed:
        commands = {argv for argv in commands if not decide_command(listed, as_listed(listed, argv), allow).denied}
    value = msgspec.to_builtins(msgspec.structs.replace(policy.document, git=policy.git))
    for name in KEYS[key][0]:
        value = value[name]
    if key.startswith("files.") or (key.startswith("command.") and ends_in(key, GRAMMAR)):
        value = None
    return Effect(frozenset(value) if isinstance(value, tuple) else value, frozenset(paths), frozenset(commands))


def gets_no_more(root, key, ceiling, policy):
    """Than a policy that repeats the ceiling's value. That one must load."""
    most = effect(root, key, loaded(root, ceiling, policy | {key: ceiling[key]}))
    try:
        got = effect(root, key, loaded(root, ceiling, policy))
    except PolicyError as error:
        assert "beyond the ceiling" in str(error)
        return True
    return got.value == most.value and got.paths <= most.paths and got.commands <= most.commands


def beyond(key):
    """Each value for the ceiling, with each for a policy that would allow more."""
    rungs = ladder(key)
    pairs = ((low, high) for low in range(len(rungs)) for high in range(len(rungs)))
    return [(rungs[low], rungs[high]) for low, high in pairs if high > low or (high < low and ends_in(key, EXACT))]


@pytest.mark.parametrize("key", BOUNDS)
def test_each_key_is_a_bound(root, key):
    assert beyond(key)
    for most, more in beyond(key):
        assert gets_no_more(root, key, {key: most}, {key: more}), (most, more)
        if not ends_in(key, EXACT):
            assert loaded(root, {key: more}, {key: most})
        # The rungs do differ, where the ceiling allows both.
        low, high = (effect(root, key, loaded(root, {key: each}, {key: each})) for each in (most, more))
        assert low != high


@pytest.mark.parametrize("key", [key for key in BOUNDS if not ends_in(key, (*EXACT, "export.max_rows"))])
def test_leaving_a_key_out_does_not_lift_it(root, key):
    assert gets_no_more(root, key, {key: ladder(key)[0]}, {key: None})


@pytest.mark.parametrize("key", [key for key in KEYS if key.startswith(NO_BOUND)])
def test_a_key_that_is_no_bound_does_not_load(root, key):
    with pytest.raises(PolicyError, match=r"ceiling\.yaml:\d+:\d+: .*a ceiling bounds nothing"):
        loaded(root, {key: ladder(key)[-1]}, {})


@settings(max_examples=60)
@given(st.data())
def test_no_other_key_lifts_a_bound(root, data):
    key = data.draw(st.sampled_from(BOUNDS))
    most, more = data.draw(st.sampled_from(beyond(key)))
    section = key.split(".")[0]
    near = [other for other in BOUNDS if other != key and other.split(".")[0] in (section, "tools", "limits")]
    if section == "servers":  # a remote server's keys and a local one's make no valid policy together
        near = [other for other in near if ends_in(other, REMOTE) == ends_in(key, REMOTE) or "servers" not in other]
    others = data.draw(
        st.lists(st.sampled_from([each for each in near if not ends_in(each, (*EXACT, *GRAMMAR))]), max_size=3)
    )
    values = {other: ladder(other)[-1] for other in others}
    assert gets_no_more(root, key, {key: most} | values, {key: more} | values)
