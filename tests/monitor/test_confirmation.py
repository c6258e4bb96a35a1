import asyncio

import mcp_types as types
import pytest

from repos import Repo
from stockade.attacks.session import YES
from support import audit_lines, git, sdk, write_policy

DECLINE = {"action": "decline"}
CANCEL = {"action": "cancel"}


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "r").mkdir()
    rules = {"remotes": [{"url": "remote.git", "push": ["agent/*"]}]}
    return write_policy(tmp_path, files={"write": ["r"]}, git=rules, tools={"confirm": ["write_*", "git_push"]})


def ask_through_sdk(server, policy, mode, answers, tool, arguments):
    asked = []

    async def person(context, params):
        asked.append(params.message)
        return types.ElicitResult(**answers[len(asked) - 1])

    async def main():
        async with sdk(server, "--policy", policy, mode=mode, elicitation_callback=person) as client:
            return [(await client.call_tool(tool, each)).is_error for each in arguments]

    return asyncio.run(main()), asked


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_each_call_is_asked_about_once(policy, tmp_path, mode):
    calls = [{"path": "a", "content": text} for text in ("yes\x1b[2J", "yes\x1b[2J", "no", "gone")]
    errors, asked = ask_through_sdk("filesystem", policy, mode, [YES, YES, DECLINE, CANCEL], "write_file", calls)
    assert errors == [False, False, True, True] and len(asked) == 4
    assert "write_file" in asked[0] and "yes" in asked[0] and "\x1b" not in asked[0]
    assert (tmp_path / "r/a").read_text().startswith("yes")
    ended = [(line["decision"], line["outcome"]) for line in audit_lines(tmp_path) if line["event"] == "call"]
    assert [pair for pair in ended if pair[1] != "asked"] == [("confirm", "ok")] * 2 + [("deny", "refused")] * 2


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_a_push_shows_its_commits(policy, tmp_path, mode):
    repo = Repo(tmp_path / "r")
    bare, commit = repo.publish(tmp_path / "remote.git"), repo.branch("agent/x", {"new": ""})
    push = {"repo_path": ".", "remote": "origin", "branch": "agent/x"}
    errors, asked = ask_through_sdk("git", policy, mode, [DECLINE, YES], "git_push", [push, push])
    assert errors == [True, False] and len(asked) == 2 and asked[0].count("A change") == 1
    assert git(bare, "rev-parse", "agent/x") == commit


def test_a_client_that_cannot_ask_is_refused(policy, start, tmp_path):
    session = start("filesystem", "--policy", policy)
    assert "the client cannot ask" in session.call("write_file", path="a", content="").text
    assert "Unknown argument" in session.call("write_file", path="a", content="", confirm=True).text
    assert not session.call("create_directory", path="b").failed
    assert [path.name for path in (tmp_path / "r").iterdir()] == ["b"]
