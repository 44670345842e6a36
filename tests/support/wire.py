"""Requests written by hand, for clients that hang up, stall or break the rules."""

import json
import socket

from tests.support.router import KEYS


def connect(router):
    host, _, port = router.settings["server"]["bind"].rpartition(":")
    return socket.create_connection((host, int(port)), timeout=30)


def head(path, role, *lines):
    lines = [
        f"POST {path} HTTP/1.1",
        "Host: 127.0.0.1",
        f"Authorization: Bearer {KEYS.get(role, role)}",
        *lines,
    ]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def send(router, body, path="/v1/chat/completions", role="inference"):
    """The open socket of a request whose reply nobody has read."""
    data, connection = json.dumps(body).encode(), connect(router)
    connection.sendall(head(path, role, f"Content-Length: {len(data)}") + data)
    return connection


def status(connection):
    return int(connection.recv(4096).split()[1])
