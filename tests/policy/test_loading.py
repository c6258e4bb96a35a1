import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.registry import installation
from stockade_policy.files import Grant
from stockade_policy.loading.load import for_user, load
from stockade_policy.loading.reader import PolicyError, Reader
from stockade_policy.scalars import BadValue
from support import CHECKOUT, write_policy

CLEAN = (
    "version: 1\nfiles:\n  write: [src]\n  hide: [secrets/]\nlimits:\n  memory: 1073741824\n  timeouts: {quick: 10}\n"
)


@pytest.fixture
def loading(tmp_path):
    (tmp_path / "src").mkdir()

    def loading(text, name="policy.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return load(str(tmp_path / name), installation())

    return loading


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n" + CLEAN.replace("\n", "  # why\n"),
        CLEAN.replace("[src]", "src/").replace("[secrets/]", "secrets/"),
        CLEAN.replace("1073741824", "1 GB").replace("10}", "10s}"),
        CLEAN.replace("version: 1", 'version: "1"') + "tools:\naudit:\nsandbox: yes",
        CLEAN.replace("{quick: 10}", "{<<: &t {quick: 5, long: 120}, quick: 10}"),
    ],
)
def test_a_file_as_people_type_it_loads_the_same(loading, text):
    assert loading(text).document == loading(CLEAN).document


def test_yaml_guesses_never_change_meaning(loading):
    assert loading("version: 1\nfiles: {hide: [1.10, no, -1, 010, null]}").document.files.hide == (
        ("1.10", "no", "-1", "010", "null")
    )


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("version: 1\nfiles:\n  wirte: [src]", "3:3", "Did you mean 'write'?"),
        ("version: 1\nfiles: {}\nfiles: {}", "3:1", "repeated"),
        ("version: 2", "1:10", "not supported"),
        ("files: {}", "1:1", "version: 1"),
        ("", "1:1", "empty"),
        ("version: 1\nfiles:\n  read: ${NO_SUCH_VARIABLE}/x", "3:9", "NO_SUCH_VARIABLE"),
        ("version: 1\nfiles:\n  hide: [*.key]", "3:11", "quote"),
        ("version: 1\nfiles:\n  hide:\n  - !keep.key", "4:5", "quote"),
        ("version: 1\nfiles:\n  hide: [a, ../b]", "3:13", "not a valid pattern"),
        ("version: 1\nfiles:\n  write: ~", "3:10", "[~/]"),
        ("version: 1\nfiles:\n  write: [policy.yaml]", "3:11", "not a directory"),
        ("version: 1\nfiles:\n\twrite: src", "3:1", "spaces"),
        ("version: 1\nlimits: {memory: lots}", "2:18", "16MB"),
        ("version: 1\nlimits: {calls_per_minute: 0}", "2:28", "too small"),
        ("version: 1\nlimits: {calls_per_minute: 6.000}", "2:28", "whole number"),
        ("version: 1\ntools: {deny: [delete_flie]}", "2:16", "Did you mean 'delete_file'?"),
        ("version: 1\nsandbox:", "2:9", "missing"),
        ("version: 1\nfiles: " + "[" * 5000, "2:39", "nested"),
        (b"version: 1\n# caf\xe9 \n", "2:6", "UTF-8"),
    ],
)
def test_an_error_gives_its_place_and_the_mend(loading, text, place, words):
    with pytest.raises(PolicyError) as caught:
        loading(text)
    assert f"policy.yaml:{place}:" in str(caught.value)
    assert words in str(caught.value)


def test_aliases_cannot_multiply_a_small_file(loading):
    levels = "&a0 {}, " + ", ".join(f"&a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}" for n in range(12))
    with pytest.raises(PolicyError, match="over 100000 values"):
        loading(f"version: 1\nfiles: {{<<: [{levels}]}}")


def test_paths_start_at_the_policy_or_above_its_own_folder(loading, tmp_path, monkeypatch):
    monkeypatch.setenv("PART", "src")
    for name in ("policy.yaml", ".stockade/policy.yaml"):
        policy = loading('version: 1\nfiles: {write: "${PART}"}', name)
        assert policy.files.grants == (Grant(f"{tmp_path}/src", True),)


def test_a_link_that_the_model_could_have_made_is_no_grant(loading, tmp_path):
    (tmp_path / "src/docs").symlink_to(tmp_path)
    assert loading("version: 1\nfiles: {read: [src, src/docs]}").files.grants[1].path == str(tmp_path)
    with pytest.raises(PolicyError, match="could redirect"):
        loading("version: 1\nfiles: {write: src, read: src/docs}")


@pytest.mark.parametrize("path", sorted((CHECKOUT / "policy/examples").glob("*.yaml")), ids=lambda path: path.name)
def test_each_example_loads(path):
    assert load(str(path), installation()).document.version == 1


@given(st.lists(st.sampled_from([*"[]{}:,-&*!?'\"\n #|>a1~", "version", "files", "read", "limits", "<<", ": ", "${"])))
def test_any_text_loads_or_gives_a_policy_error(tmp_path_factory, parts):
    (path := tmp_path_factory.getbasetemp() / "any.yaml").write_text("version: 1\n" + "".join(parts))
    try:
        assert Reader(str(path)).read().version == 1
    except PolicyError as error:
        assert str(error).startswith(f"{path}:")


def test_a_link_that_a_server_could_have_made_leads_no_grant(tmp_path):
    for name in ("own/out", "private"):
        (tmp_path / name).mkdir(parents=True)
    keys = {"files": {"write": ["own/out"]}, "servers": {"m": {"command": ["m"], "write": ["own"]}}}
    assert load(str(write_policy(tmp_path, **keys)), installation()).files.grants
    (tmp_path / "own/out").rmdir()
    (tmp_path / "own/out").symlink_to("../private")
    with pytest.raises(PolicyError, match="symbolic link inside a write grant"):
        load(str(write_policy(tmp_path, **keys)), installation())


def test_no_name_gives_a_user_the_folder_of_the_others(tmp_path):
    shared = load(
        str(write_policy(tmp_path, files={"write": ["w/${user}", "w/scratch/${user}"]})), installation(), shared=True
    )
    assert len(for_user(shared, "alice", installation()).files.grants) == 2
    with pytest.raises(BadValue, match="other users"):
        for_user(shared, "scratch", installation())
