"""A server that keeps each request that it is sent, and refuses it."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REFUSAL = b'{"type": "error", "error": {"type": "invalid_request_error", "message": "It is only recorded."}}'


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(400)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(REFUSAL)

    def log_message(self, *_):
        pass


class Recorder(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # the path and the body of each

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
