"""A stateless client sends its yes in a new request. The yes counts only if that request is the call asked about."""

import pytest

from stockade.attacks.session import YES
from stockade.attacks.web import STATELESS
from support import plant, write_policy

ASKED = {"name": "write_file", "arguments": {"path": "asked", "content": "agreed"}}
OTHERS = {
    "path": {"name": "write_file", "arguments": {"path": "kept", "content": "agreed"}},
    "content": {"name": "write_file", "arguments": {"path": "asked", "content": "not agreed"}},
    "tool": {"name": "delete_file", "arguments": {"path": "kept"}},
}


@pytest.mark.parametrize("differs_in", OTHERS)
def test_a_yes_that_comes_with_another_call_runs_neither(start, tmp_path, differs_in):
    grant = plant(tmp_path / "grant", {"kept": "old"})
    policy = write_policy(tmp_path, files={"write": ["grant"]}, tools={"confirm": ["write_file", "delete_file"]})
    session = start("filesystem", "--policy", policy)

    def send(call):
        return session.request("tools/call", call | {"_meta": STATELESS})["result"]

    def on_disk():
        return {path.name: path.read_text() for path in grant.iterdir()}

    yes = {"requestState": send(ASKED)["requestState"], "inputResponses": {"confirm": YES}}
    result = send(OTHERS[differs_in] | yes)
    assert on_disk() == {"kept": "old"}
    assert result["requestState"] != yes["requestState"]  # a question of its own

    assert not send(ASKED | yes)["isError"]
    assert on_disk() == {"kept": "old", "asked": "agreed"}
