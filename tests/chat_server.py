"""A server on loopback that speaks the OpenAI chat protocol, with whatever faults a test wants."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = object()
"""Closes the connection with no response."""


def completion(content, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice]}), {}


def texts_in(request):
    """The story and the endings in a request's prompt."""
    return json.loads(re.search(r"^\{$.*?^\}$", request["messages"][0]["content"], re.S | re.M)[0])


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append(request | {"headers": self.headers, "path": self.path})
            number = len(self.server.requests)
        if (response := self.server.respond(request, number)) is DROP:
            return
        status, body, headers = completion(response) if isinstance(response, str) else response
        with suppress(ConnectionError):  # the client gave up waiting
            self.send_response(status)
            usual = {"Content-Type": "application/json", "Content-Length": len(body.encode())}
            for name, value in (usual | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def chat_server(respond):
    """`respond(request, number)` returns a reply's text, a (status, body, headers), or DROP."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.respond, server.requests, server.lock = respond, [], threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
