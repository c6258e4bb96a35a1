"""A model that a test plays: it is served to a real client, and calls the tools that the test names."""

import itertools
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATIENCE_SECONDS = 120


class Model:
    """The client's requests wait here until the test answers them. Each subclass speaks one vendor's API."""

    def __init__(self, listener):
        self.requests, self.answers = queue.Queue(), queue.Queue()
        self.request = None  # the one that waits for an answer
        self._ids = (f"call_{number}" for number in itertools.count())
        self._server = ThreadingHTTPServer(listener.getsockname(), _Handler, bind_and_activate=False)
        self._server.socket.close()
        self._server.socket, self._server.model = listener, self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def wait(self):
        self.request = self.requests.get(timeout=PATIENCE_SECONDS)
        assert self.request, "the client ended early"

    def call(self, tool, /, **arguments):
        """What the client shows the model as the result. The tool need not be on offer: the model is hostile."""
        call_id = next(self._ids)
        self.answers.put(self.calling(call_id, tool, arguments))
        self.wait()
        return self.result(call_id)

    def finish(self):
        self.answers.put(self.saying("Done."))

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        model = self.server.model
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.partition("?")[0].endswith(model.path):
            self.send_error(404)
            return
        model.requests.put(request)
        events = model.answers.get()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *arguments):
        pass


def _text(content):
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


class Anthropic(Model):
    path = "/v1/messages"

    def tools(self):
        return {tool["name"] for tool in self.request["tools"]}

    def calling(self, call_id, tool, arguments):
        block = {"type": "tool_use", "id": call_id, "name": tool, "input": {}}
        return self._message(block, {"type": "input_json_delta", "partial_json": json.dumps(arguments)}, "tool_use")

    def saying(self, text):
        return self._message({"type": "text", "text": ""}, {"type": "text_delta", "text": text}, "end_turn")

    def _message(self, block, delta, reason):
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": next(self._ids), "role": "assistant", "model": self.request["model"], "usage": usage}
        return [
            {"type": "message_start", "message": {"type": "message", "content": [], **message}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
            {"type": "message_stop"},
        ]

    def result(self, call_id):
        contents = [message["content"] for message in self.request["messages"]]
        blocks = [block for content in contents if isinstance(content, list) for block in content]
        return next(_text(block["content"]) for block in blocks if block.get("tool_use_id") == call_id)


class OpenAI(Model):
    path = "/v1/responses"

    def tools(self):
        names = set()
        in_input = [tool for item in self.request["input"] for tool in item.get("tools", ())]  # for newer models
        for tool in self.request.get("tools", []) + in_input:
            if tool["type"] == "namespace":
                names |= {f"{tool['name']}__{member['name']}" for member in tool["tools"]}
            else:
                names.add(tool.get("name", tool["type"]))
        return names

    def calling(self, call_id, tool, arguments):
        namespace, _, name = tool.rpartition("__")
        item = {"call_id": call_id, "name": name, **({"namespace": namespace} if namespace else {})}
        if "freeform" in arguments:
            return self._response({"type": "custom_tool_call", "input": arguments["freeform"], **item})
        return self._response({"type": "function_call", "arguments": json.dumps(arguments), **item})

    def saying(self, text):
        return self._response(
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        )

    def _response(self, item):
        response = {"id": next(self._ids)}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        ]

    def result(self, call_id):
        items = self.request["input"]
        return next(_text(item["output"]) for item in items if item.get("call_id") == call_id and "output" in item)


class Google(Model):
    path = ":streamGenerateContent"

    def tools(self):
        return {tool["name"] for group in self.request["tools"] for tool in group["functionDeclarations"]}

    def calling(self, call_id, tool, arguments):
        return self._candidate({"functionCall": {"id": call_id, "name": tool, "args": arguments}})

    def saying(self, text):
        return self._candidate({"text": text})

    def _candidate(self, part):
        return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]

    def result(self, call_id):
        parts = self.request["contents"][-1]["parts"]
        return json.dumps(next(part["functionResponse"]["response"] for part in parts if "functionResponse" in part))
