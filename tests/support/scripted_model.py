"""A model that follows a script, behind the APIs of Anthropic, OpenAI and Google.

It keeps what it was sent, which is all that a real model would have been shown.
"""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

LAST_WORD = "done"
_SILENCE_TIMEOUT_S = 30
_KEY_HEADERS = ("x-api-key", "x-goog-api-key", "authorization")


@dataclass(frozen=True)
class Call:
    """`namespace` is the group that an agent's client has put the tool in, such as `mcp__vm`."""

    tool: str
    arguments: dict = field(default_factory=dict)
    namespace: str | None = None


@dataclass(frozen=True)
class ToolResult:
    text: str
    # None where the API has no such flag.
    is_error: bool | None


class MessagesRequest:
    """A request to Anthropic's API, and the ways to answer it."""

    def __init__(self, body):
        self.body = body

    @property
    def results(self):
        return [
            ToolResult(_text(block.get("content", "")), block.get("is_error", False))
            for message in self.body["messages"]
            for block in _blocks(message["content"])
            if block["type"] == "tool_result"
        ]

    @property
    def prompt(self):
        """All the text but for tools and their results."""
        messages = (message["content"] for message in self.body["messages"])
        return "\n".join(map(_text, (self.body.get("system", ""), *messages)))

    def reply(self, step, number):
        if isinstance(step, Call):
            name = f"{step.namespace}__{step.tool}" if step.namespace else step.tool
            block = {
                "type": "tool_use",
                "id": f"toolu_{number}",
                "name": name,
                "input": step.arguments,
            }
        else:
            block = {"type": "text", "text": step}
        return {
            "id": f"msg_{number}",
            "type": "message",
            "role": "assistant",
            "model": self.body["model"],
            "content": [block],
            "stop_reason": "tool_use" if isinstance(step, Call) else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }

    @staticmethod
    def events(reply):
        (block,) = reply["content"]
        if block["type"] == "tool_use":
            empty = {**block, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty = {**block, "text": ""}
            delta = {"type": "text_delta", "text": block["text"]}
        stop = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
        return [
            {"type": "message_start", "message": {**reply, "content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": empty},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": reply["usage"]},
            {"type": "message_stop"},
        ]


class ResponsesRequest:
    """A request to OpenAI's API, and the ways to answer it."""

    def __init__(self, body):
        self.body = body

    @property
    def results(self):
        return [
            ToolResult(_text(item["output"]), None)
            for item in self.body["input"]
            if item.get("type") == "function_call_output"
        ]

    @property
    def prompt(self):
        """All the text but for tools and their results."""
        messages = (item["content"] for item in self.body["input"] if "role" in item)
        return "\n".join(map(_text, (self.body.get("instructions", ""), *messages)))

    def reply(self, step, number):
        if isinstance(step, Call):
            item = {
                "type": "function_call",
                "call_id": f"call_{number}",
                "namespace": step.namespace,
                "name": step.tool,
                "arguments": json.dumps(step.arguments),
            }
        else:
            content = [{"type": "output_text", "text": step}]
            item = {"type": "message", "role": "assistant", "content": content}
        return {"id": f"resp_{number}", "output": [item]}

    @staticmethod
    def events(reply):
        return [
            {"type": "response.created", "response": {"id": reply["id"]}},
            {"type": "response.output_item.done", "item": reply["output"][0]},
            {"type": "response.completed", "response": reply},
        ]


class GeminiRequest:
    """A request to Google's API, and the ways to answer it."""

    def __init__(self, body):
        self.body = body | {"stream": True}  # Its path says so.
        self._parts = [part for content in body["contents"] for part in content["parts"]]

    @property
    def results(self):
        responses = (
            p["functionResponse"]["response"] for p in self._parts if "functionResponse" in p
        )
        return [
            ToolResult(each.get("error") or each["output"], "error" in each) for each in responses
        ]

    @property
    def prompt(self):
        """All the text but for tools and their results."""
        return _text([*self.body["systemInstruction"]["parts"], *self._parts])

    def reply(self, step, number):
        if isinstance(step, Call):
            name = f"{step.namespace}_{step.tool}" if step.namespace else step.tool
            part = {"functionCall": {"name": name, "args": step.arguments}}
        else:
            part = {"text": step}
        content = {"role": "model", "parts": [part]}
        return {"candidates": [{"content": content, "finishReason": "STOP"}]}

    @staticmethod
    def events(reply):
        return [reply]


GEMINI_MODEL = "gemini-2.5-flash"
_APIS = {
    "/v1/messages": MessagesRequest,
    "/v1/responses": ResponsesRequest,
    f"/v1beta/models/{GEMINI_MODEL}:streamGenerateContent": GeminiRequest,
}


def _event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(content):
    return "\n".join(block["text"] for block in _blocks(content) if "text" in block)


class ScriptedModel:
    def __init__(self, url, script):
        self.url = url
        # Those of the main conversation. The last one holds every result.
        self.requests = []
        # The key or token of every request, as its header had it.
        self.keys = []
        self.failures = []
        self._script = list(script)

    def answer(self, request):
        """The place in the script is read off the request, so a client's retry skips nothing."""
        if not request.body.get("tools"):  # A client's own errand, such as to title the session.
            return request.reply(LAST_WORD, "aside")
        self.requests.append(request)
        place = len(request.results)
        step = self._script[place] if place < len(self._script) else LAST_WORD
        return request.reply(step(request) if callable(step) else step, place)


class _Handler(BaseHTTPRequestHandler):
    timeout = _SILENCE_TIMEOUT_S

    def do_GET(self):
        """As for an account with no managed settings. Claude Code retries a 501 for 20 s."""
        self.send_error(404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = urlsplit(self.path).path
        if path == "/v1/messages/count_tokens":
            self._send_json({"input_tokens": len(body) // 4})
        elif path in _APIS:
            self._converse(_APIS[path], body)
        else:
            self.send_error(404)

    def _converse(self, api, body):
        self.server.model.keys.append(next(filter(None, map(self.headers.get, _KEY_HEADERS)), None))
        try:
            request = api(json.loads(body))
            reply = self.server.model.answer(request)
        except Exception as error:
            self.server.model.failures.append(error)
            self.send_error(400)  # Clients would retry a 500.
            return
        if request.body.get("stream"):
            self._send("text/event-stream", "".join(map(_event, api.events(reply))))
        else:
            self._send_json(reply)

    def _send_json(self, value):
        self._send("application/json", json.dumps(value))

    def _send(self, content_type, text):
        body = text.encode()
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_model(listener, script):
    """Serve on a listening socket, which is closed afterwards. What a step raised is raised then.

    A step is a `Call`, a text that ends the conversation, or a function that takes the request so
    far and returns either. After the last step the model says `LAST_WORD`.
    """
    host, port = listener.getsockname()
    model = ScriptedModel(f"http://{host}:{port}", script)
    with ThreadingHTTPServer(None, _Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket, server.model = listener, model
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield model
        finally:
            server.shutdown()
            if model.failures:
                raise model.failures[0]
