"""As much of Google Cloud Storage's JSON API as Arrow's driver uses, served on loopback.

It runs as a process of its own, because the driver makes some requests while holding the GIL. Every
bucket exists but `no-such-bucket`. An object named `busy` is overwritten whenever it is described.
"""

import itertools
import json
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_PAGE = 5  # small, so that listings take several pages
_NOT_FOUND = 404, {"error": {"code": 404, "message": "Not Found"}}


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.buckets = defaultdict(dict)
        """For each bucket, each object's generation and content."""
        self.uploads, self.numbers = {}, itertools.count(1)

    def describe(self, bucket, name):
        generation, content = self.buckets[bucket][name]
        if name == "busy":
            self.buckets[bucket][name] = next(self.numbers), content
        return {"bucket": bucket, "name": name, "generation": generation, "size": len(content)}

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # the driver drops unread downloads
            super().handle_error(request, client_address)


@contextmanager
def serving():
    """Yields the server's address."""
    with subprocess.Popen([sys.executable, "-P", __file__], stdout=subprocess.PIPE) as server:
        try:
            yield server.stdout.readline().decode().strip()
        finally:
            server.kill()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket, objects, name = re.search(r"/b/([^/]+)(/o)?/?(.*)", url.path).groups()
        query = dict(parse_qsl(url.query))
        if "Authorization" in self.headers:
            self.reply(401, {"error": {"code": 401, "message": "Tests must send no credentials."}})
        elif bucket == "no-such-bucket":
            self.reply(*_NOT_FOUND)
        elif self.command in ("POST", "PUT"):
            self.reply(*self.upload(bucket, query, body))
        elif name:
            self.reply(*self.object(bucket, unquote(name), query))
        else:
            self.reply(200, self.listing(bucket, query) if objects else {"name": bucket})

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def upload(self, bucket, query, body):
        """An object appears only when the last part of its resumable upload has arrived."""
        server = self.server
        if self.command == "POST":
            number = str(next(server.numbers))
            server.uploads[number] = query.get("name") or json.loads(body)["name"], bytearray()
            return 200, {}, {"Location": f"{server.address}/upload/b/{bucket}/o?id={number}"}
        name, content = server.uploads[query["id"]]
        content += body
        if self.headers["Content-Range"].endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
        server.buckets[bucket][name] = next(server.numbers), bytes(content)
        return 200, server.describe(bucket, name)

    def object(self, bucket, name, query):
        generation, content = self.server.buckets[bucket].get(name, (None, b""))
        if generation is None or int(query.get("generation", generation)) != generation:
            return _NOT_FOUND  # an overwritten generation is gone
        if self.command == "DELETE":
            del self.server.buckets[bucket][name]
            return 204, b""
        if query.get("alt") != "media":
            return 200, self.server.describe(bucket, name)
        first, last = re.search(r"(\d+)-(\d*)", self.headers.get("Range", "0-")).groups()
        return 200, content[int(first) : int(last) + 1 if last else None]

    def listing(self, bucket, query):
        prefix, start = query.get("prefix", ""), int(query.get("pageToken", 0))
        names = sorted(
            name for name in list(self.server.buckets[bucket]) if name.startswith(prefix)
        )
        page = {"items": [], "prefixes": []}
        for name in names[start : start + _PAGE]:
            child, slash, rest = name.removeprefix(prefix).partition("/")
            if "delimiter" in query and slash:
                page["prefixes"].append(f"{prefix}{child}/")
            if "delimiter" not in query or not rest:
                page["items"].append(self.server.describe(bucket, name))
        return page | ({"nextPageToken": str(start + _PAGE)} if names[start + _PAGE :] else {})

    def reply(self, status, content, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    with Server() as served:
        print(served.address, flush=True)
        served.serve_forever()
