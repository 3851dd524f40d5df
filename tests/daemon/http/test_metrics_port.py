"""The HTTP port that serves the metrics and the health check."""

import re
import socket

import pytest


@pytest.mark.parametrize(
    ("request_", "answer"),
    [
        (b"GET /healthz?x=1 HTTP/1.0\r\n\r\n", rb"HTTP/1.1 200 .*\r\n\r\nok\n"),
        (b"HEAD /metrics HTTP/1.0\r\n\r\n", rb"HTTP/1.1 200 .*\r\n\r\n"),
        (b"GET /key HTTP/1.0\r\n\r\n", rb"HTTP/1.1 404 .*"),
        (b"POST /metrics HTTP/1.0\r\n\r\n", rb"HTTP/1.1 405 .*"),
        (
            b"GET /metrics HTTP/1.0\r\nAccept: application/openmetrics-text;version=1.0.0\r\n\r\n",
            rb"HTTP/1.1 200 .*openmetrics.*# EOF\n",
        ),
        (
            b"GET /metrics HTTP/1.0\r\nAccept: application/openmetrics-text;version=\xff;x\r\n\r\n",
            rb"HTTP/1.1 200 .*",
        ),
        (
            b"GET /metrics HTTP/1.0\r\nAccept: text/plain;version=x.1;escaping=a=b\r\n\r\n",
            rb"HTTP/1.1 200 .*",
        ),
        (b"\x16\x03\x01 nonsense\r\n\r\n", b""),
    ],
)
def test_the_metrics_port_answers_what_it_should_and_lives_on(server, request_, answer):
    with socket.create_connection(("127.0.0.1", server.metrics_port), 20) as sock:
        sock.sendall(request_)
        with sock.makefile("rb") as reply:
            assert re.fullmatch(answer, reply.read(), re.S)
    assert server.get("/healthz") == "ok\n"
