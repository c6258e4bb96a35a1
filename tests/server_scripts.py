"""Parts of a script for `wrapped/scripted_server.py`."""

ANY = {"type": "object", "additionalProperties": True}


def tool(name="give", **fields):
    return {"name": name, "inputSchema": ANY, **fields}


def tools(*definitions, **more):
    return {"tools/list": {"result": {"tools": list(definitions) or [tool()], **more}}}


def prompts(**arguments):
    listed = [{"name": name, "arguments": [{"name": each} for each in names]} for name, names in arguments.items()]
    return {"prompts/list": {"result": {"prompts": listed}}}


def resources(*uris, templates=()):
    listed = [{"uriTemplate": uri, "name": "t"} for uri in templates]
    return {
        "resources/list": {"result": {"resources": [{"uri": uri, "name": "r"} for uri in uris]}},
        "resources/templates/list": {"result": {"resourceTemplates": listed}},
        "resources/read": {"result": {"contents": [{"uri": "any://", "text": "contents"}]}},
    }


def text(words):
    return {"type": "text", "text": words}
