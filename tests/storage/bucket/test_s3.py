"""What obstore's errors are taken to mean, for real HTTP replies."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ckptserver.model.errors import Invalid, NoSpace, Unavailable
from ckptserver.storage.bucket import s3
from ckptserver.storage.bucket.bucket import Bucket, Undelivered
from ckptserver.storage.bucket.s3 import connect
from tests.support.fleet.buckets import NOWHERE
from tests.support.logs import logged_by

URL = "s3://ckpt/site"


class Engine(BaseHTTPRequestHandler):
    """Gives the server's `replies` in turn, and then succeeds. A status of None is silence."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.headers)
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
def seen():
    """The headers of each request."""
    return []


@pytest.fixture
def replying(bucket_at, seen):
    with HTTPServer(("127.0.0.1", 0), Engine) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def replying(*replies, **options):
            server.replies, server.seen = list(replies), seen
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
        (400, "XMinioAdminBucketQuotaExceeded", NoSpace),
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


@pytest.mark.parametrize(
    ("refusals", "sent"), [(0, ['"0"', '"0"', '"0"']), (1, ['"0"', "0", "0", "0"])]
)
def test_the_first_swap_finds_out_whether_etags_are_quoted(replying, seen, refusals, sent):
    refused = (412, "PreconditionFailed")
    bucket = replying(*[refused] * refusals, (200, None), refused)
    assert [bucket.swap("key", b"data", '"0"') for _ in range(3)] == [True, False, True]
    assert [each["If-Match"] for each in seen] == sent


def test_a_single_try_waits_out_throttling_and_nothing_else(replying):
    assert replying((503, "SlowDown"), (429, None)).peek_once("key")
    with pytest.raises(Unavailable, match="503"):
        replying((503, "ServiceUnavailable")).peek_once("key")


def test_a_refusal_names_the_rights_that_are_needed(replying):
    with pytest.raises(Unavailable, match=r"AccessDenied; .* s3:GetObject and s3:ListBucket"):
        replying((403, "AccessDenied")).peek("key")


@pytest.mark.parametrize(("status", "lost"), [(500, True), (502, False), (503, False)])
def test_only_an_engines_own_error_speaks_against_an_object(replying, status, lost):
    with pytest.raises(Unavailable) as raised:
        replying((status, None)).peek_once("key")
    assert isinstance(raised.value, Undelivered) == lost


def test_an_empty_variable_counts_as_unset(replying, seen, monkeypatch):
    for name in ("AWS_SESSION_TOKEN", "AWS_REGION", "AWS_CA_BUNDLE", "AWS_ALLOW_HTTP"):
        monkeypatch.setenv(name, "")
    replying().put("key", b"data")
    assert "/us-east-1/" in seen[0]["Authorization"]
    assert "x-amz-security-token" not in seen[0]


@pytest.fixture
def no_client(monkeypatch):
    """Without keys, the real one would ask the cloud's metadata service at its first request."""
    monkeypatch.setattr(s3, "S3Store", lambda *_, **__: None)


@pytest.mark.parametrize("role", [None, "AWS_WEB_IDENTITY_TOKEN_FILE"])
def test_an_endpoint_without_keys_is_warned_of_once(no_client, monkeypatch, role):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:1/{os.urandom(4).hex()}")
    with logged_by(s3) as logs:
        connect(URL, 1)
        assert logs == []
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        if role:
            monkeypatch.setenv(role, os.devnull)
        for _ in range(2):
            connect(URL, 1)
    assert [each["event"] for each in logs] == ([] if role else ["bucket-without-keys"])


def test_half_a_key_is_named(no_client, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "")
    with pytest.raises(Invalid, match="but AWS_SECRET_ACCESS_KEY is not"):
        connect(URL, 1)
