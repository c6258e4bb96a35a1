"""A question shows all that a yes covers, however the person is asked."""

import re
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repos import Repo
from stockade.attacks.session import YES
from stockade.attacks.web import STATELESS
from stockade.calls.questions import BAR, MAX_QUESTION, MAX_THROUGH_CLIENT, as_shown, legible
from stockade.monitor.asking.wording import describe
from support import approve, git, write_policy

NAMES = {"space": " ", "tab": "\t", "line break": "\n", "carriage return": "\r"}
UNSEEN = "\x1b\x00\r\t\x85\xa0\u200b\u202e\u2066\u2028\u3164\u2800\ufe0f\U000e0041\U000e0100"
PIECES = (
    *UNSEEN,
    "a",
    "é",
    "\u0301" * 9,
    " ",
    " " * 2000,
    "\n",
    "\n" * 99,
    " \n",
    '"',
    "\\n",
    "⟨space⟩",
    "path: x",
    BAR,
)
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)
TRICKY = f"start{' ' * 2000}middle{chr(10) * 500}\u202e{'x' * 5000}\u200bend"
MIGRATION = "".join(f"alter table orders\n    add column c{number} text;\n\n" for number in range(1000))


def read_back(question, label):
    """The value, as a person who knows the notation reads it."""
    found = re.search(rf'^(?:\| )?{label}:(?: "(.*)"$|((?:\n(?:\| )?  \|.*)+))', question, re.MULTILINE)
    text = found[1] if found[2] is None else re.sub(r"\n(?:\| )?  \| ?", "\n", found[2])[1:]

    def characters(spelt):
        return (NAMES.get(spelt[1]) or chr(int(spelt[1][2:], 16))) * int(spelt[2] or 1)

    return re.sub(r"⟨(.+?)(?: \*(\d+))?⟩", characters, text)


@given(TEXTS, TEXTS, TEXTS)
def test_every_value_can_be_read_back_and_nothing_is_invisible(path, content, name):
    question = as_shown(describe("tool", {f"{name}?": [name], "content": content, "edits": [{"path": path}]}))
    assert (read_back(question, "content"), read_back(question, r"edits\[0\]\.path")) == (content, path)
    assert not set(question) & set(UNSEEN) and question.replace("\n", "").isprintable()
    assert not re.search(r" {45}|\u0301{5}|(\n[ |]*){5}\n", question) and legible(question) == question


def test_each_character_that_has_no_shape_is_spelt_out():
    for character in map(chr, range(0x80, min(sys.maxunicode, 0xE1000))):
        name = unicodedata.name(character, "")
        if re.search("VARIATION SELECTOR|HANGUL .*FILLER|ZERO WIDTH|PATTERN BLANK|^TAG |^INVISIBLE", name):
            assert character not in legible(character), name


def test_ordinary_text_stays_as_it_is():
    assert describe("edit", {"path": "é/日本.py", "text": "if a:\n    b('\\n')", "words": ["-k", "a b"], "n": 1}) == (
        'Allow this call of edit?\npath: "é/日本.py"\ntext:\n  | if a:\n  |     b(\'\\n\')\nwords: ["-k", "a b"]\nn: 1'
    )


def test_many_arguments_are_all_shown_and_a_long_question_names_its_end():
    question = as_shown(describe("tool", {f"a{number}": list(range(30)) for number in range(500)}))
    lines = question.split("\n")
    assert len(lines) == 503 and lines[-2] == f"a499: {list(range(30))}" and f'"{lines[-1]}"' in lines[0]


@pytest.fixture
def policy(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "r").mkdir()
    remotes = {"remotes": [{"url": "remote.git", "push": ["agent/*"]}]}
    tools = {"confirm": ["write_file", "git_push"]}
    return write_policy(tmp_path, files={"write": ["r"]}, filesystem={}, git=remotes, tools=tools)


@pytest.fixture
def agreeing(start, policy):
    session = start("serve", "--policy", policy, elicitation={})
    session.asked = []
    session.answer = lambda request: session.asked.append(request["params"]["message"]) or YES
    return session


@pytest.mark.parametrize("content", [TRICKY, MIGRATION], ids=["tricky", "migration"])
@pytest.mark.parametrize("way", ["elicitation", "stateless", "approve"])
def test_what_is_written_is_what_was_shown(policy, start, request, tmp_path, way, content):
    arguments = {"path": "a", "content": content}
    if way == "elicitation":
        session = request.getfixturevalue("agreeing")
        session.call("write_file", **arguments)
        (shown,) = session.asked
    elif way == "stateless":
        session = start("serve", "--policy", policy)
        call = {"name": "write_file", "arguments": arguments, "_meta": STATELESS}
        asked = session.request("tools/call", call)["result"]
        shown = asked["inputRequests"]["confirm"]["params"]["message"]
        session.request(
            "tools/call", call | {"requestState": asked["requestState"], "inputResponses": {"confirm": YES}}
        )
    else:
        session = start("serve", "--policy", policy)
        assert len(session.call("write_file", **arguments).text) < 3000 and not (tmp_path / "r/a").exists()
        shown = approve("y")
        session.call("write_file", **arguments)
    assert read_back(shown, "content") == content == (tmp_path / "r/a").read_text()


def test_a_very_long_call_waits_for_the_terminal_and_a_longer_one_is_refused(agreeing, tmp_path):
    refusal = agreeing.call("write_file", path="a", content="x" * MAX_QUESTION).text
    assert "Split it into smaller calls" in refusal and "No call waits" in approve()
    content = "x" * MAX_THROUGH_CLIENT + "end"
    assert "too long for the client" in agreeing.call("write_file", path="a", content=content).text
    assert not agreeing.asked and not (tmp_path / "r/a").exists()
    assert read_back(approve("y"), "content") == content
    assert not agreeing.call("write_file", path="a", content=content).failed
    assert (tmp_path / "r/a").read_text() == content


def test_a_push_names_every_commit_and_hidden_file(agreeing, tmp_path):
    repo = Repo(tmp_path / "r")
    bare = repo.publish(tmp_path / "remote.git")
    hidden = [f"service{number}/.env" for number in range(40)]
    repo.branch("agent/x", {name: name for name in hidden})
    git(repo.path, "checkout", "-q", "agent/x")
    for number in range(25):
        git(repo.path, "commit", "--allow-empty", "-m", f"Step {number}.")
    assert not agreeing.call("git_push", repo_path=".", remote="origin", branch="agent/x").failed
    (shown,) = agreeing.asked
    assert [part for part in (*hidden, *(f"Step {number}." for number in range(25))) if part not in shown] == []
    assert git(bare, "rev-parse", "agent/x") == git(repo.path, "rev-parse", "HEAD")
