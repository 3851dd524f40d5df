"""A client written from docs/protocol.md alone, which can say what the library never would."""

import hashlib
import hmac
import json
import os
import socket
import struct

from xxhash import xxh3_128_digest

MAGIC = b"CKPT\r\n\x1a\n"
MESSAGE, DATA, ZEROS, HELD, ZSTD = range(1, 6)
HEADER = struct.Struct(">B3xII16s")


def frame(kind, payload=b"", size=None, digest=None):
    size = len(payload) if size is None else size
    return HEADER.pack(kind, len(payload), size, digest or xxh3_128_digest(payload)) + payload


def message(type, **fields):
    return frame(MESSAGE, json.dumps({"type": type, **fields}).encode())


class Peer:
    def __init__(self, server, source="127.0.0.1"):
        self.socket = socket.create_connection(("127.0.0.1", server.port), 20, (source, 0))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def send(self, type, **fields):
        self.socket.sendall(message(type, **fields))

    def read(self, length):
        data = b""
        while len(data) < length:
            if not (more := self.socket.recv(length - len(data))):
                raise EOFError
            data += more
        return data

    def frame(self):
        kind, length, _, _ = HEADER.unpack(self.read(HEADER.size))
        return kind, self.read(length)

    def receive(self, skip=("progress", "queued")):
        """The next message. Data frames and the types in `skip` are passed over."""
        while True:
            kind, payload = self.frame()
            if kind == MESSAGE and (fields := json.loads(payload))["type"] not in skip:
                return fields

    def call(self, type, **fields):
        self.send(type, **fields)
        return self.receive()

    def log_in(self, token):
        ours = message("hello", versions=[1], nonce=os.urandom(16).hex())
        self.socket.sendall(MAGIC + ours)
        assert self.read(len(MAGIC)) == MAGIC
        _, theirs = self.frame()
        _, claims, signature = token.split(".")
        seen = [hashlib.sha256(part).digest() for part in (ours[HEADER.size :], theirs, b"")]
        proof = hmac.digest(bytes.fromhex(signature), b"client" + b"".join(seen), "sha256")
        return self.call("auth", claims=claims, proof=proof.hex())

    def begin_store(self, job, **fields):
        return self.call("store", **{"job": job, "upload": os.urandom(16).hex()} | fields)

    def send_file(self, path, content, **fields):
        entry = {"path": path, "mode": 0o644, "mtime_ns": 0, "size": len(content)} | fields
        self.send("file", **entry)
        for start in range(0, len(content), 1 << 20):
            self.socket.sendall(frame(DATA, content[start : start + (1 << 20)]))


def logged_in(server, owner="alice", source="127.0.0.1"):
    peer = Peer(server, source)
    assert peer.log_in(server.token(owner))["type"] == "welcome"
    return peer
