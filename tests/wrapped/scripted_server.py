"""An MCP server that answers from a JSON file.

A key there is a method, with or without a space and the request's name, URI or cursor. Its value has a `result` or an
`error`, and perhaps notifications to send `first`. A tool with no answer gives the `result` among its arguments.
At the end of its input, the server appends "saved" to each path in `saves`, and then ends. If it `lingers`, it
empties that file and waits.
"""

import json
import signal
import sys


def send(message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(script, method, params):
    subject = next((params[key] for key in ("name", "uri", "cursor") if key in params), None)
    if found := script.get(f"{method} {subject}") or script.get(method):
        return dict(found)
    if method == "initialize":
        able = {key.split("/")[0]: {} for key in script if key.endswith("/list")} | script.get("capabilities", {})
        hello = {"protocolVersion": "2025-11-25", "capabilities": able, "instructions": script.get("instructions")}
        return {"result": hello}
    if method == "tools/call" and "read" in params["arguments"]:
        with open(params["arguments"]["read"]) as file:
            return {"result": {"content": [{"type": "text", "text": file.read()}]}}
    if method == "tools/call" and "hang" in params["arguments"]:
        with open(params["arguments"]["hang"], "w"):
            signal.pause()
    if method == "tools/call":
        return {"result": params["arguments"].get("result", {"content": []})}
    return {"error": {"code": -32601, "message": "Method not found"}}


def main():
    with open(sys.argv[1]) as file:
        script = json.load(file)
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(script, request["method"], request["params"])
            for notification in reply.pop("first", []):
                send(notification | {"params": request["params"].get("_meta", {}) | notification["params"]})
            send({"id": request["id"], **reply})
    for path in script.get("saves", []):
        with open(path, "a") as file:
            file.write("saved")
    if path := script.get("lingers"):
        with open(path, "w"):
            signal.pause()


if __name__ == "__main__":
    main()
