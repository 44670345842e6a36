"""Listens on the links between masters and nodes, as a switch between them could."""

import socket
import struct
from contextlib import contextmanager, suppress

from benchmarks.soak.cluster import PLANTED, PRIVATE_WORDS
from benchmarks.soak.watches import repeating

_EVERY_PROTOCOL, _IPV4, _TCP = 3, b"\x08\x00", 6
_ETHERNET_BYTES = 14


class WireWatch:
    def __init__(self, cluster):
        self._cluster = cluster
        self.route_bytes = 0
        self.leaks = set()
        # The fake hub speaks plain HTTP over the same links, which shows that a secret would be seen.
        self.saw_hub_token = False

    @contextmanager
    def listening(self):
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_EVERY_PROTOCOL)) as tap:
            tap.settimeout(0.5)
            tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
            with repeating(lambda: self._receive(tap), 0):
                yield

    def _receive(self, tap):
        with suppress(TimeoutError):
            frame, (device, *_) = tap.recvfrom(1 << 17)
            if device.startswith("to-") and frame[12:14] == _IPV4 and frame[23] == _TCP:
                self._scan(frame)

    def _scan(self, frame):
        ports = struct.unpack_from(">HH", frame, _ETHERNET_BYTES + 4 * (frame[_ETHERNET_BYTES] & 15))
        if set(ports).isdisjoint(self._cluster.route_ports):
            self.saw_hub_token |= PLANTED["hub"].encode() in frame
            return
        self.route_bytes += len(frame)
        secrets = (PRIVATE_WORDS, *self._cluster.secrets)
        self.leaks.update(f"{secret} on the wire" for secret in secrets if secret.encode() in frame)
