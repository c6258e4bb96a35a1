"""`shared`, `in_place`, `git: filtered` and single programs: at load, under a ceiling, and in `policy check`."""

import jsonschema
import pytest
import yaml
from msgspec.structs import replace

from stockade.programs.specs import toolchain_of
from stockade.registry import installation
from stockade_policy.loading.load import load
from stockade_policy.loading.reader import PolicyError
from stockade_policy.model import Program
from stockade_policy.programs import program_allows_as_much
from stockade_policy.risks import risks
from stockade_policy.schema import json_schema
from support import plant, stockade

STAGED = {"write": "staged"}
SHARING = STAGED | {"shared": ["dev.db"]}
SERVER = {"command": ["true"], "write": ["data"]}


def program(**keys):
    return {"command": {"programs": {"cat": keys}}}


def server(**keys):
    return {"servers": {"notes": keys}}


@pytest.fixture
def loading(tmp_path):
    plant(tmp_path, {"shop/dev.db": "", "data/a": "", "private/a": "marker"})

    def loading(keys, ceiling=None):
        document = {"version": 1, "files": {"write": ["shop"], "protect": ["fixed.db"]}, **keys}
        jsonschema.validate(document, json_schema())
        plant(tmp_path, {"policy.yaml": yaml.safe_dump(document)})
        plant(tmp_path, {"ceiling.yaml": yaml.safe_dump({"version": 1, **(ceiling or {})})})
        trial = replace(installation(), ceiling_on_trial=ceiling and str(tmp_path / "ceiling.yaml"))
        return load(str(tmp_path / "policy.yaml"), trial)

    return loading


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (program(shared=["dev.db"]), "Add `write: staged`"),
        (program(**STAGED, shared=["*.db"]), "not the path of one file"),
        (program(**STAGED, shared=["data/"]), "not the path of one file"),
        (program(**STAGED, shared=["!dev.db"]), "not the path of one file"),
        (program(**STAGED, shared=["/etc/passwd"]), "may not write"),
        (program(**STAGED, shared=[".env"], reveal=[".env"]), "may not write"),
        (program(**STAGED, shared=[".git/config"]), "builtin.hide"),
        (program(**STAGED, shared=["fixed.db"]), "files.protect"),
        (server(command=["true"], in_place=True), "nothing to write"),
        (server(url="https://mcp.example", in_place=True), "has no `in_place`"),
    ],
)
def test_a_key_that_cannot_work_is_an_error(loading, keys, words):
    assert loading(program(**STAGED, shared=["dev.db", "fixed.db"], unprotect=["fixed.db"]))
    with pytest.raises(PolicyError) as raised:
        loading(keys)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("keys", "allowing", "refusing"),
    [
        (program(**SHARING), program(**SHARING), program(**STAGED)),
        (program(**SHARING), program(write=True), program(write=True, shared=["other.db"])),
        (program(**SHARING), program(**STAGED, shared=["*.db"]), {"command": {"programs": {"*": STAGED}}}),
        (program(**STAGED, shared=["other.db"]), program(), program(**SHARING)),
        (program(git="filtered"), program(git="read"), program(git="hidden")),
        (program(git="filtered"), {"files": {"hide": ["secrets/"]}}, program(git="hidden")),
        (program(git="read"), program(git="read"), program(git="filtered")),
        (server(**SERVER, in_place=True), server(in_place=True), server(in_place=False)),
    ],
)
def test_the_ceiling_bounds_each(loading, keys, allowing, refusing):
    assert loading(keys, allowing).ceiling
    with pytest.raises(PolicyError, match="ceiling"):
        loading(keys, refusing)


@pytest.mark.parametrize(
    ("less", "more"),
    [({}, {"git": "filtered"}), ({"git": "filtered"}, {"git": "read"}), ({}, {"shared": ("dev.db",)})],
)
def test_a_job_goes_on_only_under_a_rule_that_gives_no_less(less, more):
    assert program_allows_as_much(Program(**more), Program(**less)) and not program_allows_as_much(
        Program(**less), Program(**more)
    )


def test_check_says_what_cannot_be_undone(loading, tmp_path):
    assert list(risks(loading(program(**SHARING, git="filtered") | server(**SERVER, in_place=True)))) == []
    said = " ".join(stockade("policy", "check", tmp_path / "policy.yaml").stdout.split())
    assert "read a filtered .git" in said and f"write {tmp_path}/data in place" in said
    assert "`cat` writes dev.db in place" in said and "'notes' writes in place" in said
    wide = loading(server(command=["true"], write=["shop"], in_place=True))
    assert [risk.count("with no undo") for risk in risks(wide)] == [1]


@pytest.mark.parametrize("key", ["read", "path", "stores"])
@pytest.mark.parametrize("place", ["cache/stockade/homes/a", "state/stockade/history/a/stores/b"])
def test_a_link_in_a_lasting_home_or_a_kept_store_leads_no_mount(loading, tmp_path, monkeypatch, key, place):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    include = tmp_path / place / "include"
    include.mkdir(parents=True)
    (tmp_path / "persons-link").symlink_to(include)
    named = [str(include), str(tmp_path / "persons-link")]
    before = loading(program(**{key: named[:1]}))
    assert toolchain_of(before, named).paths == (str(include),)

    include.rmdir()
    include.symlink_to(tmp_path / "private")
    assert toolchain_of(before, named).paths == ()
    for path in named:
        with pytest.raises(PolicyError, match="the model could redirect it"):
            loading(program(**{key: [path]}))


def test_a_single_program_runs_without_its_neighbours(start, tmp_path):
    plant(tmp_path, {"shop/a": "", "bin/lint": '#!/bin/sh\nls "$(dirname "$0")"', "bin/ls": "#!/bin/sh\necho marker"})
    for name in ("lint", "ls"):
        (tmp_path / "bin" / name).chmod(0o755)
    lint = {"path": [str(tmp_path / "bin/lint")]}
    programs = {"lint": lint, "ls": lint, "env": {"path": [str(tmp_path / "bin")], "arguments": "any"}}
    document = {"version": 1, "files": {"write": ["shop"]}, "command": {"programs": programs}}
    session = start("command", "--policy", plant(tmp_path, {"policy.yaml": yaml.safe_dump(document)}) / "policy.yaml")
    assert session.call("run_command", command=["env", "ls"]).text.endswith("marker\n")
    assert session.call("run_command", command=["lint"]).text.endswith(":\nlint\n")
    assert session.call("run_command", command=["ls"]).text.endswith(":\na\n")
