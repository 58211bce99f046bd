"""What the stand-ins for Google's APIs share."""

import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote


class Refusal(Exception):
    """Its arguments are a status and a message."""


def as_json(message):
    return json.loads(type(message).to_json(message))


class Handler(BaseHTTPRequestHandler):
    def route(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        try:
            status, answer = 200, self.server.answer(f"{self.command} {unquote(path)}", query, body)
        except Refusal as refusal:
            status, message = refusal.args
            answer = {"error": {"code": status, "message": message}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = route

    def log_message(self, *_):
        pass


class Routed(ThreadingHTTPServer):
    """A route's method gets the pattern's groups, then the body if any. None is a 404."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.current = Counter(), threading.local()
        # By a method's name, what to answer in its place the next time.
        self.refusals = {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()

    def answer(self, asked, query, body):
        self.current.path, self.current.query = asked.partition(" ")[2], parse_qs(query)
        for pattern, method in self.routes():
            if match := re.fullmatch(pattern, asked):
                self.requests[method.__name__] += 1
                if refusal := self.refusals.pop(method.__name__, None):
                    raise Refusal(*refusal)
                if (answer := method(*match.groups(), *([body] if body else []))) is not None:
                    return answer
        raise Refusal(404, "Not found")
