"""The reference server that uses every feature, bare and wrapped, message by message."""

import asyncio
import base64
import json
import re
from contextlib import ExitStack

import pytest

from harness import node_server
from stockade.attacks.session import Session
from support import STOCKADE, eventually, sdk, stockade, write_policy

HEADING = "These instructions are from the server 'all'.\n\n"
DATA = "data:text/plain,hello"  # this tool's default is a URL
CALLS = {
    "echo": [{"message": "a\tb \u200b \U0001f600"}, {"message": 5}],
    "get-annotated-message": [{"messageType": kind, "includeImage": True} for kind in ("error", "success", "debug")],
    "get-resource-links": [{"count": 4}],
    "get-resource-reference": [{"resourceType": "Text"}, {"resourceType": "Blob"}, {"resourceId": -1}],
    "get-structured-content": [{"location": "Chicago"}],
    "get-sum": [{"a": 1.5, "b": 2}],
    "get-tiny-image": [{}],
    "gzip-file-as-resource": [{"data": DATA, "outputType": kind} for kind in ("resource", "resourceLink")],
    "toggle-simulated-logging": [{}, {}],
    "toggle-subscriber-updates": [{}, {}],
    "trigger-long-running-operation": [{"duration": 0.03, "steps": 3}],
}
PROMPTS = {
    "simple-prompt": [{}],
    "args-prompt": [{"city": "Oslo"}, {"city": "Austin", "state": "Texas"}],
    "completable-prompt": [{"department": "Sales", "name": "Eve"}],
    "resource-prompt": [{"resourceType": kind, "resourceId": "2"} for kind in ("Text", "Blob", "Neither")],
}

# All that is meant to differ. Each turns what the bare server says into what the wrapped one says.
TOOL_DIFFERENCES = {
    "the policy gives the annotations": lambda tool: tool.update(
        annotations={"readOnlyHint": False, "openWorldHint": True, "destructiveHint": True, "idempotentHint": False}
    ),
    "a task is called like any other tool": lambda tool: tool.pop("execution"),
    "`$schema` goes where it makes no difference": lambda tool: tool["inputSchema"].pop("$schema"),
    "a closed output schema allows a notice": lambda tool: (
        tool.get("outputSchema", {}).get("properties", {}).update(stockadeNotice={"type": "string"})
    ),
}
RESULT_DIFFERENCES = {"`isError` is spelt out": lambda result: result.setdefault("isError", False)}
CAPABILITY_DIFFERENCES = {
    "log messages go to stderr": lambda able: able.pop("logging"),
    "a call waits for its task": lambda able: able.pop("tasks"),
    "there are no subscriptions": lambda able: able["resources"].update(subscribe=False),
}


def changed(message, differences):
    for change in differences.values():
        change(message)
    return message


def timeless(value):
    """Its dynamic resources tell the time."""
    if isinstance(value, dict):
        if "blob" in value and "/dynamic/" in value["uri"]:
            value = value | {"blob": base64.b64decode(value["blob"]).decode()}
        return {key: timeless(item) for key, item in value.items()}
    if isinstance(value, list):
        return [timeless(item) for item in value]
    return re.sub(r"created at .*", "", value) if isinstance(value, str) else value


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    entry = {"command": node_server("server-everything", "2026.8.31"), "tools": ["*"], "prefix": ""}
    policy = write_policy(tmp_path_factory.mktemp("everything"), servers={"all": entry})
    done = stockade("policy", "pin", policy, "--yes")
    assert done.returncode == 0 and "subscribing to resources is left out" in done.stdout
    return policy


class Both:
    def __init__(self, bare, wrapped):
        self.bare, self.wrapped = bare, wrapped
        self.greetings = [session.initialize()["result"] for session in (bare, wrapped)]

    def ask(self, method, **params):
        replies = [timeless(session.request(method, params)) for session in (self.bare, self.wrapped)]
        return [reply.get("result") or {"error": reply["error"]} for reply in replies]

    def same(self, method, **params):
        bare, wrapped = self.ask(method, **params)
        assert wrapped == bare, (method, params)
        return bare


@pytest.fixture
def both(policy):
    commands = node_server("server-everything", "2026.8.31"), [*STOCKADE, "serve", "--policy", str(policy)]
    with ExitStack() as stack:
        yield Both(*(stack.enter_context(Session(command)) for command in commands))


def test_the_greeting(both):
    bare, wrapped = both.greetings
    assert wrapped["instructions"] == HEADING + bare["instructions"]
    wrapped["capabilities"].pop("experimental", None)
    assert wrapped["capabilities"] == changed(bare["capabilities"], CAPABILITY_DIFFERENCES)


def test_every_tool(both):
    bare, wrapped = both.bare.tools(), both.wrapped.tools()
    del wrapped["read_result"]
    assert list(wrapped.values()) == [changed(tool, TOOL_DIFFERENCES) for tool in bare.values()]
    assert bare.keys() == CALLS.keys() | {"get-env", "simulate-research-query"}  # those two follow
    for name, calls in CALLS.items():
        for arguments in calls:
            bare, wrapped = both.ask("tools/call", name=name, arguments=arguments)
            assert wrapped == changed(bare, RESULT_DIFFERENCES), name
            for block in bare["content"]:
                if block["type"] == "resource_link":
                    assert both.same("resources/read", uri=block["uri"])["contents"]
    bare, wrapped = (
        json.loads(each["content"][0]["text"]) for each in both.ask("tools/call", name="get-env", arguments={})
    )
    assert bare["HOME"] != wrapped["HOME"]
    eventually(lambda: re.search(r"'all' logs \w+: \w+.level.message", both.wrapped.stderr))


def test_a_tool_that_requires_a_task(both):
    call = {"name": "simulate-research-query", "arguments": {"topic": "pears"}}
    task = both.bare.request("tools/call", call | {"task": {}})["result"]["task"]
    wrapped = both.wrapped.request("tools/call", call)["result"]
    bare = both.bare.request("tasks/result", {"taskId": task["taskId"]})["result"]
    assert wrapped == {"content": bare["content"], "isError": False} and "pears" in bare["content"][0]["text"]


def test_progress(both):
    name = "trigger-long-running-operation"
    both.ask("tools/call", name=name, arguments=CALLS[name][0], _meta={"progressToken": "mine"})
    bare, wrapped = (
        [each["params"] for each in session.notifications if each["method"] == "notifications/progress"]
        for session in (both.bare, both.wrapped)
    )
    assert [each for each in wrapped if "Running for" not in each.get("message", "")] == bare and len(bare) == 3
    assert [each["progress"] for each in wrapped] == sorted({each["progress"] for each in wrapped})


def test_every_prompt(both):
    assert [prompt["name"] for prompt in both.same("prompts/list")["prompts"]] == list(PROMPTS)
    for name, calls in PROMPTS.items():
        for arguments in calls:
            both.same("prompts/get", name=name, arguments=arguments)
    reference = {"type": "ref/prompt", "name": "completable-prompt"}
    asked = {"argument": {"name": "name", "value": ""}, "context": {"arguments": {"department": "Sales"}}}
    assert "Eve" in both.same("completion/complete", ref=reference, **asked)["completion"]["values"]


def test_every_resource(both):
    for resource in both.same("resources/list")["resources"]:
        assert both.same("resources/read", uri=resource["uri"])["contents"]
    for template in both.same("resources/templates/list")["resourceTemplates"]:
        uri = template["uriTemplate"]
        assert both.same("resources/read", uri=uri.format(resourceId=3))["contents"]
        assert both.same("resources/read", uri=uri.format(resourceId="x"))["error"]
        asked = {"ref": {"type": "ref/resource", "uri": uri}, "argument": {"name": "resourceId", "value": "7"}}
        assert both.same("completion/complete", **asked)["completion"]["values"] == ["7"]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_the_official_client_takes_all_of_it(policy, mode):
    reports = []

    async def report(progress, total, message):
        reports.append((progress, total))

    async def main():
        async with sdk("serve", "--policy", policy, mode=mode) as client:
            assert client.instructions.startswith(HEADING)
            for name, calls in CALLS.items():
                assert not (await client.call_tool(name, calls[0], progress_callback=report)).is_error

    asyncio.run(main())
    assert (1, 3) in reports
