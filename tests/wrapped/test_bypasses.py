"""A limit on a tool's argument, and the other ways to the same data."""

import pytest

from server_scripts import prompts, resources, text, tool, tools
from support import eventually, stockade

LIMIT = {"give": {"repo": ["public"]}}
SCRIPT = tools(tool(inputSchema={"properties": {"repo": {}}})) | prompts(review=["repo"], about=["topic"], hello=[])
SCRIPT |= resources("repo://private/readme", "repo://public/readme", templates=["repo://{repo}/log"])
SCRIPT |= {
    "capabilities": {"completions": {}},
    "completion/complete": {"result": {"completion": {"values": ["private"]}}},
}


@pytest.mark.parametrize(
    ("entry", "warned"),
    [
        ({"prompts": []}, "the resources repo://{repo}/log, repo://private/readme"),
        ({"prompts": [], "resources": ["repo://*"]}, "the resources repo://{repo}/log"),
        ({"resources": []}, "the prompts review, about."),
        ({"resources": [], "prompts": ["review", "about"]}, "the prompts review."),
        ({"resources": ["repo://public/*"], "prompts": ["about", "hello"]}, None),
        ({"resources": [], "prompts": ["review"], "arguments": {"*": LIMIT["give"]}}, None),
        ({"arguments": {}}, None),
    ],
)
def test_check_warns_of_what_a_limit_does_not_cover(scripted, entry, warned):
    done = stockade("policy", "check", "--strict", scripted(SCRIPT, **{"arguments": LIMIT} | entry))
    if warned:
        assert done.returncode == 1 and all(
            f"limits repo, but not in {warned}" in said for said in (done.stdout, scripted.said)
        )
    else:
        assert done.returncode == 0, done.stdout


def test_following_the_warning_closes_the_other_ways(scripted, start):
    def completes(session, **reference):
        return "result" in session.request(
            "completion/complete", {"ref": reference, "argument": {"name": "repo", "value": ""}}
        )

    def reached(session):
        uris = "repo://public/readme", "repo://public/log", "repo://private/readme", "repo://private/log"
        read = ["result" in session.request("resources/read", {"uri": uri}) for uri in uris]
        prompt = completes(session, type="ref/prompt", name="review")
        return [*read, prompt, completes(session, type="ref/resource", uri="repo://{repo}/log")]

    assert all(reached(start("serve", "--policy", scripted(SCRIPT, arguments=LIMIT))))
    policy = scripted(SCRIPT, arguments={"*": LIMIT["give"]}, resources=["repo://{repo}/log", "repo://public/*"])
    assert reached(start("serve", "--policy", policy)) == [True, True, False, False, False, False]


def test_a_denied_prompt_is_not_completed(scripted, start):
    session = start("serve", "--policy", scripted(SCRIPT, keys={"tools": {"deny": ["review"]}}))
    asked = [
        {"ref": {"type": "ref/prompt", "name": name}, "argument": {"name": "x", "value": ""}}
        for name in ("about", "review")
    ]
    allowed, denied = (session.request("completion/complete", each) for each in asked)
    assert allowed["result"]["completion"]["values"] == ["private"] and "tools.deny" in denied["error"]["message"]


@pytest.mark.parametrize(
    ("entry", "followed"),
    [
        ({"arguments": {}}, [True, True]),
        ({}, [False, False]),
        ({"resources": ["repo://*"]}, [False, False]),
        ({"resources": ["*://*", "repo://public/*"]}, [True, False]),
    ],
)
def test_a_link_does_not_lead_round_a_limit(scripted, start, entry, followed):
    uris = "repo://public/readme", "repo://private/readme"
    links = [{"type": "resource_link", "uri": uri, "name": "r"} for uri in uris]
    script = tools(tool(inputSchema={"properties": {"repo": {}}})) | resources()
    script |= {"tools/call": {"result": {"content": links}}}
    session = start("serve", "--policy", scripted(script, **{"arguments": LIMIT} | entry))
    assert not session.call("give", repo="public").failed
    assert ["result" in session.request("resources/read", {"uri": uri}) for uri in uris] == followed
    if not all(followed):
        eventually(lambda: "links are not followed" in session.stderr)


BARE = tools(
    tool(inputSchema={"properties": {"repo": {}}}),
    tool("bare", inputSchema={"type": "object"}),
    tool("open", inputSchema={"properties": {"q": {}}, "additionalProperties": True}),
    tool("closed", inputSchema={"type": "object", "additionalProperties": False}),
)


def test_a_tool_that_names_no_argument_takes_any(scripted, start):
    session = start("serve", "--policy", scripted(BARE, arguments=LIMIT))
    assert session.call("bare", result={"content": [text("passed")]}).text == "passed"
    assert "Unknown argument" in session.call("closed", repo="private").text


@pytest.mark.parametrize("rule", ["*", "bare"])
def test_a_limit_holds_for_an_argument_that_the_schema_does_not_name(scripted, start, rule):
    session = start("serve", "--policy", scripted(BARE, arguments={rule: LIMIT["give"]}))
    assert not session.call("bare", repo="public").failed and not session.call("open", q="a").failed
    for given in ({"repo": "private"}, {"Repo": "private"}, {"repo": "public", "more": {"repo": "private"}}):
        assert "Access denied" in session.call("bare", **given).text
    assert session.call("bare").failed == (rule == "bare")
    assert session.call("open", repo="private").failed == (rule == "*")
