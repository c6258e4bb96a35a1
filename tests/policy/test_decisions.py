import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.registry import installation
from stockade_policy.files import Files, Grant, decide_path
from stockade_policy.loading.load import load
from stockade_policy.patterns import Patterns, gitignore
from support import git, plant, stockade, write_policy


@pytest.fixture
def verdict(tmp_path):
    plant(tmp_path, {"app/vendor/patches/x": "", "notes/x": ""})

    def verdict(path, access, **files):
        section = {"write": ["app", "app/vendor/patches"], "read": ["notes", "app/vendor"], **files}
        loaded = load(str(write_policy(tmp_path, files=section)), installation()).files
        decision = decide_path(loaded, loaded.absolute(path), access)
        return f"{decision.effect} {decision.rule}".replace(f"{tmp_path}/", "")

    return verdict


@pytest.mark.parametrize(
    ("path", "access", "files", "expected"),
    [
        ("a.py", "write", {}, "allow files.write[app]"),
        ("../notes/a", "read", {}, "allow files.read[notes]"),
        ("../notes/a", "write", {}, "deny files.read[notes]"),
        ("vendor/a", "write", {}, "deny files.read[app/vendor]"),
        ("vendor/patches/a", "write", {}, "allow files.write[app/vendor/patches]"),
        ("../app2/a", "read", {}, "deny files.read"),
        ("a", "read", {"write": [], "read": []}, "deny files.read"),
        ("sub/.env.local", "read", {}, "deny builtin.hide[.env.*]"),
        (".ENV", "read", {}, "deny builtin.hide[.env]"),
        (".env.example", "write", {}, "allow files.write[app]"),
        ("cert.pem", "read", {}, "allow files.write[app]"),
        (".npmrc", "read", {}, "allow files.write[app]"),
        ("x/.config/gh/hosts.yml", "read", {}, "deny builtin.hide[.config/gh/]"),
        (".env.test", "read", {"except": [".env.test"]}, "allow files.write[app]"),
        (".env.test", "read", {"except": [".env.test"], "hide": ["*.test"]}, "deny files.hide[*.test]"),
        (".git/config", "read", {"except": [".git"]}, "deny builtin.hide[.git]"),
        (".stockade/x", "write", {"except": [".stockade/"]}, "deny builtin.never[.stockade]"),
        (".claude/settings.local.json", "write", {}, "deny builtin.protect[.claude/settings*.json]"),
        (".claude/settings.local.json", "read", {}, "allow files.write[app]"),
        ("db/m/1.sql", "write", {"protect": ["m/"]}, "deny files.protect[m/]"),
        ("build/x", "read", {"hide": ["/build"]}, "deny files.hide[/build]"),
        ("sub/build/x", "read", {"hide": ["/build"]}, "allow files.write[app]"),
        ("a.key", "read", {"hide": ["*.key", "!a.key"]}, "allow files.write[app]"),
        ("../policy.yaml", "write", {"write": ["app", "."]}, "deny builtin.never[the policy]"),
        ("../audit.jsonl.1", "write", {"write": ["app", "."]}, "deny builtin.never[the audit log]"),
        (
            "../audit.jsonl.000001-20270104T100000000000Z",
            "write",
            {"write": ["app", "."]},
            "deny builtin.never[the audit log]",
        ),
        (
            "../audit.jsonl.000001-20270104T100000000000Z.gz",
            "write",
            {"write": ["app", "."]},
            "deny builtin.never[the audit log]",
        ),
        ("../audit.jsonl.1.gz.tmp", "write", {"write": ["app", "."]}, "deny builtin.never[the audit log]"),
        (os.__file__, "write", {"write": ["/"]}, "deny builtin.never[Stockade's installation]"),
    ],
)
def test_verdicts_name_their_rule(verdict, path, access, files, expected):
    assert verdict(path, access, **files) == expected


def test_a_pattern_may_name_an_absolute_path(verdict, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "alias").symlink_to("app")
    for pattern in (f"{tmp_path}/app/private", "~/app/private/", "~/alias/priv*"):
        assert verdict("private/x", "read", hide=[pattern]).startswith("deny files.hide")
        assert verdict("sub/private/x", "read", hide=[pattern]).startswith("allow")


def test_a_guarded_name_that_is_a_link_guards_its_target(tmp_path):
    plant(tmp_path, {"app/x": ""})
    policy = write_policy(tmp_path, files={"write": ["app"]})

    def verdict(tool, **arguments):
        done = stockade("policy", "explain", policy, tool, json.dumps(arguments), env={"HOME": str(tmp_path)})
        return done.stdout.splitlines()[0]

    assert verdict("write_file", path="bashrc", content="").startswith("allowed")
    (tmp_path / ".bashrc").symlink_to("app/bashrc")
    (tmp_path / "app/.env").symlink_to("settings.txt")
    assert verdict("write_file", path="bashrc", content="") == "denied by builtin.protect[.bashrc]"
    assert verdict("read_text_file", path="settings.txt") == "denied by builtin.hide[.env]"


@given(st.lists(st.sampled_from(["..", ".", "", "g", "g2", "a", "~", "\n"]), max_size=8), st.booleans())
def test_only_paths_below_the_grant_are_allowed(names, absolute):
    files = Files((Grant("/g", True),), home="/a")
    path = files.absolute("/" * absolute + "/".join(names))
    assert not {"..", "."} & set(path.split("/")) and "//" not in path
    assert decide_path(files, path, "write").denied == (path.split("/")[1] != "g")


NAMES = ["a", "b", "ab", "a.x"]
PATHS = [f"{a}/{b}/{c}" for a in NAMES for b in NAMES[:2] for c in NAMES] + [f"{a}/ab" for a in NAMES]
_segment = st.sampled_from([*NAMES, "*", "**", "*.x", "a*", "?", "[ab]", "[!a]"])
_pattern = st.builds(
    lambda start, parts, end: start + "/".join(parts) + end,
    st.sampled_from(["", "", "/", "!"]),
    st.lists(_segment, min_size=1, max_size=3),
    st.sampled_from(["", "/"]),
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = plant(tmp_path_factory.mktemp("ignore"), dict.fromkeys(PATHS, ""))
    git(root, "init")
    return root


@given(texts=st.lists(_pattern, min_size=1, max_size=3))
def test_patterns_agree_with_git(repository, texts):
    (repository / ".git/info/exclude").write_text("\n".join(texts))
    ignored = subprocess.run(["git", "check-ignore", *PATHS], cwd=repository, capture_output=True, text=True).stdout
    patterns = Patterns(tuple(gitignore(text, ("/r",)) for text in texts))
    assert {path for path in PATHS if patterns.match(f"/r/{path}", False)} == set(ignored.split())


def test_check_prints_the_effective_grants(tmp_path):
    policy = write_policy(tmp_path, files={"write": [".", "gone"], "hide": ["*.db"]}, tools={"deny": "move_*"})
    done = stockade("policy", "check", policy)
    assert done.returncode == 0
    for expected in (str(tmp_path), "*.db", ".netrc", ".envrc", "the policy", "gone does not exist"):
        assert expected in done.stdout
    assert "move_file" not in done.stdout


def test_explain_uses_the_real_checks_and_changes_nothing(tmp_path):
    plant(tmp_path, {"app/a.txt": "old", "app/dir/.env": "x"})
    (tmp_path / "app/link").symlink_to("dir/.env")
    policy = write_policy(tmp_path, files={"write": ["app"]}, tools={"deny": ["read_media_file"]})
    for tool, arguments, code, words in [
        ("write_file", '{"path": "a.txt", "content": "new"}', 0, "allowed by files.write"),
        ("delete_file", '{"path": "a.txt"}', 0, "allowed"),
        ("read_text_file", '{"path": "link"}', 1, "builtin.hide[.env]"),
        ("read_multiple_files", '{"paths": ["a.txt", "/etc/passwd"]}', 1, "outside"),
        ("move_file", '{"source": "dir", "destination": "other"}', 1, "builtin.hide[.env]"),
        ("read_media_file", '{"path": "a.txt"}', 1, "tools.deny"),
        ("read_text_file", '{"pth": "a.txt"}', 2, "Did you mean 'path'?"),
        ("read_txt_file", "{}", 2, "read_text_file"),
        ("read_text_file", "{", 2, "not JSON"),
    ]:
        done = stockade("policy", "explain", policy, tool, arguments)
        assert (done.returncode, words in done.stdout + done.stderr) == (code, True), done
    assert (tmp_path / "app/a.txt").read_text() == "old"
    assert not (tmp_path / "audit.jsonl").exists()
