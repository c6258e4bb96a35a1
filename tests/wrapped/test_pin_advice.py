"""Pinning is advised only where it can help."""

from server_scripts import resources, tool, tools
from support import eventually


def test_two_tools_with_one_offered_name(scripted, start):
    scripted(tools(tool("a.b"), tool("a_b")))
    session = start("serve", "--policy", scripted(tools(tool("a.b"), tool("a_b"), tool("new")), pin=False))
    assert "a_b" in session.tools()
    eventually(lambda: "new is withheld" in session.stderr and "is offered as a_b too" in session.stderr)
    assert "a_b is withheld" not in session.stderr


def test_a_resource_of_a_server_that_is_out_of_service(scripted, start):
    def refusal(**entry):
        session = start("serve", "--policy", scripted(resources("a://b"), pin=False, keys=keys, **entry))
        return session.request("resources/read", {"uri": "a://b"})["error"]["message"]

    keys = {"filesystem": {}, "files": {"read": ["out"]}}
    assert "policy pin" in refusal()
    said = refusal(env={"TOKEN": "${STOCKADE_TEST_UNSET}"})
    assert "'other' is out of service" in said and "policy pin" not in said
