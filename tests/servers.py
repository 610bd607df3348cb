"""A stand-in for an OpenAI-compatible server, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """Answers each request with `answer(request)`: a text, or a status and a body."""

    request_queue_size = 64

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer = answer
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client that has timed out has hung up."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = request["messages"][-1]["content"] if "messages" in request else request["prompt"]
        request |= {"text": text, "path": self.path, "key": self.headers["Authorization"]}
        request["headers"] = {
            name.lower(): value
            for name, value in self.headers.items()
            if name.lower().startswith(("x-", "openai-")) and "stainless" not in name.lower()
        }
        self.server.requests.append(request)
        answer = self.server.answer(request)
        status, body = says(answer) if isinstance(answer, str) else answer
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def says(content, finish_reason="stop", **more):
    """Every reply costs 100 input tokens and 10 output tokens."""
    choice = {"message": {"content": content, **more}, "text": content}
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    return 200, {"choices": [choice | {"finish_reason": finish_reason}], "usage": usage}


def refuses(message, status=400, **more):
    return status, {"error": {"message": message, **more}}
