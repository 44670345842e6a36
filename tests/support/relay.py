"""A TCP relay that a test can cut, stall or listen to."""

import socket
import threading
from contextlib import contextmanager, suppress

from tests.support.processes import free_port


class Relay:
    def __init__(self, target, edit=bytes):
        """`edit` may change what goes to the target."""
        self._edit = edit
        self.carried = bytearray()  # in both directions
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", free_port()))
        self._sockets = []
        self._gates = []  # one for each connection, set while its bytes may pass
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._sockets.append(self._listener)
        self.cut()

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def stalled(self, number):
        """Holds back the bytes of one connection, counted from 0 in the order that they were made."""
        self._gates[number].clear()
        try:
            yield
        finally:
            self._gates[number].set()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._sockets += [near, far]
                self._gates.append(gate := threading.Event())
                gate.set()
                for pair in ((near, far, self._edit), (far, near, bytes)):
                    threading.Thread(target=_pump, args=(*pair, gate, self.carried), daemon=True).start()


def _pump(source, sink, edit, gate, carried):
    with suppress(OSError):
        while data := source.recv(65536):
            gate.wait()
            carried += data
            sink.sendall(edit(data))
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
