"""An HTTP proxy in front of the engine, which answers in its place or loses its reply."""

import http.client
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOSE_REPLY, HANG = "lose the reply", "hang"


class Gateway(ThreadingHTTPServer):
    """`rule(method, path)` gives None to pass, LOSE_REPLY, HANG, or a status and S3's code."""

    request_queue_size = 128

    def __init__(self, engine):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.engine = engine
        self.env = engine.env(self.server_port)
        self.rule = lambda method, path: None
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        with suppress(OSError, http.client.HTTPException):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            verdict = self.server.rule(self.command, self.path)
            if verdict == HANG:
                self.server.released.wait()
            elif isinstance(verdict, tuple):
                self._answer(verdict[0], [], f"<Error><Code>{verdict[1]}</Code></Error>".encode())
            else:
                with closing(
                    http.client.HTTPConnection("127.0.0.1", self.server.engine.port)
                ) as to:
                    to.request(self.command, self.path, body, dict(self.headers))
                    reply = to.getresponse()
                    content = reply.read()
                if verdict != LOSE_REPLY:
                    self._answer(reply.status, reply.getheaders(), content)

    do_GET = do_PUT = do_POST = do_DELETE = _serve

    def _answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
