"""Frames over one socket. Every wait is in slices, so that timeouts and cancellation hold."""

import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from ...model.blocks import BLOCK_SIZE, Buffer
from ...model.errors import CheckpointError, Unavailable, failure, reason
from ...model.fields import Fields, optional_count
from ...protocol import frames
from ...protocol.frames import NOTICES, Decoder, Header, expect, parse_error
from .retry import RetryPolicy

_READ_AHEAD = 64 << 10
_SEND_AT = 128 << 10
# A working server sends a notice every second, so this much silence means that it is gone.
SILENCE_SECONDS = 20.0
_ABORT_SECONDS = 2.0
_RESET_AT_CLOSE = struct.pack("ii", 1, 0)
_PING = frames.message_frame({"type": "ping"})


def _abort_code(error: BaseException) -> str | None:
    """The server keeps a user's slip or change of mind apart from the faults that it counts."""
    if type(error) in (BrokenPipeError, KeyboardInterrupt):  # `ckpt cat | head`, or Ctrl-C
        return "cancelled"
    if not isinstance(error, CheckpointError):
        return None
    wrong_path = (NotADirectoryError, IsADirectoryError, FileExistsError)
    return "invalid" if isinstance(error.__context__, wrong_path) else error.code


class Connection:
    """Raises Unavailable when the link fails, and the server's error when it sends one."""

    def __init__(
        self, sock: socket.socket, server: str, policy: RetryPolicy, patience: float
    ) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.server = server
        self.policy = policy
        self.hello: Fields = {}
        self.patience = patience
        """How long the server may be silent."""
        self.written = 0
        """How much of the current store the server has written."""
        self.run: int | None = None
        """The run that the server has named for the current store, if it has."""
        self.broken = False
        """Whether the link was reset or closed, which says nothing against the server."""
        self._would_block: tuple[type[OSError], ...] = (BlockingIOError,)
        self._encrypted = False
        self._decoder = Decoder()
        self._out = bytearray()
        self._poll = select.poll()
        self._poll.register(sock.fileno(), select.POLLIN)
        self._notice: Fields = {}
        self._read_ahead = _READ_AHEAD
        self._usable = True

    def reuse(self, policy: RetryPolicy) -> None:
        """Hand it to another call."""
        self.policy, self.written, self.run = policy, 0, None

    def use_tls(self, secured: socket.socket, would_block: tuple[type[OSError], ...]) -> None:
        self.socket, self._would_block, self._encrypted = secured, would_block, True

    def close(self) -> None:
        self._usable = False
        self.socket.close()

    def is_quiet(self) -> bool:
        """Whether an idle connection is still open, with nothing waiting on it."""
        return self._usable and not self._decoder and not self._ready(select.POLLIN, 0)

    def _ready(self, events: int, seconds: float) -> int:
        self._poll.modify(self.socket.fileno(), events)
        ready = self._poll.poll(seconds * 1000)
        return ready[0][1] if ready else 0

    def wait(self, events: int, silence: float = SILENCE_SECONDS) -> int:
        began = time.monotonic()
        while not (ready := self._ready(events, self.policy.wait_slice)):
            self.policy.check_waiting(self.server)
            if time.monotonic() - began > min(silence, self.patience):
                raise self._lost("it does not answer", broken=False)
            self.policy.warn_if_long(began, f"the server {self.server} does not answer")
        return ready

    def _lost(self, cause: str, broken: bool = True) -> Unavailable:
        self._usable, self.broken = False, broken
        if not broken:  # a frozen server must know, when it thaws, that we have gone elsewhere
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_CLOSE)
        return Unavailable(f"lost the connection to the server {self.server}: {cause}")

    def queue(self, data: Buffer) -> None:
        """Small frames gather until `flush`, or until they fill a packet or more."""
        if len(data) >= _SEND_AT:
            self.flush(more=True)
            self._send(data, 0)
        else:
            self._out += data
            if len(self._out) >= _SEND_AT:
                self.flush()

    def queue_message(self, message: Fields) -> None:
        self.queue(frames.message_frame({k: v for k, v in message.items() if v is not None}))

    def flush(self, more: bool = False) -> None:
        if self._out:
            data, self._out = self._out, bytearray()
            self._send(data, socket.MSG_MORE if more and not self._encrypted else 0)

    def _send(self, data: Buffer, flags: int) -> None:
        rest = memoryview(data)
        usable, self._usable = self._usable, False  # until the frame is whole
        while rest:
            try:
                rest = rest[self.socket.send(rest, flags) :]
                self.policy.active()
            except self._would_block:
                if self.wait(select.POLLIN | select.POLLOUT) & select.POLLIN:
                    self.take_notices()
            except OSError as error:
                self.take_notices()  # the server may have said why
                raise self._lost(reason(error)) from None
        self._usable = usable

    def take_notices(self) -> None:
        """Handle, without waiting, the notices or the error that have arrived."""
        self._receive_more(_READ_AHEAD, wait=False)
        while (whole := self._decoder.peek_frame()) and whole[0].kind == frames.MESSAGE:
            if not self._heed(frames.parse_message(*whole)):
                return
            self._decoder.take(frames.HEADER_SIZE + whole[0].length)

    def await_notices(self) -> None:
        self.flush()
        self.wait(select.POLLIN)
        self.take_notices()

    def _heed(self, message: Fields) -> bool:
        """Whether it was a notice, which needs no more."""
        if message["type"] == "error":
            self._usable = False
            raise parse_error(message)
        if message["type"] in ("queued", "ready"):
            self.run = optional_count(message, "run")
        if message["type"] not in NOTICES:
            return False
        if message["type"] == "queued":
            self.policy.meter.report("queued", optional_count(message, "position"))
        if message != self._notice:
            # A place in a queue that is being served is as good as moving data.
            served = message["type"] == "queued" and self._notice.get("type") == "queued"
            (self.policy.progressed if served else self.policy.active)()
        self._notice = message
        self.written = optional_count(message, "written") or self.written
        self.policy.check_waiting(self.server)
        return True

    def _receive(self, call: Callable[[], int], wait: bool = True) -> int:
        while True:
            try:
                got = call()
            except self._would_block:
                if not wait:
                    return 0
                self.wait(select.POLLIN)
                continue
            except OSError as error:
                raise self._lost(reason(error)) from None
            if not got:
                raise self._lost("it closed the connection")
            return got

    def _receive_more(self, most: int, wait: bool = True) -> None:
        def receive() -> int:
            self._decoder.feed(data := self.socket.recv(most))
            return len(data)

        self._receive(receive, wait)

    def greet(self, hello: bytes) -> bytes:
        """Exchange the magic and the hellos. Returns the server's hello as it was sent."""
        self.queue(frames.MAGIC + frames.data_frame(hello, frames.MESSAGE))
        self.flush()
        try:
            while not self._decoder.take_magic():
                self._receive_more(_READ_AHEAD)
        except CheckpointError as error:
            if error.code != "protocol":
                raise
            raise Unavailable(
                f"what answers at {self.server} is not a ckptserver; check the port", retry=False
            ) from None
        header, theirs = self.frame()
        self.patience = SILENCE_SECONDS
        self.hello = expect(frames.parse_message(header, theirs), "hello")
        return theirs

    def _payload(self, length: int) -> bytes:
        while (payload := self._decoder.take(length)) is None:
            self._receive_more(_READ_AHEAD)
        return payload

    def payload(self, length: int) -> bytearray:
        self.payload_into(memoryview(payload := bytearray(length)))
        return payload

    def payload_into(self, target: memoryview) -> None:
        filled = self._decoder.drain_into(target)
        while filled < len(target):
            filled += self._receive(partial(self.socket.recv_into, target[filled:]))
            self.policy.active()

    def frame(self) -> tuple[Header, bytes]:
        """The next frame that is no notice. Only a message comes with its payload read."""
        self.flush()
        while True:
            while (header := self._decoder.take_header()) is None:
                self._receive_more(self._read_ahead)
            # After a whole block another is likely, and that one should land in place, uncopied.
            self._read_ahead = frames.HEADER_SIZE if header.length == BLOCK_SIZE else _READ_AHEAD
            if header.kind != frames.MESSAGE:
                return header, b""
            payload = self._payload(header.length)
            if not self._heed(frames.parse_message(header, payload)):
                self.policy.active()
                return header, payload

    def message(self) -> Fields:
        return frames.parse_message(*self.frame())

    def offers(self, feature: str) -> bool:
        return feature in self.hello.get("features", ())

    def check_feature(self, feature: str) -> None:
        """For a field that an older server would ignore, and so do something else."""
        if not self.offers(feature):
            raise failure("unsupported", f"the server {self.server} lacks {feature}; upgrade it")

    def call(self, request: Fields, answer: str = "ok") -> Fields:
        self.queue_message(request)
        return expect(self.message(), answer)

    def manifest_chunks(self) -> Iterator[bytes]:
        """The contents of DATA frames, up to an `end`."""
        while (frame := self.frame())[0].kind == frames.DATA:
            frames.check_digest(frame[0], chunk := self.payload(frame[0].length))
            yield bytes(chunk)
        expect(frames.parse_message(*frame), "end")

    def ping(self) -> None:
        """Never waits or raises: the next real use finds any fault."""
        if self._usable and self._ready(select.POLLOUT, 0):
            with suppress(OSError):
                self._out += _PING  # behind the small frames that have gathered
                del self._out[: self.socket.send(bytes(self._out))]

    def abort(self, error: BaseException) -> None:
        """Tell the server why the transfer ends, give it a moment to record that, and close."""
        if self._usable:
            code = _abort_code(error)
            text = (str(error) or type(error).__name__)[:500]
            abort = frames.message_frame({"type": "abort", "code": code, "reason": text})
            with suppress(OSError):
                until = time.monotonic() + _ABORT_SECONDS
                self.socket.settimeout(_ABORT_SECONDS / 4)
                self.socket.sendall(self._out + abort)
                while time.monotonic() < until and self.socket.recv(BLOCK_SIZE):
                    pass
        self.close()
