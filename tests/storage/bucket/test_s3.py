"""What obstore's errors are taken to mean, for real HTTP replies."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ckptserver.model.errors import NoSpace, Unavailable
from ckptserver.storage.bucket.bucket import Bucket
from ckptserver.storage.bucket.s3 import connect
from tests.support.fleet.buckets import NOWHERE

URL = "s3://ckpt/site"


class Engine(BaseHTTPRequestHandler):
    """Gives the server's `replies` in turn, and then succeeds. A status of None is silence."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, code = self.server.replies.pop(0) if self.server.replies else (200, None)
        if status is None:
            self.rfile.read()
            return
        body = f"<Error><Code>{code}</Code><Key>secret</Key></Error>".encode() if code else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket_at(monkeypatch):
    def bucket_at(endpoint, timeout=20):
        for name, value in (NOWHERE | {"AWS_ENDPOINT_URL_S3": endpoint}).items():
            monkeypatch.setenv(name, value)
        return Bucket(URL, connect(URL, timeout))

    return bucket_at


@pytest.fixture
def replying(bucket_at):
    with HTTPServer(("127.0.0.1", 0), Engine) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def replying(*replies, **options):
            server.replies = list(replies)
            return bucket_at(f"http://127.0.0.1:{server.server_port}", **options)

        yield replying
        server.shutdown()


def test_only_no_such_key_means_that_there_is_no_object(replying):
    assert replying((404, "NoSuchKey")).peek("key") is None
    for code, cause in (("NoSuchBucket", "HTTP 404 NoSuchBucket"), (None, "HTTP 404")):
        with pytest.raises(Unavailable, match=rf"\({cause}\)$"):
            replying((404, code)).peek("key")


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (400, "InvalidRequest", Unavailable),
        (401, "Unauthorized", Unavailable),
        (403, "AccessDenied", Unavailable),
        (403, "QuotaExceeded", NoSpace),
        (507, "InsufficientStorage", NoSpace),
    ],
)
def test_a_lasting_refusal_is_told_at_once_and_names_no_key(replying, status, code, kind):
    with pytest.raises(kind, match=rf"\(HTTP {status} {code}\)") as raised:
        replying((status, code)).put("key", b"data")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "reply", [(400, "RequestTimeout"), (403, "ExpiredToken"), (429, None), (503, "SlowDown")]
)
def test_a_transient_refusal_is_tried_again(replying, reply):
    assert replying(reply, (404, "NoSuchKey")).peek("key") is None


@pytest.mark.parametrize("etag", [None, '"0"'])
def test_a_failed_condition_is_no_error(replying, etag):
    bucket = replying(*[(412, "PreconditionFailed")] * (2 if etag else 1))  # quoted, and bare
    assert [bucket.swap("key", b"data", etag) for _ in range(2)] == [False, True]


def test_silence_and_a_refused_connection_are_named(replying, bucket_at):
    with pytest.raises(Unavailable, match="it did not answer in time"):
        replying((None, None), timeout=1).peek_once("key")
    with pytest.raises(Unavailable, match="the connection was refused"):
        bucket_at(NOWHERE["AWS_ENDPOINT_URL"]).peek_once("key")
