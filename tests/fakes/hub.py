"""The model hub's API, with a second port as its CDN, and faults on demand.

A fault is taken from `faults` by each request for a large file: "cut", "stall", "corrupt", "ignore_range",
"too_long", a status, or an Event that holds the transfer at its half until it is set.

`python hub.py HOST PORT FOLDER` serves that folder as acme/m, and prints each transfer.
"""

import hashlib
import json
import re
import sys
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

EXPIRED_TOKEN = "hf_expired"
PEEK_BYTES = 4 * 1024**2  # A range that is asked to end within these is taken for a read of a header.
PAGE = 3  # entries in one page of a listing


def is_large(path):
    return path.endswith((".gguf", ".safetensors"))


def entry(path, data):
    listed = {"type": "file", "path": path, "size": len(data)}
    if is_large(path):
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
        return {**listed, "oid": hashlib.sha1(path.encode()).hexdigest(), "lfs": lfs}
    return {**listed, "oid": hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()}


class FakeHub:
    def __init__(self, host="127.0.0.1", port=0):
        self.faults = deque()
        self.tokens = {}  # by gated repository
        self.transfers = []  # the path and the first byte of each that began
        self.peeks = []  # the path of each read of a header
        self.on_request = lambda start, end: None  # It is told each range of a file, and may return a fault.
        self.rate_limits = deque()  # seconds; each makes one request of any kind a 429
        self.tokens_at_cdn = []
        self.closing = threading.Event()
        self.commits, self.heads = {}, {}
        self._servers = [ThreadingHTTPServer((host, each), Handler) for each in (port, 0)]
        self.url, self.cdn = (f"http://{host}:{server.server_port}" for server in self._servers)
        self.env = {"HF_ENDPOINT": self.url, "HF_TOKEN": ""}
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.closing.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, repository, files):
        """A new commit on its main branch."""
        commit = hashlib.sha1(f"{repository} {len(self.commits)}".encode()).hexdigest()
        self.commits[repository, commit] = files, [entry(path, data) for path, data in files.items()]
        self.heads[repository] = commit
        return commit

    def hold(self):
        """The next transfer stops half way until the event is set."""
        self.faults.append(gate := threading.Event())
        return gate


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        found = re.fullmatch(
            r"(/api/models|/cdn|)/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", url.path
        )
        prefix, repository, verb, revision, path = map(unquote, found.groups()) if found else [""] * 5
        commit = hub.heads.get(repository) if revision == "main" else revision
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if hub.rate_limits:
            return self.reply(429, headers={"RateLimit": f'"api";r=0;t={hub.rate_limits.popleft()}'})
        if token == EXPIRED_TOKEN:
            return self.reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        if repository not in hub.heads:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if (repository, commit) not in hub.commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files, listing = hub.commits[repository, commit]
        if prefix == "/cdn":
            hub.tokens_at_cdn += [token] if token else []
        elif hub.tokens.get(repository, token) != token:
            return self.reply(403 if token else 401, headers={"X-Error-Code": "GatedRepo"})
        if verb == "revision":
            return self.reply(200, json.dumps({"id": repository, "sha": commit}).encode())
        if verb == "tree":
            return self.send_page(listing, int(parse_qs(url.query).get("cursor", ["0"])[0]))
        if path not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if is_large(path) and not prefix:
            return self.reply(302, headers={"Location": f"{hub.cdn}/cdn{url.path}"})
        with suppress(ConnectionError):
            return self.send_file(path, files[path])

    def reply(self, status, body=b"", headers=None, length=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": length or len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def send_page(self, listing, start):
        # A mirror passes on the link to the real hub.
        link = f'<https://hub.invalid/?recursive=true&cursor={start + PAGE}>; rel="next"'
        page = json.dumps(listing[start : start + PAGE]).encode()
        self.reply(200, page, {"Link": link} if listing[start + PAGE :] else {})

    def send_file(self, path, data):
        hub, fault = self.server.hub, None
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start = int(asked[1]) if asked else 0
        end = min(int(asked[2]) + 1, len(data)) if asked and asked[2] else len(data)
        is_peek = asked and asked[2] and end <= PEEK_BYTES
        with suppress(IndexError):
            takes_fault = is_large(path) and not is_peek
            fault = hub.on_request(start, end) or (hub.faults.popleft() if takes_fault else None)
        if isinstance(fault, int):
            return self.reply(fault)
        if not asked and is_large(path):  # The real one does so for the largest files only.
            return self.reply(400)
        is_ranged = asked and fault != "ignore_range"
        start, end = (start, end) if is_ranged else (0, len(data))
        if is_peek:
            hub.peeks.append(path)
        else:
            hub.transfers.append((path, start))
            print(f"transfer of {path} from {start}.\n", end="", flush=True)
        body = memoryview(data)[start:end]
        if fault in ("corrupt", "too_long"):
            body = b"".join([body[:-1], bytes([body[-1] ^ 1])] if fault == "corrupt" else [body, b"more"])
        headers = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"} if is_ranged else {}
        half = len(body) // 2
        self.reply(206 if is_ranged else 200, body[:half], headers, len(body))
        if fault == "stall":
            self.connection.recv(1)  # until the client gives up
        while isinstance(fault, threading.Event) and not (fault.wait(0.1) or hub.closing.is_set()):
            pass
        if fault in ("cut", "stall"):
            self.close_connection = True
        else:
            self.wfile.write(body[half:])
        return None


def files_in(folder):
    return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir())}


if __name__ == "__main__":
    files = files_in(sys.argv[3])
    with FakeHub(sys.argv[1], int(sys.argv[2])) as served:
        served.publish("acme/m", files)
        print("serving", flush=True)
        served.closing.wait()
