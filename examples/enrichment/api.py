"""A stand-in for a paid API. GET /companies/N describes company N, at most 50 times a second."""

import collections
import json
import math
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECTORS = ("energy", "farming", "health", "retail", "software")


class Api(ThreadingHTTPServer):
    """Answers 429 to a call that has `limit` answered calls in the second before it."""

    request_queue_size = 256

    def __init__(self, port=0, limit=50):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers = collections.Counter()
        self.connections = 0
        self._recent = collections.deque([-math.inf] * limit, maxlen=limit)
        self._lock = threading.Lock()

    def process_request(self, request, address):
        self.connections += 1
        super().process_request(request, address)

    def answer(self, company):
        """The status, headers and body of the answer."""
        with self._lock:
            now = time.monotonic()
            if (wait := self._recent[0] + 1 - now) > 0:
                status, headers, body = 429, {"Retry-After": math.ceil(wait)}, {"error": "too many requests"}
            elif company.isdigit():
                number = int(company)
                status, headers, body = 200, {}, {"sector": SECTORS[number % 5], "staff": number * 37 % 900}
            else:
                status, headers, body = 404, {}, {"error": "no such company"}
            if status != 429:
                self._recent.append(now)
            self.answers[status] += 1
        return status, headers, body


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        status, headers, body = self.server.answer(self.path.rpartition("/")[2])
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            **headers,
            "Content-Type": "application/json",
            "Content-Length": len(data),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    with Api(int(sys.argv[1]) if sys.argv[1:] else 8750) as api:
        print(api.url, flush=True)
        api.serve_forever()
