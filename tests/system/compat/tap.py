"""A relay in front of a daemon, which notes the frames and messages that pass."""

import json
import socket
import threading
from contextlib import suppress

from tests.support.wire import HEADER, MAGIC, MESSAGE
from tests.system.compat.facts import shape

# Whether these are sent is a matter of timing.
NOTICES = {"progress", "queued", "ping"}
# A client's messages that do not begin a request.
WITHIN_A_REQUEST = {"folder", "link", "file", "commit", "abort", "read", "suspect", "confirm"}


class Tap:
    def __init__(self, daemon):
        self.facts = set()
        self._port = daemon.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for sock in self._sockets:
            with sock, suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                self._sockets.append(far := socket.create_connection(("127.0.0.1", self._port)))
                requests = []
                for way in (("client", near, far), ("server", far, near)):
                    way[2].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=(*way, requests), daemon=True).start()

    def _relay(self, sender, source, sink, requests):
        with suppress(OSError), source.makefile("rb") as stream:
            sink.sendall(stream.read(len(MAGIC)))
            while len(header := stream.read(HEADER.size)) == HEADER.size:
                kind, length, _, _ = HEADER.unpack(header)
                payload = stream.read(length)
                self.facts.add(f"wire: the {sender} sends frames of kind {kind}")
                if kind == MESSAGE and len(payload) == length:
                    self._note(sender, json.loads(payload), requests)
                sink.sendall(header + payload)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def _note(self, sender, message, requests):
        if (kind := message["type"]) in NOTICES:
            return
        # The protocol lets a null be left out, and a client may also leave out what is not set.
        if sender == "client":
            if kind not in WITHIN_A_REQUEST:
                requests.append(kind)
            where, fields = f"the client's {kind}", {k: v for k, v in message.items() if v}
        else:
            where = f"the server's {kind} to {requests[-1]}"
            fields = {k: v for k, v in message.items() if v is not None}
        self.facts.update(shape(f"wire: {where}", fields))
