"""A script can reach a wrapped tool's `structuredContent`."""

import json

from server_scripts import text, tool, tools


def test_it_is_added_unless_the_text_holds_it(scripted, start):
    schema = {"type": "object", "properties": {"count": {"type": "integer"}}}
    session = start("serve", "--policy", scripted(tools(tool(outputSchema=schema)), keys={"tools": {"mode": "code"}}))

    def value(words, data, **more):
        result = {"content": [text(words)], "structuredContent": data, **more}
        return session.call("execute_code", code=f"await give(result={result!r})").text

    assert value("Found some.", {"count": 3}) == 'Found some.\n{"count": 3}'
    assert '{"count": 3}' in value("It failed.", {"count": 3}, isError=True)
    for words, data in (
        (json.dumps({"count": 3}, indent=2), {"count": 3}),
        ("plain", {"result": "plain"}),
        ("[1, 2]", {"items": [1, 2]}),
        ("a\nb", {"result": ["a", "b"]}),
    ):
        assert value(words, data) == words
    assert "Its data is {'count': int}" in session.call("search_tools", query="give").text
