import getopt

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade_policy.commands import decide_command
from stockade_policy.decision import allow, deny
from stockade_policy.model import Matches, Program
from support import stockade, write_policy

PROGRAMS = {
    "pytest": Program(flags=("-q", "-x"), options={"-k": "text", "--maxfail": "integer"}, arguments="path"),
    "make": Program(exact=(("test",),)),
    "cargo build": Program(flags=("--release",), options={"--target": Matches("[a-z-]+"), "--color": ("never",)}),
}


def allowed(argv):
    return not decide_command(PROGRAMS, argv, lambda path: deny("", "") if path == ".env" else allow("")).denied


@pytest.mark.parametrize(
    "line",
    [
        "pytest",
        "pytest -q -k a tests -x",
        "pytest --maxfail=2 --maxfail 3",
        "make test",
        "cargo build --color=never --target a-b",
    ],
)
def test_allowed(line):
    assert allowed(line.split())


@pytest.mark.parametrize(
    "line",
    [
        "pytest -qx", "pytest -kfoo", "pytest -k=a", "pytest -- a", "pytest -k", "pytest -k -p", "pytest --maxfail=x",
        "pytest --max=2", "pytest .env", "pytest @a", "./pytest", "make", "make test test", "cargo", "cargo run",
        "cargo build a", "cargo build --target A", "cargo build --target --config", "cargo build --color=always",
    ],
)  # fmt: skip
def test_refused(line):
    assert not allowed(line.split())


@given(
    st.lists(st.sampled_from(["-q", "-k", "--maxfail", "--maxfail=1", "-p", "-qp", "--", "2", "-2", "a", ".env", "-"]))
)
def test_what_is_allowed_holds_only_listed_options_for_getopt_too(words):
    if allowed(["pytest", *words]):
        options, paths = getopt.gnu_getopt(words, "qxk:p", ["maxfail="])
        assert "-p" not in dict(options) and ".env" not in paths


def test_check_runs_the_examples_and_warns(tmp_path):
    def check(**rule):
        programs = {"pytest": {"flags": ["-q"], "arguments": {"matches": "t.*"}, **rule}, "wc": {"arguments": ["a"]}}
        return stockade(
            "policy", "check", write_policy(tmp_path, files={"write": ["."]}, command={"programs": programs})
        )

    good = check(examples={"allow": [["-q", "tests"]], "deny": [["-p", "x"]]})
    assert (
        good.returncode == 0 and "`pytest` amounts to running any code" in good.stdout and "`wc` am" not in good.stdout
    )
    assert "this is denied" in check(examples={"allow": [["-p"]]}).stderr
    assert "this is allowed" in check(examples={"deny": [["-q"]]}).stderr
    assert "not a host and port" in check(network=["https://pypi.org"]).stderr
    assert "is hidden" in check(read=["~/.ssh"]).stderr
