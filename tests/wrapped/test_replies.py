"""What a server answers is passed on as it is, or left out with a word."""

import asyncio
import base64
import json
import re

import pytest

from server_scripts import prompts, resources, text, tool, tools
from support import eventually, sdk

DATA = base64.b64encode(b"\x89PNG" * 10).decode()
NOTES = {"audience": ["user"], "priority": 0.5, "lastModified": "2025-01-12T15:00:58Z"}
LINK = {"type": "resource_link", "uri": "a://made/1", "name": "n", "title": "T", "description": "D", "size": 3}
IMAGE = {"type": "image", "mimeType": "image/png", "data": DATA}
BLOCKS = [
    IMAGE,
    text("one") | {"annotations": NOTES},
    {"type": "resource", "resource": {"uri": "a://picture", "mimeType": "image/png", "blob": DATA}},
    text(""),
    {"type": "audio", "mimeType": "audio/ogg; codecs=opus", "data": DATA},
    {"type": "resource", "resource": {"uri": "a://page", "mimeType": 'text/html; charset="utf-8"', "text": "two"}},
    LINK,
    IMAGE,
]
CLOSED = {"type": "object", "properties": {"s": {"type": "string"}}, "additionalProperties": False}


def test_every_kind_of_block_keeps_its_fields_and_its_place(scripted, start):
    messages = [{"role": "assistant", "content": block} for block in BLOCKS]
    script = tools() | prompts(ask=[]) | {"prompts/get": {"result": {"messages": messages}}}
    session = start("serve", "--policy", scripted(script))
    for blocks in (BLOCKS, []):
        assert session.call("give", result={"content": blocks}).message["result"]["content"] == blocks
    assert session.request("prompts/get", {"name": "ask"})["result"] == {"messages": messages}

    odd = session.call("give", result={"content": [text("one"), {"type": "video", "data": DATA}], "_meta": {"a": 1}})
    assert odd.blocks == ["one", "Left out 1 blocks of an unknown kind."] and "has _meta" in session.stderr


def test_blocks_share_the_size_of_one_reply(scripted, start):
    limits = {"output_chars": 1000, "media_bytes": 60}
    session = start("serve", "--policy", scripted(tools(), keys={"limits": limits}))
    cut = session.call("give", result={"content": [text("a" * 900), IMAGE, text("b" * 900), IMAGE]})
    assert [block["type"] for block in cut.message["result"]["content"]] == ["text", "image", "text"]
    assert len(cut.text) == 1000 and "Cut at 1000" in cut.notice and "limits.media_bytes" in cut.notice
    handle = re.search(r'handle "(\w+)"', cut.notice)[1]
    assert session.call("read_result", handle=handle, offset=901).text == "b" * 900

    page = {"type": "resource", "resource": {"uri": "a://" + "u" * 50_000, "text": "short"}}
    blob = {"type": "resource", "resource": {"uri": "a://" + "u" * 50_000, "blob": ""}}
    for blocks in ([page], [blob], [LINK | {"title": "t", "name": "n" * 50_000}], [text("")] * 900):
        reply = session.call("give", result={"content": blocks})
        assert len(json.dumps(reply.message)) < 3000 and "limits.output_chars" in reply.blocks[-1]


def test_a_client_that_checks_the_output_schema_gets_notices_and_cut_replies(scripted):
    policy = scripted(tools(tool(outputSchema=CLOSED)), keys={"limits": {"output_chars": 1000}})

    async def main():
        async with sdk("serve", "--policy", policy) as client:
            results = [{"content": [text("t" * 2000)], "structuredContent": {"s": "s" * size}} for size in (1, 2000)]
            return [await client.call_tool("give", {"result": result}) for result in results]

    noticed, cut = asyncio.run(main())
    assert not noticed.is_error and "Cut at 1000" in noticed.structured_content["stockadeNotice"]
    assert cut.content[0].text == "t" * 1000 and "The call succeeded" in cut.content[1].text
    assert "read_result" in cut.content[1].text


def test_a_link_can_be_followed_within_the_policy(scripted, start):
    session = start("serve", "--policy", scripted(tools() | resources(), resources=["a://made/*"]))
    uris = ["a://made/1", "a://private/1", "a://made/../private/1"]
    assert "error" in session.request("resources/read", {"uri": uris[0]})
    session.call("give", result={"content": [LINK | {"uri": uri} for uri in uris]})
    read = ["result" in session.request("resources/read", {"uri": uri}) for uri in (*uris, "a://made/2")]
    assert read == [True, False, False, False]


@pytest.mark.parametrize(("code", "passed"), [(-32002, True), (7, True), (-32042, False)])
def test_an_error_keeps_its_code_and_data_unless_a_client_would_act_on_it(scripted, start, code, passed):
    error = {"code": code, "message": "m" * 5000, "data": {"why": "because"}}
    script = tools() | resources("a://b") | {"resources/read": {"error": error}, "tools/call": {"error": error}}
    session = start("serve", "--policy", scripted(script))
    given = session.request("resources/read", {"uri": "a://b"})["error"]
    assert given == error if passed else (given["code"] == -32603 and str(code) in given["message"])
    reply = session.call("give")
    assert reply.failed and reply.text == error["message"] and f'{code}, with the data {{"why"' in reply.notice


def test_reports_are_blanked_bounded_and_increasing(scripted, start):
    secret = "marker-of-the-token"
    steps = [{"progress": step, "total": 9, "message": f"at {secret}"} for step in (0, 2, 1)]
    first = [{"method": "notifications/progress", "params": params} for params in steps]
    first += [{"method": "notifications/message", "params": {"level": "info", "data": {"a": secret}}}] * 5000
    script = tools() | {"tools/call": {"first": first, "result": {"content": [text("done")]}}}
    session = start("serve", "--policy", scripted(script, env={"TOKEN": secret}))
    assert session.request("tools/call", {"name": "give", "_meta": {"progressToken": 5}})["result"]["content"]
    reports = [each["params"] for each in session.notifications if "total" in each["params"]]
    assert [round(each["progress"]) for each in reports] == [0, 2, 2] and reports[2]["progress"] > 2
    assert {(each["progressToken"], each["message"]) for each in reports} == {(5, "at ***")}
    eventually(lambda: "logs info" in session.stderr)
    assert "The rest are left out" in session.stderr and secret not in session.stderr
